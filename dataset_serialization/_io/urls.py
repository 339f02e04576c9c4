"""Reaches files through fsspec. Its errors are sorted by their cause here, and lose any credentials."""

import contextlib
import ctypes
import errno
import os
import random
import re
import threading
import time
import urllib.parse
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
StorageOptions = Mapping[str, Any] | None

REQUESTS_AT_ONCE = 64
RETRY_SECONDS = (0.05, 0.25, 1.0)  # The pause before each further attempt at a read.
_READ_AHEAD_BYTES = 8 * 2**20
_PROTOCOL = r"[a-zA-Z][a-zA-Z0-9+.-]*"
_URL = re.compile(rf"({_PROTOCOL}::)*{_PROTOCOL}://")
_USER = re.compile(r"(?<=://)[^/\s]*@|(?<=://)[^/\s:@]+:(?!\d+/)[^@\s]*@")  # The second: a password with a slash.
_QUERY = re.compile(r"(://[^?\s]*)\?([^\s'\"]*)")
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
# They have no folders, and their libraries retry a failed request.
_OBJECT_STORES = {*_EXTRAS, "abfs", "abfss", "az"}
_PUBLIC_OPTIONS = {"endpoint_url", "host", "region_name", "project"}
_LOST_ERRNOS = {errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.ENETDOWN}
# Of botocore, aiohttp, requests and others, which share no base class.
_LOST_CLASSES = re.compile("Connect|Timeout|Payload|IncompleteRead|ResponseStreaming|Transport|ChunkedEncoding")
_BUSY_STATUSES = {408, 429, 500, 502, 503, 504}
_jitter = random.SystemRandom()  # Not the shared generator, which the user may have seeded.

_filesystems: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()  # Those in use, by id.
_held_over_forks: list[list[Any]] = []


def _hold_filesystems() -> None:
    """Keeps the file systems alive over a fork, since fsspec lets go of them as soon as the child starts."""
    _held_over_forks.append([each() for each in _filesystems.valuerefs()])


def _never_close_inherited() -> None:
    """Keeps a forked child from closing sockets that its parent still uses, which would hang the parent."""
    inherited = _held_over_forks.pop()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))  # Not even freed when the interpreter ends.
    ids = set(map(id, inherited))
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]  # These run at exit too.
        if (call := finalizer.peek()) and id(call[0]) in ids:
            finalizer.detach()


if hasattr(os, "register_at_fork"):  # Windows cannot fork.
    os.register_at_fork(
        before=_hold_filesystems, after_in_parent=_held_over_forks.pop, after_in_child=_never_close_inherited
    )


def is_url(text: str) -> bool:
    """Whether fsspec takes the text for a URL, which includes chains such as `zip://::s3://bucket/a.zip`."""
    return bool(_URL.match(text))


def shown(text: str) -> str:
    """Returns the text without the user, the password and the query of each URL in it."""
    return _QUERY.sub(r"\1?...", _USER.sub("", text))


class _Connected(NamedTuple):
    """A file system, the one that caches it if the URL asks for that, and the path of the URL in them."""

    filesystem: Any
    cache: Any
    path: str


