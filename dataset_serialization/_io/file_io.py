"""Reads files and replaces them atomically, whether they are local or behind a URL.

`resolve` turns a path into a `Location`, of one of three kinds: a local file, a URL that TensorFlow's own file systems
reach, or a URL for fsspec. TensorFlow and fsspec are imported only when a URL needs them.
"""

import abc
import contextlib
import errno
import functools
import importlib
import itertools
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import numpy as np

from dataset_serialization import _misuse
from dataset_serialization._io import memory, temporary, urls

Path = str | os.PathLike[str]
Buffer = bytes | bytearray | memoryview

URL_PATTERN = r"^[a-zA-Z][a-zA-Z0-9+.-]*://"
_URL = re.compile(URL_PATTERN)
CHUNK_BYTES = 4 * 2**20
_ERRNOS_OF_TENSORFLOW = {
    "DeadlineExceededError": errno.ETIMEDOUT,
    "NotFoundError": errno.ENOENT,
    "PermissionDeniedError": errno.EACCES,
    "UnauthenticatedError": errno.EACCES,
}


def has_scheme(path: str) -> bool:
    """Whether a path starts with `scheme://`, so that TensorFlow takes it for a URL. fsspec takes more for one."""
    return bool(_URL.match(path))


def is_absolute(path: str) -> bool:
    return path.startswith("/") or has_scheme(path)


def as_text(path: Path) -> str:
    """Returns a path as a string, or raises a `TypeError` that names the argument."""
    if not isinstance(path, (str, os.PathLike)):
        raise _misuse.wrong_type("path must be a str or a PathLike", path)
    return os.fsdecode(path)


def size_of(path: str) -> int | None:
    """Returns the size of a file as TensorFlow's ops find it, or None if there is none. A failure is an `OSError`."""
    try:
        return _TensorFlowUrl(path).size() if has_scheme(path) else os.path.getsize(path)
    except ValueError:  # No file has such a name.
        return None
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.ENAMETOOLONG, errno.ELOOP):
            raise
        return None


def local_sizes(paths: Iterable[str]) -> dict[str, int | None]:
    """Returns what `size_of` would, but None for a URL: asking about thousands of those would take minutes."""
    may_hold_files = functools.cache(lambda folder: not has_scheme(folder) and size_of(folder + ".") is not None)
    return {path: size_of(path) if may_hold_files(path[: path.rfind("/") + 1]) else None for path in paths}


def open_for_reading(
    path: str, storage_options: urls.StorageOptions = None, read_ahead: bool = True
) -> contextlib.AbstractContextManager[Any]:
    """Opens a binary file that can seek. `read_ahead` is false for a caller that wants only small parts of it."""
    return contextlib.closing(resolve(path, storage_options).open(read_ahead))


def read_chunks(path: str) -> Iterator[bytes]:
    """Yields the contents of a file in pieces of `CHUNK_BYTES`."""
    with open_for_reading(path) as file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk


def slices(data: Buffer) -> Iterator[memoryview]:
    """Yields `data` in pieces. One pass over a mapped file leaves no more than a piece resident."""
    if len(data) <= CHUNK_BYTES:
        return iter([memoryview(data)] if len(data) else [])
    return memory.chunks_of(np.frombuffer(data, np.uint8), CHUNK_BYTES)


