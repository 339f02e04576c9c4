"""Runs the transactions of an open store, from any thread, on a pool of sessions.

No failure or interrupt leaves a transaction open or a lock held.

SQLite keeps one record of a file's locks for all of a process's connections. A forked child inherits the record but not
the locks, so even its own new connections would lose writes. The parent therefore closes its connections before a fork.
"""

import contextlib
import ctypes
import errno
import os
import pathlib
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from dataset_serialization._errors import CorruptDataError, warn
from dataset_serialization._io import file_io
from dataset_serialization._store.sqlite import schema, store_file
from dataset_serialization._store.sqlite import session as sessions
from dataset_serialization._store.sqlite.connection import NOT_SQLITE, Connection, forked_while_in_use
from dataset_serialization._store.sqlite.locks import Identity
from dataset_serialization._store.sqlite.session import Session
from dataset_serialization._store.sqlite.store_file import StoreFile

DEFAULT_TIMEOUT = 60.0
_LONGEST_TIMEOUT = 2_000_000  # SQLite counts milliseconds in 32 bits.
_RETRY_SECONDS = 0.02

T = TypeVar("T")
Work = Callable[[Connection], T]


_CLOSING_WAIT_SECONDS = 1.0


_FORK_WAIT_SECONDS = 1.0
_POLL_SECONDS = 0.001

_pools: "weakref.WeakSet[_Pool]" = weakref.WeakSet()
_opening = threading.RLock()  # A fork holds it.
_inherited_files: set[Identity] = set()


