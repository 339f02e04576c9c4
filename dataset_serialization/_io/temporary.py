"""Makes temporary files and folders, and removes those that a killed process left behind.

Each is locked while it is in use, so a later process can tell which are abandoned. On a system without `fcntl`, nothing
is locked and nothing of another process is removed.
"""

import contextlib
import os
import platform
import re
import shutil
import tempfile
import time
import uuid
import weakref
import zlib

try:
    import fcntl
except ImportError:  # Windows has none.
    fcntl = None  # type: ignore[assignment]

_MACHINE = f"{zlib.crc32(os.fsencode(platform.node())):08x}"
_NAME = re.compile(r"\.?dataset_serialization_([0-9a-f]{8})_[0-9a-f]{32}\.tmp")
_OTHER_MACHINES_SECONDS = 7 * 24 * 3600  # A shared disk may not show their locks.
_SWEEP_COST_RATIO = 100  # Listing a folder again and again takes at most one part in so many of the time.
_next_sweep = ("", 0.0)  # The last folder, and when it is due again.


def new_name() -> str:
    """Returns a unique name that `remove_abandoned` recognizes."""
    return f"dataset_serialization_{_MACHINE}_{uuid.uuid4().hex}.tmp"


def create_file(path: str) -> int:
    """Returns the descriptor of a new file, which is locked until that and all its duplicates are closed."""
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        if _lock(descriptor, path):
            return descriptor


def _lock(descriptor: int, path: str) -> bool:
    """Locks a new file or folder, and returns whether it still exists.

    Another process may have removed it before it was locked. The descriptor is then closed.
    """
    if fcntl:
        with contextlib.suppress(OSError):  # Where nobody can lock, nobody removes.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
    if os.path.exists(path):
        return True
    os.close(descriptor)
    return False


def remove_abandoned(folder: str) -> None:
    """Removes this user's temporary files and folders in `folder` that no process has locked."""
    global _next_sweep
    started = time.thread_time()
    if not fcntl or (_next_sweep[0] == folder and time.monotonic() < _next_sweep[1]):
        return
    names = []
    with contextlib.suppress(OSError):
        names = os.listdir(folder)
    found = list(filter(None, map(_NAME.fullmatch, names)))
    _next_sweep = folder, time.monotonic() + (time.thread_time() - started) * _SWEEP_COST_RATIO
    for match in found:
        with contextlib.suppress(OSError):
            _remove_unless_locked(os.path.join(folder, match[0]), is_local=match[1] == _MACHINE)


def _remove_unless_locked(path: str, is_local: bool) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        status = os.fstat(descriptor)
        if status.st_uid == os.getuid() and (is_local or time.time() - status.st_mtime > _OTHER_MACHINES_SECONDS):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            (shutil.rmtree if os.path.isdir(path) else os.remove)(path)
    finally:
        os.close(descriptor)


class _Home:
    """A locked folder that holds all of a process's folders, so that they need only one open file."""

    def __init__(self, parent: str) -> None:
        remove_abandoned(parent)
        while True:
            self.path = os.path.join(parent, new_name())
            os.mkdir(self.path, 0o700)
            with contextlib.suppress(FileNotFoundError):
                if _lock(descriptor := os.open(self.path, os.O_RDONLY), self.path):
                    break
        weakref.finalize(self, os.close, descriptor)
        weakref.finalize(self, _remove_folder, self.path, os.getpid())


_homes: "weakref.WeakValueDictionary[tuple[int, str], _Home]" = weakref.WeakValueDictionary()


def new_folder(owner: object, parent: str | None = None) -> tuple[str, weakref.finalize]:
    """Returns a folder that lasts as long as `owner`, and a function that removes it sooner.

    It lies somewhere inside `parent`, which by default is the system's temporary folder.
    """
    key = os.getpid(), parent or tempfile.gettempdir()
    home = _homes[key] = _homes.get(key) or _Home(key[1])
    folder = tempfile.mkdtemp(dir=home.path)
    return folder, weakref.finalize(owner, _remove_folder, folder, os.getpid(), home)


def _remove_folder(folder: str, process: int, kept_alive: _Home | None = None) -> None:
    if os.getpid() == process:  # A forked child shares the folder, and does not own it.
        shutil.rmtree(folder, ignore_errors=True)
