"""An open store's transactions, from any thread."""

import contextlib
import errno
import os
import pathlib
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from dataset_serialization._errors import CorruptDataError, warn
from dataset_serialization._io import file_io
from dataset_serialization._store.sqlite import schema, store_file
from dataset_serialization._store.sqlite import session as sessions
from dataset_serialization._store.sqlite.connection import NOT_SQLITE, Connection
from dataset_serialization._store.sqlite.lending import Lender, T
from dataset_serialization._store.sqlite.session import Session

DEFAULT_TIMEOUT = 60.0
_LONGEST_TIMEOUT = 2_000_000  # SQLite counts milliseconds in 32 bits.
_RETRY_SECONDS = 0.02

Work = Callable[[Connection], T]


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
        self._lender = Lender(self._file)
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
        """Shows `work` one state of the store. Inside this thread's `write`, that has the changes so far.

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
        """Runs one query, which version 1 need not understand, by a short cut. No rows may mean: use `read`."""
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
        if not self.close.alive:
            raise ValueError(f"The store {self.path!r} is closed.")

    def check_writable(self) -> None:
        self.check_open()
        if not self.writable:
            raise PermissionError(f"The store {self.path!r} is open read-only. Open it with mode 'a' to change it.")

    def _in_progress(self) -> Session | None:
        return self._current.get(threading.get_ident())

    def _as_current(self, session: Session, work: Work[T]) -> T:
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
    """Undoes the changes of `work` if it fails. The enclosing transaction goes on."""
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
    """Whether the file is SQLite's, even a damaged one, so that an error about it comes from the store."""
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