class Database:
    """Lends a connection to each transaction, so that one thread's long write does not stop another's read.

    A transaction is a function and not a `with` block, since an interrupt can land inside a context manager's own
    code and skip its exit.
    """

    def __init__(
        self, path: file_io.Path, *, writable: bool = False, create: bool = False, timeout: float = DEFAULT_TIMEOUT
    ) -> None:
        self.writable = writable
        self.timeout = min(timeout, _LONGEST_TIMEOUT)
        self._file = store_file.StoreFile(file_io.as_text(path), writable, create, self.timeout)
        self.path = self._file.path
        self._lender = _Lender(self._file)
        self._current: dict[int, Session] = {}  # By thread.
        self.close = weakref.finalize(self, self._lender.close)
        try:
            if create:
                self._lender.lend(Session.create_if_empty)
            self.read(schema.check, is_brief=True)
        except BaseException:
            self.close.detach()
            self._lender.close(tidy=False)
            raise

    def read(self, work: Work[T], is_brief: bool = False) -> T:
        """Calls `work` in a read transaction. Inside this thread's `write`, it sees the changes so far.

        `is_brief` is for a few quick statements, which then never keep the log from being folded.
        """
        self.check_open()
        if current := self._in_progress():
            return work(current.connection)

        def transaction(session: Session) -> T:
            session.begin_reading(is_brief)
            try:
                result = self._as_current(session, work)
            except CorruptDataError:
                session.check_read()  # It may know a better reason.
                raise
            session.check_read()
            return result

        return self._lender.lend(transaction)

    def query_if_ready(self, statement: str, *parameters: Any) -> list[Any]:
        """Runs one query without a transaction, if it safely can. After an empty result, ask again through `read`."""
        return [] if self._current or not self.close.alive else self._lender.query_if_ready(statement, *parameters)

    def write(self, work: Work[T], sync: bool = True) -> T:
        """Makes all of the changes of `work`, or none. A store of an earlier format is migrated with them.

        Without `sync`, the changes survive a kill, and survive a power cut only after the next call of `sync`.
        """
        self.check_writable()
        if current := self._in_progress():
            if not current.is_writing:
                raise ValueError("A store cannot be changed in the middle of one of its own reading calls.")
            return _nested(current.connection, work)

        def transaction(session: Session) -> T:
            session.begin_writing(self.timeout, sync)
            self._lender.last_writer = os.getpid()
            schema.migrate(session.connection)
            result = self._as_current(session, work)
            session.commit()
            return result

        if store_file.size_at(self._file.log_path) > sessions.LOG_BYTES:
            self._lender.fold_log(self.timeout)
        return self._lender.lend(transaction)

    def sync(self) -> None:
        """Puts the writes that were made without `sync` on the disk."""

        def sync_log(session: Session) -> None:
            session.begin_reading(is_brief=True)
            session.sync_log()

        self._lender.lend(sync_log)

    def vacuum(self, wait: bool = True) -> None:
        """Gives back unused space. Without `wait`, a reader at work only delays the shrinking."""
        self.check_writable()
        if self._in_progress():
            raise ValueError("A store cannot be compacted in the middle of an update.")

        def rebuild(session: Session) -> None:
            session.begin_writing(self.timeout)
            session.vacuum()

        self.write(lambda connection: None)
        self._lender.lend(rebuild)
        deadline = time.monotonic() + self.timeout
        while not self._lender.fold_log(self.timeout):
            if not wait:
                return
            if time.monotonic() > deadline:
                return warn(
                    f"The store {self.path!r} has not shrunk, and still holds its deleted data, since another "
                    "connection is in the middle of a read. Call compact() again when that has finished."
                )
            time.sleep(_RETRY_SECONDS)
        self._lender.lend(self._cut_folded_log)

    def _cut_folded_log(self, session: Session) -> None:
        """Shortens the log's file, which SQLite does at the first write after all of the log was folded."""
        session.begin_writing(self.timeout)
        session.connection.run("PRAGMA journal_size_limit = 0")
        session.commit()  # It writes the log's new mark.
        session.connection.run(f"PRAGMA journal_size_limit = {sessions.LOG_BYTES}")

    def check_open(self) -> None:
        """Raises `ValueError` after `close`."""
        if not self.close.alive:
            raise ValueError(f"The store {self.path!r} is closed.")

    def check_writable(self) -> None:
        """Raises unless the store is open for writing."""
        self.check_open()
        if not self.writable:
            raise PermissionError(f"The store {self.path!r} is open read-only. Open it with mode 'a' to change it.")

    def _in_progress(self) -> Session | None:
        return self._current.get(threading.get_ident())

    def _as_current(self, session: Session, work: Work[T]) -> T:
        """Calls `work`, and lets the store's calls inside it join the same transaction."""
        thread = threading.get_ident()
        try:
            try:
                self._current[thread] = session
                return work(session.connection)
            finally:
                self._current.pop(thread, None)
        finally:  # Again, in case an interrupt cut the first short.
            self._current.pop(thread, None)


def _nested(connection: Connection, work: Work[T]) -> T:
    """Calls `work` inside a transaction, and undoes only its changes if it fails."""
    connection.check_process()
    if not connection.in_transaction:
        raise OSError(errno.EIO, "An earlier failure has undone this transaction", connection.name)
    connection.run("SAVEPOINT step")
    try:
        result = work(connection)
    except BaseException:
        if connection.in_transaction:  # A full disk ends the whole transaction.
            connection.run("ROLLBACK TO step")
            connection.run("RELEASE step")
        raise
    connection.run("RELEASE step")
    return result


def is_sqlite_file(path: file_io.Path) -> bool:
    """Returns whether the file is SQLite's, even a damaged one, so that an error about it comes from the store."""
    name = os.path.realpath(path)
    if not os.path.isfile(name) or os.path.getsize(name) <= 1:
        return False
    # Through SQLite: reading the header with open() would drop this process's locks on the file.
    try:
        with contextlib.closing(Connection(f"{pathlib.Path(name).as_uri()}?immutable=1", name, 0)) as connection:
            connection.run("PRAGMA schema_version")
    except CorruptDataError as error:
        return NOT_SQLITE not in str(error)
    return True


