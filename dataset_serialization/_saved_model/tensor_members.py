"""Writes large tensors as members of the zip, beside the graph, and reads them back."""

import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dataset_serialization._container import manifest, zip_writer
from dataset_serialization._container import tensors as stored_tensors
from dataset_serialization._container.manifest import PROTO, RAW, STRINGS, TensorEntry
from dataset_serialization._container.tensors import member_name
from dataset_serialization._container.zip_reader import Archive
from dataset_serialization._errors import SerializationError, parsing
from dataset_serialization._graph.ir import arrays, graph_defs, ops
from dataset_serialization._graph.ir.pipeline import Node, constant, make
from dataset_serialization._io import memory
from dataset_serialization._rows import spooling, strings
from dataset_serialization._rows.strings import Strings
from dataset_serialization._tensorflow import protos, runtime, tensors

ASSETS = "assets"
_INLINE_BYTES = 2**14  # Below this, a member costs more time than a constant in the graph.
_INLINE_BUDGET = 2**26
_JOINED_BYTES = 2**25
_LONGEST_STRING = graph_defs.MAX_MESSAGE_BYTES - _JOINED_BYTES
_VARIANTS_IN_PART = 1024


def choose(nodes: Sequence[Node], required: Collection[Node] = ()) -> list[Node]:
    """Returns the constants that are to be members: those `required`, and the large ones."""
    chosen, budget = [], float(_INLINE_BUDGET)
    for node in nodes:
        if node.op != "Const":
            continue
        if node.value is None:
            if node.definition.ByteSize() <= _INLINE_BYTES and node.dtype != ops.VARIANT and node not in required:
                continue
            node.value = node.tensor()
        if node in required or (size := tensors.byte_size(node.value)) > _INLINE_BYTES or (size > 256 and budget < 0):
            chosen.append(node)
        else:
            budget -= size
    return chosen


class Encoded:
    """One tensor as members. A part that needs a copy is made only when its turn comes.

    Attributes:
        sizes: of the parts, as far as they are known.
    """

    def __init__(self, value: tf.Tensor | tensors.Deferred, is_offsets: bool) -> None:
        self._parts: list[Callable[[], Any]] = []
        self.sizes: list[int] = []
        steps = longest = None
        if value.dtype in tensors.RAW_DTYPES:
            encoding, array = RAW, arrays.to_array(value)
            steps = self._add_array(array, is_offsets and len(array.shape) == 1)
        elif value.dtype == tf.string:
            encoding, (steps, longest) = STRINGS, self._add_strings(value)
        else:
            flat = tf.reshape(value, [-1])
            encoding, self._parts = PROTO, _variant_parts(flat) if value.dtype == tf.variant else [_whole(flat)]
        self.entry = TensorEntry(value.dtype.name, tuple(value.shape), encoding, len(self._parts), steps, longest)

    def _add_array(self, array: Any, is_offsets: bool) -> str | None:
        """Adds an array as a part. Returns the dtype of its steps if it is offsets that are stored as such."""
        array, steps = stored_tensors.narrowed(array) if is_offsets and len(array) else (array, None)
        self._parts.append(functools.partial(strings.bytes_of, array))
        self.sizes.append(array.nbytes)
        return steps

    def _add_strings(self, value: tf.Tensor | tensors.Deferred) -> tuple[str | None, int]:
        """Adds the offsets and the bytes of strings. Returns the offsets' steps, and the longest length."""
        if isinstance(value, tensors.Deferred):
            held = value.array.trimmed()
            offsets, data = held.offsets, functools.partial(strings.bytes_of, held.data)
        else:
            offsets = strings.offsets_of(tensors.string_sizes(value))
            data = functools.partial(_joined, value, offsets)  # type: ignore[arg-type,assignment]
        longest = stored_tensors.longest_of(offsets)
        if longest > _LONGEST_STRING:
            raise graph_defs.too_large_for_protobuf("One string")
        steps = self._add_array(offsets, is_offsets=True)
        self._parts.append(data)
        self.sizes.append(int(offsets[-1]))
        return steps, longest

    def member(self, index: int, part: int) -> zip_writer.Member:
        """Returns one part as a member. `index` is the number of this tensor."""
        data = self._parts[part]()
        return stored_tensors.member(index, part, data, self.sizes[part] if self.sizes else len(data))


