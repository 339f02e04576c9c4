"""Converts plain data and NumPy arrays to and from JSON, for a dataset's attributes and the user's metadata."""

import base64
import collections
import io
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from dataset_serialization._errors import parsing
from dataset_serialization._structure import plain_codec

ATTRIBUTES, METADATA = "attributes.json", "metadata.json"
MAX_BYTES = 2**31
_SETS_AND_TUPLES = {"tuple": tuple, "set": set, "frozenset": frozenset}
_PAIRS = {"pairs": dict, "ordered_dict": collections.OrderedDict}
_KINDS: dict[Any, str] = {
    **{cls: kind for kind, (cls, _, _) in plain_codec.SCALARS.items()},
    **{cls: kind for kind, cls in (_SETS_AND_TUPLES | _PAIRS).items()},
}
_AS_THEY_ARE = frozenset({type(None), bool, int, str})
_NEEDING_NO_CHECK = _AS_THEY_ARE - {int}
_MAX_INT_BITS = 14_000  # Python refuses to parse a number of more than 4,300 digits.
_MAX_HEADER_BYTES = 2**22  # Of a `.npy` file. It lists the fields of a structured array, so over 100,000 fit.


def node_of(value: Any, place: str, depth: int = 0) -> Any:
    """Returns a value as a node, which is what `json.dumps` takes. docs/formats/blob.md describes the nodes.

    Raises:
        TypeError: the value would not come back as it is. The message calls it `place`.
    """
    cls, kind = type(value), _KINDS.get(type(value))
    if (cls is int or kind == "fraction") and max(map(int.bit_length, value.as_integer_ratio())) > _MAX_INT_BITS:
        raise TypeError(f"{place} is a number of more than {_MAX_INT_BITS} bits")
    if cls in _AS_THEY_ARE or (cls is float and math.isfinite(value)):
        return value
    if depth > plain_codec.MAX_DEPTH:
        raise TypeError(f"{place[:100]} holds itself, or is nested more than {plain_codec.MAX_DEPTH} levels deep")

    def each(items: Any) -> list[Any]:
        types = set(map(type, items))
        if types <= _NEEDING_NO_CHECK or (types == {int} and max(map(int.bit_length, items)) <= _MAX_INT_BITS):
            return list(items)
        return [node_of(item, f"{place}[{index}]", depth + 1) for index, item in enumerate(items)]

    if cls is list:
        return each(value)
    if kind in _SETS_AND_TUPLES:
        return {kind: each(value) if cls is tuple else sorted(each(value), key=repr)}
    if kind in _PAIRS:
        items = [node_of(item, f"{place}[{key!r}]", depth + 1) for key, item in value.items()]
        if cls is dict and all(type(key) is str for key in value):
            return {"dict": dict(zip(value, items, strict=True))}
        return {kind: [each(value), items]}
    if kind in plain_codec.SCALARS:
        return {kind: plain_codec.SCALARS[kind][1](value)}
    if cls is np.ndarray and value.dtype == object:
        return {"objects": [list(value.shape), each(value.ravel().tolist())]}
    if (cls is np.ndarray or isinstance(value, np.generic)) and _is_numpys_own(value.dtype):
        return {"array" if cls is np.ndarray else "scalar": base64.b64encode(_npy_of(value, place)).decode()}
    described = f"an array of {value.dtype}" if cls is np.ndarray else f"a {cls.__name__}"
    raise TypeError(f"{place} is {described}, which is neither plain data nor an array of one of NumPy's own types")


def _is_numpys_own(dtype: np.dtype) -> bool:
    """Whether a `.npy` file can name the type, and that of each of its fields."""
    if dtype.hasobject or dtype.isbuiltin == 2 or dtype.metadata is not None:
        return False
    return all(_is_numpys_own(dtype[name].base) for name in dtype.names or ())


