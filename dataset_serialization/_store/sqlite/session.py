"""Runs one connection to a store, with the locks and checks around each of its transactions.

While anyone writes, the file is in SQLite's write-ahead log mode, so that readers never wait. The last connection to
close takes it out of that mode, which leaves one file that opens in a read-only folder. Either switch rewrites a few
bytes of the header, and is made with no rollback journal, which a killed process would leave behind.

Before version 3.51.3, SQLite can lose data when one connection folds the log into the file (a checkpoint) while
another writes. So SQLite never does that by itself: `Session.fold_log` does, while no writer can begin.

Before each transaction and around each commit, a session checks that the file, the log and the index at the path are
still the ones that it opened. `tests/store/test_safety.py` has the case that each lock and check is for.
"""

import contextlib
import errno
import os
import time
from collections.abc import Callable
from typing import Any

from dataset_serialization._errors import CorruptDataError, warn
from dataset_serialization._io import file_io
from dataset_serialization._store.sqlite import schema, store_file
from dataset_serialization._store.sqlite.connection import Connection, forked_while_in_use, held_by_another_writer
from dataset_serialization._store.sqlite.locks import Descriptor, Span
from dataset_serialization._store.sqlite.store_file import Header, StoreFile

LOG_BYTES = 32 * 2**20

# SQLite's locks on the file. See sqlite.org/lockingv3.html.
_PENDING = Span(2**30)  # Held by whoever wants the file alone, to keep new readers out.
_SHARED = Span(2**30 + 2, 510)  # While it is held, nobody changes the file's mode or removes its log.
# The package's own.
_WRITING = Span(2**30 + 2**20)
_READING_WITHOUT_INDEX = Span(_WRITING.start + 1)
_JOINING_LOG = Span(_WRITING.start + 2)  # Held until the lock on the index can no longer be lost.
_CHANGING_MODE = Span(_WRITING.start + 3)  # Keeps newcomers out, even if SQLite's exclusive lock is lost.

# The ways to open the file. Not mode=ro for a reader, which cannot clean up after a killed writer.
_AS_USUAL = "mode=rw"
_WITHOUT_LOG = "immutable=1"
_WITH_PRIVATE_INDEX = "mode=ro&vfs=unix-none"

_POLL_SECONDS = 0.002
_SWITCH_SECONDS = 0.025  # For how long the switch to log mode keeps new readers out while it waits for earlier ones.
_SWITCH_PAUSE_SECONDS = 0.075
_BRIEF_WAIT_SECONDS = 1.0  # For a lock that is only held briefly, whatever the store's timeout.


