"""The client store. Each part imports only from those below it, and only `datasets` needs TensorFlow.

datasets, array_store    clients as `tf.data` datasets, and as NumPy arrays
opening, partitioning    which backend a path leads to; the partitioners
sqlite, published        the two backends: one file that can change, and a folder that cannot
core                     the backends' interfaces, a client's bytes, sampling and splits
"""
