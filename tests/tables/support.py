"""Reading tables as plain Python values, for comparing."""

import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf

from dataset_serialization import tables


def as_python(value):
    """Returns an element as dicts, tuples, lists, numbers and bytes."""
    if isinstance(value, dict):
        return {key: as_python(child) for key, child in value.items()}
    if isinstance(value, tuple):
        return tuple(map(as_python, value))
    if isinstance(value, tf.RaggedTensor):
        return value.to_list()
    array = value.numpy()
    return array if isinstance(array, bytes) else array.tolist()


def elements(dataset):
    return list(map(as_python, dataset))


def rows_of(table, **options):
    return elements(tables.to_dataset(table, **options))


def column_of(array):
    """Returns the spec and the values that one Arrow array becomes."""
    dataset = tables.to_dataset(pa.table({"v": array}))
    return dataset.element_spec["v"], [element["v"] for element in elements(dataset)]


def write_parquet(source, path, **options):
    pq.write_table(tables.to_arrow(source, **options).read_all(), path)
    return path
