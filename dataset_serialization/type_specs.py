"""Keeps a registry of classes whose values convert to and from a protobuf message.

TensorFlow's own specs, shapes and dtypes need no registration. A `tf.TypeSpec` that is registered here
travels in a blob as its message.
"""

import abc as _abc
import typing as _typing

from google.protobuf import message as _message

from dataset_serialization._tensorflow import protos as _protos
from dataset_serialization._tensorflow import specs as _specs

__all__ = ["Serializable", "deserialize", "register_serializable", "serialize"]

_Class = _typing.TypeVar("_Class", bound=type)
_registered: dict[str, _typing.Any] = {}


class Serializable(_abc.ABC):
    """A type whose values convert to and from one type of protobuf message."""

    @classmethod
    @_abc.abstractmethod
    def experimental_type_proto(cls) -> type[_message.Message]:
        """Returns the message class, which no other registered class may use."""

    @classmethod
    @_abc.abstractmethod
    def experimental_from_proto(cls, proto: _message.Message) -> "Serializable":
        """Returns the value that `proto` describes."""

    @_abc.abstractmethod
    def experimental_as_proto(self) -> _message.Message:
        """Returns a message that describes this value."""


Serializable.register(_specs.TensorFlowSerializable)


def register_serializable(cls: _Class) -> _Class:
    """Makes `deserialize` build `cls` from its message type. Returns `cls`, so it works as a decorator.

    Raises:
        ValueError: `cls` is not `Serializable`, or another class has the same message type.

    Example:
        >>> from google.protobuf.wrappers_pb2 import StringValue
        >>> @ds.type_specs.register_serializable
        ... class Unit(str, ds.type_specs.Serializable):
        ...     @classmethod
        ...     def experimental_type_proto(cls):
        ...         return StringValue
        ...     @classmethod
        ...     def experimental_from_proto(cls, proto):
        ...         return cls(proto.value)
        ...     def experimental_as_proto(self):
        ...         return StringValue(value=self)
        >>> ds.type_specs.deserialize(ds.type_specs.serialize(Unit("metre")))
        'metre'
    """
    if not isinstance(cls, type):
        raise TypeError(f"register_serializable takes a class, not {cls!r}.")
    if not issubclass(cls, Serializable):
        raise ValueError(f"{cls.__name__} cannot be registered: it is not a subclass of Serializable.")
    name = _message_name(cls)
    owner = _class_for(name)
    if owner not in (None, cls):
        raise ValueError(f"{cls.__name__} cannot use the message type {name}: {owner.__name__} already does.")
    _registered[name] = cls
    return cls


def serialize(value: Serializable) -> _message.Message:
    """Returns a message whose `representation` field is an `Any` that holds the value's own message.

    Raises:
        ValueError: `value` is not `Serializable`, or returns a message of another type than it declares.

    Example:
        >>> ds.type_specs.serialize(tf.TensorShape([2, 3])).representation.TypeName()
        'tensorflow.TensorShapeProto'
    """
    name = type(value).__name__
    if not isinstance(value, Serializable):
        raise ValueError(f"Cannot serialize {value!r}: {name} is not Serializable.")
    proto, expected = value.experimental_as_proto(), value.experimental_type_proto()
    if not isinstance(proto, expected):
        raise ValueError(
            f"{name}.experimental_as_proto() returned a {type(proto).__name__}, "
            f"but its experimental_type_proto() is {expected.__name__}."
        )
    packed = _protos.SerializedTraceType()
    packed.representation.Pack(proto, deterministic=True)
    return packed


def deserialize(proto: _message.Message) -> Serializable:
    """Returns the value that `serialize` turned into a message.

    Raises:
        ValueError: no class is registered for the message's type, or the message is damaged.

    Example:
        >>> ds.type_specs.deserialize(ds.type_specs.serialize(tf.TensorShape([2, 3])))
        TensorShape([2, 3])
    """
    if not isinstance(proto, _protos.SerializedTraceType):
        raise TypeError(f"deserialize takes the message that serialize returns, not {type(proto).__name__}.")
    cls = _class_for(proto.representation.TypeName())
    if cls is None:
        raise ValueError(
            f"No class is registered for the message type {proto.representation.type_url!r}. "
            "Import the module that calls register_serializable for it."
        )
    try:
        return cls.experimental_from_proto(cls.experimental_type_proto().FromString(proto.representation.value))
    except _message.DecodeError as error:
        raise ValueError(f"The {proto.representation.TypeName()} message is damaged.") from error


def _message_name(cls: _typing.Any) -> str:
    return cls.experimental_type_proto().DESCRIPTOR.full_name


def _class_for(message_name: str) -> _typing.Any:
    """Returns the class, registered or TensorFlow's own, that uses this message type, or None."""
    built_in = (cls for cls in _specs.serializable_classes() if _message_name(cls) == message_name)
    return _registered.get(message_name) or next(built_in, None)


def _is_registered(cls: type) -> bool:
    return cls in _registered.values()
