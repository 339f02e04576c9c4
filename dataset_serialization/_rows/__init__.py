"""Stores the elements of a dataset as columns of NumPy arrays. Nothing here imports TensorFlow.

A *row* is one element. A *leaf* is one tensor, composite tensor or nested dataset of an element. A *field* is what
one column holds: a dense leaf, a nested dataset, or one of the dense parts that any other leaf is stored as.

Start with `leaves` and `table`, which describe the columns. `writing` builds a table, `packing` turns one into
bytes, and `rows` reads its elements.
"""