def sync_folder(folder: str) -> None:
    """Puts the names in a folder on the disk. Until then, a power cut can undo a rename or a new file."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:  # A folder may be writable and not readable.
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def rename(source: str, target: str, overwrite: bool) -> None:
    """Gives a file another name. Without `overwrite`, a file that has that name stays, with a `FileExistsError`."""
    if not overwrite:
        try:
            os.link(source, target)  # Unlike a rename, it fails if the name is taken.
        except OSError:  # Or the file system has no links.
            if os.path.lexists(target):
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), target) from None
        else:
            return os.remove(source)
    os.replace(source, target)


def write_atomically(path: Path, chunks: Iterable[Buffer], *, sync: bool = True, overwrite: bool = True) -> None:
    """Replaces the file at a path or a URL, as `Location.replace` describes."""
    with replacing(path) as location:
        location.replace(chunks, sync=sync, overwrite=overwrite)


@contextlib.contextmanager
def replacing(path: Path, storage_options: urls.StorageOptions = None) -> Iterator["Location"]:
    """Yields a location whose file is about to be replaced. Afterwards none of its temporary files remains."""
    with contextlib.closing(resolve(as_text(path), storage_options, for_writing=True)) as location:
        yield location


def resolve(path: str, storage_options: urls.StorageOptions = None, for_writing: bool = False) -> "Location":
    """Returns the location of a path or a URL. fsspec serves a URL that has options, or that TensorFlow does not reach.

    Raises:
        OSError: `for_writing` is set, and a local path is a folder or lies in none.
    """
    if urls.is_url(path) and (storage_options is not None or not _TensorFlowUrl(path).is_reached()):
        return _FsspecUrl(urls.Endpoint(path, storage_options))
    # For writing, only a local file can be synced and can take over a spool.
    if has_scheme(path) and not (for_writing and path.startswith("file:///")):
        return _TensorFlowUrl(path)
    return _LocalFile(path, for_writing)


class Location(abc.ABC):
    """The place of one file."""

    @abc.abstractmethod
    def open(self, read_ahead: bool) -> Any:
        """Returns the file, open for reading. It is binary and can seek, and its errors are `OSError`s."""

    @abc.abstractmethod
    def replace(self, chunks: Iterable[Buffer], *, sync: bool = True, overwrite: bool = True) -> None:
        """Writes new contents, and only then gives them the name. Until it returns, the old file stays whole.

        Args:
            sync: whether a local file and its name are on the disk when this returns.
            overwrite: whether a local file that has the name by then is replaced, or is a `FileExistsError`.
        """

    def check_writable(self) -> None:  # noqa: B027
        """Raises now what `replace` would, as far as that can be known, for a caller whose work cannot be repeated."""

    def new_spool(self) -> IO[bytes]:
        """Returns a temporary file for data that will be a part of the new contents. The caller closes it."""
        return tempfile.TemporaryFile()

    def close(self) -> None:  # noqa: B027
        """Removes the temporary files."""


class _FsspecUrl(Location):
    """A URL that fsspec reaches."""

    def __init__(self, endpoint: urls.Endpoint) -> None:
        self._endpoint = endpoint

    def open(self, read_ahead: bool) -> Any:
        return urls.Reader(self._endpoint, read_ahead)

    def replace(self, chunks: Iterable[Buffer], *, sync: bool = True, overwrite: bool = True) -> None:
        self._endpoint.replace(self._endpoint.path, _pieces(chunks))
        if sync and self._endpoint.is_local:
            sync_folder(os.path.dirname(self._endpoint.path))


class _TensorFlowUrl(Location):
    """A URL that `tf.io.gfile` reaches."""

    def __init__(self, url: str) -> None:
        self._url, self._tf = url, importlib.import_module("tensorflow")
        self._gfile = self._tf.io.gfile

    def _guarded(self, work: Callable[[], Any]) -> Any:
        """Returns `work()`, and turns TensorFlow's errors into `OSError`s."""
        try:
            return work()
        except self._tf.errors.OpError as error:
            number = _ERRNOS_OF_TENSORFLOW.get(type(error).__name__, errno.EIO)
            raise OSError(number, error.message, self._url) from error

    def is_reached(self) -> bool:
        return self._url.partition("://")[0] in self._guarded(self._gfile.get_registered_schemes)

    def size(self) -> int:
        return self._guarded(lambda: self._gfile.stat(self._url).length)

    def open(self, read_ahead: bool) -> Any:
        if not self._guarded(lambda: self._gfile.exists(self._url)):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self._url)
        return urls.GuardedFile(self._gfile.GFile(self._url, "rb"), self._guarded)  # It opens on first use.

    def replace(self, chunks: Iterable[Buffer], *, sync: bool = True, overwrite: bool = True) -> None:
        written = f"{self._url}.{uuid.uuid4().hex}.tmp"
        file = self._gfile.GFile(written, "wb")
        try:
            # The file exists only once it has been written to, so there is always a last, empty piece.
            for piece in itertools.chain(_pieces(chunks), [b""]):  # Their own errors pass as they are.
                self._guarded(functools.partial(file.write, bytes(piece)))  # GFile takes only bytes, which is a copy.
            self._guarded(file.close)
            self._guarded(lambda: self._gfile.rename(written, self._url, overwrite=True))
        except BaseException:
            for clean_up in (file.close, lambda: self._gfile.remove(written)):
                with contextlib.suppress(OSError):
                    self._guarded(clean_up)
            raise


