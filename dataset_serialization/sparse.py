"""Converts the sparse tensors in a nest to dense variant tensors, and back.

A nest follows tf.data's rules: dicts, tuples and namedtuples are structure, and a list is a leaf. Each function
keeps the containers of its first argument and leaves dense leaves alone. Nests that do not match are a
`ValueError` that names the place.
"""

import typing as _typing
from collections import abc as _abc

import tensorflow as _tf

from dataset_serialization._structure import containers as _containers
from dataset_serialization._tensorflow import specs as _specs

__all__ = [
    "any_sparse",
    "as_dense_shapes",
    "as_dense_types",
    "deserialize_sparse_tensors",
    "get_classes",
    "serialize_many_sparse_tensors",
    "serialize_sparse_tensors",
]

_Nest = _typing.Any


def get_classes(tensors: _Nest) -> _Nest:
    """Returns `tf.SparseTensor` for each sparse leaf, and `tf.Tensor` for each other one.

    Example:
        >>> classes = ds.sparse.get_classes((tf.sparse.eye(2), tf.ones([2])))
        >>> classes == (tf.SparseTensor, tf.Tensor)
        True
    """
    return _map(lambda leaf: _tf.SparseTensor if _is_sparse(leaf) else _tf.Tensor, tensors=tensors)


def any_sparse(classes: _Nest) -> bool:
    """Returns whether any leaf is the class `tf.SparseTensor`.

    Example:
        >>> ds.sparse.any_sparse({"words": tf.SparseTensor, "label": tf.Tensor})
        True
    """
    return any(leaf is _tf.SparseTensor for leaf in _specs.flatten(classes))


def as_dense_shapes(shapes: _Nest, classes: _Nest) -> _Nest:
    """Returns `shapes` with an unknown shape wherever the class is `tf.SparseTensor`.

    Example:
        >>> ds.sparse.as_dense_shapes((tf.TensorShape([2, 2]), tf.TensorShape([2])), (tf.SparseTensor, tf.Tensor))
        (TensorShape(None), TensorShape([2]))
    """
    return _map(
        lambda shape, cls: _tf.TensorShape(None) if cls is _tf.SparseTensor else shape, shapes=shapes, classes=classes
    )


def as_dense_types(types: _Nest, classes: _Nest) -> _Nest:
    """Returns `types` with `tf.variant` wherever the class is `tf.SparseTensor`.

    Example:
        >>> ds.sparse.as_dense_types((tf.float32, tf.int32), (tf.SparseTensor, tf.Tensor))
        (tf.variant, tf.int32)
    """
    return _map(lambda dtype, cls: _tf.variant if cls is _tf.SparseTensor else dtype, types=types, classes=classes)


def serialize_sparse_tensors(tensors: _Nest) -> _Nest:
    """Returns `tensors` with each sparse leaf as a variant tensor of shape `[3]`.

    Example:
        >>> ds.sparse.serialize_sparse_tensors({"words": tf.sparse.eye(2)})["words"].shape
        TensorShape([3])
    """
    return _map(
        lambda leaf: _tf.io.serialize_sparse(leaf, out_type=_tf.variant) if _is_sparse(leaf) else leaf, tensors=tensors
    )


def serialize_many_sparse_tensors(tensors: _Nest) -> _Nest:
    """Returns `tensors` with each sparse leaf as a variant tensor with one row for each entry of its first dimension.

    The entries of a leaf come back in row-major order.

    Raises:
        ValueError: a sparse leaf has fewer than two dimensions.

    Example:
        >>> ds.sparse.serialize_many_sparse_tensors({"words": tf.sparse.eye(2)})["words"].shape
        TensorShape([2, 3])
    """
    return _map(lambda leaf: _serialize_rows(leaf) if _is_sparse(leaf) else leaf, tensors=tensors)


def deserialize_sparse_tensors(tensors: _Nest, types: _Nest, shapes: _Nest, classes: _Nest) -> _Nest:
    """Undoes `serialize_sparse_tensors` and `serialize_many_sparse_tensors`.

    Args:
        tensors: what either of them returned. Its leaves may have been batched since.
        types: the dtype of each leaf's values.
        shapes: the shape of each result, batch dimensions included. A sparse leaf takes its static rank from it.
        classes: what `get_classes` returned for the original.

    Example:
        >>> encoded = ds.sparse.serialize_sparse_tensors(tf.sparse.eye(2))
        >>> decoded = ds.sparse.deserialize_sparse_tensors(encoded, tf.float32, [2, 2], tf.SparseTensor)
        >>> tf.sparse.to_dense(decoded).numpy().tolist()
        [[1.0, 0.0], [0.0, 1.0]]
    """
    return _map(
        lambda leaf, dtype, shape, cls: _deserialize(leaf, dtype, shape) if cls is _tf.SparseTensor else leaf,
        tensors=tensors,
        types=types,
        shapes=shapes,
        classes=classes,
    )


