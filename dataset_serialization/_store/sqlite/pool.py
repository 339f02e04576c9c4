"""The open sessions of each store, and what becomes of them when the process forks.

SQLite keeps one record of a file's locks for all of a process's connections. A child inherits the record but not the
locks, so even its own new connections would lose writes. Hence the parent closes its connections before a fork.
"""

import ctypes
import os
import threading
import time
import weakref

from dataset_serialization._store.sqlite.connection import forked_while_in_use
from dataset_serialization._store.sqlite.locks import Identity
from dataset_serialization._store.sqlite.session import Session
from dataset_serialization._store.sqlite.store_file import StoreFile

_FORK_WAIT_SECONDS = 1.0
_POLL_SECONDS = 0.001

_pools: "weakref.WeakSet[Pool]" = weakref.WeakSet()
_opening = threading.RLock()  # A fork holds it.
_inherited_files: set[Identity] = set()


class Pool:
    """The sessions of one open store.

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
        if self.file.identity in _inherited_files:
            raise forked_while_in_use(self.file.path)
        with _opening:
            session = Session(self.file)
            self._opened.add(session)
        return session

    def take(self) -> Session | None:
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
    _opening.acquire()
    deadline = time.monotonic() + _FORK_WAIT_SECONDS
    for pool in _pools:
        pool.close_idle()
        while pool.still_open() and time.monotonic() < deadline:  # Another thread may be about to finish.
            time.sleep(_POLL_SECONDS)
            pool.close_idle()


def _in_child() -> None:
    for pool in _pools:
        for session in pool.still_open():
            session.is_open = False
            _inherited_files.add(pool.file.identity)
            if session.opened:  # Never freed, since that would end the parent's transaction in their shared memory.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(session.opened.sqlite))
        pool.idle.clear()
    _opening.release()


os.register_at_fork(before=_before_fork, after_in_parent=_opening.release, after_in_child=_in_child)
