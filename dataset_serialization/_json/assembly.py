"""Builds composite tensors from their parts, and raises `ValueError` if the parts do not fit together.

TensorFlow's kernels assume what is checked here. The writer runs the same checks, so it writes nothing that the reader
refuses.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dataset_serialization._json import payloads
from dataset_serialization._tensorflow import specs

_SPECS_WITH_OWN_NODES = (tf.TensorSpec, tf.RaggedTensorSpec, tf.SparseTensorSpec, tf.OptionalSpec, tf.data.DatasetSpec)


def sparse(indices: tf.Tensor, values: tf.Tensor, sizes: Sequence[tf.Tensor]) -> tf.SparseTensor:
    """Builds a sparse tensor whose indices lie within `sizes`, which has one scalar for each dimension."""
    shape = np.array([_integers(size, 0, "a size", (tf.int64,)) for size in sizes], np.int64)
    positions = _integers(indices, 2, "indices", (tf.int64,))
    if values.shape.rank != 1 or positions.shape != (values.shape[0], len(shape)):
        raise ValueError(
            f"indices of shape {indices.shape} do not fit values of shape {values.shape} in {len(shape)} dimensions"
        )
    if (shape < 0).any() or (positions < 0).any() or (positions >= shape).any():
        raise ValueError(f"the indices of a sparse tensor do not lie within its shape {shape.tolist()}")
    return tf.SparseTensor(indices, values, shape)


def ragged(values: Any, row_splits: tf.Tensor, uniform_row_length: int | None) -> tf.RaggedTensor:
    """Builds one ragged dimension over `values`, which may be ragged too."""
    if not isinstance(values, (tf.Tensor, tf.RaggedTensor)) or values.shape.rank == 0:
        raise ValueError("the values of a ragged tensor must be a dense or ragged tensor with a dimension")
    splits = _integers(row_splits, 1, "row_splits", (tf.int32, tf.int64))
    if isinstance(values, tf.RaggedTensor):
        count = values.row_splits.shape[0] - 1
        if values.row_splits.dtype != row_splits.dtype:
            raise ValueError("the row_splits of a ragged tensor differ in dtype")
    else:
        count = values.shape[0]
    if not splits.size or splits[0] != 0 or int(splits[-1]) != count or (splits[1:] < splits[:-1]).any():
        raise ValueError(f"row_splits must rise from 0 to {count}, the number of values")
    if uniform_row_length is None:
        return tf.RaggedTensor.from_row_splits(values, row_splits, validate=False)
    if not 0 <= uniform_row_length <= row_splits.dtype.max or (np.diff(splits) != uniform_row_length).any():
        raise ValueError(f"the rows do not all have the uniform length {uniform_row_length}")
    length, rows = (tf.constant(size, row_splits.dtype) for size in (uniform_row_length, len(splits) - 1))
    return tf.RaggedTensor.from_uniform_row_length(values, length, rows, validate=False)


def composite(spec: Any, components: Sequence[Any]) -> Any:
    """Builds a value of an extension type from its spec and its components.

    A document holds no variant or resource tensor, so a spec with such a component is always refused.
    """
    if not isinstance(spec, tf.TypeSpec) or isinstance(spec, _SPECS_WITH_OWN_NODES):
        raise ValueError(f"a {type(spec).__name__} is not the spec of an extension type")
    expected = specs.component_specs(spec)
    if len(expected) != len(components):
        raise ValueError(f"the spec has {len(expected)} components, not {len(components)}")
    for component_spec, component in zip(expected, components, strict=True):
        _check_fits(component_spec, component)
    value = specs.from_components(spec, components)
    if not specs.is_composite(value):
        raise ValueError(f"a {type(value).__name__} is not a composite tensor")
    specs.validate(value)
    return value


def optional(element_spec: Any, contents: Sequence[Any]) -> tf.experimental.Optional:
    """Builds an `Optional` of `element_spec`. `contents` is a list of its one value, or is empty."""
    leaves = specs.flatten(element_spec)
    if not all(isinstance(leaf, tf.TypeSpec) for leaf in leaves) or len(contents) > 1:
        raise ValueError("an optional must have a nest of specs and at most one value")
    if not contents:
        return tf.experimental.Optional.empty(element_spec)
    tf.nest.assert_same_structure(element_spec, contents[0], check_types=False)
    for spec, leaf in zip(leaves, specs.flatten(contents[0]), strict=True):
        if leaf is not None or not isinstance(spec, specs.NoneTensorSpec):
            _check_fits(spec, leaf)
    filled = tf.experimental.Optional.from_value(contents[0])
    # Keep the stored spec, which may be less specific than the value's own.
    return specs.from_components(tf.OptionalSpec(element_spec), specs.components_of(filled))


def _check_fits(spec: tf.TypeSpec, value: Any) -> None:
    """Raises `ValueError` unless `value` is a tensor or a composite tensor that is compatible with `spec`."""
    if not (isinstance(value, tf.Tensor) or specs.is_composite(value)):
        raise ValueError(f"a {type(value).__name__} stands where a tensor belongs")
    found = tf.type_spec_from_value(value)
    if isinstance(spec, tf.TensorSpec) != isinstance(found, tf.TensorSpec) or not spec.is_compatible_with(found):
        raise ValueError(f"a value of {found} does not fit {spec}")


def _integers(tensor: tf.Tensor, rank: int, name: str, dtypes: tuple[tf.DType, ...]) -> np.ndarray:
    """Returns the tensor as an array, after checking its rank and dtype. `name` is for the error message."""
    if tensor.dtype not in dtypes or tensor.shape.rank != rank:
        wanted = " or ".join(dtype.name for dtype in dtypes)
        raise ValueError(f"{name} must be {wanted} of rank {rank}, not {tensor.dtype.name} of shape {tensor.shape}")
    return payloads.to_array(tensor)
