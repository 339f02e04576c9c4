"""Tells whether a store's file and the files that SQLite keeps beside it belong together.

SQLite finds those by their names alone. It would replay a dead store's log into the file that now has its name, and go
on writing to a file that was deleted. The checks here tell which files belong together.
"""

import contextlib
import errno
import functools
import os
import pathlib
import secrets
import stat
import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from dataset_serialization._errors import CorruptDataError
from dataset_serialization._store.sqlite import locks, schema
from dataset_serialization._store.sqlite.connection import Connection
from dataset_serialization._store.sqlite.locks import Descriptor, Span

HEADER_BYTES = 100
SIDE_FILE_ENDINGS = "-wal", "-shm", "-journal"


# SQLite's locks in the index.
_READING_THE_FILE = Span(123)  # While it is held, nothing is folded into the file.
_READING_THE_LOG = Span(124)  # While it is held, no later write is folded, and the log does not start again.
_INDEX_IN_USE = Span(128)  # Whoever finds it free empties the index.
_FOLDING = Span(256)  # The package's own.
_FRAME_COUNTS = struct.Struct("=16xI76xI")  # Those in the log, and those of them that are in the file too.

# Each user of a log locks one of these bytes of the store's file. Which one depends on the log and on the machine.
_USERS = Span(2**30 + 2**21, 2**29)

_MARK = "SELECT CAST(value AS TEXT) FROM properties WHERE name = 'log'"
_NO_MARK = "none"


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
        """Opens a connection, with SQLite's URI parameters."""
        return Connection(f"{pathlib.Path(self.path).as_uri()}?{parameters}", self.path, timeout)

    def is_in_place(self) -> bool:
        """Returns whether the path still leads to the file."""
        return identity_at(self.path) == self.identity

    def checked_status(self) -> os.stat_result:
        """Returns the file's status, or raises if the path no longer leads to the file."""
        status = status_of(self.path)
        if status is None or locks.identity_of(status) != self.identity:
            raise self.changed_while_open("The store was deleted, moved or replaced")
        return status

    def changed_while_open(self, what: str) -> OSError:
        """Returns the error for something that happened to the files of an open store."""
        return OSError(errno.ESTALE, f"{what} while it was open. Close it, and open it again", self.path)

    def may_be_changed(self) -> bool:
        """Returns whether this user may write to the file and its folder, whatever the store's mode."""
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
        """Returns whether a process was killed inside `marked_as_closing`."""
        return os.path.exists(self._closing_path)

    def close(self) -> None:
        if self._anchor is not None:
            os.close(self._anchor)


def status_of(path: str) -> os.stat_result | None:
    """Returns a file's status, or None if it is missing. Unlike `os.path.exists`, it raises for a failing disk."""
    try:
        return os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def identity_at(path: str) -> locks.Identity | None:
    """Returns the device and the inode of the file at the path, or None if there is none."""
    status = status_of(path)
    return None if status is None else locks.identity_of(status)


def size_at(path: str) -> int:
    """Returns a file's size, or 0 if it is missing."""
    status = status_of(path)
    return 0 if status is None else status.st_size


def remove(*paths: str) -> None:
    """Removes those of the files that exist."""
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