class _Lender:
    """Lends out the sessions of one store. It is apart from `Database`, so that it can close them when that is freed.

    Attributes:
        last_writer: the last process that wrote through this object.
    """

    def __init__(self, file: StoreFile) -> None:
        self._file = file
        self._pool = _Pool(file)
        self._is_closed = False
        self.last_writer: int | None = None

    def lend(self, work: Callable[[Session], T]) -> T:
        """Calls `work` with a session, and rolls back whatever it leaves unfinished."""
        lent: list[Session] = []
        try:
            try:
                lent.append(self._pool.take() or self._pool.open())
                return work(lent[0])
            finally:
                self._give_back(lent)
        finally:  # Again, in case an interrupt cut the first short.
            self._give_back(lent)

    def query_if_ready(self, statement: str, *parameters: Any) -> list[Any]:
        """Calls `Session.query_if_unchanged` on an idle session. It takes no lock, so there is none to release."""
        if not (session := self._pool.take()):
            return []
        try:
            return session.query_if_unchanged(statement, *parameters)
        finally:
            self._pool.idle.append(session)

    def fold_log(self, timeout: float) -> bool:
        """Folds the log into the file while no writer can begin, and returns whether that took all of it."""

        def fold(writer: Session) -> bool:
            writer.begin_writing(timeout)
            return self.lend(Session.fold_log)

        return self.lend(fold)

    def close(self, tidy: bool = True) -> None:
        """Closes the sessions. Without `tidy`, it leaves the files exactly as they are."""
        # So that the file holds this store's writes even if others keep it open. If that fails, the log has them.
        with contextlib.suppress(OSError, CorruptDataError, RuntimeError):
            if self.last_writer == os.getpid() and os.path.exists(self._file.log_path):
                self.fold_log(min(self._file.timeout, _CLOSING_WAIT_SECONDS))
        self._is_closed = True
        self._pool.close_idle(tidy)
        self._file.close()

    def _give_back(self, lent: list[Session]) -> None:
        """Ends the lent session's transaction, and makes the session idle. It may be called again."""
        if lent:
            lent[0].end()
            session = lent.pop()
            if session.is_open:
                self._pool.idle.append(session)
            if self._is_closed:  # By another thread, in the middle of this one's call.
                self._pool.close_idle()


class _Pool:
    """Holds the sessions of one open store.

    Attributes:
        idle: those that no thread is using.
    """

    def __init__(self, file: StoreFile) -> None:
        self.file = file
        self.idle: list[Session] = []
        self._opened: weakref.WeakSet[Session] = weakref.WeakSet()
        with _opening:
            _pools.add(self)

    def open(self) -> Session:
        """Returns a new session. No fork happens meanwhile."""
        if self.file.identity in _inherited_files:
            raise forked_while_in_use(self.file.path)
        with _opening:
            session = Session(self.file)
            self._opened.add(session)
        return session

    def take(self) -> Session | None:
        """Returns an idle session, if there is one."""
        try:
            return self.idle.pop()
        except IndexError:
            return None

    def close_idle(self, tidy: bool = True) -> None:
        while session := self.take():
            session.close(tidy)

    def still_open(self) -> list[Session]:
        return [session for session in self._opened if session.is_open]


def _before_fork() -> None:
    """Closes every idle session, and waits briefly for those that other threads are using."""
    _opening.acquire()
    deadline = time.monotonic() + _FORK_WAIT_SECONDS
    for pool in _pools:
        pool.close_idle()
        while pool.still_open() and time.monotonic() < deadline:  # Another thread may be about to finish.
            time.sleep(_POLL_SECONDS)
            pool.close_idle()


def _in_child() -> None:
    """Marks the sessions that were in use during the fork, so that the child never touches their files."""
    for pool in _pools:
        for session in pool.still_open():
            session.is_open = False
            _inherited_files.add(pool.file.identity)
            if session.opened:  # Never freed, since that would end the parent's transaction in their shared memory.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(session.opened.sqlite))
        pool.idle.clear()
    _opening.release()


os.register_at_fork(before=_before_fork, after_in_parent=_opening.release, after_in_child=_in_child)