def in_order(encoded: Sequence[Encoded]) -> tuple[Iterator[zip_writer.Member], Iterator[zip_writer.Member]]:
    """Returns the member that starts the zip, if one is large enough to have been spooled, and the others."""
    places = [(index, part) for index, tensor in enumerate(encoded) for part in range(tensor.entry.parts)]
    sizes = {(index, part): size for index, tensor in enumerate(encoded) for part, size in enumerate(tensor.sizes)}
    first = [max(sizes, key=sizes.__getitem__)] if max(sizes.values(), default=0) > spooling.MEMORY_BYTES else []
    others = (encoded[index].member(index, part) for index, part in places if (index, part) not in first)
    return (encoded[index].member(index, part) for index, part in first), others


def _joined(tensor: tf.Tensor, offsets: np.ndarray) -> bytes | Callable[[], Iterator[bytes]]:
    """Returns the strings end to end or, if that would take much memory, a function that yields them."""

    def pieces() -> Iterator[bytes]:
        return runtime.each_on_host(arrays.joined(tensor, offsets))

    return pieces if offsets[-1] > _JOINED_BYTES else b"".join(pieces())


def _whole(flat: tf.Tensor) -> Callable[[], bytes]:
    """Returns a function that encodes a tensor as one `TensorProto`."""
    return lambda: tf.io.serialize_tensor(flat).numpy()


def _variant_parts(flat: tf.Tensor) -> list[Callable[[], bytes | memoryview]]:
    """Returns a function for each part of a vector of variants, which encodes that part.

    The parts have one length, as variants can be stacked but not concatenated. The last value fills up the last part.
    """
    count = len(flat)
    parts = max(1, math.ceil(count / _VARIANTS_IN_PART))
    length = math.ceil(count / parts)

    def encode(part: int) -> bytes:
        return _encode_variants(tf.gather(flat, np.minimum(np.arange(length) + part * length, count - 1)))

    return [functools.partial(encode, part) for part in range(parts)]


def _encode_variants(values: tf.Tensor) -> bytes:
    """Returns variants as a serialized `TensorProto`, after checking that it can be read back."""
    if (proto := tensors.variants_as_proto(values)) is None:
        raise graph_defs.too_large_for_protobuf(f"A run of {len(values)} ragged, sparse or other composite values")
    try:
        tensors.from_proto(proto)
    except tf.errors.OpError as error:
        raise SerializationError(
            "The pipeline holds a value that TensorFlow cannot encode: one of more than 2 GiB, or a dataset inside "
            'an Optional. Split it, or pass record="all".'
        ) from error
    return proto.SerializeToString(deterministic=True)


def read(archive: Archive, index: int, entry: TensorEntry, mapped: bool, verify: bool) -> Callable[[], Any]:
    """Reads and checks a tensor's members, and returns a function that gives the tensor or a `Deferred`.

    The caller waits with that call until every checksum has passed, so that TensorFlow never parses damaged bytes.
    """
    with parsing("the manifest"):
        dtype = tf.as_dtype(entry.dtype)
    if entry.encoding == PROTO:
        parts = [archive.read(member_name(index, part), graph_defs.MAX_MESSAGE_BYTES) for part in range(entry.parts)]
        return functools.partial(_parse, parts, dtype, entry.shape)
    # Strings that are not mapped are copied into a tensor before the reader returns.
    array = stored_tensors.read(archive, index, entry, share=mapped or entry.encoding == STRINGS, verify=verify)
    if verify and isinstance(array, Strings) and stored_tensors.longest_of(array.trimmed().offsets) != array.longest:
        raise strings.bad_offsets()
    return functools.partial(arrays.deferred, array, dtype)


