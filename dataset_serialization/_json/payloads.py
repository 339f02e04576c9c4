"""Converts dense tensors to and from payloads, which are the bytes that a document stores for them.

A payload is a safetensors file if that format has the dtype. Otherwise it is the raw values. A large payload lies in a
side file, `<stem>.<id>.tb`, beside its document.
"""

import contextlib
import itertools
import math
import os
import pathlib
import re
import reprlib
import shutil
import uuid
from collections.abc import Iterator
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
import tensorflow as tf

from dataset_serialization._errors import SizeLimitError
from dataset_serialization._io import file_io
from dataset_serialization._json import nodes, payloads

_NAME = "data"
_DTYPE_OF_CODE = {
    "BOOL": "bool",
    "I8": "int8",
    "I16": "int16",
    "I32": "int32",
    "I64": "int64",
    "U8": "uint8",
    "U16": "uint16",
    "U32": "uint32",
    "U64": "uint64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "BF16": "bfloat16",
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
}
SAFETENSORS_DTYPES = frozenset(_DTYPE_OF_CODE.values())


def to_array(tensor: tf.Tensor) -> np.ndarray:
    """Returns the tensor's values, without a copy if they are numbers."""
    shape = _checked_shape(tensor.shape.as_list())
    flat = tf.reshape(tensor, [-1])  # A scalar of a string or a narrow dtype does not convert to an array.
    return np.asarray(flat).reshape(shape)


def to_tensor(array: np.ndarray, dtype: tf.DType | None = None) -> tf.Tensor:
    """Returns a tensor with exactly the bits of the array."""
    # Convert it as a vector, because TensorFlow converts a scalar by its value, which can change the bits of a NaN.
    return tf.reshape(tf.constant(array.reshape(-1), dtype), tf.constant(array.shape, tf.int64))


def to_safetensors(array: np.ndarray) -> bytes:
    """Returns the bytes of a safetensors file that holds the array."""
    return safetensors.numpy.save(_entries(array))


def save_safetensors(array: np.ndarray, path: str) -> None:
    """Writes the array to a local safetensors file. This makes two fewer copies than `to_safetensors`."""
    try:
        safetensors.numpy.save_file(_entries(array), path)
    except safetensors.SafetensorError as error:
        raise OSError(f"Cannot write {path}: {error}") from error


def _entries(array: np.ndarray) -> dict[str, np.ndarray]:
    """Checks the array, and returns it in the dict that the safetensors library takes."""
    _checked_shape(list(array.shape))
    return {_NAME: np.asarray(_checked_booleans(array), order="C")}


def from_safetensors(payload: bytes) -> np.ndarray:
    """Returns the one array in the bytes of a safetensors file."""
    with _parsing_safetensors():
        entries = dict(safetensors.deserialize(payload))
    _check_names(list(entries))
    entry = entries[_NAME]
    return from_buffer(entry["data"], _dtype_of(entry["dtype"]), entry["shape"])


def map_safetensors(path: str) -> np.ndarray:
    """Maps the one array in a local safetensors file, read-only, with two fewer copies than `from_safetensors`."""
    with _parsing_safetensors(), safetensors.safe_open(path, "numpy") as file:
        _check_names(list(file.keys()))
        entry = file.get_slice(_NAME)
        dtype, shape = _dtype_of(entry.get_dtype()), entry.get_shape()
    # The library has checked that the one tensor reaches the end of the file.
    start = os.path.getsize(path) - math.prod(shape) * np.dtype(dtype.as_numpy_dtype).itemsize
    return from_buffer(np.memmap(path, mode="r")[start:], dtype, shape)


def from_buffer(buffer: Any, dtype: tf.DType, shape: Any) -> np.ndarray:
    """Returns an array over the raw values in `buffer`, after checking that they fit the dtype and the shape."""
    element, shape = np.dtype(dtype.as_numpy_dtype), _checked_shape(shape)
    if len(buffer) != math.prod(shape) * element.itemsize:
        raise ValueError(f"{len(buffer)} bytes are not a tensor of dtype {dtype.name} and shape {shape}")
    return _checked_booleans(np.frombuffer(buffer, element).reshape(shape))


def numeric_dtype(name: str) -> tf.DType:
    """Returns the dtype that has exactly this name. It refuses `string`, `variant` and `resource`."""
    try:
        dtype = tf.as_dtype(name)
    except TypeError:
        raise ValueError(f"TensorFlow {tf.__version__} has no dtype {reprlib.repr(name)}") from None
    if dtype.base_dtype.name != name or dtype in (tf.string, tf.variant, tf.resource):
        raise ValueError(f"{name!r} is not a dtype of numbers")
    return dtype


def join_strings(array: np.ndarray) -> tuple[np.ndarray, bytes]:
    """Returns the strings' lengths, in the array's shape, and their bytes one after another."""
    strings = array.reshape(-1).tolist()
    return np.fromiter(map(len, strings), np.int64, len(strings)).reshape(array.shape), b"".join(strings)


def split_strings(lengths: np.ndarray, joined: bytes) -> np.ndarray:
    """Undoes `join_strings`, and returns an array of `bytes` objects."""
    sizes = lengths.reshape(-1).tolist()
    if lengths.dtype != np.int64 or min(sizes, default=0) < 0 or sum(sizes) != len(joined):
        raise ValueError(f"the lengths of the strings are not int64 sizes that add up to {len(joined)} bytes")
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return np.array([joined[start:end] for start, end in bounds], object).reshape(lengths.shape)


