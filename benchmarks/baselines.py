"""What a TensorFlow user can do without this package. Each baseline is a writer and a reader."""

import io
import pathlib
import pickle
import tempfile
import zipfile

import tensorflow as tf


def zipped(write):
    """Returns a zip of the folder that `write` fills."""
    buffer = io.BytesIO()
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(buffer, "w") as archive:
        write(folder)
        for path in pathlib.Path(folder).rglob("*"):
            if path.is_file():
                archive.write(path, path.relative_to(folder))
    return buffer.getvalue()


def unzipped(blob, read):
    """Returns the dataset that `read` makes from the zip's contents, which live as long as it does."""
    folder = tempfile.TemporaryDirectory()
    zipfile.ZipFile(io.BytesIO(blob)).extractall(folder.name)
    dataset = read(folder.name)
    dataset.folder = folder
    return dataset


def write_saved_model(dataset):
    module = tf.Module()
    module.dataset = dataset
    module.dataset_fn = tf.function(lambda: module.dataset, input_signature=[])
    return zipped(lambda folder: tf.saved_model.save(module, folder, signatures={}))


def read_saved_model(blob):
    return unzipped(blob, lambda folder: tf.saved_model.load(folder).dataset_fn())


def write_raw_graph(dataset):
    variant = tf.data.experimental.to_variant(dataset)
    return tf.raw_ops.DatasetToGraphV2(input_dataset=variant).numpy(), pickle.dumps(dataset.element_spec)


def read_raw_graph(parts):
    return tf.data.experimental.from_variant(tf.raw_ops.DatasetFromGraph(graph_def=parts[0]), pickle.loads(parts[1]))


BASELINES = {
    "saved_model": (write_saved_model, read_saved_model),
    "raw_graph": (write_raw_graph, read_raw_graph),
    "dataset_save": (lambda dataset: zipped(dataset.save), lambda blob: unzipped(blob, tf.data.Dataset.load)),
}
