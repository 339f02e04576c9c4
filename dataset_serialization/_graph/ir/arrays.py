"""Converts tensors to the arrays of `_rows`, and back."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from dataset_serialization._io import memory
from dataset_serialization._rows import leaves, strings
from dataset_serialization._rows.leaves import Leaf
from dataset_serialization._rows.strings import Array, Strings
from dataset_serialization._tensorflow import specs, tensors

_PIECE_BYTES = 2**24
_FEW_STRINGS = 256  # Python handles so many faster than the ops start.
_SMALL_BYTES = 2**16  # So much is copied faster than it is shared.


def leaves_of(element_spec: Any) -> tuple[Leaf, ...]:
    """Returns how each flat tensor of an element is stored in a table."""
    found = []
    for spec in specs.flatten(element_spec):
        if isinstance(spec, tf.RaggedTensorSpec):
            found.append(leaves.ragged(spec.dtype.name, _shape(spec), spec.ragged_rank, spec.row_splits_dtype.name))
        elif isinstance(spec, tf.SparseTensorSpec):
            found.append(leaves.sparse(spec.dtype.name, _shape(spec)))
        elif (
            isinstance(spec, tf.data.DatasetSpec)
            and spec == tf.data.DatasetSpec(spec.element_spec)
            and (inner := leaves_of(spec.element_spec))
        ):
            found.append(leaves.dataset(inner))
        else:
            found += [leaves.tensor(flat.dtype.name, _shape(flat)) for flat in specs.flat_tensor_specs(spec)]
    return tuple(found)


def _shape(spec: Any) -> leaves.Shape:
    return None if spec.shape.rank is None else tuple(spec.shape)


def flat_spec(leaf: Leaf) -> tf.TensorSpec:
    """Returns the spec of the tensor that stands for a leaf inside tf.data."""
    if leaf.kind in (leaves.DENSE, leaves.ENCODED):
        return tf.TensorSpec(leaf.shape, leaf.dtype)
    return tf.TensorSpec([] if leaf.kind == leaves.DATASET else None, tf.variant)


def deferred(array: Array, dtype: tf.DType) -> tensors.Deferred:
    """Returns the array as a constant's value that becomes a tensor only when that is needed."""
    return tensors.Deferred(array, dtype, to_tensor)


def to_array(value: tf.Tensor | tensors.Deferred) -> Array:
    """Returns a tensor as an array. That is a view, except of a tensor of strings."""
    if isinstance(value, tensors.Deferred):
        return value.array
    if value.dtype != tf.string:
        return np.frombuffer(tensors.raw_bytes(value), leaves.numpy_dtype(value.dtype.name)).reshape(value.shape)
    if value.shape.num_elements() <= _FEW_STRINGS:
        return Strings.of(np.asarray(value.numpy(), object))
    offsets = strings.offsets_of(tensors.string_sizes(value))
    return Strings(value.shape, offsets, np.frombuffer(b"".join(joined(value, offsets)), np.uint8))


def joined(tensor: tf.Tensor, offsets: np.ndarray) -> Iterator[bytes]:
    """Yields the strings of a tensor end to end, in pieces."""
    flat = tf.reshape(tensor, [-1])
    pieces = _pieces(offsets)
    for start, stop in pieces:
        piece = flat if len(pieces) == 1 else flat[start:stop]
        if stop - start <= _FEW_STRINGS:
            yield b"".join(tensors.strings(piece))
        else:
            yield tf.raw_ops.ReduceJoin(inputs=piece, reduction_indices=0).numpy()


def _pieces(offsets: np.ndarray) -> list[tuple[int, int]]:
    """Cuts strings into runs of at most `_PIECE_BYTES`, or of one string."""
    marks = np.arange(offsets[0] + _PIECE_BYTES, offsets[-1], _PIECE_BYTES)
    crossing = np.searchsorted(offsets, marks)
    return list(itertools.pairwise(sorted({0, *(crossing - 1).tolist(), *crossing.tolist(), len(offsets) - 1})))


def to_tensor(array: Array, dtype: tf.DType) -> tf.Tensor:
    """Returns an array as a tensor. A large aligned one shares its memory, which nothing may change afterwards."""
    if isinstance(array, Strings):
        return _string_tensor(array)
    if array.nbytes < _SMALL_BYTES and not dtype.is_quantized:
        return tf.constant(array, dtype)
    return tensors.adopt(aligned(array), dtype, array.shape)


def aligned(array: np.ndarray) -> np.ndarray:
    """Returns the array's bytes at an address that TensorFlow can use."""
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if memory.address_of(data) % memory.ALIGNMENT == 0:
        return data
    buffer = memory.aligned_buffer(len(data))
    buffer[:] = data
    return buffer


def _string_tensor(array: Strings) -> tf.Tensor:
    if array.size <= _FEW_STRINGS:
        return tf.constant(array.to_numpy(), tf.string)
    flat = array.trimmed().reshape([array.size])
    parts = []
    for start, stop in _pieces(flat.offsets):
        piece = flat[start:stop].trimmed()
        whole = tf.constant(piece.data.tobytes())
        if stop - start == 1:
            parts.append(tf.reshape(whole, [1]))
        else:
            parts.append(tf.raw_ops.Substr(input=whole, pos=piece.offsets[:-1], len=np.diff(piece.offsets)))
    return tf.reshape(tf.concat(parts, 0), array.shape)
