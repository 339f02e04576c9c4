"""Opening local paths and URLs, and replacing them atomically."""

import contextlib
import errno
import functools
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np

from dataset_serialization._io import gfile, memory, temporary, urls

Path = str | os.PathLike[str]
Buffer = bytes | bytearray | memoryview

URL_PATTERN = r"^[a-zA-Z][a-zA-Z0-9+.-]*://"
_URL = re.compile(URL_PATTERN)
CHUNK_BYTES = 4 * 2**20


def is_url(path: str) -> bool:
    return bool(_URL.match(path))


def is_absolute(path: str) -> bool:
    return path.startswith("/") or is_url(path)


def as_text(path: Path) -> str:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"path must be a str or a PathLike, not {type(path).__name__}.")
    return os.fsdecode(path)


def size_of(path: str) -> int | None:
    """Returns the size of a file, or None if this user can see no such file. Any other failure is an `OSError`."""
    try:
        return gfile.size_of(path) if is_url(path) else os.path.getsize(path)
    except ValueError:  # No file has such a name.
        return None
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.ENAMETOOLONG, errno.ELOOP):
            raise
        return None


def local_sizes(paths: Iterable[str]) -> dict[str, int | None]:
    """Returns what `size_of` would, but None for a URL: asking about thousands of those would take minutes."""
    may_hold_files = functools.cache(lambda folder: not is_url(folder) and size_of(folder + ".") is not None)
    return {path: size_of(path) if may_hold_files(path[: path.rfind("/") + 1]) else None for path in paths}


def _through_fsspec(path: str, storage_options: urls.StorageOptions) -> urls.Location | None:
    """Returns None for a local path, and for a URL that TensorFlow's own file system serves."""
    if urls.is_url(path) and (storage_options is not None or not gfile.reaches(path)):
        return urls.Location(path, storage_options)
    return None


def open_for_reading(
    path: str, storage_options: urls.StorageOptions = None, read_ahead: bool = True
) -> contextlib.AbstractContextManager[Any]:
    """`read_ahead` is false for a caller that wants only small parts of the file."""
    if location := _through_fsspec(path, storage_options):
        return contextlib.closing(urls.Reader(location, read_ahead))
    return contextlib.closing(gfile.Reader(path)) if is_url(path) else open(path, "rb")


def read_chunks(path: str) -> Iterator[bytes]:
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
    with contextlib.closing(Replacement(path)) as replacement:
        replacement.write(chunks, sync=sync, overwrite=overwrite)


class Replacement:
    """New contents for a path or a URL. Until `write` returns the old file stays, and after `close` nothing else does.

    A pipe or a device is written to, and not replaced.
    """

    def __init__(self, path: Path, storage_options: urls.StorageOptions = None) -> None:
        given = as_text(path)
        self._target = given.removeprefix("file://") if given.startswith("file:///") else given
        self._folder = ""  # Of a file that a rename replaces.
        self._names: list[str] = []
        self._files: dict[str, IO[bytes]] = {}
        self._location = _through_fsspec(given, storage_options)
        if self._location or is_url(self._target):
            return
        if os.path.isdir(self._target):
            raise IsADirectoryError(errno.EISDIR, "The path is a folder; give the name of a file", given)
        if os.path.isfile(self._target) or not os.path.exists(self._target):
            self._target = os.path.realpath(self._target)  # Write through a link, as open() would.
            self._folder = os.path.dirname(self._target)
            if not os.path.isdir(self._folder):
                raise FileNotFoundError(errno.ENOENT, "The folder to save in does not exist", given)
            temporary.remove_abandoned(self._folder)

    def check_writable(self) -> None:
        """For a caller whose work cannot be repeated."""
        if self._folder and not os.access(self._folder, os.W_OK):
            self._new_file()  # It raises the system's own error.

    def new_spool(self) -> IO[bytes]:
        """Returns a temporary file for a spool, beside the target if that can be. The caller closes it."""
        if not self._folder:
            return tempfile.TemporaryFile()
        name = self._new_file()
        return open(name, "r+b", opener=lambda *_: os.dup(self._files[name].fileno()))

    def _new_file(self) -> str:
        name = os.path.join(self._folder, f".{temporary.new_name()}")
        self._names.append(name)  # First, so that an interrupt at any moment leaves nothing.
        self._files[name] = open(temporary.create_file(name), "r+b")  # noqa: SIM115
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(self._target, name)
        return name

    def write(self, chunks: Iterable[Buffer], *, sync: bool = True, overwrite: bool = True) -> None:
        """Writes the contents, and then gives them the name.

        Args:
            sync: whether a local file and its name are on the disk when this returns.
            overwrite: whether a local file that has the name by then is replaced, or is a `FileExistsError`.
        """
        if self._location:
            self._location.replace(self._location.path, _pieces(chunks))
            if sync and self._location.is_local:
                sync_folder(os.path.dirname(self._location.path))
        elif is_url(self._target):
            gfile.replace(self._target, _pieces(chunks))
        elif not self._folder:
            with open(self._target, "wb") as stream:
                stream.writelines(_pieces(chunks))
        else:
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
        """If the contents start with a header and then a whole spool, the spool's file is used, and not copied."""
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
    return itertools.chain.from_iterable(map(slices, chunks))
