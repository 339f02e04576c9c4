"""Converts the types of TFF and federated-language to element specs, without importing either library."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from dataset_serialization._structure import containers


def is_federated_type(value: Any) -> bool:
    packages = ("federated_language", "tensorflow_federated")
    return any(cls.__name__ == "Type" and cls.__module__.startswith(packages) for cls in type(value).__mro__)


def is_sequence_type(value: Any) -> bool:
    return is_federated_type(value) and type(value).__name__ == "SequenceType"


def to_spec(federated_type: Any) -> Any:
    """Returns the spec of a value of that type. Named fields with no Python container give an `OrderedDict`."""
    kind = type(federated_type).__name__
    if kind == "TensorType":
        dtype = np.dtype(federated_type.dtype)
        return tf.TensorSpec(federated_type.shape, tf.string if dtype.kind in "SUO" else dtype)
    if kind == "SequenceType":
        return tf.data.DatasetSpec(to_spec(federated_type.element))
    if kind not in ("StructType", "StructWithPythonType"):
        raise TypeError(f"The elements of a dataset cannot have the type {federated_type}.")
    # TFF 0.87 has no items(), and its dir() lists the names in their order only through this method.
    if hasattr(type(federated_type), "items"):
        names = [name for name, _ in federated_type.items() if name is not None]
    else:
        names = list(federated_type.__dir__())
    values = [to_spec(child) for child in federated_type.children()]
    if names and len(names) != len(values):
        raise ValueError(f"The type {federated_type} mixes named and unnamed fields, which no container holds.")
    return _pack(federated_type.python_container, names, values)


def _pack(container: Any, names: list[str], values: list[Any]) -> Any:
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
