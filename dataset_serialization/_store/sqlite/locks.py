"""Takes locks on parts of a file that last whatever else this process opens and closes.

SQLite takes POSIX locks, and a process loses all of those on a file when it closes any descriptor of that file, as
`shutil.copy` does. Linux also has locks that belong to one descriptor ("open file description locks"). They conflict
with POSIX locks and with each other, even within a process. On other systems, every lock here is granted and does
nothing.
"""

import contextlib
import errno
import fcntl
import os
import struct
import sys
import weakref
from typing import NamedTuple

Identity = tuple[int, int]  # A file's device and inode.

HAS_DESCRIPTOR_LOCKS = sys.platform == "linux"
_FLOCK = struct.Struct("hhqqi4x")  # Linux's `struct flock`: the type, whence, the start, the length and a pid.
_STDERR = 2

_in_use: dict[int, Identity] = {}
_spare: dict[int, tuple[Identity, bool]] = {}  # With whether it is open for writing.


class Span(NamedTuple):
    """The bytes that a lock covers. They need not exist."""

    start: int
    size: int = 1


_WHOLE_FILE = Span(0, 0)


def identity_of(status: os.stat_result) -> Identity:
    return status.st_dev, status.st_ino


class Descriptor:
    """An open file that holds locks of its own.

    Closing a descriptor would drop SQLite's locks too. So `close` keeps it as a spare until nobody uses the file.
    """

    def __init__(self, path: str) -> None:
        self.number = _take_spare(path) or _open(path)
        self.identity = _in_use[self.number] = identity_of(os.fstat(self.number))
        self.is_writable = fcntl.fcntl(self.number, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDWR
        self._give_back = weakref.finalize(self, _give_back, self.number, self.is_writable, os.getpid())
        self._give_back.atexit = False  # A store that is closed at exit still needs it.

    def read(self, start: int, size: int) -> bytes:
        return os.pread(self.number, size, start)

    def try_lock(self, span: Span, *, exclusive: bool = False) -> bool:
        """Takes the lock and returns True, unless another holder is in the way."""
        try:
            _set_lock(self.number, fcntl.F_WRLCK if exclusive else fcntl.F_RDLCK, span)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def unlock(self, span: Span) -> None:
        _set_lock(self.number, fcntl.F_UNLCK, span)

    def others_hold(self, span: Span) -> bool:
        """Returns whether any lock but this descriptor's covers a part of the span."""
        return _others_hold(self.number, span)

    def close(self) -> None:
        """Releases the locks, and gives the descriptor back."""
        if self._give_back.alive:
            self.unlock(_WHOLE_FILE)
        self._give_back()


def _set_lock(number: int, kind: int, span: Span) -> None:
    if HAS_DESCRIPTOR_LOCKS:
        _control(number, fcntl.F_OFD_SETLK, kind, span)


def _others_hold(number: int, span: Span) -> bool:
    return HAS_DESCRIPTOR_LOCKS and _control(number, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, span) != fcntl.F_UNLCK


def _control(number: int, command: int, kind: int, span: Span) -> int:
    """Calls `fcntl`, and returns the type of lock in its answer."""
    try:
        return _FLOCK.unpack(fcntl.fcntl(number, command, _FLOCK.pack(kind, os.SEEK_SET, *span, 0)))[0]
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some sandboxes that imitate Linux lack these locks.
            raise
        return fcntl.F_UNLCK


def _open(path: str) -> int:
    """Opens the file, for writing too if that is allowed."""
    # If a standard stream is closed, the file would get its number, and the next print would overwrite the file.
    while (filler := os.open(os.devnull, os.O_RDWR)) <= _STDERR:
        pass
    os.close(filler)
    return os.open(path, os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY)


def _take_spare(path: str) -> int | None:
    """Returns a spare descriptor of the file, if there is one with the access that `_open` would give."""
    if _spare:
        wanted = identity_of(os.stat(path)), os.access(path, os.W_OK)
        for number, kind in _spare.copy().items():
            if kind == wanted and (taken := _spare.pop(number, None)):  # Another thread may have been first.
                if taken == wanted:
                    return number
                _spare[number] = taken
    return None


def _give_back(number: int, is_writable: bool, process: int) -> None:
    """Makes the descriptor a spare, and closes each spare whose file has no user and no lock."""
    if process != os.getpid():
        return
    with contextlib.suppress(OSError):
        _set_lock(number, fcntl.F_UNLCK, _WHOLE_FILE)
    _spare[number] = _in_use.pop(number), is_writable
    used = set(_in_use.copy().values())
    for spare, (identity, _) in _spare.copy().items():
        if identity not in used and (taken := _spare.pop(spare, None)):
            is_locked = False
            with contextlib.suppress(OSError):
                is_locked = _others_hold(spare, _WHOLE_FILE)
            if is_locked:
                _spare[spare] = taken
            else:
                os.close(spare)


def _close_inherited() -> None:
    """Closes a forked child's descriptors, which would keep their locks alive after its parent was killed."""
    for number in {*_in_use, *_spare}:
        os.close(number)
    _in_use.clear()
    _spare.clear()


os.register_at_fork(after_in_child=_close_inherited)
