"""Moves the elements of a dataset into other containers, such as from tuples into dicts.

It first makes a plan, which lists for each leaf of the new spec the leaf of the old spec that it comes from. Leaves are
numbered in flat order, the order in which tf.data flattens an element.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from dataset_serialization._structure import containers
from dataset_serialization._tensorflow import datasets, specs


@dataclasses.dataclass
class _Leaf:
    """Where one leaf of the new spec comes from."""

    position: int  # Among the old spec's leaves.
    inner: "list[_Leaf] | None" = None  # Set for a nested dataset whose own leaves move.


def coerce_dataset_elements(dataset: tf.data.Dataset, element_spec: Any) -> tf.data.Dataset:
    """Returns `dataset` with its elements in the containers of `element_spec`.

    Fields match by name where both sides have names, and otherwise by position. No stage is added unless the
    leaves change their flat order; then one `map` is.

    Args:
        dataset: any dataset.
        element_spec: a nest of `tf.TypeSpec`, or a TFF or federated-language type. Its shapes may be less
            specific than the dataset's.

    Raises:
        ValueError: the spec does not fit. The message names the field.

    Example:
        >>> pairs = tf.data.Dataset.from_tensors((1, "one"))
        >>> spec = {"number": tf.TensorSpec([], tf.int32), "word": tf.TensorSpec([], tf.string)}
        >>> ds.coerce_dataset_elements(pairs, spec).get_single_element()["word"].numpy()
        b'one'
    """
    datasets.check_is_dataset(dataset)
    target = as_element_spec(element_spec, dataset.element_spec)
    return _rearrange(dataset, target, _plan(dataset.element_spec, target, "element"))


def check_fits(spec: Any, target: Any) -> None:
    """Raises `ValueError` if elements of `spec` cannot be coerced to `target`."""
    _plan(spec, target, "element")


def leaf_order(spec: Any, target: Any) -> list[int]:
    """Returns, for each leaf of `target`, its position among the leaves of `spec`.

    Raises `ValueError` if the specs do not fit, or if leaves inside a nested dataset or an `Optional` would move.
    """
    plan = _plan(spec, target, "element")
    if any(leaf.inner for leaf in plan):
        raise ValueError("The spec does not fit: the fields inside a dataset or an Optional are in another order.")
    return [leaf.position for leaf in plan]


def as_element_spec(element_spec: Any, current: Any) -> Any:
    """Returns the caller's `element_spec` as the nest of specs that is to replace `current`."""
    # A sequence type may describe the whole dataset, or one element of a dataset of datasets. The depths tell which.
    if is_sequence_type(element_spec):
        spec = spec_of_federated_type(element_spec)
        return spec.element_spec if _dataset_depth(spec) > _dataset_depth(current) else spec
    return _normalize(element_spec)


def _dataset_depth(spec: Any) -> int:
    """Counts the `DatasetSpec`s that are nested directly in one another."""
    return 1 + _dataset_depth(spec.element_spec) if isinstance(spec, tf.data.DatasetSpec) else 0


def _normalize(spec: Any) -> Any:
    """Turns a spec as a user may write it, with lists, None or federated types, into a nest of `tf.TypeSpec`."""
    if spec is None:
        return specs.NoneTensorSpec()
    if isinstance(spec, tf.TypeSpec):
        return spec
    if is_federated_type(spec):
        return spec_of_federated_type(spec)
    if isinstance(spec, list):
        return tuple(map(_normalize, spec))
    if not specs.is_nested(spec):
        raise TypeError(f"element_spec must be a nest of tf.TypeSpec or a federated type, but holds {spec!r}.")
    return specs.pack_sequence_as(spec, [_normalize(leaf) for leaf in specs.flatten(spec)])


def _plan(source: Any, target: Any, place: str) -> list[_Leaf]:
    """Returns where each leaf of `target` comes from in `source`. `place` names the spec in an error message."""
    return list(_match(source, target, 0, place))


def _match(source: Any, target: Any, first: int, place: str) -> Iterator[_Leaf]:
    """Yields the plan for one part of the specs, whose leaves in the source are numbered from `first`."""
    if isinstance(source, tf.TypeSpec) and isinstance(target, tf.TypeSpec):
        yield _Leaf(first, _match_leaf(source, target, place))
        return
    if isinstance(source, tf.TypeSpec) or isinstance(target, tf.TypeSpec):
        raise _misfit(place, source, target)
    (source_names, sources), (target_names, targets) = containers.children(source), containers.children(target)
    starts = list(itertools.accumulate((len(specs.flatten(child)) for child in sources), initial=first))
    if source_names and target_names:
        positions = {name: index for index, name in enumerate(source_names)}
        if missing := [name for name in target_names if name not in positions]:
            raise ValueError(f"The spec does not fit: {place} has no field {missing[0]!r}, only {source_names}.")
        if extra := positions.keys() - set(target_names):
            raise ValueError(f"The spec does not fit: it lacks the fields {sorted(extra)} of {place}.")
        picks = [positions[name] for name in target_names]
    elif len(sources) != len(targets):
        raise _misfit(place, f"{len(sources)} fields {source_names or ''}", f"{len(targets)} {target_names or ''}")
    else:
        pairs = zip(_declared_order(target, len(targets)), _declared_order(source, len(sources)), strict=True)
        picks = [pick for _, pick in sorted(pairs)]
    for index, pick in enumerate(picks):
        label = target_names[index] if target_names else source_names[pick] if source_names else index
        yield from _match(sources[pick], targets[index], starts[pick], f"{place}[{label!r}]")


def _declared_order(container: Any, size: int) -> list[int]:
    """Returns the flat position of each child, in the order that the user sees.

    The two differ only for an `OrderedDict`, whose keys TensorFlow sorts.
    """
    if isinstance(container, Mapping) and isinstance(container, collections.OrderedDict):
        positions = {key: index for index, key in enumerate(sorted(container))}
        return [positions[key] for key in container]
    return list(range(size))


