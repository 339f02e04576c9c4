"""One SQLite connection, whose failures name their cause."""

import contextlib
import errno
import sqlite3
from collections.abc import Callable, Iterator
from typing import Any

from dataset_serialization._errors import CorruptDataError

NOT_SQLITE = "is not a client store: it is not an SQLite file."


class Connection:
    """Runs statements. Only their own failures are translated, so an error in a user's code stays as it is."""

    def __init__(self, uri: str, name: str, timeout: float) -> None:
        self.name = name
        try:
            self._sqlite = sqlite3.connect(uri, timeout, isolation_level=None, check_same_thread=False, uri=True)
        except sqlite3.Error as error:
            raise _explained(error, name) from error

    def run(self, statement: str, *parameters: Any) -> list[Any]:
        """Returns every row, so that no unfinished statement keeps a lock."""
        try:
            return self._sqlite.execute(statement, parameters).fetchall()
        except (sqlite3.Error, UnicodeDecodeError) as error:  # SQLite quotes a damaged schema in its message.
            raise _explained(error, self.name) from error

    def value(self, statement: str, *parameters: Any) -> Any:
        """Returns the first column of the first row, or None if there is no row."""
        rows = self.run(statement, *parameters)
        return rows[0][0] if rows else None

    @property
    def in_transaction(self) -> bool:
        return self._sqlite.in_transaction

    @property
    def has_written(self) -> bool:
        return self._sqlite.total_changes > 0

    @contextlib.contextmanager
    def savepoint(self) -> Iterator[Callable[[], object]]:
        """Undoes the block's changes if it fails or calls what is yielded. The enclosing transaction goes on."""
        if not self.in_transaction:
            raise OSError(errno.EIO, "An earlier failure has undone this transaction", self.name)
        self.run("SAVEPOINT step")
        try:
            yield lambda: self.run("ROLLBACK TO step")
        except BaseException:
            if self.in_transaction:  # A full disk ends the whole transaction.
                self.run("ROLLBACK TO step")
                self.run("RELEASE step")
            raise
        self.run("RELEASE step")

    def close(self) -> None:
        self._sqlite.close()


# By SQLite's fixed text for each result code, since Python 3.10 does not give the code.
_SYSTEM_FAILURES = {
    "database or disk is full": (errno.ENOSPC, "The disk is full, so the change was not made. Free some space"),
    "disk I/O error": (errno.EIO, "Disk I/O error: the disk may be full, over a quota, or failing"),
    "database is locked": (errno.ETIMEDOUT, "Another writer holds the store. Try again, or raise timeout="),
    "locking protocol": (errno.ETIMEDOUT, "The store's locks kept changing hands. Try again"),
    "attempt to write a readonly database": (errno.EACCES, "The store or its folder cannot be written"),
    "unable to open database file": (errno.EACCES, "Cannot open the store or a file that SQLite keeps beside it"),
}


def _explained(error: Exception, name: str) -> Exception:
    cause = str(error)
    if cause in _SYSTEM_FAILURES:
        return OSError(*_SYSTEM_FAILURES[cause], name)  # OSError picks the subclass for the number.
    if cause == "file is not a database":
        return CorruptDataError(f"{name!r} {NOT_SQLITE}")
    return CorruptDataError(f"The store {name!r} is damaged: SQLite reports {cause[:200]!r}.")
