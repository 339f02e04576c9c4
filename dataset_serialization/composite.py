"""Converts a composite tensor to one scalar variant tensor, and back.

Both functions work eagerly, in `tf.function` and in `Dataset.map`, and gradients flow through them.
"""

import json as _json
import typing as _typing
from collections import abc as _abc

import tensorflow as _tf

from dataset_serialization._structure import codec as _codec
from dataset_serialization._tensorflow import protos as _protos
from dataset_serialization._tensorflow import specs as _specs

__all__ = ["composite_tensor_from_variant", "composite_tensor_to_variants"]

# The kernel compares only the kind of spec and the components' dtypes, which is enough to tell these apart.
# Any other value gets one more component, its signature, which the decoder compares.
_CHECKED_BY_KERNEL = (_tf.RaggedTensorSpec, _tf.SparseTensorSpec, _tf.IndexedSlicesSpec)


def composite_tensor_to_variants(
    value: _typing.Any, type_spec: _tf.TypeSpec | None = None, name: str | None = None
) -> _tf.Tensor:
    """Returns a scalar variant tensor that holds `value` and its spec.

    Args:
        value: a ragged or sparse tensor, indexed slices, an optional, an extension type or another composite.
        type_spec: the spec to record, if not the value's own.
        name: a name for the op.

    Raises:
        TypeError: `value` is not a composite tensor.
        ValueError: `type_spec` does not fit `value`.

    Example:
        >>> encoded = ds.composite.composite_tensor_to_variants(tf.ragged.constant([[1, 2], [3]]))
        >>> encoded.dtype, encoded.shape
        (tf.variant, TensorShape([]))
    """
    if not _specs.is_composite(value):
        raise TypeError(f"Expected `value` to be a CompositeTensor, such as a ragged one, not {type(value).__name__}.")
    if type_spec is None:
        type_spec = _specs.spec_of(value)
    _check_is_spec(type_spec)
    if not type_spec.is_compatible_with(value):
        raise ValueError(
            f"`type_spec` {type_spec} is not compatible with `value`, whose spec is {_specs.spec_of(value)}."
        )
    components = _tf.nest.flatten(value, expand_composites=True)
    if type(type_spec) not in _CHECKED_BY_KERNEL:
        components.append(_tf.constant(_signature(type_spec)))
    return _tf.raw_ops.CompositeTensorVariantFromComponents(
        components=components, metadata=_metadata(type_spec), name=name
    )


def composite_tensor_from_variant(encoded: _tf.Tensor, type_spec: _tf.TypeSpec, name: str | None = None) -> _typing.Any:
    """Returns the value that `composite_tensor_to_variants` encoded.

    Args:
        encoded: a scalar variant tensor.
        type_spec: the value's spec. Its shapes may be more or less exact than those that were recorded.
        name: a name for the op.

    Raises:
        TypeError: `encoded` is not a variant tensor.
        ValueError: `encoded` is not a scalar, or `type_spec` is not the spec of a composite tensor.
        tf.errors.InvalidArgumentError: `encoded` holds a value of another spec. A graph raises it when it runs.

    Example:
        >>> encoded = ds.composite.composite_tensor_to_variants(tf.ragged.constant([[1, 2], [3]]))
        >>> ds.composite.composite_tensor_from_variant(encoded, tf.RaggedTensorSpec([2, None], tf.int32)).to_list()
        [[1, 2], [3]]
    """
    if not isinstance(encoded, _tf.Tensor):
        raise TypeError(f"Expected `encoded` to be a Tensor, not {type(encoded).__name__}.")
    if encoded.dtype != _tf.variant:
        raise TypeError(f"Expected `encoded` to have dtype=variant, not {encoded.dtype.name}.")
    if not encoded.shape.is_compatible_with([]):
        raise ValueError(f"Expected `encoded` to be a scalar, but its shape {encoded.shape} is not compatible with ().")
    _check_is_spec(type_spec)
    if isinstance(type_spec, _tf.TensorSpec):
        raise ValueError(f"`type_spec` must describe a composite tensor, but is {type_spec}.")
    signed = type(type_spec) not in _CHECKED_BY_KERNEL
    dtypes = [spec.dtype for spec in _tf.nest.flatten(type_spec, expand_composites=True)]
    components = _tf.raw_ops.CompositeTensorVariantToComponents(
        encoded=_tf.ensure_shape(encoded, []) if encoded.shape.rank is None else encoded,
        metadata=_metadata(type_spec),
        Tcomponents=[*dtypes, _tf.string] if signed else dtypes,
        name=name,
    )
    checks = [_check_signature(components[-1], type_spec)] if signed else []
    with _tf.control_dependencies(checks):
        return _assemble(type_spec, iter(components))