@contextlib.contextmanager
def _parsing_safetensors() -> Iterator[None]:
    """Reports the errors of the safetensors library as `ValueError`."""
    try:
        yield
    except safetensors.SafetensorError as error:
        raise ValueError(f"the payload is not a safetensors file: {error}") from error


def _check_names(names: list[str]) -> None:
    if names != [_NAME]:
        raise ValueError(f"the payload must hold one tensor named {_NAME!r}, but holds {reprlib.repr(names)}")


def _dtype_of(code: str) -> tf.DType:
    if code not in _DTYPE_OF_CODE:
        raise ValueError(f"the payload has the unknown dtype {code}")
    return tf.as_dtype(_DTYPE_OF_CODE[code])


def _checked_shape(shape: Any) -> list[int]:
    if not isinstance(shape, list) or not all(type(size) is int and 0 <= size < 2**63 for size in shape):
        raise ValueError(f"{reprlib.repr(shape)} is not a shape")
    if len(shape) > nodes.MAX_RANK:
        raise SizeLimitError(f"A tensor has {len(shape)} dimensions, and the limit is {nodes.MAX_RANK}.")
    return shape


def _checked_booleans(array: np.ndarray) -> np.ndarray:
    """Returns the array, unless it has a boolean that is neither 0 nor 1, which TensorFlow's kernels mishandle."""
    if array.dtype == np.bool_ and array.size and array.view(np.uint8).max() > 1:
        raise ValueError("a boolean is neither 0 nor 1")
    return array


_UUID = r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
_MENTION = re.compile(rf'"id"\s*:\s*"({_UUID})"'.encode())


def read(path: str) -> bytes:
    """Returns all the bytes of a local file or a URL."""
    with file_io.open_for_reading(path) as file:
        return file.read()


class SideFiles:
    """The side files of one document, during one save or one load."""

    def __init__(self, document: str) -> None:
        self._is_local = not file_io.has_scheme(document)
        # A save follows a symbolic link, so the side files lie beside the link's target.
        self._document = os.path.realpath(document) if self._is_local else document
        self._used: set[str] = set()
        # Syncing doubles the time of a save, so it is done only where a power cut could destroy an existing document.
        self.must_sync = os.path.exists(self._document)

    def locate(self, file_id: str) -> str:
        """Returns the path of the side file with this id.

        Raises `ValueError` if the file is missing, was located before, or is a link out of the document's folder.
        """
        if not re.fullmatch(_UUID, file_id):
            raise ValueError(f"the side file's id {reprlib.repr(file_id)} is not a UUID")
        path = self._path(file_id)
        if file_id in self._used:  # A small document could otherwise fill the memory with one file.
            raise ValueError(f"the side file {path} is used twice")
        self._used.add(file_id)
        if self._is_local and os.path.dirname(os.path.realpath(path)) != os.path.dirname(path):
            raise ValueError(f"the side file {path} is a link that leads out of the document's folder")
        if not (os.path.isfile(path) if self._is_local else tf.io.gfile.exists(path)):
            raise ValueError(f"the side file {path} is missing. Side files are moved and renamed with their document")
        return path

    def add(self, payload: bytes) -> str:
        """Writes a side file and returns its id. The id is always new, so the document on disk stays whole."""
        file_id = self._create(payload)
        if self._is_local:
            self._copy_mode(file_id)
        return file_id

    def add_array(self, array: np.ndarray) -> str:
        """Writes an array as a new side file in the safetensors format, and returns its id."""
        if not self._is_local:
            return self.add(payloads.to_safetensors(array))
        file_id = self._create(b"")
        path = self._path(file_id)
        usual_mode = os.stat(path).st_mode
        payloads.save_safetensors(array, path)
        if os.stat(path).st_mode != usual_mode:  # The library may put a private file of its own in its place.
            os.chmod(path, usual_mode)
        if self.must_sync:
            with open(path, "r+b") as file:
                os.fsync(file.fileno())
        self._copy_mode(file_id)
        return file_id

    def _create(self, payload: bytes) -> str:
        file_id = str(uuid.uuid4())
        self._used.add(file_id)
        file_io.write_atomically(self._path(file_id), [payload], sync=self.must_sync and bool(payload))
        return file_id

    def _copy_mode(self, file_id: str) -> None:
        """Gives a side file the permissions of the document that is being replaced, if there is one."""
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(self._document, self._path(file_id))  # A private document stays private.

    @contextlib.contextmanager
    def replacing(self) -> Iterator[None]:
        """Wraps a save, and then deletes the side files that the document on disk no longer needs.

        Those are the old document's if the save succeeded, and the new document's if it failed.
        """
        with contextlib.suppress(OSError, tf.errors.OpError):
            self._used |= self._mentioned()
        try:
            yield
        finally:
            # Read the document back, because an interrupt can come just after the rename that completed the save.
            with contextlib.suppress(OSError, tf.errors.OpError):
                for file_id in self._used and self._used - self._mentioned():
                    with contextlib.suppress(tf.errors.NotFoundError):
                        tf.io.gfile.remove(self._path(file_id))

    def _mentioned(self) -> set[str]:
        """Returns the ids of the side files that the document on disk names."""
        exists = os.path.isfile if self._is_local else tf.io.gfile.exists
        text = read(self._document) if exists(self._document) else b""
        return {file_id.decode() for file_id in _MENTION.findall(text)}

    def _path(self, file_id: str) -> str:
        folder, name = os.path.split(self._document)
        return os.path.join(folder, f"{pathlib.PurePath(name).stem}.{file_id}.tb")
