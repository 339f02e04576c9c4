"""Names, lists, writes and reads the files of a published store."""

import concurrent.futures
import errno
import hashlib
import os
import re
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from dataset_serialization._errors import SerializationError
from dataset_serialization._io import file_io, urls
from dataset_serialization._io.file_io import Buffer
from dataset_serialization._store.published import records
from dataset_serialization._store.published.records import Extent

T = TypeVar("T")
R = TypeVar("R")

ROOT = "store-root"
SHARD, INDEX, RECEIPT, COMMIT, _PARTIAL = "shard", "index", "receipt", "commit", "partial"
_OWN_NAME = re.compile(rf"({SHARD}|{INDEX}|{RECEIPT}|{COMMIT}|{_PARTIAL})-[0-9a-f]{{32}}")
_JOINED_BYTES = 8 * 2**20
_TRUSTED_BYTES = 64 * 2**20  # Memory for more is taken only once the file is known to be that long.
_SLOW_DISK_SECONDS = 0.002


class ReplacedError(SerializationError, RuntimeError):
    """The version of a store that was being read is gone."""


def name_of(kind: str, digest: bytes) -> str:
    """Returns a file's name. It comes from a digest alone, so no name in a store can lead out of the folder."""
    return f"{kind}-{digest.hex()}"


def kind_of(name: str) -> str | None:
    """Returns which kind of file has that name, or None for the root and for a file that no store wrote."""
    match = _OWN_NAME.fullmatch(name)
    return match[1] if match else None