def _npy_of(value: Any, place: str) -> bytes:
    """Returns an array or a scalar as a `.npy` file. A structured one is read back, since not every layout survives."""
    file, is_structured = io.BytesIO(), value.dtype.names is not None
    try:
        # Version 3 has room for any header, in any script. NumPy warns if it has to choose that one itself.
        np.lib.format.write_array(file, np.asarray(value), (3, 0) if is_structured else None, allow_pickle=False)
        if is_structured and _array_in(file.getvalue()).dtype != value.dtype:
            raise ValueError("its fields would come back changed")
    except ValueError as error:
        raise TypeError(f"{place} is an array that a .npy file cannot hold ({str(error)[:100]})") from error
    return file.getvalue()


def _array_in(npy: bytes) -> np.ndarray:
    """Returns the array in the bytes of a `.npy` file."""
    return np.lib.format.read_array(io.BytesIO(npy), allow_pickle=False, max_header_size=_MAX_HEADER_BYTES)


def to_bytes(nodes: dict[str, Any]) -> bytes:
    """Returns the JSON of named nodes, or no bytes if there are none."""
    return json.dumps(nodes, separators=(",", ":")).encode() if nodes else b""


def encode_metadata(metadata: Mapping[str, Any] | None) -> bytes:
    """Returns the JSON of the user's `metadata`, or no bytes if there is none."""
    if metadata is None:
        return b""
    if not isinstance(metadata, Mapping) or not all(isinstance(key, str) for key in metadata):
        raise TypeError(f"metadata must be a dict whose keys are strings, not {metadata!r:.100}.")
    return to_bytes({key: node_of(_as_json_sees(value), f"metadata[{key!r}]") for key, value in metadata.items()})


def _as_json_sees(value: Any, depth: int = 0) -> Any:
    """Returns a value with each subclass replaced as JSON does: a `Counter` by a dict, an `IntEnum` by an int."""
    if isinstance(value, np.generic) or type(value) in _AS_THEY_ARE or depth > plain_codec.MAX_DEPTH:
        return value
    if isinstance(value, Mapping):
        return {key: _as_json_sees(item, depth + 1) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(_as_json_sees(item, depth + 1) for item in value)
    return json.loads(json.dumps(value)) if isinstance(value, (int, float, str)) else value


def decode(data: bytes | memoryview, what: str) -> dict[str, Any]:
    """Returns the values that `to_bytes` stored, by name. An error calls the data `what`."""
    with parsing(what):
        return {name: _value(node) for name, node in json.loads(bytes(data)).items()} if len(data) else {}


def _value(node: Any) -> Any:
    """Returns the value that a node stands for."""
    if isinstance(node, list):
        return node if _AS_THEY_ARE.issuperset(map(type, node)) else list(map(_value, node))
    if not isinstance(node, dict):
        return node
    [(kind, held)] = node.items()
    if kind == "dict":
        return {key: _value(item) for key, item in held.items()}
    if kind in _SETS_AND_TUPLES:
        return _SETS_AND_TUPLES[kind](_value(held))
    if kind in _PAIRS:
        return _PAIRS[kind](zip(*_value(held), strict=True))
    if kind in plain_codec.SCALARS:
        return plain_codec.SCALARS[kind][2](str(held))
    if kind == "objects":
        return np.fromiter(_value(held[1]), object, len(held[1])).reshape(held[0])
    try:
        array = _array_in(base64.b64decode(held))
    except MemoryError as error:
        raise ValueError("an array declares more values than it holds") from error
    return {"array": array, "scalar": array[()]}[kind]


def for_display(value: Any) -> Any:
    """Returns the nearest value that JSON holds."""
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): for_display(item) for key, item in value.items()}
    if isinstance(value, (list, tuple, set, frozenset)):
        return list(map(for_display, value))
    is_held = type(value) in _AS_THEY_ARE or (type(value) is float and math.isfinite(value))
    return value if is_held else str(value)