class Endpoint:
    """An fsspec file system, and the path in it of a URL or a local path. It pickles with its credentials.

    A cache in the URL, such as `simplecache::`, serves only `call_cache`. All else goes past it.

    Attributes:
        shown: what messages call it.
        path: what its file system calls it.
    """

    def __init__(self, url: str, storage_options: StorageOptions = None) -> None:
        if not isinstance(storage_options, Mapping | None):
            raise TypeError(f"storage_options must be a dict or None, not {type(storage_options).__name__}.")
        self.url = url if is_url(url) else os.path.abspath(url)
        self.options = dict(storage_options or {})
        self.shown = shown(self.url)
        self._start()
        # A local path stays as it is, where fsspec would take a "::" in it for a chain.
        self.path = self._first.path if is_url(url) else self.url
        self._protocols = set(_each_string(self._first.filesystem.protocol))

    def __reduce__(self) -> Any:
        return Endpoint, (self.url, self.options)

    def __repr__(self) -> str:
        return f"<{self.shown}>"

    @property
    def is_object_store(self) -> bool:
        return bool(self._protocols & _OBJECT_STORES)

    @property
    def is_local(self) -> bool:
        """Whether its paths are those of this machine."""
        return bool(getattr(self._first.filesystem, "local_file", False))

    @property
    def is_plain_disk(self) -> bool:
        """Whether `os` can be used in place of fsspec: not so under a cache, or for a subclass of the local system."""
        return self._first.cache is None and type(self._first.filesystem).__module__ == "fsspec.implementations.local"

    @property
    def can_rename(self) -> bool:
        """Whether `move` is one step, which fails once its source has been removed. fsspec's own `mv` is a copy."""
        filesystem = self._first.filesystem
        if self.is_object_store:
            return "gcs" in self._protocols and hasattr(filesystem, "mv_file")
        return type(filesystem).mv.__module__ != "fsspec.spec"

    def _start(self) -> None:
        self._first, self._threads, self._cache_lock = self._connect(), threading.local(), threading.Lock()
        self._pid = os.getpid()

    def _connect(self) -> _Connected:
        """Returns a file system for the URL, or raises an error that says what to install."""
        import fsspec  # Slow to import, and not needed for a local file.
        from fsspec.implementations.cached import CachingFileSystem
        from fsspec.implementations.dirfs import DirFileSystem

        url, options = self.url if is_url(self.url) else "file:///", self.options
        for protocol in (match[1] for match in re.finditer(rf"(?:^|::)({_PROTOCOL})(?=:)", url)):
            try:
                kind = fsspec.get_filesystem_class(protocol)
            except ImportError as error:
                extra = _EXTRAS.get(protocol)
                remedy = f'In a clone of dataset-serialization, run: pip install ".[{extra}]"' if extra else str(error)
                raise ImportError(f"{protocol}:// needs a library that is not installed. {remedy}") from error
            except ValueError:
                raise ValueError(
                    f"fsspec has no file system for {self.shown!r}. Give a local file or folder, or another URL."
                ) from None
            if url.startswith(f"{protocol}://") and _EXTRAS.get(protocol) == "s3":
                # botocore would make ten requests at a time. The option replaces all of the configured one.
                configured = fsspec.config.apply_config(kind, options).get("config_kwargs") or {}
                options = {**options, "config_kwargs": {"max_pool_connections": REQUESTS_AT_ONCE, **configured}}
        filesystem, path = self.guarded(lambda: fsspec.core.url_to_fs(url, **options))
        cache = None
        while isinstance(filesystem, CachingFileSystem):
            cache, filesystem = cache or filesystem, filesystem.fs
        while cache is None and isinstance(filesystem, DirFileSystem):  # It hides what the one inside can do.
            filesystem, path = filesystem.fs, f"{filesystem.path.rstrip('/')}/{path}".rstrip("/")
        _filesystems[id(filesystem)] = filesystem
        return _Connected(filesystem, cache, path)

    def _connected(self) -> _Connected:
        """Returns a file system that this thread of this process may use."""
        if self._pid != os.getpid():  # A forked child cannot use its parent's connections.
            self._start()
        if self._first.filesystem.async_impl or self.is_local:
            return self._first
        if not hasattr(self._threads, "own"):  # Such as FTP's, whose one connection threads cannot share.
            self._threads.own = self._connect()
        return self._threads.own

    def call(self, work: Callable[[Any], T]) -> T:
        """Returns `work(filesystem)`, and raises as `guarded` does."""
        filesystem = self._connected().filesystem
        return self.guarded(lambda: work(filesystem))

    def call_cache(self, work: Callable[[Any], T]) -> T:
        """Does what `call` does, through the URL's cache if it has one."""
        cache = self._connected().cache
        if cache is None:
            return self.call(work)
        with self._cache_lock:  # A cache shows other threads a file that it is still downloading.
            return self.guarded(lambda: work(cache))

    def read(self, work: Callable[[Any], T]) -> T:
        """Does what `call` does, and tries again after a lost connection. `work` must change nothing."""
        return self.retrying(lambda: self.call(work))

    def retrying(self, attempt: Callable[[], T]) -> T:
        """Calls `attempt` a few times while it raises `ConnectionError`, unless the library does that itself."""
        for pause in () if self.is_object_store else RETRY_SECONDS:
            with contextlib.suppress(ConnectionError):
                return attempt()
            time.sleep(pause * _jitter.uniform(0.5, 1))  # So that throttled readers do not all return at once.
        return attempt()

    def guarded(self, work: Callable[[], T]) -> T:
        """Returns `work()`, and translates its errors.

        They become `FileNotFoundError`, `PermissionError`, `ConnectionError` or, for any other cause, `OSError`.
        """
        try:
            return work()
        except (MemoryError, Warning):
            raise
        except Exception as error:
            sorted_error = self._sorted(error)
        raise sorted_error  # Out here, so that no traceback shows the library's own error, which may hold credentials.

    def _sorted(self, error: Exception) -> OSError:
        """Returns the builtin error that stands for a library's."""
        causes = list(_causes(error))
        said = self._without_secrets("; ".join(f"{type(cause).__name__}: {cause}" for cause in causes))[:1000]
        # fsspec's HTTP file system says "not found" for every failure, so the cause decides.
        statuses = {status for cause in causes for status in _http_statuses(cause)}
        if statuses & {401, 403} or any(map(_is_refusal, causes)):
            remedy = " Check the credentials." if is_url(self.url) else ""
            return PermissionError(errno.EACCES, f"Access to {self.shown!r} was refused.{remedy} ({said})")
        if any(map(_is_lost_connection, causes)):
            return ConnectionError(f"The connection to {self.shown!r} failed. Try again. ({said})")
        if statuses & _BUSY_STATUSES:
            return ConnectionError(f"The server of {self.shown!r} is busy or failing. Try again. ({said})")
        if isinstance(error, FileNotFoundError) and not statuses & set(range(500, 600)):
            return FileNotFoundError(errno.ENOENT, f"Not found ({said})", self.shown)
        number = errno.EEXIST if isinstance(error, FileExistsError) else getattr(error, "errno", None)
        return OSError(number if isinstance(number, int) else errno.EIO, f"Cannot use {self.shown!r}: {said}")

    def _without_secrets(self, text: str) -> str:
        """Returns the text with every credential of the URL and of the options blanked out."""
        secrets = set(_each_string(self.options))
        for match in _USER.finditer(self.url):
            secrets.update(match[0][:-1].split(":", 1))
        for match in _QUERY.finditer(self.url):
            secrets.update(part for part in re.findall("=([^&]*)", match[2]) if len(part) >= 8)
        secrets |= {change(secret) for secret in secrets for change in (urllib.parse.quote, urllib.parse.unquote)}
        for secret in sorted(filter(None, secrets), key=len, reverse=True):
            text = text.replace(secret, "***")
        return shown(text)

    def size_of(self, path: str) -> int:
        def ask(filesystem: Any) -> int:
            filesystem.invalidate_cache(path)
            return filesystem.size(path)

        return self.read(ask)

    def replace(self, path: str, chunks: Iterable[Any], temporary: str | None = None) -> None:
        """Writes a file that shows whole or not at all. `temporary` is its path meanwhile, where it needs one.

        Raises:
            FileExistsError: there is such a file, and this file system cannot replace one in a single step.
        """
        # An object store shows a file once it is whole. The exception is a zonal bucket of GCS, which can rename.
        is_direct = self.is_object_store and not self.can_rename
        written = path if is_direct else temporary or f"{path}.{uuid.uuid4().hex}.tmp"
        try:
            self.write(written, chunks)
            if not is_direct:
                self.move(written, path)
        except BaseException:
            if not is_direct:
                with contextlib.suppress(OSError):
                    self.remove(written)
            raise
        self._forget_cached(path)

    def write(self, path: str, chunks: Iterable[Any]) -> None:
        """Writes a file under its final name. A local one is on the disk when this returns."""
        file = self.call(lambda filesystem: filesystem.open(path, "wb"))
        try:
            for chunk in chunks:  # Their own errors pass as they are.
                self.guarded(lambda: file.write(chunk))  # noqa: B023
            if self.is_local:
                self.guarded(file.flush)
                self.guarded(lambda: os.fsync(file.fileno()))
            self.guarded(file.close)
        except BaseException:
            with contextlib.suppress(OSError):
                self.guarded(file.discard if self.is_object_store else file.close)
            if self.is_object_store:
                file.closed = True  # Closing it, as the garbage collector would, uploads what it has.
            raise

    def move(self, source: str, target: str) -> None:
        """Gives a file another name, and raises as `replace` does. Neither name is taken for a pattern."""
        if not self.can_rename:
            self.call(lambda filesystem: filesystem.cp_file(source, target))
            return self.remove(source)
        if self.is_object_store:
            return self.call(lambda filesystem: filesystem.mv_file(source, target))
        self.call(lambda filesystem: filesystem.mv(source, target))
        with contextlib.suppress(FileNotFoundError):
            self.size_of(source)  # WebHDFS does nothing if the target exists, and reports no error.
            problem = "This file system cannot replace a file in one step. Write to a new URL, or delete the old one"
            raise FileExistsError(errno.EEXIST, problem, self.shown)

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.call(lambda filesystem: filesystem.rm_file(path))

    def condition_of_no_change(self, path: str, exists: bool) -> dict[str, str]:
        """Returns the keywords that make `pipe_file` fail if the file has changed by then. Most systems have none."""
        if not exists:
            return {"mode": "create"} if self.is_object_store or "memory" in self._protocols else {}
        if "s3" not in self._protocols:
            return {}
        etag = self.read(lambda filesystem: filesystem.info(path, refresh=True)).get("ETag")
        return {"IfMatch": etag} if etag else {}

    def _forget_cached(self, path: str) -> None:
        """Drops a file that has been replaced from the URL's cache."""
        if cache := self._connected().cache:
            with contextlib.suppress(OSError):
                cache.pop_from_cache(path)
                if isinstance(copy := cache._check_file(path), str):  # `simplecache` has no public way.
                    os.remove(copy)