def why_not_mappable(archive: Archive, described: manifest.Manifest) -> str | None:
    """Returns why a blob cannot be mapped, in words that follow "it", or None if it can."""
    members = {name: member for name, member in archive.members.items() if name.startswith(stored_tensors.FOLDER)}
    if described.format_version < 2:
        return "is in version 1 of the format" if described.format_version else "is one of TensorFlow Federated"
    if any(archive.members[name].compress_type != zip_writer.STORED for name in (manifest.NAME, *members)):
        return "is compressed"
    if any(member.file_size and archive.start_of(name) % memory.ALIGNMENT for name, member in members.items()):
        return "was zipped again by another program, so its tensors are not aligned"
    return None


def _parse(parts: list[bytes], dtype: tf.DType, shape: Sequence[int]) -> tf.Tensor:
    """Returns the tensor whose parts are serialized `TensorProto`s. It empties `parts`, to free them early."""
    with parsing("a tensor of the blob"):
        values = []
        while parts:
            data = parts.pop()
            tensors.check_is_spelt_out(protos.TensorProto.FromString(data), len(data))
            values.append(tf.io.parse_tensor(data, dtype))
        values.reverse()
        flat = tf.reshape(tf.stack(values), [-1])[: math.prod(shape)] if dtype == tf.variant else tf.concat(values, 0)
        return tf.reshape(flat, shape)


def loading_nodes(folder: Node, index: int, entry: TensorEntry) -> Node:
    """Returns the ops with which plain TensorFlow reads the tensor from the folder of assets."""
    dtype = tf.as_dtype(entry.dtype)

    def contents(part: int) -> Node:
        name = constant(member_name(index, part).removeprefix(ASSETS))
        return make("ReadFile", [make("StringJoin", [folder, name], N=2)])

    def reshaped(value: Node, held: tf.DType, shape: Sequence[int]) -> Node:
        return make("Reshape", [value, constant(shape, tf.int64)], T=held, Tshape=tf.int64)

    def numbers() -> Node:
        if entry.steps is None:
            return make("DecodeRaw", [contents(0)], out_type=tf.int64)
        steps = make("DecodeRaw", [contents(0)], out_type=tf.as_dtype(entry.steps))
        return make(
            "Cumsum", [make("Cast", [steps], SrcT=tf.as_dtype(entry.steps), DstT=tf.int64), constant(0)], T=tf.int64
        )

    def cut(vector: Node, held: tf.DType, start: int, stop: int) -> Node:
        span = [constant([number], tf.int64) for number in (start, stop, 1)]
        return make("StridedSlice", [vector, *span], T=held, Index=tf.int64)

    count = math.prod(entry.shape)
    if entry.encoding == STRINGS:
        offsets = numbers()
        starts, stops = cut(offsets, tf.int64, 0, count), cut(offsets, tf.int64, 1, count + 1)
        lengths = make("Sub", [stops, starts], T=tf.int64)
        return reshaped(make("Substr", [contents(1), starts, lengths], T=tf.int64), dtype, entry.shape)
    if entry.steps is not None:
        return numbers()
    if entry.encoding == RAW and (dtype in _DECODABLE or dtype.size == 1):
        decoded = dtype if dtype in _DECODABLE else tf.uint8
        value = reshaped(make("DecodeRaw", [contents(0)], out_type=decoded), decoded, entry.shape)
        return value if decoded == dtype else make("Bitcast", [value], T=decoded, type=dtype)
    if entry.encoding == RAW:
        value = reshaped(make("DecodeRaw", [contents(0)], out_type=tf.uint8), tf.uint8, [*entry.shape, dtype.size])
        return make("Bitcast", [value], T=tf.uint8, type=dtype)
    parts = [make("ParseTensor", [contents(part)], out_type=dtype) for part in range(entry.parts)]
    if entry.parts == 1:
        return reshaped(parts[0], dtype, entry.shape)
    padded = reshaped(make("Pack", parts, N=entry.parts, T=dtype), dtype, [-1])
    return reshaped(cut(padded, dtype, 0, count), dtype, entry.shape)


_DECODABLE = (tf.bool, tf.float32, tf.float64, tf.int32, tf.int64, tf.uint8)