def _is_sparse(leaf: _typing.Any) -> bool:
    return isinstance(leaf, (_tf.SparseTensor, _tf.compat.v1.SparseTensorValue))


def _serialize_rows(leaf: _tf.SparseTensor) -> _tf.Tensor:
    leaf = _tf.SparseTensor.from_value(leaf)
    if leaf.shape.rank is not None and leaf.shape.rank < 2:
        raise ValueError(f"A sparse tensor needs two dimensions to be split into rows, but its shape is {leaf.shape}.")
    # The kernel takes only sorted indices.
    return _tf.io.serialize_many_sparse(_tf.sparse.reorder(leaf), out_type=_tf.variant)


def _deserialize(serialized: _tf.Tensor, dtype: _tf.DType, shape: _typing.Any) -> _tf.SparseTensor:
    """Decodes one sparse tensor, which may have been batched, even into a batch of no rows."""
    serialized, dtype, shape = _tf.convert_to_tensor(serialized), _tf.as_dtype(dtype), _tf.TensorShape(shape)

    def from_rows() -> tuple[_tf.Tensor, ...]:
        return tuple(_tf.raw_ops.DeserializeSparse(serialized_sparse=serialized, dtype=dtype))

    def from_no_rows() -> tuple[_tf.Tensor, ...]:
        # The kernel refuses this case. No row is there to give the inner sizes, so `shape` does.
        outer = _tf.shape(serialized, _tf.int64)[:-1]
        inner = _tf.constant([size or 0 for size in shape], _tf.int64)[_tf.size(outer) :]
        return _tf.zeros([0, shape.rank], _tf.int64), _tf.constant([], dtype), _tf.concat([outer, inner], 0)

    count = serialized.shape.num_elements()
    if count or shape.rank is None:
        indices, values, dense_shape = from_rows()
    else:
        indices, values, dense_shape = _tf.cond(_tf.size(serialized) > 0, from_rows, from_no_rows)
    return _tf.SparseTensor(
        _tf.ensure_shape(indices, [None, shape.rank]),
        _tf.ensure_shape(values, [None]),
        _tf.ensure_shape(dense_shape, [shape.rank]),
    )


def _map(function: _abc.Callable[..., _typing.Any], **nests: _Nest) -> _Nest:
    """Calls `function` on the corresponding leaves of the nests, and returns the results in the first's containers.

    Each keyword is the name of its nest in error messages.
    """
    name, first = next(iter(nests.items()))
    results = []
    for place, leaves in list(_leaves(nests, "")):
        try:
            results.append(function(*leaves))
        except ValueError as error:
            raise ValueError(f"At {name}{place}: {error}") from error
    return _specs.pack_sequence_as(first, results)


def _leaves(nests: dict[str, _Nest], place: str) -> _abc.Iterator[tuple[str, list[_typing.Any]]]:
    """Yields the path and the corresponding leaves at each position of the nests, which must match."""
    (name, first), *others = nests.items()
    for other_name, other in others:
        if _layout(other) != _layout(first):
            raise ValueError(
                f"The nests do not match: {name}{place} is {_describe(first)}, "
                f"but {other_name}{place} is {_describe(other)}."
            )
    if not _specs.is_nested(first):
        yield place, list(nests.values())
        return
    keys = _containers.children(first)[0]
    for index, children in enumerate(zip(*(_containers.children(nest)[1] for nest in nests.values()), strict=True)):
        key = keys[index] if keys else index
        step = f".{key}" if keys and not isinstance(first, _abc.Mapping) else f"[{key!r}]"
        yield from _leaves(dict(zip(nests, children, strict=True)), place + step)


def _layout(nest: _Nest) -> tuple[bool, list[_typing.Any] | None, int] | None:
    """Returns what two containers must share to match: being a mapping, the field names and the length.

    A leaf gives None.
    """
    if not _specs.is_nested(nest):
        return None
    keys, children = _containers.children(nest)
    return isinstance(nest, _abc.Mapping), keys, len(children)


def _describe(nest: _Nest) -> str:
    if not _specs.is_nested(nest):
        return f"a leaf ({type(nest).__name__})"
    keys, children = _containers.children(nest)
    return f"a {type(nest).__name__} " + (f"of length {len(children)}" if keys is None else f"with the fields {keys}")