class GuardedFile:
    """A binary file that can seek, whose calls go through `guarded`, which translates their errors."""

    def __init__(self, file: Any, guarded: Callable[[Callable[[], Any]], Any]) -> None:
        self._file, self._guarded = file, guarded

    def read(self, size: int = -1) -> bytes:
        return self._guarded(lambda: self._file.read(size))

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> None:
        self._guarded(lambda: self._file.seek(offset, whence))

    def tell(self) -> int:
        return self._guarded(self._file.tell)

    def close(self) -> None:
        self._guarded(self._file.close)


class Reader(GuardedFile):
    """The file at an endpoint, which tries a failed read again. Without `read_ahead` it fetches only what is read."""

    def __init__(self, endpoint: Endpoint, read_ahead: bool) -> None:
        caching = {"cache_type": "readahead" if read_ahead else "none", "block_size": _READ_AHEAD_BYTES}
        # s3fs answers from an earlier listing of the folder, which lacks a file that has come or changed since.
        endpoint.call(lambda filesystem: filesystem.invalidate_cache(endpoint.path))
        file = endpoint.retrying(
            lambda: endpoint.call_cache(lambda filesystem: filesystem.open(endpoint.path, "rb", **caching))
        )
        super().__init__(file, endpoint.guarded)
        self._endpoint = endpoint

    def read(self, size: int = -1) -> bytes:
        start = self.tell()

        def attempt() -> bytes:
            if self.tell() != start:
                self.seek(start)
            return GuardedFile.read(self, size)

        return self._endpoint.retrying(attempt)