def _match_leaf(source: tf.TypeSpec, target: tf.TypeSpec, place: str) -> list[_Leaf] | None:
    """Checks that one leaf fits another. Returns the plan for the leaves inside it, or None if none of them moves."""
    if type(source) is type(target) and isinstance(source, (tf.data.DatasetSpec, tf.OptionalSpec)):
        (source_inner, *source_shape), (target_inner, *target_shape) = specs.state_of(source), specs.state_of(target)
        inner = _plan(source_inner, target_inner, place)
        if all(old.is_subtype_of(new) for old, new in zip(source_shape, target_shape, strict=True)):
            if _keeps_order(inner):
                return None
            if all(shape.rank == 0 for shape in source_shape):
                return inner
    elif isinstance(source, tf.TensorSpec) and isinstance(target, tf.TensorSpec):
        if source.dtype == target.dtype and source.shape.is_subtype_of(target.shape):
            return None
    elif source.is_subtype_of(target):
        return None
    raise _misfit(place, source, target)


def _misfit(place: str, source: Any, target: Any) -> ValueError:
    """Returns the error for two specs that differ at `place`."""
    return ValueError(f"The spec does not fit at {place}: the dataset has {source}, and the spec has {target}.")


def _keeps_order(plan: list[_Leaf]) -> bool:
    return all(leaf.position == index and leaf.inner is None for index, leaf in enumerate(plan))


def _rearrange(dataset: tf.data.Dataset, target: Any, plan: list[_Leaf]) -> tf.data.Dataset:
    """Applies a plan to a dataset. It adds a `map` only if a leaf moves."""
    if not _keeps_order(plan):
        leaves = datasets.with_spec(dataset, tuple(specs.flatten(dataset.element_spec)))
        with datasets.without_debug_mode():
            dataset = leaves.map(tf.autograph.experimental.do_not_convert(lambda *old: _move(old, target, plan)))
    return datasets.with_spec(dataset, target)


def _move(old: Any, target: Any, plan: list[_Leaf]) -> tuple[Any, ...]:
    """Returns the flat leaves of one element in the target's order."""
    targets = specs.flatten(target)
    return tuple(_move_leaf(old[leaf.position], spec, leaf.inner) for leaf, spec in zip(plan, targets, strict=True))


def _move_leaf(value: Any, target: tf.TypeSpec, inner: list[_Leaf] | None) -> Any:
    """Applies the plan `inner`, if there is one, inside a nested dataset or an `Optional`."""
    if inner is None:
        return value
    if isinstance(target, tf.data.DatasetSpec):
        return _rearrange(value, target.element_spec, inner)
    (held,) = specs.state_of(target)
    present = tf.experimental.Optional.from_value
    empty = tf.experimental.Optional.empty(held)
    [variant] = tf.cond(
        value.has_value(),
        lambda: tf.nest.flatten(present(_move(specs.flatten(value.get_value()), held, inner)), expand_composites=True),
        lambda: tf.nest.flatten(empty, expand_composites=True),
    )
    return specs.from_tensor_list(target, [variant])


def is_federated_type(value: Any) -> bool:
    packages = ("federated_language", "tensorflow_federated")
    return any(cls.__name__ == "Type" and cls.__module__.startswith(packages) for cls in type(value).__mro__)


def is_sequence_type(value: Any) -> bool:
    return is_federated_type(value) and type(value).__name__ == "SequenceType"


def spec_of_federated_type(federated_type: Any) -> Any:
    """Returns the spec of a value of that type. Named fields with no Python container give an `OrderedDict`."""
    kind = type(federated_type).__name__
    if kind == "TensorType":
        dtype = np.dtype(federated_type.dtype)
        return tf.TensorSpec(federated_type.shape, tf.string if dtype.kind in "SUO" else dtype)
    if kind == "SequenceType":
        return tf.data.DatasetSpec(spec_of_federated_type(federated_type.element))
    if kind not in ("StructType", "StructWithPythonType"):
        raise TypeError(f"The elements of a dataset cannot have the type {federated_type}.")
    # TFF 0.87 has no items(), and its dir() lists the names in their order only through this method.
    if hasattr(type(federated_type), "items"):
        names = [name for name, _ in federated_type.items() if name is not None]
    else:
        names = list(federated_type.__dir__())
    values = [spec_of_federated_type(child) for child in federated_type.children()]
    if names and len(names) != len(values):
        raise ValueError(f"The type {federated_type} mixes named and unnamed fields, which no container holds.")
    return _pack_struct(federated_type.python_container, names, values)


def _pack_struct(container: Any, names: list[str], values: list[Any]) -> Any:
    """Puts the specs of a struct's fields into its Python container, which may be a sparse or ragged tensor."""
    fields = dict(zip(names, values, strict=False))
    if container is tf.SparseTensor:
        return tf.SparseTensorSpec([None] * fields["dense_shape"].shape[0], fields["values"].dtype)
    if container is tf.RaggedTensor:
        flat, splits = fields["flat_values"], fields["nested_row_splits"]
        shape = tf.TensorShape([None] * (len(splits) + 1)).concatenate(flat.shape[1:])
        return tf.RaggedTensorSpec(shape, flat.dtype, len(splits), splits[0].dtype)
    if container in (None, tuple, list):
        return collections.OrderedDict(fields) if names else tuple(values)
    if issubclass(container, Mapping):
        return container(fields)
    if hasattr(container, "_fields") or containers.declared_fields(container) is not None:
        return container(**fields) if names else container(*values)
    raise TypeError(f"tf.data does not take a {container.__qualname__} as a container.")