class Session:
    """A connection that one thread uses at a time. Each `begin_...` call, even a failed one, is followed by `end`."""

    def __init__(self, file: StoreFile) -> None:
        self._file = file
        self._process = os.getpid()
        self.is_open = True
        file.checked_status()
        self._main = Descriptor(file.path)
        self.opened: Connection | None = None
        self.is_writing = False
        self._route = _AS_USUAL
        self._uses_log = False  # True from before SQLite opens the log, and so before there is a `_log`.
        self._log: store_file.Log | None = None
        self._state: object = None  # Of the files, when `opened` was last known to agree with them.
        self._status = os.fstat(self._main.number)  # At the start of the transaction.
        self._mark: str | None = None

    @property
    def connection(self) -> Connection:
        assert self.opened is not None
        return self.opened

    def create_if_empty(self) -> None:
        """Writes the tables into a file of no bytes. SQLite itself would also take a file of one byte for empty."""
        self._prepare()
        if not os.fstat(self._main.number).st_size:
            self._main.unlock(_SHARED)
            self._keep_newcomers_out(self._reader_timeout())
            if os.fstat(self._main.number).st_size:  # Another process was first.
                return
            with contextlib.closing(self._file.connect(_AS_USUAL, self._reader_timeout())) as creator:
                creator.run(f"PRAGMA page_size = {schema.PAGE_BYTES}")
                creator.run("PRAGMA synchronous = EXTRA")  # Also syncs the removal of the journal.
                creator.run("BEGIN IMMEDIATE")
                if not os.fstat(self._main.number).st_size:  # Again, where only SQLite's locks work.
                    schema.create(creator)
                creator.run("COMMIT")

    def begin_reading(self, is_brief: bool = False) -> None:
        """Starts a read transaction. A brief one relies on SQLite's own lock in the index, and holds up no fold."""
        self._prepare()
        if self._log and (not is_brief or self._state != _version_of(self._status)):  # The log is then checked.
            self._wait_for(self._log.try_to_hold_snapshot, self._reader_timeout())
        had_log = self._log is not None
        self._begin("BEGIN")
        if self._log and not had_log:
            self.connection.roll_back()
            self.begin_reading(is_brief)

    def query_if_unchanged(self, statement: str, *parameters: Any) -> list[Any]:
        """Runs one query with no transaction around it, if the file is as the last transaction found it.

        It takes a third of the time. It returns no rows if it cannot answer, and leaves damage to a transaction.
        """
        with contextlib.suppress(PermissionError, CorruptDataError):
            version = _version_of(self._file.checked_status())
            if self._state in (version, (_AS_USUAL, version, False)) and self.connection.version > 1:
                return self.connection.run(statement, *parameters)
        return []

    def check_read(self) -> None:
        """Raises if the file was overwritten during the transaction."""
        now, before = os.fstat(self._main.number), self._status
        has_changed = (now.st_mtime_ns, now.st_size) != (before.st_mtime_ns, before.st_size)
        if has_changed and (not self._log or self._is_overwritten()):  # In log mode, a fold changes it too.
            raise self._file.changed_while_open("The store was overwritten")

    def begin_writing(self, timeout: float, sync: bool = True) -> None:
        """Waits for the turn to write, and starts a write transaction in log mode."""
        deadline = time.monotonic() + timeout
        self._check_process()
        self._wait_for(lambda: self._main.try_lock(_WRITING, exclusive=True), timeout)
        self.is_writing = True
        while True:
            self._prepare()
            if self._route != _AS_USUAL:
                raise PermissionError(errno.EACCES, "The store or a file beside it cannot be written", self._file.path)
            self.connection.run(f"PRAGMA synchronous = {'FULL' if sync else 'NORMAL'}")
            self.connection.set_timeout(timeout)
            self._begin("BEGIN IMMEDIATE")
            if self._log:
                self._mark = self._log.next_mark(self.connection)
                return
            self._try_to_enter_log_mode(deadline)

    def commit(self) -> None:
        """Commits, and raises unless the write went into the store that the path leads to."""
        self._check_files(in_transaction=True)
        store_file.write_mark(self.connection, self._mark)
        self.connection.run("COMMIT")
        self._check_files()

    def vacuum(self) -> None:
        """Rebuilds the file. Call it after `begin_writing`, whose turn it keeps."""
        self.connection.roll_back()
        self.connection.run("VACUUM")
        self._check_files()

    def sync_log(self) -> None:
        """Puts the log on the disk, if there is one."""
        if self._log:
            self._log.sync()

    def fold_log(self) -> bool:
        """Folds the log into the file, and returns whether that took all of it. A read in progress holds it up.

        Call it while another session is in a write transaction.
        """
        self.begin_reading(is_brief=True)
        self.connection.roll_back()
        return self._checkpoint()

    def _checkpoint(self) -> bool:
        """Folds what it can of the log, unless a reader is in the way. Returns whether it folded all."""
        if self._main.others_hold(_READING_WITHOUT_INDEX):
            return False
        if self._log and not self._log.announce_fold():
            return False
        [(is_busy, frames, folded)] = self.connection.run("PRAGMA wal_checkpoint(PASSIVE)")
        return not is_busy and folded == frames

    def end(self) -> None:
        """Rolls back what is unfinished, and releases the transaction's locks. It may be called again."""
        if not self.is_open or self._process != os.getpid():
            return
        if self.opened:
            self.opened.roll_back()
            if self.is_writing:
                self.opened.set_timeout(self._reader_timeout())
        self.is_writing = False
        if self._log:
            self._log.end_transaction()
        first = _WRITING if self._uses_log else _SHARED
        self._main.unlock(Span(first.start, _CHANGING_MODE.start + 1 - first.start))

    def close(self, tidy: bool = True) -> None:
        """Closes the connection. With `tidy`, the last to close leaves one file; if that fails, the log stays."""
        if not self.is_open or self._process != os.getpid():
            return
        if tidy and self._log:
            with contextlib.suppress(OSError, CorruptDataError):
                self._leave_log_mode(self._log)
        if self.opened:
            with contextlib.suppress(OSError):
                self._main.try_lock(_SHARED)  # Or SQLite would fold and remove whatever has the log's name.
            self.opened.close()
        if self._log:
            self._log.close()
        self._main.close()
        self.is_open = False

    def _prepare(self) -> None:
        """Locks the file and checks what lies at its path and beside it, all before SQLite looks there."""
        self._check_process()
        if self._log:
            return self._check_files()
        self._lock_shared()
        self._status = self._file.checked_status()
        route = self._choose_route()
        if route != _AS_USUAL:
            self._main.try_lock(_READING_WITHOUT_INDEX)
        elif self._uses_log and self._main.is_writable:
            self._wait_for(lambda: self._main.try_lock(_JOINING_LOG, exclusive=True), self._reader_timeout())
        # SQLite's own test of its cache cannot tell two stores apart that have had equally many changes.
        state = route, _version_of(self._status), route == _WITH_PRIVATE_INDEX and self._version_of_log()
        if state != self._state:
            self._connect(route)
            self._state = state

    def _lock_shared(self) -> None:
        """Takes the readers' lock, once nobody has the file alone or is waiting for that."""

        def try_lock() -> bool:
            if self._main.others_hold(_PENDING) or not self._main.try_lock(_SHARED):
                return False
            if is_changing := self._main.others_hold(_CHANGING_MODE):
                self._main.unlock(_SHARED)
            return not is_changing

        self._wait_for(try_lock, self._reader_timeout())

    def _keep_newcomers_out(self, timeout: float) -> None:
        """Stops new connections from entering, for when SQLite needs the file alone. `end` and `close` undo it."""
        self._wait_for(lambda: self._main.try_lock(_CHANGING_MODE, exclusive=True), timeout)

    def _choose_route(self) -> str:
        """Returns how to open the file so that SQLite neither uses another store's log nor blocks the owner."""
        file = self._file
        has_written_log = os.access(file.log_path, os.F_OK) and store_file.size_at(file.log_path) > 0
        header = self._header()
        if header.is_store and header.is_in_log_mode:
            route = self._route_in_log_mode()
            self._uses_log = route == _AS_USUAL
            return route
        self._uses_log = False
        if header.is_store and has_written_log:
            try:
                file.remove_foreign_log()
            except OSError:
                return _WITHOUT_LOG
        if os.access(file.journal_path, os.F_OK):
            self._undo_killed_write(header)
        return _AS_USUAL

    def _route_in_log_mode(self) -> str:
        """Returns how to open a file whose header says that it has a log."""
        file = self._file
        store_file.check_is_the_only_log(file, self._main)
        if store_file.status_of(file.log_path) is None:
            self._report_missing_log()
            return _AS_USUAL if file.writable else _WITHOUT_LOG  # A read changes nothing: the log may yet be found.
        if os.access(file.index_path, os.R_OK) or file.may_be_changed():
            return _AS_USUAL
        # An index that this user made would be one that the owner can neither write nor remove.
        return _WITH_PRIVATE_INDEX if store_file.size_at(file.log_path) else _WITHOUT_LOG

    def _report_missing_log(self) -> None:
        """Warns once that the latest writes may be missing, or refuses a writer that came by a hard link."""
        file = self._file
        if file.writable and self._status.st_nlink > 1:
            problem = "The store has several names (hard links), and its latest writes may lie beside another of them"
            raise OSError(errno.EMLINK, f"{problem}. Open it by the name that has a -wal file, or copy it", file.path)
        if not file.was_reported_without_log and not file.was_closing() and self._header().is_in_log_mode:
            file.was_reported_without_log = True
            warn(
                f"The store {file.path!r} may lack its latest writes: it was not closed, and its -wal file is not "
                "beside it. If it was copied or moved, bring that file along. Otherwise run `dataset-serialization "
                "verify` on it, and open it once in mode 'a' to accept it as it is."
            )

    def _undo_killed_write(self, header: Header) -> None:
        """Lets SQLite play back a rollback journal, for which it needs the file alone."""
        self._file.remove_foreign_journal(header)
        self._main.unlock(_SHARED)
        with contextlib.closing(self._file.connect(_AS_USUAL, self._reader_timeout())) as connection:
            connection.run("PRAGMA page_count")
        self._lock_shared()
        self._status = self._file.checked_status()

    def _connect(self, route: str) -> None:
        """Replaces the connection with a new one that opens the file by that route."""
        self._state = None
        if self.opened:
            self.opened.close()
            self.opened = None
        self.opened, self._route = self._file.connect(route, self._reader_timeout()), route
        if route == _WITH_PRIVATE_INDEX:
            self.opened.run("PRAGMA locking_mode = EXCLUSIVE")  # Builds the log's index in memory.
        self.opened.run("PRAGMA secure_delete = OFF")  # Where it is on, freeing a page writes it.
        self.opened.run("PRAGMA fullfsync = ON")  # On macOS, a plain sync stops at the disk's cache.
        self.opened.run("PRAGMA wal_autocheckpoint = 0")
        self.opened.run(f"PRAGMA journal_size_limit = {LOG_BYTES}")

    def _begin(self, statement: str) -> None:
        """Starts a transaction, and joins the log if the file turns out to have one."""
        self.connection.run(statement)
        schema.note_version(self.connection)  # The first read fixes what the transaction sees.
        if self._log is None:
            # Read again under SQLite's lock, which on some systems is the only one.
            header = self._header()
            if self._route != _AS_USUAL or not (header.is_store and header.is_in_log_mode):
                return
            self._uses_log, self._state = True, None
            self._log = store_file.Log(self._file, self._main)
            self._main.unlock(_JOINING_LOG)
            if not self.is_writing:
                return  # A reader begins again, and checks the log once it holds its snapshot.
        self._log.hold_index()
        self._check_log_fits()

    def _check_files(self, in_transaction: bool = False) -> None:
        """Raises unless the file and its log are still the ones that this connection opened."""
        assert self._log is not None
        self._status = self._file.checked_status()
        if not self._header().is_in_log_mode:
            raise self._file.changed_while_open("The store was overwritten")
        self._log.check_in_place()
        if in_transaction:
            self._check_log_fits()

    def _check_log_fits(self) -> None:
        """Compares the log with the file, if the file has changed since they were last compared."""
        if (state := _version_of(self._status)) != self._state:
            if self._is_overwritten():
                raise OSError(
                    errno.ESTALE,
                    "The -wal file beside the store belongs to another store, or to another state of this one. Put "
                    "back the file that it belongs to, or remove the -wal and -shm files to open this one as it is",
                    self._file.path,
                )
            self._state = state

    def _is_overwritten(self) -> bool:
        """Returns whether the file's bytes are not those that the log continues. Call it in a transaction."""
        assert self._log is not None
        if not self._header().is_in_log_mode:
            return True
        return self._file.is_in_place() and not self._log.fits_the_file(self.connection)

    def _try_to_enter_log_mode(self, deadline: float) -> None:
        """Tries once to switch to log mode, from a write transaction. That fails while anyone reads."""
        file = self._file
        if store_file.has_other_users(self._main):
            raise store_file.in_use_elsewhere(file)
        file.remove_foreign_log()
        # The log comes first, so that a file in log mode always has one, even after a power cut.
        os.close(os.open(file.log_path, os.O_CREAT | os.O_RDONLY, self._status.st_mode & 0o777))
        file_io.sync_folder(os.path.dirname(file.path))
        self.connection.roll_back()
        self._main.unlock(_SHARED)
        try:
            self._keep_newcomers_out(_SWITCH_SECONDS)
            with contextlib.closing(file.connect(_AS_USUAL, _SWITCH_SECONDS)) as switcher:
                switcher.run("PRAGMA synchronous = FULL")
                switcher.run("PRAGMA journal_mode = OFF")
                if switcher.value("PRAGMA journal_mode = WAL") != "wal":
                    raise OSError(f"SQLite cannot keep a write-ahead log for {file.path!r}. Write to a local disk.")
        except TimeoutError:
            self._main.unlock(_CHANGING_MODE)
            if time.monotonic() > deadline:
                if not self._header().is_in_log_mode:
                    store_file.remove(file.log_path)
                problem = "The first write waits for the reads in progress, and one has not ended"
                raise TimeoutError(errno.ETIMEDOUT, f"{problem}. Try again, or raise timeout=", file.path) from None
            time.sleep(_SWITCH_PAUSE_SECONDS)
        else:
            self._state = _AS_USUAL, _version_of(os.fstat(self._main.number)), False  # The connection can stay.
            self._main.unlock(_CHANGING_MODE)

    def _leave_log_mode(self, log: store_file.Log) -> None:
        """Folds and removes the log if nobody else uses it. It never touches a successor of the file or the log."""
        status = os.fstat(self._main.number)
        if not self._main.is_writable:
            return
        self.connection.roll_back()
        if not status.st_nlink or not self._header().is_in_log_mode:
            return log.remove()
        if _version_of(status) != self._state:
            self.connection.run("BEGIN")
            if self._is_overwritten():
                return log.remove() if self._state else None  # One that never fitted is not this store's to remove.
            self.connection.roll_back()
        # One at a time, or two that close together would each leave the work to the other.
        self._keep_newcomers_out(_BRIEF_WAIT_SECONDS)
        if not self._file.is_in_place() and self._main.try_lock(_WRITING, exclusive=True):
            self._checkpoint()  # The file was moved, and nobody will find its log.
        if not log.has_successor() and not store_file.has_other_users(self._main):
            log.stop_counting_as_user()
            self._main.unlock(_SHARED)
            self.connection.set_timeout(_SWITCH_SECONDS)
            with self._file.marked_as_closing():
                self.connection.run("PRAGMA journal_mode = OFF")

    def _header(self) -> Header:
        return Header.parse(self._main.read(0, store_file.HEADER_BYTES))

    def _version_of_log(self) -> object:
        status = store_file.status_of(self._file.log_path)
        return status and _version_of(status)

    def _reader_timeout(self) -> float:
        return max(self._file.timeout, _BRIEF_WAIT_SECONDS)

    def _wait_for(self, try_lock: Callable[[], bool], timeout: float) -> None:
        """Calls `try_lock` until it returns True, or raises `TimeoutError`."""
        deadline = time.monotonic() + timeout
        while not try_lock():
            if time.monotonic() >= deadline:
                raise held_by_another_writer(self._file.path)
            time.sleep(_POLL_SECONDS)

    def _check_process(self) -> None:
        if self._process != os.getpid():
            raise forked_while_in_use(self._file.path)


def _version_of(status: os.stat_result) -> tuple[int, int, int]:
    """Returns what changes when anything is written to a file."""
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size