def _check_is_spec(type_spec: _typing.Any) -> None:
    if not isinstance(type_spec, _tf.TypeSpec):
        raise TypeError(f"Expected `type_spec` to be a tf.TypeSpec, not {type(type_spec).__name__}.")


def _metadata(spec: _tf.TypeSpec) -> bytes:
    """Returns the `metadata` attribute of the two variant ops, which describes the spec."""
    if type(spec) in _CHECKED_BY_KERNEL:
        proto = _specs.encode_structure(spec).type_spec_value
    else:  # TensorFlow's own coder refuses an extension type that has no registered name.
        proto = _protos.TypeSpecProto(
            type_spec_class=_protos.TypeSpecProto.EXTENSION_TYPE_SPEC,
            type_state=_protos.StructuredValue(string_value=_json.dumps(_codec.encode(spec))),
        )
    return _specs.CompositeTensorVariantMetadata(type_spec_proto=proto).SerializeToString(deterministic=True)


def _signature(spec: _tf.TypeSpec) -> str:
    """Returns text that is equal for all compatible specs: their classes, fields, dtypes and static values."""
    return _json.dumps(_essence(_codec.encode(spec)), sort_keys=True)


def _essence(node: _typing.Any) -> _typing.Any:
    """Strips from the JSON of a spec whatever may differ between compatible specs, such as shapes and key order."""
    if isinstance(node, list):
        return [_essence(item) for item in node]
    if not isinstance(node, dict):
        return node
    if node["type"] in ("tensor", "shape"):
        return node.get("dtype", "shape")
    if "keys" in node:
        return sorted(map(_essence, map(list, zip(node["keys"], node["items"], strict=True))), key=repr)
    # A script's module name depends on how it is run. A registered spec's message may hold shapes, and is opaque.
    left_out = ("class", "registered", "value") if node["type"] == "message" else ("class", "registered")
    essence = {key: _essence(item) for key, item in node.items() if key not in left_out}
    return {**essence, "class": node["class"]["name"]} if "class" in node else essence


def _check_signature(found: _tf.Tensor, spec: _tf.TypeSpec) -> _typing.Any:
    """Returns an op that fails unless `found` is the signature of `spec`."""
    message = f"`encoded` does not hold a value of `type_spec` {spec}. It holds:"
    return _tf.debugging.Assert(_tf.equal(found, _signature(spec)), [message, found])


def _assemble(spec: _tf.TypeSpec, tensors: _abc.Iterator[_tf.Tensor]) -> _typing.Any:
    """Builds a value of `spec` from the next tensors, and checks that it has the shapes that `spec` states."""
    if isinstance(spec, _tf.TensorSpec):
        return _tf.ensure_shape(next(tensors), spec.shape)
    parts = [_assemble(part, tensors) for part in _specs.component_specs(spec)]
    checks = [
        _tf.debugging.Assert(
            _tf.reduce_all(_tf.equal(found, _tf.cast(size, found.dtype))),
            [f"`type_spec` {spec} has the size {size} in dimension {axis}, but `encoded` has:", found],
        )
        for axis, size, found in _sizes_held_as_values(spec, parts)
    ]
    if checks:
        with _tf.control_dependencies(checks):
            parts = [_tf.identity(part) for part in parts]
    return _specs.from_components(spec, parts)


def _sizes_held_as_values(spec: _tf.TypeSpec, parts: list[_tf.Tensor]) -> _abc.Iterator[tuple[int, int, _tf.Tensor]]:
    """Yields (axis, size in the spec, actual sizes) for each dimension that no component's shape shows."""
    if isinstance(spec, (_tf.SparseTensorSpec, _tf.RaggedTensorSpec)) and spec.shape.rank is not None:
        for axis, size in enumerate(spec.shape.as_list()):
            if size is not None and isinstance(spec, _tf.SparseTensorSpec):
                yield axis, size, parts[2][axis]
            elif size is not None and 0 < axis <= spec.ragged_rank:
                yield axis, size, parts[axis][1:] - parts[axis][:-1]