class Log:
    """The write-ahead log that a connection has opened. It repeats SQLite's locks with locks that cannot be lost.

    The positions in the log's index are those of sqlite.org/walformat.html.
    """

    def __init__(self, file: StoreFile, main: Descriptor) -> None:
        self._file, self._main = file, main
        self._log, self._index = Descriptor(file.log_path), Descriptor(file.index_path)
        self._holds_index = False
        self.hold_index()
        main.try_lock(Span(_place_among_users(file)))
        check_is_the_only_log(file, main)
        group = os.fstat(main.number).st_gid
        for each in self._log, self._index:  # SQLite gives them this user's group, which the owner may not be in.
            with contextlib.suppress(OSError):
                if os.fstat(each.number).st_gid != group:
                    os.fchown(each.number, -1, group)

    def hold_index(self) -> None:
        """Keeps other processes from emptying the index, once SQLite relies on it.

        A reader who may not write does not rely on the index that a crash left, and the next writer must empty that.
        """
        if not self._holds_index and (self._index.is_writable or self._index.others_hold(_INDEX_IN_USE)):
            self._holds_index = self._index.try_lock(_INDEX_IN_USE)

    def try_to_hold_snapshot(self) -> bool:
        """Keeps every page that the next transaction sees, until `end_transaction`."""
        if self._index.try_lock(_READING_THE_FILE) and not self._index.others_hold(_FOLDING):
            return True
        return self._index.try_lock(_READING_THE_LOG)

    def announce_fold(self) -> bool:
        """Tells readers of a fold until `end_transaction`, since SQLite's own lock for it can be lost."""
        return self._index.try_lock(_FOLDING, exclusive=True)

    def end_transaction(self) -> None:
        """Releases the locks of `try_to_hold_snapshot` and `announce_fold`."""
        self._index.unlock(Span(_READING_THE_FILE.start, 2))
        self._index.unlock(_FOLDING)

    def sync(self) -> None:
        os.fsync(self._log.number)

    def check_in_place(self) -> None:
        """Raises `OSError` unless the log and its index are still at their paths."""
        if len(self._own_paths()) < 2:
            raise self._file.changed_while_open("The store's -wal or -shm file was removed")

    def has_successor(self) -> bool:
        """Returns whether another log has taken this one's name."""
        paths = {self._file.log_path, self._file.index_path}.difference(self._own_paths())
        return any(map(status_of, paths))

    def remove(self) -> None:
        """Removes the log and its index, but no file that has taken their names."""
        remove(*self._own_paths())

    def _own_paths(self) -> list[str]:
        opened = (self._file.log_path, self._log), (self._file.index_path, self._index)
        return [path for path, each in opened if identity_at(path) == each.identity]

    def next_mark(self, connection: Connection) -> str | None:
        """Returns the mark that the write which has just begun must leave. See `fits_the_file`."""
        frames, folded = _FRAME_COUNTS.unpack(self._index.read(0, _FRAME_COUNTS.size))
        mark = connection.value(_MARK)
        return f"{_last_word(mark)} {secrets.token_hex(8)}" if frames == folded else mark

    def fits_the_file(self, connection: Connection) -> bool:
        """Returns False if the log continues another file, or another state of this one. Call it in a transaction.

        The first write to a log leaves a mark of two words: the last word of the file's mark, and a random one. So the
        file alone ends with the first word until the log is folded in, and with the second word afterwards.
        """
        words = (connection.value(_MARK) or "").split()
        # Twice, because another process may be folding that very page.
        return not words or any(self._last_word_in_file() in (*words, None) for _ in range(2))

    def _last_word_in_file(self) -> str | None:
        """Returns the last word of the mark in the file alone, or None if a crash in a fold has left it unreadable."""
        with contextlib.suppress(CorruptDataError), contextlib.closing(self._file.connect("immutable=1")) as alone:
            mark = alone.value(_MARK)
            if mark or alone.value("PRAGMA quick_check(properties)") == "ok":
                return _last_word(mark)
        return None

    def stop_counting_as_user(self) -> None:
        self._main.unlock(_USERS)

    def close(self) -> None:
        self._index.close()
        self._log.close()


def write_mark(connection: Connection, mark: str | None) -> None:
    """Stores the mark that `Log.next_mark` returned, unless the store has it already."""
    if mark is not None and connection.value(_MARK) != mark:
        connection.run("REPLACE INTO properties VALUES ('log', ?)", mark)


def _last_word(mark: str | None) -> str:
    return (mark or _NO_MARK).rpartition(" ")[2]


def has_other_users(main: Descriptor) -> bool:
    """Returns whether another connection uses a log with this file."""
    return main.others_hold(_USERS)


def check_is_the_only_log(file: StoreFile, main: Descriptor) -> None:
    """Raises if someone uses the file with another log than the one beside it, or from another machine."""
    if not has_other_users(main):
        return
    place, stop = _place_among_users(file), _USERS.start + _USERS.size
    if main.others_hold(Span(_USERS.start, place - _USERS.start)) or main.others_hold(Span(place + 1, stop - place)):
        raise in_use_elsewhere(file)


def in_use_elsewhere(file: StoreFile) -> OSError:
    """Returns the error for a file that someone uses with another log."""
    return OSError(
        errno.EBUSY,
        "The store is open on another machine, or under another name, or was open when its files were overwritten or "
        "removed. Close it there first",
        file.path,
    )


def _place_among_users(file: StoreFile) -> int:
    """Returns the byte that the users of the present log lock on this machine."""
    inodes = [status and status.st_ino for status in map(status_of, (file.log_path, file.index_path))]
    return _USERS.start + 1 + zlib.crc32(f"{_machine()} {inodes}".encode()) % (_USERS.size - 1)


@functools.cache
def _machine() -> str:
    """Returns a name of the running kernel. Containers share it, as they can share the index's memory."""
    with contextlib.suppress(OSError):
        return pathlib.Path("/proc/sys/kernel/random/boot_id").read_text()
    return ""