class Folder:
    """The files at one location.

    Attributes:
        base: for a writer, the root that was there when it began, or None if there was no store.
        salt: what a writer's files start with. It differs for each base, so a later writer never makes a file with a
            name that an earlier one is about to remove.
    """

    def __init__(self, location: urls.Endpoint, base: bytes | None = None) -> None:
        self.location, self.base = location, base
        self.salt = b"" if base is None else hashlib.sha256(base).digest()[: records.DIGEST_BYTES]
        self.shown = location.shown
        path, mark, query = location.path.partition("?") if "://" in location.path else (location.path, "", "")
        self._prefix, self._query = path and path.rstrip("/") + "/", mark + query

    def __reduce__(self) -> Any:
        return Folder, (self.location, self.base)

    def path_of(self, name: str) -> str:
        return self._prefix + name + self._query

    def root_bytes(self) -> bytes | None:
        """Returns the present root, never a cached one. None means that there is no store."""
        try:
            data = self.location.retrying(lambda: self._range(ROOT, 0, records.MAX_ROOT_BYTES))
            # Asked again by its size, so that a failed transfer does not pass for damage.
            if not records.is_signed(data):
                return self.exactly(ROOT, 0, min(self.size_of(ROOT), records.MAX_ROOT_BYTES))
            return data
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (PermissionError, ConnectionError):
            raise
        except OSError:
            if not self.size_of(ROOT):  # A server refuses any range of an empty file.
                return b""
            raise

    def size_of(self, name: str) -> int:
        return self.location.size_of(self.path_of(name))

    def listing(self) -> dict[str, int]:
        """Returns the size of each thing in the folder. A folder that does not exist is empty."""

        def list_afresh(filesystem: Any) -> list[dict[str, Any]]:
            filesystem.invalidate_cache(self.location.path)
            return filesystem.ls(self.location.path, detail=True)

        try:
            found = self.location.read(list_afresh)
        except FileNotFoundError:
            return {}
        if any(item["name"] == self.location.path and item["type"] == "file" for item in found):
            raise FileExistsError(errno.EEXIST, "A published store is a folder, and this is a file", self.shown)
        # Some tools mark a folder in a bucket with an empty file that has the folder's own name.
        inside = (item for item in found if item["name"].rstrip("/") != self._prefix.rstrip("/"))
        return {item["name"].rstrip("/").rpartition("/")[2]: item["size"] for item in inside}

    def create(self) -> None:
        """Makes the folder, where the file system has folders."""
        if not self.location.is_object_store:  # There it would make a bucket.
            self.location.call(lambda filesystem: filesystem.makedirs(self.location.path, exist_ok=True))

    def sync(self) -> None:
        """Puts the names of a local folder's files on the disk, and the folder's own."""
        if self.location.is_local:
            file_io.sync_folder(self.location.path)
            file_io.sync_folder(os.path.dirname(self.location.path))

    def write(self, name: str, chunks: Iterable[Buffer], size: int) -> None:
        """Writes a file whose name comes from its bytes, so that one which is there already is as good."""
        try:
            self.location.replace(self.path_of(name), chunks, self.new_partial_path())
        except FileExistsError:
            if self.size_of(name) != size:
                raise

    def new_partial_path(self) -> str:
        """Returns a path at which a file can wait until it is whole."""
        return self.path_of(name_of(_PARTIAL, uuid.uuid4().bytes))

    def remove(self, names: Sequence[str]) -> None:
        self.at_once(lambda name: self.location.remove(self.path_of(name)), names)

    def read(self, wanted: Sequence[tuple[str, Extent]]) -> list[bytes]:
        """Fetches extents of files at the same time, and neighbours in one request. The caller checks the bytes."""
        runs: list[list[Any]] = []  # A name, a start and a stop.
        run_of = {}
        for name, extent in sorted(set(wanted)):
            stop = extent.start + extent.size
            if runs and runs[-1][::2] == [name, extent.start] and stop - runs[-1][1] <= _JOINED_BYTES:
                runs[-1][2] = stop
            else:
                runs.append([name, extent.start, stop])
            run_of[name, extent] = len(runs) - 1, extent.start - runs[-1][1]
        fetched = self.at_once(lambda run: self.exactly(*run), runs)
        return [fetched[run][start : start + item[1].size] for item in wanted for run, start in [run_of[item]]]

    def exactly(self, name: str, start: int, stop: int) -> bytes:
        """Returns a range of a file. A file that is too short is damage, and a failed transfer is tried again."""
        if start == stop:
            return b""
        if stop - start > _TRUSTED_BYTES or stop >= 2**62:
            self._check_reaches(name, stop)
        return self.location.retrying(lambda: self._whole_range(name, start, stop))

    def _whole_range(self, name: str, start: int, stop: int) -> bytes:
        """Makes one attempt at `exactly`."""
        try:
            data = self._range(name, start, stop)
        except (FileNotFoundError, PermissionError, ConnectionError):
            raise
        except OSError:
            self._check_reaches(name, stop)  # A server refuses a range that starts past the end.
            raise
        if len(data) == stop - start:
            return data
        self._check_reaches(name, stop)
        if len(data) > stop - start:
            raise OSError(errno.ENOTSUP, f"The server of {self.shown!r} does not serve ranges of a file")
        raise ConnectionError(f"The connection to {self.shown!r} ended in the middle of {name}. Try again.")

    def _check_reaches(self, name: str, stop: int) -> None:
        """Raises `CorruptDataError` if the file ends before `stop`."""
        if self.size_of(name) < stop:
            raise records.damaged(f"its file {name} is cut short")

    def _range(self, name: str, start: int, stop: int) -> bytes:
        """Returns whatever the file system gives for a range."""
        path = self.path_of(name)
        if not self.location.is_plain_disk:
            call = self.location.call if name == ROOT else self.location.call_cache  # Only the root ever changes.
            return bytes(call(lambda filesystem: filesystem.cat_file(path, start=start, end=stop)))
        with open(path, "rb") as file:  # Several times quicker than through fsspec.
            file.seek(start)
            return file.read(stop - start)

    def at_once(self, work: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Returns `work` of each item. It uses threads, unless a disk answers sooner than a thread starts."""
        results: list[R] = []
        is_quick = self.location.is_plain_disk
        while len(results) < len(items) and (is_quick or len(results) + 1 == len(items)):
            started = time.monotonic()
            results.append(work(items[len(results)]))
            is_quick = time.monotonic() - started < _SLOW_DISK_SECONDS
        if len(results) < len(items):
            with concurrent.futures.ThreadPoolExecutor(urls.REQUESTS_AT_ONCE) as threads:
                results += threads.map(work, items[len(results) :])
        return results
