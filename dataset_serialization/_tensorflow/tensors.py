"""Moves tensors in and out of TensorFlow with as few copies as it allows."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import tensorflow as tf

from dataset_serialization._io import memory
from dataset_serialization._tensorflow import protos

_SHARED = {tf.float32, tf.float64, tf.int8, tf.int16, tf.int32, tf.int64, tf.uint8, tf.uint16, tf.uint32, tf.uint64}
_BITCAST = {tf.float16, tf.bfloat16, tf.complex64, tf.complex128, tf.qint8, tf.qint16, tf.qint32, tf.quint8, tf.quint16}
RAW_DTYPES = _SHARED | _BITCAST | {tf.bool}  # Those whose memory is their stored form.


class Deferred:
    """The value of a constant that lies in a file or in an array. It becomes a tensor only where one is needed.

    Attributes:
        array: the values, as `_rows` holds them.
        captures: the tensors through which functions read a mapped array, once they are made.
    """

    def __init__(self, array: Any, dtype: tf.DType, convert: Callable[[Any, tf.DType], tf.Tensor]) -> None:
        self.array, self.dtype, self.shape = array, dtype, tf.TensorShape(array.shape)
        self.captures: list[tf.Tensor] | None = None
        self._convert = convert

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        return self._convert(self.array, self.dtype)


def resolved(value: tf.Tensor | Deferred) -> tf.Tensor:
    """Returns a constant's value as a tensor, which for a `Deferred` one may mean reading it."""
    return value.__tf_tensor__() if type(value) is Deferred else value


def raw_bytes(tensor: tf.Tensor) -> memoryview:
    """Returns a view of the memory of a tensor with one of `RAW_DTYPES`."""
    if tensor.dtype in _BITCAST:
        tensor = tf.bitcast(tensor, tf.uint8)
    elif "CPU" not in tensor.device:
        tensor = tf.identity(tensor)
    return np.asarray(tensor).reshape(-1).view(np.uint8).data


def share(array: np.ndarray) -> tf.Tensor:
    """Returns a tensor over the memory of an aligned array. TensorFlow never writes to memory that it does not own."""
    if not array.flags.writeable:
        array = np.asarray(_Writable(array))
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())


class _Writable:
    """Presents a read-only array as a writable one, since DLPack refuses the first."""

    def __init__(self, array: np.ndarray) -> None:
        self._owner = array
        self.__array_interface__ = {**array.__array_interface__, "data": (memory.address_of(array), False)}


def adopt(buffer: np.ndarray, dtype: tf.DType, shape: Sequence[int]) -> tf.Tensor:
    """Returns a tensor that shares the memory of an aligned vector of bytes, which nothing may change afterwards."""
    if not buffer.size:
        return tf.reshape(tf.constant([], dtype), shape)
    if dtype in _SHARED:
        return share(buffer.view(dtype.as_numpy_dtype).reshape(shape))
    if dtype == tf.bool:
        return tf.cast(share(buffer.reshape(shape)), tf.bool)
    return tf.bitcast(share(buffer.reshape([*shape, dtype.size] if dtype.size > 1 else shape)), dtype)


aligned_buffer = memory.aligned_buffer


def string_sizes(tensor: tf.Tensor) -> np.ndarray:
    """Returns the length of each string, flattened."""
    # StringLength gives an int32, which wraps for a string of 2 GiB.
    return np.asarray(tf.strings.length(tensor)).reshape(-1).view(np.uint32).astype(np.int64)


def byte_size(tensor: tf.Tensor) -> float:
    """Returns about how many bytes the tensor takes. Nothing tells for a variant or a resource."""
    if type(tensor) is Deferred:
        return tensor.array.nbytes
    dtype = tensor.dtype
    if dtype is tf.string:
        return int(string_sizes(tensor).sum()) + math.prod(tensor.shape)
    return math.inf if dtype is tf.variant or dtype is tf.resource else math.prod(tensor.shape) * dtype.size


def fill_proto(proto: protos.TensorProto, tensor: tf.Tensor) -> None:
    """Writes a tensor's value into a `TensorProto`."""
    tensor = resolved(tensor)
    if tensor.dtype not in RAW_DTYPES:
        proto.MergeFromString(tf.io.serialize_tensor(tensor).numpy())
        return
    proto.dtype = tensor.dtype.as_datatype_enum
    proto.tensor_shape.SetInParent()
    for size in tensor.shape:
        proto.tensor_shape.dim.add(size=size)
    proto.tensor_content = raw_bytes(tensor).tobytes()


def to_proto(tensor: tf.Tensor) -> protos.TensorProto:
    proto = protos.TensorProto()
    fill_proto(proto, tensor)
    return proto


def from_proto(proto: protos.TensorProto) -> tf.Tensor:
    return tf.io.parse_tensor(proto.SerializeToString(), tf.as_dtype(proto.dtype))


def strings(tensor: tf.Tensor) -> list[bytes]:
    """Returns the values of a string tensor, flattened."""
    values = resolved(tensor).numpy()
    return [values] if isinstance(values, bytes) else values.ravel().tolist()


def check_is_spelt_out(proto: protos.TensorProto, size: int) -> None:
    """Raises `ValueError` if a message of `size` bytes declares more values, which TensorFlow would fill in."""
    if math.prod(dimension.size for dimension in proto.tensor_shape.dim) > size:
        raise ValueError("a tensor declares more values than it holds")


def message_in(scalar: tf.Tensor) -> bytes:
    """Returns the message that describes a resource handle or a variant. It follows its length, a varint."""
    content = to_proto(scalar).tensor_content
    return content[next(index for index, byte in enumerate(content) if byte < 0x80) + 1 :]


def variants_as_proto(values: tf.Tensor) -> protos.TensorProto | None:
    """Returns a tensor of variants as a message, or None if that would pass 2 GiB.

    `SerializeTensor` aborts the process at that size, so this goes through `DatasetToGraphV2`, which returns nothing.
    """
    holder = tf.raw_ops.TensorDataset(components=[values], output_shapes=[values.shape])
    graph = tf.raw_ops.DatasetToGraphV2(input_dataset=holder).numpy()
    return protos.GraphDef.FromString(graph).node[0].attr["value"].tensor if graph else None


_Note = TypeVar("_Note")


class Notes(Generic[_Note]):
    """Remembers something about each tensor for as long as it lives, as a `WeakKeyDictionary` cannot."""

    def __init__(self) -> None:
        self._by_id: dict[int, _Note] = {}

    def __contains__(self, tensor: tf.Tensor) -> bool:
        return id(tensor) in self._by_id

    def __getitem__(self, tensor: tf.Tensor) -> _Note:
        return self._by_id[id(tensor)]

    def __setitem__(self, tensor: tf.Tensor, note: _Note) -> None:
        if tensor not in self:
            weakref.finalize(tensor, self._by_id.pop, id(tensor), None)
        self._by_id[id(tensor)] = note
