"""Which journal a store uses, and when.

While anyone writes, it is the write-ahead log, so that readers never wait. The last connection to close takes the
file out of that mode, because a file in it does not open in a read-only folder. Either switch rewrites a few bytes
of the header, and is made with no rollback journal, which a killed process would leave behind for read-only users
to trip over.
"""

import contextlib
import os
import threading
import time
from collections.abc import Iterator

from dataset_serialization._errors import CorruptDataError
from dataset_serialization._store.connection import Connection

_RETRY_SECONDS = 0.005
_FLUSH_SECONDS = 0.01
_CLOSING_WAIT_MILLISECONDS = 1000


def begin_writing(connection: Connection, timeout: float) -> None:
    """Starts a write transaction in the write-ahead log."""
    deadline = time.monotonic() + timeout
    connection.run("BEGIN IMMEDIATE")
    # Asked under the lock: until then, a process that closes can switch the mode back.
    while connection.value("PRAGMA journal_mode") != "wal":
        connection.run("ROLLBACK")
        try:
            connection.run("PRAGMA journal_mode = OFF")
            if connection.value("PRAGMA journal_mode = WAL") != "wal":
                raise OSError(f"SQLite cannot keep a write-ahead log for {connection.name!r}. Write to a local disk.")
        except TimeoutError:  # SQLite does not wait for this lock.
            if time.monotonic() > deadline:
                raise
            time.sleep(_RETRY_SECONDS)
        connection.run("BEGIN IMMEDIATE")


@contextlib.contextmanager
def flushing_log(path: str) -> Iterator[None]:
    """Sends the log to the disk from a thread, so that the writer's checkpoints wait for less of it.

    The thread must not checkpoint: before SQLite 3.51.3, a checkpoint beside a write can lose data.
    """
    done = threading.Event()

    def flush() -> None:
        while not done.wait(_FLUSH_SECONDS):
            # SQLite keeps no lock on the log, and its own flush reports any failure.
            with contextlib.suppress(OSError), open(f"{path}-wal", "rb") as log:
                os.fsync(log)

    thread = threading.Thread(target=flush, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def empty_log(connection: Connection) -> None:
    """Moves the log into the file, as far as the readers at work allow."""
    connection.run("PRAGMA wal_checkpoint(TRUNCATE)")


def settle(connection: Connection, *, wrote: bool) -> None:
    """Leaves one plain file, unless another connection is open. If that fails, the log stays and loses nothing."""
    with contextlib.suppress(OSError, CorruptDataError):
        if connection.value("PRAGMA journal_mode") == "wal":
            if wrote:
                connection.run(f"PRAGMA busy_timeout = {_CLOSING_WAIT_MILLISECONDS}")
                empty_log(connection)
            connection.run("PRAGMA busy_timeout = 0")
            connection.run("PRAGMA journal_mode = OFF")


def lockless_parameters(path: str) -> str | None:
    """How to read a file that was left in log mode, where the log's index cannot be made. None if that is not it.

    A writer would have made the index, so there is none to lock out.
    """
    if os.access(os.path.dirname(path), os.W_OK) or os.path.exists(f"{path}-journal"):
        return None
    return "mode=ro&vfs=unix-none" if os.path.exists(f"{path}-wal") else "immutable=1"
