"""Turns a JSON document back into its value. Nothing in the document is trusted."""

import base64
import collections
import json
import reprlib
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from dataset_serialization._errors import CorruptDataError, SerializationError, SizeLimitError
from dataset_serialization._io import file_io
from dataset_serialization._json import assembly, nodes, payloads
from dataset_serialization._json.nodes import Kind
from dataset_serialization._options import Policy
from dataset_serialization._reader import read_dataset
from dataset_serialization._structure import classes, codec, containers

Node = dict[str, Any]

_DENSE = (Kind.TENSOR, Kind.RAW_TENSOR, Kind.STRING_TENSOR)
_KINDS = {kind.value: kind for kind in Kind}


def parse(text: bytes, path: str) -> Any:
    """Parses the text of a document, and refuses an object with a repeated key. `path` is for error messages."""
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise SizeLimitError(f"{path} is nested more than {nodes.MAX_DEPTH} levels deep, which is the limit.") from None
    except ValueError as error:
        raise CorruptDataError(f"{path} is not a JSON document: {error}") from error


def read(document: Any, policy: Policy, files: payloads.SideFiles | None = None, root: str = "document") -> Any:
    """Returns the value of a parsed document. An error names the node that failed, as a path from `root`."""
    reader = _Reader(policy, files)
    try:
        with tf.init_scope():
            return reader.value(document, 0)
    except Exception as error:
        if not isinstance(error, SerializationError) and isinstance(error, (MemoryError, OSError, Warning)):
            raise
        place = nodes.describe_place(root, reader.place)
        raise _error_class(error)(f"Cannot read {place}: {_reason(error)}") from error


def _error_class(error: Exception) -> type[SerializationError]:
    """Chooses the exception class that reports `error` to the caller."""
    if type(error) is SerializationError:
        return nodes.UnavailableError
    if isinstance(error, SerializationError):
        return type(error)
    return SizeLimitError if isinstance(error, RecursionError) else CorruptDataError


def _reason(error: Exception) -> str:
    """Returns the text of an error, shortened if it may quote the document."""
    if isinstance(error, SerializationError):
        return str(error)
    return str(error)[:1000] if type(error) is ValueError else f"{type(error).__name__}: {str(error)[:500]}"


