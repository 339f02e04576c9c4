"""Lending a session to a function, so that no failure or interrupt leaves a transaction open or a lock held."""

import contextlib
import os
from collections.abc import Callable
from typing import Any, TypeVar

from dataset_serialization._errors import CorruptDataError
from dataset_serialization._store.sqlite.pool import Pool
from dataset_serialization._store.sqlite.session import Session
from dataset_serialization._store.sqlite.store_file import StoreFile

_CLOSING_WAIT_SECONDS = 1.0

T = TypeVar("T")


class Lender:
    """The sessions of one open store. It is apart from `Database`, so that it can close them when that is collected.

    Attributes:
        last_writer: the last process that wrote through this object.
    """

    def __init__(self, file: StoreFile) -> None:
        self._file = file
        self._pool = Pool(file)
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
        if lent:
            lent[0].end()
            session = lent.pop()
            if session.is_open:
                self._pool.idle.append(session)
            if self._is_closed:  # By another thread, in the middle of this one's call.
                self._pool.close_idle()
