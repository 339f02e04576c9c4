"""Reading a lookup table through its handle, which tells nothing about its kind."""

import dataclasses
import itertools
import re
from typing import Any

import numpy as np
import tensorflow as tf

from dataset_serialization._errors import SerializationError
from dataset_serialization._graph.ir.pipeline import Node, constant, make
from dataset_serialization._tensorflow import notes

_EXPECTED_TYPES = re.compile(r"expected: resource, (\w+), (\w+)->")
# Probing makes ops fail, and TensorFlow leaks 0.8 kB for each. So a table's kind is kept.
_KINDS: notes.Notes[tuple[tf.DType, tf.DType, bool]] = notes.Notes()


@dataclasses.dataclass
class Table:
    handle: tf.Tensor
    key_dtype: tf.DType
    value_dtype: tf.DType
    is_mutable: bool = False

    @classmethod
    def behind(cls, handle: tf.Tensor) -> "Table | None":
        """Returns None if the table is gone, or is of a kind that cannot be copied."""
        if handle not in _KINDS:
            if (table := cls._probe(handle)) is None:
                return None
            _KINDS[handle] = table.key_dtype, table.value_dtype, table._takes_removals()
        return cls(handle, *_KINDS[handle])

    @classmethod
    def _probe(cls, handle: tf.Tensor) -> "Table | None":
        """A lookup with the wrong types names the right ones. An export with them would abort the process."""
        guess = cls(handle, tf.string, tf.int64)
        error = guess._find_error(tf.constant([], tf.string), [])
        if isinstance(error, tf.errors.NotFoundError):
            return None
        if error is None or "Signature mismatch" not in error.message:
            return guess
        types = _EXPECTED_TYPES.search(error.message)
        return cls(handle, tf.as_dtype(types[1]), tf.as_dtype(types[2])) if types else None

    def _takes_removals(self) -> bool:
        try:
            tf.raw_ops.LookupTableRemoveV2(table_handle=self.handle, keys=tf.constant([], self.key_dtype))
        except tf.errors.UnimplementedError:
            return False
        except tf.errors.InvalidArgumentError:  # Its keys are vectors.
            pass
        return True

    def _find_error(self, keys: tf.Tensor, value_shape: list[int]) -> tf.errors.OpError | None:
        filler = tf.raw_ops.OptionalNone() if self.value_dtype == tf.variant else tf.zeros([], self.value_dtype)
        try:
            tf.raw_ops.LookupTableFindV2(
                table_handle=self.handle, keys=keys, default_value=tf.fill(value_shape, filler)
            )
        except tf.errors.OpError as error:
            return error
        return None

    def to_nodes(self) -> Node:
        """Returns nodes that build a table with these entries, which is freed with its dataset."""
        try:
            keys, values = tf.raw_ops.LookupTableExportV2(
                table_handle=self.handle, Tkeys=self.key_dtype, Tvalues=self.value_dtype
            )
        except tf.errors.OpError as error:
            raise SerializationError(f"A table of the pipeline cannot be read: {error.message}") from error
        types = {"key_dtype": self.key_dtype, "value_dtype": self.value_dtype}
        fill = "LookupTableImportV2"
        if keys.shape.rank == 2:
            table, keys, values = self._dense(keys, values)
            fill = "LookupTableInsertV2"
        elif values.shape.rank > 1:
            table = make("AnonymousMutableHashTableOfTensors", **types, value_shape=values.shape[1:])
        else:
            table = make("AnonymousMutableHashTable" if self.is_mutable else "AnonymousHashTable", **types)
        # The order of an export varies, and the bytes must not.
        order = np.argsort(_digests(keys), kind="stable")
        entries = [constant(tf.gather(tensor, order)) for tensor in (keys, values)]
        ready = make("Identity", [table], T=tf.resource)
        ready.controls = [make(fill, [table, *entries], Tin=self.key_dtype, Tout=self.value_dtype)]
        return ready

    def _dense(self, keys: tf.Tensor, values: tf.Tensor) -> tuple[Node, tf.Tensor, tf.Tensor]:
        """A `DenseHashTable` exports all its buckets, as matrices, the empty and the deleted ones included."""
        shapes: Any = [[], keys.shape[1:]], [[], values.shape[1:]]
        key_shape, value_shape = next(
            (key_shape, value_shape)
            for key_shape, value_shape in itertools.product(*shapes)
            if not self._find_error(tf.zeros([0, *key_shape], self.key_dtype), value_shape)
        )
        digests = _digests(keys)

        def as_keys(rows: tf.Tensor) -> tf.Tensor:
            return tf.reshape(rows, [len(rows), *key_shape])

        def reserved_among(buckets: np.ndarray) -> list[int]:
            """A lookup of the empty or the deleted key fails."""
            if not self._find_error(as_keys(tf.gather(keys, buckets)), value_shape):
                return []
            half = len(buckets) // 2
            return reserved_among(buckets[:half]) + reserved_among(buckets[half:]) if half else buckets.tolist()

        reserved = reserved_among(np.unique(digests, return_index=True)[1])
        reserved_keys = tf.gather(keys, np.array(reserved, np.int64))
        is_reserved = np.zeros(len(keys), bool)
        for key in reserved_keys:
            is_reserved |= tf.reduce_all(keys == key, axis=1).numpy()
        # A deleted key that no bucket holds cannot be found; any key that is not in use serves.
        spare = (
            b"\xff deleted %d" % n if self.key_dtype == tf.string else self.key_dtype.min + n for n in range(2**31)
        )
        rows = (tf.fill([1, keys.shape[1]], tf.constant(part, self.key_dtype)) for part in spare)
        unused = (row for row in rows if _digests(row)[0] not in digests)
        empty, deleted = as_keys(tf.concat([reserved_keys, *itertools.islice(unused, 2)], 0)[:2])
        used = np.flatnonzero(~is_reserved)
        table = make(
            "AnonymousMutableDenseHashTable",
            [constant(empty), constant(deleted)],
            key_dtype=self.key_dtype,
            value_dtype=self.value_dtype,
            value_shape=tf.TensorShape(value_shape),
            initial_num_buckets=len(keys),
        )
        return table, as_keys(tf.gather(keys, used)), tf.reshape(tf.gather(values, used), [len(used), *value_shape])


def _digests(keys: tf.Tensor) -> np.ndarray:
    """Returns a number for each key. Sorting those takes no work in Python for each string."""
    return tf.fingerprint(keys).numpy().view("<u8").ravel() if len(keys) else np.zeros(0, np.uint64)