def _without_repeats(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    """Returns the pairs as a dict. A repeated key is a `ValueError`."""
    entries = dict(pairs)
    if len(entries) != len(pairs):
        [(key, _)] = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {reprlib.repr(key)} is repeated")
    return entries


def _kind_of(node: Node) -> Kind:
    """Returns the kind of a node. A version that is too new is an `UnavailableError`."""
    name, version = _field(node, nodes.TYPE, str), node.get(nodes.VERSION)
    known = [kind.version for kind in Kind if kind.type_name == name]
    if not known:
        raise ValueError(f"the {nodes.TYPE} {name[:200]!r} is unknown")
    if type(version) is not int:
        raise ValueError(f"the {nodes.VERSION} of {name!r} must be an integer, not {reprlib.repr(version)}")
    if version > max(known):
        raise nodes.UnavailableError(
            f"{name!r} has version {version}, and the newest known is {max(known)}. Upgrade dataset-serialization."
        )
    if version not in known:
        raise ValueError(f"version {version} of {name!r} is unknown; this package reads {known}")
    return _KINDS[name, version]


def _field(node: Node, key: str, *types: type) -> Any:
    """Returns a field that must be there and, if `types` are given, be of one of them."""
    if key not in node:
        raise ValueError(f"the key {key!r} is missing")
    value = node[key]
    if types and (not isinstance(value, types) or (isinstance(value, bool) and bool not in types)):
        raise ValueError(f"{key!r} must be a {types[0].__name__}, not {reprlib.repr(value)}")
    return value


def _origin(node: Node) -> dict[str, str]:
    """Returns the module and the name of the class that a node was written from."""
    origin = _field(node, "origin", dict)
    return {key: _field(origin, key, str) for key in ("module", "name")}


class _Reader:
    """Decodes one document. `_DECODERS` names the method for each kind of node.

    Most methods take a node and its depth, which is the number of containers around it.
    """

    def __init__(self, policy: Policy, files: payloads.SideFiles | None) -> None:
        self._policy = policy
        self._files = files
        self.place: list[Any] = []  # The path to the current node. After an error, to the one that failed.

    def value(self, node: Any, depth: int) -> Any:
        """Returns the value of any piece of JSON."""
        nodes.check_depth(depth)
        if node is None or isinstance(node, (bool, int, float, str)):
            return node
        if isinstance(node, list):
            return self._items(node, depth)
        if not isinstance(node, dict):
            raise ValueError(f"a {type(node).__name__} is not JSON")
        if nodes.TYPE not in node:
            return self._fields(node, depth)
        return _DECODERS[_kind_of(node)](self, node, depth)

    def _at(self, step: Any, read: Callable[[Any, int], Any], node: Any, depth: int) -> Any:
        """Calls `read` on a child node, with `step` added to the path that an error would name."""
        self.place.append(step)
        value = read(node, depth)
        self.place.pop()
        return value

    def _items(self, items: list[Any], depth: int) -> list[Any]:
        return [self._at(index, self.value, item, depth + 1) for index, item in enumerate(items)]

    def _fields(self, fields: Node, depth: int) -> dict[str, Any]:
        if not all(isinstance(key, str) for key in fields):
            raise ValueError("a key of a JSON object is not a string")
        return {key: self._at(key, self.value, item, depth + 1) for key, item in fields.items()}

    def _data_items(self, node: Node, depth: int) -> list[Any]:
        return self._at("data", self._items, _field(node, "data", list), depth)

    def _data_fields(self, node: Node, depth: int) -> dict[str, Any]:
        return self._at("data", self._fields, _field(node, "data", dict), depth)

    def _part(self, node: Node, key: str, read: Callable[[Any, int], Any]) -> Any:
        """Reads the field `key`, which is a piece of this value and not an item inside it.

        The depth starts again from 0, so `read` must accept only kinds of node that cannot nest without end.
        """
        return self._at(key, read, _field(node, key), 0)

    def _expect(self, node: Any, *kinds: Kind) -> Kind:
        """Returns the kind of the node, which must be one of `kinds`."""
        kind = _kind_of(node) if isinstance(node, dict) and nodes.TYPE in node else None
        if kind is None or kind not in kinds:
            found = repr(kind.type_name) if kind else reprlib.repr(node)
            raise ValueError(f"expected a {kinds[0].type_name!r} node, found {found}")
        return kind

    def _side_file(self, node: Any) -> str | None:
        """Returns the path of the side file that a bytes node names, or None if its payload is inline."""
        self._expect(node, Kind.BYTES)
        if "data" in node or "id" not in node:
            return None
        file_id = _field(node, "id", str)
        if self._files is None:
            raise ValueError(f"the side file {file_id[:100]!r} lies beside the document's file, so use load_json")
        return self._files.locate(file_id)

    def _bytes(self, node: Any, depth: int) -> bytes:
        if path := self._side_file(node):
            return payloads.read(path)
        try:
            return base64.b64decode(_field(node, "data", str), validate=True)
        except ValueError as error:
            raise ValueError(f"the payload is not base64: {error}") from error

    def _safetensors(self, node: Any, depth: int) -> np.ndarray:
        """Reads a bytes node that holds a safetensors file."""
        path = self._side_file(node)
        if path is None:
            return payloads.from_safetensors(self._bytes(node, depth))
        try:
            if file_io.has_scheme(path):
                return payloads.from_safetensors(payloads.read(path))
            return payloads.map_safetensors(path)
        except SerializationError:
            raise
        except ValueError as error:
            raise ValueError(f"in the side file {path}, {error}") from error

    def _numbers(self, node: Any, depth: int) -> np.ndarray:
        """Reads a node of the kind `TENSOR` as an array."""
        self._expect(node, Kind.TENSOR)
        return self._part(node, "data", self._safetensors)

    def _dense(self, node: Any, depth: int) -> tf.Tensor:
        """Reads a dense tensor of any dtype."""
        return _DECODERS[self._expect(node, *_DENSE)](self, node, depth)

    def _tensor(self, node: Node, depth: int) -> tf.Tensor:
        return payloads.to_tensor(self._numbers(node, depth))

    def _raw_tensor(self, node: Node, depth: int) -> tf.Tensor:
        dtype = payloads.numeric_dtype(_field(node, "dtype", str))
        array = payloads.from_buffer(self._part(node, "data", self._bytes), dtype, _field(node, "shape"))
        return payloads.to_tensor(array, dtype)

    def _string_tensor(self, node: Node, depth: int) -> tf.Tensor:
        lengths, joined = self._part(node, "lengths", self._numbers), self._part(node, "data", self._bytes)
        return payloads.to_tensor(payloads.split_strings(lengths, joined), tf.string)

    def _array(self, node: Node, depth: int) -> Any:
        array = np.array(self._part(node, "data", self._safetensors))
        return array.reshape(())[()] if node.get("scalar") is True else array

    def _variable(self, node: Node, depth: int) -> tf.Variable:
        shape = self._part(node, "shape", self._decode) if "shape" in node else None
        if not isinstance(shape, tf.TensorShape | None):
            raise ValueError(f"'shape' must be a shape, not {reprlib.repr(shape)}")
        return tf.Variable(
            self._part(node, "value", self._dense),
            name=_field(node, "name", str).removesuffix(":0"),  # TensorFlow adds it again.
            trainable=_field(node, "trainable", bool),
            shape=shape,
        )

    def _sizes(self, sizes: Any, depth: int) -> list[tf.Tensor]:
        return [self._at(index, self._dense, size, depth) for index, size in enumerate(sizes)]

    def _sparse(self, node: Node, depth: int) -> tf.SparseTensor:
        sizes = self._at("shape", self._sizes, _field(node, "shape", list), depth)
        return assembly.sparse(self._part(node, "indices", self._dense), self._part(node, "values", self._dense), sizes)

    def _ragged(self, node: Node, depth: int) -> tf.RaggedTensor:
        return assembly.ragged(
            self._at("values", self.value, _field(node, "values"), depth + 1),
            self._part(node, "row_splits", self._dense),
            _field(node, "uniform_row_length", int, type(None)),
        )

    def _decode(self, node: Any, depth: int) -> Any:
        """Reads JSON in the format of element specs, which also holds shapes, dtypes and enums."""
        return codec.decode(node)

    def _constant(self, node: Node, depth: int) -> Any:
        return self._part(node, "value", self._decode)

    def _composite(self, node: Node, depth: int) -> Any:
        return assembly.composite(self._part(node, "spec", self._decode), self._data_items(node, depth))

    def _optional(self, node: Node, depth: int) -> tf.experimental.Optional:
        return assembly.optional(self._part(node, "spec", self._decode), self._data_items(node, depth))

    def _dataset(self, node: Node, depth: int) -> tf.data.Dataset:
        return read_dataset(self._part(node, "data", self._bytes), allow=self._policy)

    def _float(self, node: Node, depth: int) -> float:
        return struct.unpack(">d", bytes.fromhex(_field(node, "bits", str)))[0]

    def _text(self, node: Node, depth: int) -> str:
        return self._part(node, "data", self._bytes).decode(errors="surrogatepass")

    def _tuple(self, node: Node, depth: int) -> tuple[Any, ...]:
        return tuple(self._data_items(node, depth))

    def _set(self, node: Node, depth: int) -> set[Any]:
        return set(self._data_items(node, depth))

    def _deque(self, node: Node, depth: int) -> collections.deque[Any]:
        items, limit = self._data_items(node, depth), _field(node, "maxlen", int, type(None))
        if limit is not None and limit < len(items):
            raise ValueError(f"{len(items)} items do not fit a deque whose maxlen is {limit}")
        return collections.deque(items, limit)

    def _pairs(self, entries: list[Any], depth: int) -> list[tuple[Any, Any]]:
        pairs = []
        for index, entry in enumerate(entries):
            self.place.append(index)
            if not isinstance(entry, dict):
                raise ValueError(f"expected an object with a key and a value, found {reprlib.repr(entry)}")
            key = self._at("key", self.value, _field(entry, "key"), depth + 1)
            pairs.append((key, self._at("value", self.value, _field(entry, "value"), depth + 1)))
            self.place.pop()
        return pairs

    def _dict(self, node: Node, depth: int) -> Any:
        entries = _without_repeats(self._at("data", self._pairs, _field(node, "data", list), depth))
        return classes.mapping_like(self._part(node, "empty", self._decode), entries) if "empty" in node else entries

    def _namedtuple(self, node: Node, depth: int) -> Any:
        data = self._data_fields(node, depth)
        if "fields" not in node:  # turbo-broccoli records neither the order nor the module.
            return classes.make_namedtuple(
                {"module": "__main__", "name": _field(node, "class", str)}, [*data], [*data.values()]
            )
        fields = _field(node, "fields", list)
        if sorted(fields) != sorted(data):
            raise ValueError(f"the fields {reprlib.repr(fields)} are not the keys of 'data'")
        return classes.make_namedtuple(_origin(node), fields, [data[field] for field in fields])

    def _attrs(self, node: Node, depth: int) -> Any:
        data = self._data_fields(node, depth)

        def fits(cls: type) -> bool:
            fields = containers.attrs_fields(cls)
            return fields is not None and set(fields) == set(data) and classes.is_plain_record(cls)

        return classes.make_attrs(_loaded_class(node, fits), data.items())

    def _custom(self, node: Node, depth: int) -> Any:
        """Reads an instance of a class that has `__tf_unflatten__`."""
        metadata = self._part(node, "metadata", self._decode)
        cls = _loaded_class(node, lambda cls: classes.is_custom(cls, _field(node, "declared")))
        return cls.__tf_unflatten__(metadata, tuple(self._data_items(node, depth)))


def _loaded_class(node: Node, fits: Callable[[Any], bool]) -> Any:
    """Returns the loaded class that the node names and that `fits` accepts, or raises `UnavailableError`."""
    origin = _origin(node)
    cls = classes.find(origin, object, fits)
    if cls is None:
        raise nodes.UnavailableError(
            f"No class {origin['name']!r} with these fields is loaded. Import the module {origin['module']!r} first."
        )
    return cls


_DECODERS: dict[Kind, Callable[[_Reader, Node, int], Any]] = {
    Kind.ARRAY: _Reader._array,
    Kind.ATTRS: _Reader._attrs,
    Kind.BYTES: _Reader._bytes,
    Kind.COMPOSITE: _Reader._composite,
    Kind.CONSTANT: _Reader._constant,
    Kind.CUSTOM: _Reader._custom,
    Kind.DATASET: _Reader._dataset,
    Kind.DEQUE: _Reader._deque,
    Kind.DICT: _Reader._dict,
    Kind.FLOAT: _Reader._float,
    Kind.NAMEDTUPLE: _Reader._namedtuple,
    Kind.OPTIONAL: _Reader._optional,
    Kind.RAGGED: _Reader._ragged,
    Kind.RAW_TENSOR: _Reader._raw_tensor,
    Kind.SET: _Reader._set,
    Kind.SPARSE: _Reader._sparse,
    Kind.STRING_TENSOR: _Reader._string_tensor,
    Kind.TENSOR: _Reader._tensor,
    Kind.TEXT: _Reader._text,
    Kind.TUPLE: _Reader._tuple,
    Kind.VARIABLE: _Reader._variable,
}
