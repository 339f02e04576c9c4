"""Wraps one SQLite connection, so that its failures are errors that name their cause."""

import errno
import os
import sqlite3
from collections.abc import Iterable
from typing import Any

from dataset_serialization._errors import CorruptDataError, SizeLimitError

NOT_SQLITE = "is not a client store: it is not an SQLite file."
_MALFORMED = "database disk image is malformed"


class Connection:
    """Runs statements, and translates their failures. An error in a user's code passes as it is.

    Attributes:
        version: the store's format, as the present transaction sees it.
    """

    def __init__(self, uri: str, name: str, timeout: float) -> None:
        self.name = name
        self.version = 0
        self.process = os.getpid()
        self.is_open = True
        self._timeout = timeout
        try:
            self.sqlite = sqlite3.connect(uri, timeout, isolation_level=None, check_same_thread=False, uri=True)
        except sqlite3.Error as error:
            raise _explained(error, name) from error

    def run(self, statement: str, *parameters: Any) -> list[Any]:
        """Runs a statement and returns all of its rows, so that no unfinished statement keeps a lock."""
        self.check_process()
        try:
            try:
                return self._all_rows(statement, parameters)
            except sqlite3.DatabaseError as error:
                # SQLite reports a read that failed with EIO as damage. Real damage is still there the second time.
                if str(error) != _MALFORMED or not statement.startswith(("SELECT", "PRAGMA")):
                    raise
                return self._all_rows(statement, parameters)
        except (sqlite3.Error, UnicodeDecodeError) as error:  # SQLite quotes a damaged schema in its message.
            raise _explained(error, self.name) from error

    def _all_rows(self, statement: str, parameters: tuple[Any, ...]) -> list[Any]:
        # No name holds the cursor, so an interrupt frees it, and its lock, even if the traceback is kept.
        return self.sqlite.execute(statement, parameters).fetchall()

    def run_for_each(self, statement: str, rows: Iterable[tuple[Any, ...]]) -> None:
        """Runs a statement once for each row of parameters."""
        self.check_process()
        try:
            self.sqlite.executemany(statement, rows)
        except sqlite3.Error as error:
            raise _explained(error, self.name) from error

    def value(self, statement: str, *parameters: Any) -> Any:
        """Returns the first column of the first row, or None if there is no row."""
        rows = self.run(statement, *parameters)
        return rows[0][0] if rows else None

    def set_timeout(self, seconds: float) -> None:
        """Sets how long SQLite waits for a lock."""
        if seconds != self._timeout:
            self._timeout = -1  # Unknown, if the next line is interrupted.
            self.run(f"PRAGMA busy_timeout = {int(seconds * 1000)}")
            self._timeout = seconds

    @property
    def in_transaction(self) -> bool:
        return self.is_open and self.process == os.getpid() and self.sqlite.in_transaction

    def roll_back(self) -> None:
        if self.in_transaction:
            self.run("ROLLBACK")

    def close(self) -> None:
        """Closes the connection, unless it belongs to the process that this one was forked from."""
        if self.process == os.getpid():
            self.sqlite.close()
            self.is_open = False

    def check_process(self) -> None:
        """Raises `RuntimeError` in a forked child, which must not use its parent's connection."""
        if self.process != os.getpid():
            raise forked_while_in_use(self.name)


def forked_while_in_use(name: str) -> RuntimeError:
    """Returns the error for a child that was forked in the middle of a store's call."""
    return RuntimeError(
        f"This process was forked while its parent was reading or writing {name!r}, so it cannot use that store: "
        "SQLite's locks do not survive a fork. Fork between the store's calls, or use the start method 'spawn'."
    )


def held_by_another_writer(name: str) -> OSError:
    """Returns the `TimeoutError` for a lock that did not become free."""
    return OSError(*_SYSTEM_FAILURES["database is locked"], name)


# By SQLite's fixed text for each result code, since Python 3.10 does not give the code.
_SYSTEM_FAILURES = {
    "database or disk is full": (errno.ENOSPC, "The disk is full, so the change was not made. Free some space"),
    "disk I/O error": (errno.EIO, "Disk I/O error: the disk may be full, over a quota, or failing"),
    "database is locked": (errno.ETIMEDOUT, "Another writer holds the store. Try again, or raise timeout="),
    "database table is locked": (errno.EBUSY, "A table of the store is in use by an unfinished call"),
    "interrupted": (errno.EINTR, "The call was interrupted"),
    "locking protocol": (errno.ETIMEDOUT, "The store's locks kept changing hands. Try again"),
    "attempt to write a readonly database": (errno.EACCES, "The store or its folder cannot be written"),
    "access permission denied": (errno.EACCES, "The store cannot be locked"),
    "unable to open database file": (
        errno.EACCES,
        "Cannot open the store or a file that SQLite keeps beside it. Check their permissions, the disk, and the "
        "limit on open files",
    ),
}


def _explained(error: Exception, name: str) -> Exception:
    """Returns the package's error for SQLite's. Its statements are fixed, so one that fails otherwise met damage."""
    cause = str(error)
    if cause in _SYSTEM_FAILURES:
        return OSError(*_SYSTEM_FAILURES[cause], name)  # OSError picks the subclass for the number.
    if isinstance(error, sqlite3.ProgrammingError) and "closed" in cause:
        return ValueError(f"The store {name!r} is closed.")
    if cause == "file is not a database":
        return CorruptDataError(f"{name!r} {NOT_SQLITE}")
    if cause == "string or blob too big":
        return SizeLimitError(f"An id or the metadata passes SQLite's limit of a gigabyte, so {name!r} cannot hold it.")
    return CorruptDataError(f"The store {name!r} is damaged: SQLite reports {cause[:200]!r}.")