class _LocalFile(Location):
    """A path of this machine. A pipe or a device is written to, and not replaced."""

    def __init__(self, path: str, for_writing: bool) -> None:
        self._target = path.removeprefix("file://")
        self._folder = ""  # Of a file that a rename replaces.
        self._names: list[str] = []  # Of the temporary files.
        self._files: dict[str, IO[bytes]] = {}
        if for_writing:
            self._find_folder(path)

    def _find_folder(self, given: str) -> None:
        """Finds the folder in which the new file is written, and removes what killed writers left there."""
        if os.path.isdir(self._target):
            raise IsADirectoryError(errno.EISDIR, "The path is a folder; give the name of a file", given)
        if os.path.isfile(self._target) or not os.path.exists(self._target):
            self._target = os.path.realpath(self._target)  # Write through a link, as open() would.
            self._folder = os.path.dirname(self._target)
            if not os.path.isdir(self._folder):
                raise FileNotFoundError(errno.ENOENT, "The folder to save in does not exist", given)
            temporary.remove_abandoned(self._folder)

    def open(self, read_ahead: bool) -> Any:
        return open(self._target, "rb")

    def check_writable(self) -> None:
        if self._folder and not os.access(self._folder, os.W_OK):
            self._new_file()  # It raises the system's own error.

    def new_spool(self) -> IO[bytes]:
        """Returns a temporary file beside the target, so that `replace` can use it without a copy."""
        if not self._folder:
            return super().new_spool()
        name = self._new_file()
        return open(name, "r+b", opener=lambda *_: os.dup(self._files[name].fileno()))

    def _new_file(self) -> str:
        """Creates a locked temporary file beside the target, with the target's permissions, and returns its name."""
        name = os.path.join(self._folder, f".{temporary.new_name()}")
        self._names.append(name)  # First, so that an interrupt at any moment leaves nothing.
        self._files[name] = open(temporary.create_file(name), "r+b")  # noqa: SIM115
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(self._target, name)
        return name

    def replace(self, chunks: Iterable[Buffer], *, sync: bool = True, overwrite: bool = True) -> None:
        if not self._folder:
            with open(self._target, "wb") as stream:
                stream.writelines(_pieces(chunks))
            return
        name, rest = self._begin(iter(chunks))
        file = self._files[name]
        self._remove(spool for spool in self._names if spool != name)  # They are mapped by now.
        file.writelines(_pieces(rest))
        file.truncate()
        if sync:
            os.fsync(file.fileno())
        rename(name, self._target, overwrite)
        if sync:
            sync_folder(self._folder)

    def _begin(self, chunks: Iterator[Buffer]) -> tuple[str, Iterator[Buffer]]:
        """Returns the temporary file to write, and the chunks that it still lacks.

        If the contents start with a header and then a whole spool, the spool's file is used, and not copied.
        """
        first = list(itertools.islice(chunks, 2)) if self._files else []
        spooled = memory.spool_behind(first[1]) if len(first) == 2 and len(first[0]) == memory.SPOOL_START else None
        if spooled is None or spooled.name not in self._files:
            return self._new_file(), itertools.chain(first, chunks)
        file = self._files[spooled.name]
        os.pwrite(file.fileno(), first[0], 0)
        file.seek(0, os.SEEK_END)  # The spool has moved the position behind this object's back.
        file.seek(memory.SPOOL_START + spooled.size)
        return spooled.name, chunks

    def _remove(self, names: Iterable[str]) -> None:
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                os.remove(name)

    def close(self) -> None:
        self._remove(self._names)
        for file in self._files.values():
            file.raw.close()  # type: ignore[attr-defined]  # Not flushed: the disk may be full.


def _pieces(chunks: Iterable[Buffer]) -> Iterator[memoryview]:
    """Returns the chunks cut into pieces of at most `CHUNK_BYTES`."""
    return itertools.chain.from_iterable(map(slices, chunks))
