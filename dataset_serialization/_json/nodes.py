"""Defines what the writer and the reader share: the kinds of node, the limits and the errors.

A node is a JSON object with a `__type__` and a `__version__`. It stands for a value that plain JSON cannot hold.
"""

import enum
from collections.abc import Sequence
from typing import Any

from dataset_serialization._errors import SerializationError, SizeLimitError

TYPE = "__type__"
VERSION = "__version__"
MAX_DEPTH = 100
MAX_RANK = 32  # The most dimensions that an array of NumPy 1 can have.
MAX_DIGITS = 4300  # Python's JSON parser refuses an integer with more digits.


class Kind(enum.Enum):
    """A kind of node, as its `__type__` and `__version__`. A new version is a new member, and the old one stays."""

    # The kinds that turbo-broccoli defines.
    BYTES = "bytes", 3
    DEQUE = "collections.deque", 2
    NAMEDTUPLE = "collections.namedtuple", 2
    SET = "collections.set", 2
    TUPLE = "collections.tuple", 1
    DICT = "dict", 1
    ARRAY = "numpy.ndarray", 5
    SPARSE = "tensorflow.sparse_tensor", 2
    TENSOR = "tensorflow.tensor", 4
    VARIABLE = "tensorflow.variable", 3
    # The kinds that this package adds.
    ATTRS = "dataset_serialization.attrs", 1
    COMPOSITE = "dataset_serialization.composite", 1
    CONSTANT = "dataset_serialization.constant", 1
    CUSTOM = "dataset_serialization.custom", 1
    DATASET = "dataset_serialization.dataset", 1
    FLOAT = "dataset_serialization.float", 1
    OPTIONAL = "dataset_serialization.optional", 1
    RAGGED = "dataset_serialization.ragged_tensor", 1
    RAW_TENSOR = "dataset_serialization.raw_tensor", 1
    STRING_TENSOR = "dataset_serialization.string_tensor", 1
    TEXT = "dataset_serialization.text", 1

    def __init__(self, type_name: str, version: int) -> None:
        self.type_name = type_name
        self.version = version

    def node(self, **fields: Any) -> dict[str, Any]:
        """Returns a node of this kind with the given fields."""
        return {TYPE: self.type_name, VERSION: self.version, **fields}


class UnsupportedValueError(SerializationError, TypeError):
    """The writer was given something that could not be read back."""


class InvalidValueError(SerializationError, ValueError):
    """The writer was given a value whose parts do not fit together."""


class UnavailableError(SerializationError, ValueError):
    """The document may be valid, but needs a newer package or a class that is not loaded."""


def check_depth(depth: int) -> None:
    """Raises `SizeLimitError` if a value inside `depth` containers is nested too deeply."""
    if depth > MAX_DEPTH:
        raise SizeLimitError(f"The nesting is more than {MAX_DEPTH} levels deep, which is the limit.")


def describe_place(root: str, steps: Sequence[Any]) -> str:
    """Returns a path such as `value['a'][0]` for an error message. A long path loses its middle."""
    parts = [f"[{repr(step)[:100]}]" for step in steps]
    return root + "".join(parts if len(parts) <= 24 else [*parts[:12], "...", *parts[-12:]])