def _each_string(value: Any) -> Iterator[str]:
    """Yields each string in a nest of options that may be a secret."""
    if isinstance(value, str):
        yield value
        yield from (word for word in value.split()[1:] if len(word) >= 8)  # As in "Bearer TOKEN".
    elif isinstance(value, Mapping):
        yield from _each_string([held for name, held in value.items() if name not in _PUBLIC_OPTIONS])
    elif isinstance(value, (list, tuple)):
        for held in value:
            yield from _each_string(held)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yields an error and its nearest causes."""
    for _ in range(3):
        if error is not None:
            yield error
            error = error.__cause__


def _http_statuses(error: BaseException) -> list[int]:
    """Returns the status from wherever aiohttp, gcsfs, Azure, requests or botocore keeps it."""
    response = vars(error).get("response")
    found = [vars(error).get(name) for name in ("status", "code", "status_code")]
    found.append(getattr(response, "status_code", None))
    if isinstance(response, Mapping):
        found.append(response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
    return [int(status) for status in found if isinstance(status, (int, str)) and str(status).isdecimal()]


def _is_refusal(error: BaseException) -> bool:
    is_from_gcsfs = type(error) is OSError and str(error).startswith("Forbidden")
    return is_from_gcsfs or isinstance(error, PermissionError) or "Credential" in type(error).__name__


def _is_lost_connection(error: BaseException) -> bool:
    names = " ".join(kind.__name__ for kind in type(error).__mro__)
    return getattr(error, "errno", None) in _LOST_ERRNOS or bool(_LOST_CLASSES.search(names))
