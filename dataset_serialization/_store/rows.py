"""Elements as rows of bytes for a temporary table, and rows as a dataset again."""

import itertools
import marshal
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dataset_serialization._files import CHUNK_BYTES
from dataset_serialization._tensorflow import datasets, specs

_LARGEST_BATCH = 1024
_BATCH_OF_UNKNOWN_SIZES = 32


class ArrayRows:
    """For tensors of one shape. They end as plain arrays, which take the least room and read fastest."""

    def __init__(self, flat: Sequence[tf.TensorSpec]) -> None:
        self._flat = flat
        if any(spec.dtype == tf.string for spec in flat):
            self.batch_size = _BATCH_OF_UNKNOWN_SIZES
        else:
            size = sum(spec.shape.num_elements() * spec.dtype.size for spec in flat)
            self.batch_size = min(CHUNK_BYTES // (size + 1) + 1, _LARGEST_BATCH)

    def batchable(self, tensors: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, ...]:
        return tensors

    def rows(self, batch: Sequence[np.ndarray]) -> Iterator[bytes]:
        tables = (array.reshape(len(array), -1) for array in batch)
        columns = (table.tolist() if table.dtype == object else map(np.ndarray.tobytes, table) for table in tables)
        return map(marshal.dumps, zip(*columns, strict=True))

    def dataset(self, rows: list[bytes]) -> tf.data.Dataset:
        tensors = []
        for spec, column in zip(self._flat, zip(*map(marshal.loads, rows), strict=True), strict=True):
            if spec.dtype == tf.string:
                values = np.array(list(itertools.chain.from_iterable(column)), object)
            else:
                values = np.frombuffer(b"".join(column), spec.dtype.as_numpy_dtype)
            tensors.append(tf.constant(values.reshape(len(rows), *spec.shape), spec.dtype))
        return tf.data.Dataset.from_tensor_slices(tuple(tensors))


class SerializedRows:
    """For changing shapes, and the variants that ragged and sparse tensors are. They are parsed as they are read."""

    batch_size = _BATCH_OF_UNKNOWN_SIZES

    def __init__(self, flat: Sequence[tf.TensorSpec]) -> None:
        def parse(row: tf.Tensor) -> tuple[tf.Tensor, ...]:
            pairs = zip(tf.unstack(tf.io.parse_tensor(row, tf.string), len(flat)), flat, strict=True)
            return tuple(tf.ensure_shape(tf.io.parse_tensor(part, spec.dtype), spec.shape) for part, spec in pairs)

        self._parse = tf.autograph.experimental.do_not_convert(parse)

    def batchable(self, tensors: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, ...]:
        return (tf.io.serialize_tensor(tf.stack(list(map(tf.io.serialize_tensor, tensors)))),)

    def rows(self, batch: Sequence[np.ndarray]) -> Iterator[bytes]:
        return iter(batch[0])

    def dataset(self, rows: list[bytes]) -> tf.data.Dataset:
        with datasets.without_debug_mode():
            return tf.data.Dataset.from_tensor_slices(tf.constant(rows, tf.string)).map(self._parse)


Form = ArrayRows | SerializedRows


def for_spec(element_spec: Any) -> Form:
    flat = specs.flat_tensor_specs(element_spec)
    stacks = all(spec.shape.is_fully_defined() and spec.dtype.is_numpy_compatible for spec in flat)
    return ArrayRows(flat) if stacks else SerializedRows(flat)
