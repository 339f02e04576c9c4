"""A connection's share in the write-ahead log, and the checks that the log is this store's.

The positions in the log's index are those of sqlite.org/walformat.html.
"""

import contextlib
import errno
import functools
import os
import pathlib
import secrets
import struct
import zlib

from dataset_serialization._errors import CorruptDataError
from dataset_serialization._store.sqlite import store_file
from dataset_serialization._store.sqlite.connection import Connection
from dataset_serialization._store.sqlite.locks import Descriptor, Span
from dataset_serialization._store.sqlite.store_file import StoreFile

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


class Log:
    """The log that a connection has opened. It repeats SQLite's locks on the index with locks that cannot be lost."""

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
        self._index.unlock(Span(_READING_THE_FILE.start, 2))
        self._index.unlock(_FOLDING)

    def sync(self) -> None:
        os.fsync(self._log.number)

    def check_in_place(self) -> None:
        if len(self._own_paths()) < 2:
            raise self._file.changed_while_open("The store's -wal or -shm file was removed")

    def has_successor(self) -> bool:
        """Whether another log has taken this one's name."""
        paths = {self._file.log_path, self._file.index_path}.difference(self._own_paths())
        return any(map(store_file.status_of, paths))

    def remove(self) -> None:
        store_file.remove(*self._own_paths())

    def _own_paths(self) -> list[str]:
        opened = (self._file.log_path, self._log), (self._file.index_path, self._index)
        return [path for path, each in opened if store_file.identity_at(path) == each.identity]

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
        """Returns None if the file cannot be read without its log, as after a crash in the middle of a fold."""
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
    if mark is not None and connection.value(_MARK) != mark:
        connection.run("REPLACE INTO properties VALUES ('log', ?)", mark)


def _last_word(mark: str | None) -> str:
    return (mark or _NO_MARK).rpartition(" ")[2]


def has_other_users(main: Descriptor) -> bool:
    return main.others_hold(_USERS)


def check_is_the_only_log(file: StoreFile, main: Descriptor) -> None:
    """Raises if someone uses the file with another log than the one beside it, or from another machine."""
    if not has_other_users(main):
        return
    place, stop = _place_among_users(file), _USERS.start + _USERS.size
    if main.others_hold(Span(_USERS.start, place - _USERS.start)) or main.others_hold(Span(place + 1, stop - place)):
        raise in_use_elsewhere(file)


def in_use_elsewhere(file: StoreFile) -> OSError:
    return OSError(
        errno.EBUSY,
        "The store is open on another machine, or under another name, or was open when its files were overwritten or "
        "removed. Close it there first",
        file.path,
    )


def _place_among_users(file: StoreFile) -> int:
    inodes = [status and status.st_ino for status in map(store_file.status_of, (file.log_path, file.index_path))]
    return _USERS.start + 1 + zlib.crc32(f"{_machine()} {inodes}".encode()) % (_USERS.size - 1)


@functools.cache
def _machine() -> str:
    """Returns a name of the running kernel. Containers share it, as they can share the index's memory."""
    with contextlib.suppress(OSError):
        return pathlib.Path("/proc/sys/kernel/random/boot_id").read_text()
    return ""
