"""A store's file, and the files that SQLite keeps beside it.

SQLite finds those by their names alone. It would replay a dead store's log into the file that now has its name, and go
on writing to a file that was deleted. The checks here tell which files belong together.
"""

import contextlib
import errno
import os
import pathlib
import stat
from collections.abc import Iterator
from typing import NamedTuple

from dataset_serialization._store.sqlite import locks, schema
from dataset_serialization._store.sqlite.connection import Connection

HEADER_BYTES = 100
SIDE_FILE_ENDINGS = "-wal", "-shm", "-journal"


class Header(NamedTuple):
    """What the first bytes of the file itself say, whatever its log holds. See sqlite.org/fileformat.html."""

    is_store: bool
    is_in_log_mode: bool
    changes: int

    @classmethod
    def parse(cls, data: bytes) -> "Header":
        is_store = data[68:72] == schema.APPLICATION_ID.to_bytes(4, "big")
        return cls(is_store, data[19:20] == b"\2", int.from_bytes(data[24:28], "big"))


class StoreFile:
    """The one file that a path led to when the store was opened.

    Attributes:
        log_path: the write-ahead log, which holds the latest writes while the store is in log mode.
        index_path: the log's index, which all who use the log share as memory.
        journal_path: the rollback journal, which only the creation of a store and other programs use.
        was_reported_without_log: whether the user has had that warning.
    """

    def __init__(self, given: str, writable: bool, create: bool, timeout: float) -> None:
        self.path = _checked_path(given, writable, create)
        self.log_path, self.index_path, self.journal_path = (self.path + end for end in SIDE_FILE_ENDINGS)
        self._closing_path = f"{self.path}-closing"
        self.writable, self.timeout = writable, timeout
        self.was_reported_without_log = False
        if create and status_of(self.path) is None:
            self.connect("mode=rwc").close()
        # While this is open, no later file gets the same inode. Closing this kind of descriptor drops no lock.
        self._anchor = os.open(self.path, os.O_PATH) if hasattr(os, "O_PATH") else None
        self.identity = locks.identity_of(os.stat(self._anchor or self.path))

    def connect(self, parameters: str, timeout: float = 0) -> Connection:
        return Connection(f"{pathlib.Path(self.path).as_uri()}?{parameters}", self.path, timeout)

    def is_in_place(self) -> bool:
        return identity_at(self.path) == self.identity

    def checked_status(self) -> os.stat_result:
        """Returns the file's status, or raises if the path no longer leads to the file."""
        status = status_of(self.path)
        if status is None or locks.identity_of(status) != self.identity:
            raise self.changed_while_open("The store was deleted, moved or replaced")
        return status

    def changed_while_open(self, what: str) -> OSError:
        return OSError(errno.ESTALE, f"{what} while it was open. Close it, and open it again", self.path)

    def may_be_changed(self) -> bool:
        """Whether this user may write to the file and its folder, whatever the mode in which it was opened."""
        return os.access(self.path, os.W_OK) and os.access(os.path.dirname(self.path), os.W_OK)

    def remove_foreign_log(self) -> None:
        """Removes the log and its index. Call it only while the file is out of log mode, and so has none of its own."""
        remove(self.log_path, self.index_path)

    def remove_foreign_journal(self, header: Header) -> None:
        """Removes the journal of a killed creation, if the file is an older store. SQLite would empty that store."""
        with contextlib.suppress(FileNotFoundError), open(self.journal_path, "rb") as journal:
            pages_before = journal.read(20)[16:]
            if header.is_store and header.changes > 1 and pages_before == bytes(4):
                remove(self.journal_path)

    @contextlib.contextmanager
    def marked_as_closing(self) -> Iterator[None]:
        """Leaves a sign if the process is killed after SQLite removes the folded log, before the header changes."""
        if self.is_in_place():
            with contextlib.suppress(OSError):
                os.close(os.open(self._closing_path, os.O_CREAT | os.O_RDONLY | os.O_NOFOLLOW, 0o644))
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                if not size_at(self._closing_path):  # One that holds anything is the user's.
                    os.remove(self._closing_path)

    def was_closing(self) -> bool:
        return os.path.exists(self._closing_path)

    def close(self) -> None:
        if self._anchor is not None:
            os.close(self._anchor)


def status_of(path: str) -> os.stat_result | None:
    """Returns None if there is no such file. Unlike `os.path.exists`, it does not take a failing disk for that."""
    try:
        return os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def identity_at(path: str) -> locks.Identity | None:
    status = status_of(path)
    return None if status is None else locks.identity_of(status)


def size_at(path: str) -> int:
    """Returns 0 if there is no such file."""
    status = status_of(path)
    return 0 if status is None else status.st_size


def remove(*paths: str) -> None:
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            os.remove(path)


def _checked_path(given: str, writable: bool, create: bool) -> str:
    """Returns the path without symbolic links, so that every process looks for the log in the same place."""
    path = os.path.realpath(given)
    folder = os.path.dirname(path)
    status = status_of(path)
    if status is None:
        if not create:
            raise FileNotFoundError(errno.ENOENT, "No such store. Mode 'a' or 'w' creates one", given)
        if (parent := status_of(folder)) is None or not stat.S_ISDIR(parent.st_mode):
            raise FileNotFoundError(errno.ENOENT, "The folder for the store does not exist", given)
    elif stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, "A store is one file, but this is a folder", given)
    elif not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "A store is a regular file, but this is a device or a pipe", given)
    elif not os.access(path, os.R_OK | (os.W_OK if writable else 0)):
        raise PermissionError(errno.EACCES, f"The store cannot be {'written' if writable else 'read'}", given)
    if writable and not os.access(folder, os.W_OK):
        raise PermissionError(errno.EACCES, "The store's folder is read-only, so only mode 'r' opens it", given)
    return path
