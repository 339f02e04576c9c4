"""Imports TFF or federated-language when a call needs one, and says how to install it if it is missing."""

import dataclasses
import importlib
from collections.abc import Callable
from typing import Any

_INSTALL_TYPES = 'pip install ".[federated]"'
# TFF pins a jaxlib that can no longer be installed, and only uv can override a pin.
_INSTALL_TFF = 'uv pip install ".[tff]" --override tff-overrides.txt'


@dataclasses.dataclass(frozen=True)
class TypeSystem:
    """The federated types and their serialization, which federated-language and TFF 0.87 name differently."""

    types: Any  # The module with TensorType, StructType and SequenceType.
    to_bytes: Callable[[Any], bytes]
    from_bytes: Callable[[bytes], Any]


def type_system() -> TypeSystem:
    """Returns the types of federated-language, or else those of TFF. The two cannot be installed together."""
    if language := _import("federated_language"):
        message = importlib.import_module("federated_language.proto.computation_pb2").Type
        return TypeSystem(
            language,
            lambda value: value.to_proto().SerializeToString(),
            lambda data: language.Type.from_proto(message.FromString(data)),
        )
    if tff := _import("tensorflow_federated"):
        message = importlib.import_module("tensorflow_federated.proto.v0.computation_pb2").Type
        return TypeSystem(
            tff.types,
            lambda value: tff.types.serialize_type(value).SerializeToString(),
            lambda data: tff.types.deserialize_type(message.FromString(data)),
        )
    raise ModuleNotFoundError(
        f"Sequence values need federated-language. In a clone of dataset-serialization, run: {_INSTALL_TYPES}",
        name="federated_language",
    )


def tensorflow_federated() -> Any:
    """Imports and returns TFF."""
    if tff := _import("tensorflow_federated"):
        return tff
    raise ModuleNotFoundError(
        "ClientData needs tensorflow-federated 0.87, in an environment with Python 3.10 or 3.11 and without "
        f"federated-language. In a clone of dataset-serialization, run: {_INSTALL_TFF}",
        name="tensorflow_federated",
    )


def _import(name: str) -> Any:
    """Imports a module, or returns None if it is not installed."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:  # It is installed, but broken.
            raise
        return None
