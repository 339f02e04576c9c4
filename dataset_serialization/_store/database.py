"""A store's file: opening it, and transactions from any thread."""

import contextlib
import errno
import os
import pathlib
import threading
import weakref
from collections.abc import Iterator

from dataset_serialization import _files
from dataset_serialization._store import journal, schema
from dataset_serialization._store.connection import Connection

DEFAULT_TIMEOUT = 60.0
_LOG_BYTES = 32 * 2**20
_LONGEST_TIMEOUT = 2_000_000  # SQLite counts milliseconds in 32 bits.


class Database:
    """Lends a connection to each transaction, so that one thread's long write does not stop another's read.

    Never open the file in any other way: closing any descriptor of a file drops all the process's locks on it.
    """

    def __init__(
        self, path: _files.Path, *, writable: bool = False, create: bool = False, timeout: float = DEFAULT_TIMEOUT
    ) -> None:
        self.path = _checked_path(_files.as_text(path), writable, create)
        self.writable = writable
        self.timeout = min(timeout, _LONGEST_TIMEOUT)
        self._idle: list[Connection] = []
        self._process = os.getpid()
        self._thread = threading.local()
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(_close_all, self._idle)
            if create:
                self._create_if_empty()
            with self._transaction(write=False) as connection:
                schema.check(connection)
            on_failure.pop_all()
        self.close = weakref.finalize(self, _settle_and_close, self._idle, self._process)

    def reading(self) -> contextlib.AbstractContextManager[Connection]:
        """A consistent view. Inside this thread's `writing`, it shows the changes so far."""
        self.check_open()
        current = getattr(self._thread, "connection", None)
        return contextlib.nullcontext(current) if current else self._transaction(write=False)

    @contextlib.contextmanager
    def writing(self) -> Iterator[Connection]:
        """Makes all of the block's changes, or none."""
        self.check_writable()
        current = getattr(self._thread, "connection", None)
        with current.savepoint() if current else self._transaction(write=True):
            yield self._thread.connection

    def vacuum(self) -> None:
        self.check_writable()
        if getattr(self._thread, "connection", None):
            raise ValueError("A store cannot be compacted in the middle of an update.")
        with self._borrowed() as connection:
            journal.begin_writing(connection, self.timeout)
            connection.run("COMMIT")
            connection.run("VACUUM")
            journal.empty_log(connection)

    def check_open(self) -> None:
        if not self.close.alive:
            raise ValueError(f"The store {self.path!r} is closed.")

    def check_writable(self) -> None:
        self.check_open()
        if not self.writable:
            raise PermissionError(f"The store {self.path!r} is open read-only. Open it with mode 'a' to change it.")

    def _create_if_empty(self) -> None:
        with contextlib.closing(self._connect("mode=rwc")) as connection:
            connection.run("PRAGMA page_count")  # Rolls back a creation that was killed.
            if os.path.getsize(self.path) == 0:  # SQLite would also take a file of one byte for empty.
                connection.run(f"PRAGMA page_size = {schema.PAGE_BYTES}")
                connection.run("BEGIN IMMEDIATE")
                if os.path.getsize(self.path) == 0:  # Another process may have been first.
                    schema.create(connection)
                connection.run("COMMIT")

    @contextlib.contextmanager
    def _transaction(self, *, write: bool) -> Iterator[Connection]:
        with contextlib.ExitStack() as stack:
            if write:
                connection = stack.enter_context(self._borrowed())
                journal.begin_writing(connection, self.timeout)
            else:
                connection = self._begin_reading(stack)
            self._thread.connection = connection
            try:
                yield connection
            finally:
                self._thread.connection = None
            if write:
                connection.run("COMMIT")

    def _begin_reading(self, stack: contextlib.ExitStack) -> Connection:
        try:
            connection = stack.enter_context(self._borrowed())
            connection.run("BEGIN")
            connection.run("PRAGMA schema_version")  # Takes the snapshot.
        except PermissionError:
            parameters = journal.lockless_parameters(self.path)
            if parameters is None:
                raise
            # Not kept, since it would not notice a writer that comes later.
            connection = stack.enter_context(contextlib.closing(self._connect(parameters)))
            connection.run("PRAGMA locking_mode = EXCLUSIVE")  # Builds the log's index in memory.
            connection.run("BEGIN")
        return connection

    @contextlib.contextmanager
    def _borrowed(self) -> Iterator[Connection]:
        if self._process != os.getpid():  # SQLite's connections do not survive a fork.
            self._idle, self._process = [], os.getpid()
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self._new_connection()
        try:
            yield connection
        finally:
            if connection.in_transaction:
                connection.run("ROLLBACK")
            self._idle.append(connection)

    def _new_connection(self) -> Connection:
        # Not mode=ro, which cannot clean up after a killed writer. SQLite itself falls back to it.
        connection = self._connect("mode=rw")
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(connection.close)
            connection.run("PRAGMA synchronous = NORMAL")
            connection.run("PRAGMA secure_delete = OFF")  # Where it is on, freeing a page writes it.
            connection.run(f"PRAGMA wal_autocheckpoint = {_LOG_BYTES // schema.PAGE_BYTES}")
            connection.run(f"PRAGMA journal_size_limit = {2 * _LOG_BYTES}")
            on_failure.pop_all()
        return connection

    def _connect(self, parameters: str) -> Connection:
        return Connection(f"{pathlib.Path(self.path).as_uri()}?{parameters}", self.path, self.timeout)


def _checked_path(given: str, writable: bool, create: bool) -> str:
    if _files.is_url(given):
        raise ValueError(f"A store is a local file, so {given!r} cannot be one. Copy it to a local disk.")
    path = os.path.realpath(given)
    folder = os.path.dirname(path)
    if os.path.isdir(path):
        raise IsADirectoryError(errno.EISDIR, "A store is one file, but this is a folder", given)
    if not os.path.exists(path):
        if not create:
            raise FileNotFoundError(errno.ENOENT, "No such store. Mode 'a' or 'w' creates one", given)
        if not os.path.isdir(folder):
            raise FileNotFoundError(errno.ENOENT, "The folder for the store does not exist", given)
    elif not os.path.isfile(path):
        raise OSError(errno.EINVAL, "A store is a regular file, but this is a device or a pipe", given)
    elif not os.access(path, os.R_OK | (os.W_OK if writable else 0)):
        raise PermissionError(errno.EACCES, f"The store cannot be {'written' if writable else 'read'}", given)
    if writable and not os.access(folder, os.W_OK):
        raise PermissionError(errno.EACCES, "The store's folder is read-only, so only mode 'r' opens it", given)
    return path


def _close_all(connections: list[Connection]) -> None:
    while connections:
        connections.pop().close()


def _settle_and_close(connections: list[Connection], process: int) -> None:
    if connections and process == os.getpid():
        wrote = any(connection.has_written for connection in connections)
        with contextlib.closing(connections.pop()) as last:
            _close_all(connections)
            journal.settle(last, wrote=wrote)
