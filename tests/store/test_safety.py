"""What happens around a store's file. The numbers are the sections of SQLite's "How To Corrupt" page."""

import contextlib
import errno
import gc
import os
import pathlib
import shutil
import sqlite3
import struct
import tempfile
import threading
import time
import warnings
from unittest import mock

import psutil
import tensorflow as tf
from absl.testing import absltest, parameterized

import dataset_serialization as ds
from dataset_serialization import ClientStore, _options
from dataset_serialization._cli import stores
from dataset_serialization._io import file_io
from dataset_serialization._store.datasets import copying
from dataset_serialization._store.sqlite import locks, session, store_file
from dataset_serialization._store.sqlite.connection import Connection
from dataset_serialization._store.sqlite.store import SqliteStore
from tests.store.processes import Child
from tests.store.support import StoreTestCase, contents, noise, numbers, sql
from tests.support import values

OWNER, READER = 65533, 65534
left_open = []


def add(store, *ids):
    store.update({client_id: numbers(*client_id.encode()) for client_id in ids})


def write(path, *ids, close=True, timeout=60):
    """Without `close`, a child process ends as if it were killed."""
    store = ClientStore(path, "a", timeout=timeout)
    add(store, *ids)
    store.close() if close else left_open.append(store)


def crash_after_writing(path, *ids):
    Child(write, path, *ids, close=False).result()


def ids_in(path):
    """Returns the ids, after checking every client's data."""
    with ClientStore(path) as store:
        store._clients.source.check_structure()
        assert all(values(dataset) == list(client_id.encode()) for client_id, dataset in store.items())
        return list(store)


def read_every_file(folder):
    for path in folder.iterdir():
        path.read_bytes()


def try_to_write(path):
    try:
        write(path, "rival", timeout=0.05)
    except TimeoutError:
        return "waited"


def replace_and_fold(path):
    with mock.patch.object(session, "LOG_BYTES", 0), ClientStore(path, "a") as store:
        for seed in range(3):
            store.clear()
            store["large"] = noise(seed, 2**12).unbatch()


class SafetyTestCase(StoreTestCase):
    def names(self):
        return sorted(os.listdir(self.folder))

    def another(self, *ids):
        path = pathlib.Path(self.new_folder()) / "another.store"
        write(path, *ids)
        return path

    def new_folder(self):
        return self.enter_context(tempfile.TemporaryDirectory())

    def assert_stale(self, pattern, call, *arguments):
        with self.assertRaisesRegex(OSError, pattern) as caught:
            call(*arguments)
        self.assertEqual(caught.exception.errno, errno.ESTALE)


class LocksTest(SafetyTestCase):
    """2.2: closing any descriptor of a file drops the POSIX locks that SQLite has on it."""

    @parameterized.named_parameters(
        ("a backup of the folder", lambda test: read_every_file(test.folder)),
        ("inspect_dataset", lambda test: test.assertRaises(ds.SerializationError, ds.inspect_dataset, test.path)),
        ("another store object", lambda test: ClientStore(test.path, "a").close()),
        (
            "the SQLite in TensorFlow",
            lambda test: values(tf.data.experimental.SqlDataset("sqlite", str(test.path), "SELECT 1", tf.int64)),
        ),
    )
    def test_opening_the_file_between_writes_loses_none(self, open_it):
        with ClientStore(self.path, "a") as store:
            add(store, "a")
            open_it(self)
            Child(write, self.path, "b").result()
            Child(sql, self.path, "SELECT count(*) FROM clients").result()  # It would remove the log.
            add(store, "c")
            self.assertEqual(Child(ids_in, self.path).result(), ["a", "b", "c"])
        self.assertEqual((ids_in(self.path), self.names()), (["a", "b", "c"], [self.path.name]))

    def test_a_backup_in_the_middle_of_a_write_lets_no_other_writer_in(self):
        def pairs():
            yield "a", numbers(*b"a")
            read_every_file(self.folder)
            self.assertEqual(Child(try_to_write, self.path).result(), "waited")

        self.open().update(pairs())
        self.assertEqual(ids_in(self.path), ["a"])

    @parameterized.parameters(False, True)
    def test_a_backup_in_the_middle_of_a_read_leaves_it_one_state(self, is_in_log_mode):
        def read():
            read_every_file(self.folder)
            if is_in_log_mode:
                Child(replace_and_fold, self.path).result()
            else:
                self.assertEqual(Child(try_to_write, self.path).result(), "waited")
            return contents(store)

        write(self.path, "a")
        if is_in_log_mode:
            crash_after_writing(self.path, "a")
        store = self.open("r")
        self.assertEqual(store._clients.source.consistently(read), {"a": list(b"a")})

    @parameterized.parameters("journal_mode = OFF", "application_id = ")
    def test_nobody_enters_while_the_file_is_created_or_changes_its_mode(self, moment):
        """SQLite's own lock may be gone by then, so the package's has to be enough."""

        def watched(connection, statement, *parameters):
            if moment in statement:
                read_every_file(self.folder)
                entered.append(self.assertRaises(TimeoutError, ClientStore, self.path, timeout=0))
            return run(connection, statement, *parameters)

        run, entered = Connection.run, []
        with mock.patch.object(Connection, "run", watched), mock.patch.object(session, "_BRIEF_WAIT_SECONDS", 0.01):
            write(self.path, "a")
        self.assertLen(entered, 2 if "mode" in moment else 1)
        self.assertEqual(ids_in(self.path), ["a"])

    def test_closing_a_store_keeps_the_locks_of_the_users_own_connection(self):
        write(self.path, "a")
        with contextlib.closing(sqlite3.connect(self.path, isolation_level=None)) as own:
            own.execute("BEGIN")
            own.execute("SELECT * FROM clients").fetchall()
            ClientStore(self.path).close()
            self.assertEqual(Child(try_to_write, self.path).result(), "waited")

    def test_no_descriptor_stays_open(self):
        with ClientStore(self.path, "a") as store, ClientStore(self.path) as other:
            add(store, "a")
            store.compact()
            self.assertLen(other, 1)
        self.assertEmpty([file for file in psutil.Process().open_files() if str(self.folder) in file.path])

    def test_without_descriptor_locks_the_loss_fails_the_next_write(self):
        self.enter_context(mock.patch.object(locks, "HAS_DESCRIPTOR_LOCKS", False))
        with ClientStore(self.path, "a") as store:
            add(store, "a")
            self.path.read_bytes()
            Child(write, self.path, "b").result()
            self.assert_stale("while it was open", add, store, "c")
        self.assertEqual(ids_in(self.path), ["a", "b"])

    def test_a_log_that_another_machine_uses_is_refused(self):
        """2.1: the log's index is shared memory, which a network does not share."""
        add(self.open(), "a")
        with mock.patch.object(store_file, "_machine", lambda: "another"):
            self.assertRaisesRegex(OSError, "another machine", ClientStore, self.path)

    def test_no_descriptor_takes_the_number_of_a_closed_standard_stream(self):
        """1.1: a print would go into the file."""
        Child(write_and_print_with_no_streams, self.path).result()
        self.assertEqual(ids_in(self.path), ["a"])


def write_and_print_with_no_streams(path):
    write(path, "a")
    for number in range(3):
        os.close(number)
    descriptor = locks.Descriptor(str(path))
    for number in range(3):
        with contextlib.suppress(OSError):
            os.write(number, b"A message for nobody." * 10)
    descriptor.close()


class IdentityTest(SafetyTestCase):
    """2.4: the file is deleted, renamed or replaced while it is open. 1.2: it is restored from a backup."""

    def take_away(self, how):
        if how == "deleted":
            self.path.unlink()
        elif how == "renamed over":
            os.replace(self.another("new"), self.path)
        else:
            shutil.copyfile(self.another("new"), self.path)

    @parameterized.product(how=["deleted", "renamed over", "overwritten"], in_the_middle=[False, True])
    def test_a_write_fails_and_closing_leaves_the_successor(self, how, in_the_middle):
        def pairs():
            yield "lost", numbers(1)
            if in_the_middle:
                self.take_away(how)

        with ClientStore(self.path, "a") as store:
            add(store, "old")
            self.assertEqual(values(store["old"]), list(b"old"))
            if not in_the_middle:
                self.take_away(how)
            self.assert_stale("while it was open", store.update, pairs())
            self.assert_stale("while it was open", store.__getitem__, "old")
        self.assertEqual(self.names(), [] if how == "deleted" else [self.path.name])
        if how != "deleted":
            self.assertEqual(ids_in(self.path), ["new"])

    @parameterized.product(how=["deleted", "renamed over"], has_written=[False, True])
    def test_the_successor_is_written_while_the_old_store_is_open(self, how, has_written):
        write(self.path, "old")
        old = self.open()
        if has_written:
            add(old, "older")
        self.take_away(how)
        add(self.open(), "next")
        self.assert_stale("deleted, moved or replaced", len, old)
        old.close()
        self.assertEqual(Child(ids_in, self.path).result(), ["next"] if how == "deleted" else ["new", "next"])

    def test_an_overwritten_store_must_be_closed_before_the_new_one_is_written(self):
        old = self.open()
        add(old, "old")
        self.take_away("overwritten")
        new = self.open()
        self.assertEqual(list(new), ["new"])
        self.assertRaisesRegex(OSError, "Close it there first", add, new, "next")
        old.close()
        add(new, "next")
        self.assertEqual(ids_in(self.path), ["new", "next"])

    def test_a_reader_never_mixes_two_stores(self):
        write(self.path, "old")
        store = self.open("r")
        self.assertEqual(values(store["old"]), list(b"old"))
        self.take_away("overwritten")  # With as many changes, so SQLite would trust its cache.
        self.assertRaises(KeyError, store.__getitem__, "old")
        self.assertEqual(list(store), ["new"])
        self.assert_stale("overwritten", store._clients.source.consistently, lambda: self.take_away("overwritten"))

    @parameterized.parameters("file", "folder", "file, whose name is used again")
    def test_a_moved_store_keeps_its_writes_when_it_is_closed(self, moved):
        (self.folder / "first").mkdir()
        path, target = self.folder / "first" / "store", self.folder / "second" / "store"
        with ClientStore(path, "a") as store:
            add(store, "a")
            if moved == "folder":
                path.parent.rename(target.parent)
            else:
                target.parent.mkdir()
                path.rename(target)
                self.assertRaisesRegex(OSError, "under another name", ClientStore, target)
            if "again" in moved:
                crash_after_writing(path, "successor")
                self.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", ".*second.*may lack")  # The moved file stays in log mode.
            self.assert_stale("moved", add, store, "b")
        self.assertEqual(ids_in(target), ["a"])
        if "again" in moved:
            self.assertEqual(ids_in(path), ["successor"])

    def test_a_store_that_is_dropped_without_closing(self):
        store = ClientStore(self.path, "w")
        add(store, "old")
        self.path.unlink()
        store = self.open("w")
        gc.collect()
        add(store, "new")
        self.assertEqual(Child(ids_in, self.path).result(), ["new"])

    def test_links(self):
        """2.5: each name of a file would have a log of its own."""
        write(self.path, "a")
        (self.folder / "soft").symlink_to(self.path)
        os.link(self.path, hard := self.folder / "hard")
        with ClientStore(self.path, "a") as store:
            add(store, "b")
            self.assertEqual(ids_in(self.folder / "soft"), ["a", "b"])
            self.assertRaisesRegex(OSError, "under another name", ClientStore, hard)
        write(hard, "c")
        crash_after_writing(self.path, "d")
        self.assertRaisesRegex(OSError, "hard links", ClientStore, hard, "a")
        self.assertEqual(ids_in(self.path), ["a", "b", "c", "d"])


class LogTest(SafetyTestCase):
    """1.3 and 1.4: a log is lost, or lies beside a file that it does not belong to."""

    @parameterized.parameters(["-wal"], ["-shm"], ["-wal", "-shm"])
    def test_a_log_that_is_removed_while_in_use(self, *endings):
        with ClientStore(self.path, "a") as store:
            add(store, "a")
            for ending in endings:
                os.remove(f"{self.path}{ending}")
            self.assert_stale("was removed", add, store, "b")
            self.assertRaisesRegex(OSError, "Close it there first", ClientStore, self.path, "a")
        self.assertEqual((ids_in(self.path), self.names()), (["a"], [self.path.name]))

    def test_a_copy_without_its_log_warns_and_waits_for_the_log(self):
        write(self.path, "a")
        add(self.open(), "b")
        copy = shutil.copy(self.path, self.new_folder())
        with self.assertWarnsRegex(UserWarning, "may lack its latest writes"):
            self.assertEqual(ids_in(copy), ["a"])
        shutil.copy(f"{self.path}-wal", f"{copy}-wal")
        self.assertEqual(ids_in(copy), ["a", "b"])

    def test_mode_a_accepts_a_store_without_its_log(self):
        write(self.path, "a")
        sql(self.path, "PRAGMA journal_mode = WAL")
        self.assertWarns(UserWarning, lambda: ClientStore(self.path, "a").close())
        self.assertEqual(ids_in(self.path), ["a"])

    @parameterized.parameters("renamed over", "overwritten", "created", "converted")
    def test_a_crashed_stores_log_is_not_replayed_into_its_successor(self, how):
        new = self.another("new")
        crash_after_writing(self.path, "dead")
        if how in ("renamed over", "overwritten"):
            (os.replace if how == "renamed over" else shutil.copyfile)(new, self.path)
        else:
            self.path.unlink()
            write(self.path, "new") if how == "created" else stores.convert(new, self.path, None)
        self.assertEqual(ids_in(self.path), ["new"])
        write(self.path, "next")
        self.assertEqual((ids_in(self.path), self.names()), (["new", "next"], [self.path.name]))

    @parameterized.product(whose=["its own", "another's"], is_open=[False, True])
    def test_a_copy_of_an_open_store_is_refused_beside_a_later_log(self, whose, is_open):
        source, backup = self.path if whose == "its own" else self.another(), self.folder / "backup"
        write(source, "a")
        with ClientStore(source, "a") as store:
            add(store, "b")
            shutil.copy(source, backup)
        write(self.path, "c")
        if is_open:
            add(store := self.open(), "d")
            shutil.copyfile(backup, self.path)
            self.assert_stale("belongs to another", add, store, "e")
            store.close()
        else:
            crash_after_writing(self.path, "d")
            shutil.copyfile(backup, self.path)
            self.assert_stale("belongs to another", ClientStore, self.path, "a")
            self.assertTrue(os.path.exists(f"{self.path}-wal"))
        self.assertEqual(self.path.read_bytes(), backup.read_bytes())

    def test_the_journal_of_a_killed_creation(self):
        header = bytes.fromhex("d9d505f920a163d7") + struct.pack(">5I", 0, 0, 0, 512, 8192)
        journal = pathlib.Path(f"{self.path}-journal")
        ClientStore(self.path, "a").close()
        os.truncate(self.path, 3 * 8192)
        journal.write_bytes(header.ljust(512, b"\0"))
        write(self.path, "a")  # The half-made store is undone.
        journal.write_bytes(header.ljust(512, b"\0"))
        self.assertEqual((ids_in(self.path), self.names()), (["a"], [self.path.name]))  # A finished one is not.

    def test_stores_that_close_together_leave_one_file(self):
        for _ in range(5):
            opened = [ClientStore(self.path, "a") for _ in range(3)]
            for store in opened:
                store.metadata = {}
            threads = [threading.Thread(target=store.close) for store in opened]
            for step in threading.Thread.start, threading.Thread.join:
                list(map(step, threads))
            self.assertEqual(self.names(), [self.path.name])


class ConvertTest(SafetyTestCase):
    def convert(self, overwrite):
        with contextlib.closing(SqliteStore(self.another("a"))) as source:
            copying.convert(source, self.path, _options.WriterOptions(None), overwrite)

    def test_it_touches_no_other_file(self):
        mine = pathlib.Path(f"{self.path}.unfinished")
        mine.write_text("mine")
        self.convert(overwrite=False)
        self.assertEqual((self.names(), mine.read_text()), ([self.path.name, mine.name], "mine"))
        self.assertRaisesRegex(FileExistsError, "--overwrite", self.convert, overwrite=False)

    def test_a_store_that_appears_meanwhile_stays(self):
        rename = file_io.rename
        with mock.patch.object(file_io, "rename", lambda *arguments: (write(self.path, "b"), rename(*arguments))):
            self.assertRaises(FileExistsError, self.convert, overwrite=False)
        self.assertEqual((ids_in(self.path), self.names()), (["b"], [self.path.name]))


class WaitingTest(SafetyTestCase):
    def test_a_first_write_that_waits_for_a_long_read_stops_no_reader(self):
        def read_beside_the_writer():
            writer.start()
            while not os.path.exists(f"{self.path}-wal"):
                time.sleep(0.001)
            deadline = time.monotonic() + 0.25
            while time.monotonic() < deadline:
                with ClientStore(self.path, timeout=0) as reader:
                    self.assertEqual(list(reader), ["a"])
            self.assertTrue(writer.is_alive())

        write(self.path, "a")
        writer = threading.Thread(target=write, args=(self.path, "b"))
        self.open("r")._clients.source.consistently(read_beside_the_writer)
        writer.join()
        self.assertEqual(ids_in(self.path), ["a", "b"])

    def test_a_first_write_that_gives_up_says_why_and_leaves_nothing(self):
        write(self.path, "a")
        late = lambda: self.assertRaisesRegex(TimeoutError, "reads in progress", write, self.path, "b", timeout=0)  # noqa: E731
        self.open("r")._clients.source.consistently(late)
        self.assertEqual(self.names(), [self.path.name])

    @absltest.skipIf(os.geteuid(), "Only root can act as two users.")
    @parameterized.parameters([()], [("-shm",)], [("-shm", "-wal")])
    def test_another_users_read_of_a_crashed_store_does_not_block_its_owner(self, lost):
        write(self.path, "a")
        crash_after_writing(self.path, "b")
        for ending in lost:
            os.remove(f"{self.path}{ending}")
        self.folder.chmod(0o1777)
        for path in self.folder.iterdir():
            os.chown(path, OWNER, OWNER)
        expected = ["a"] if "-wal" in lost else ["a", "b"]
        self.assertEqual(Child(read_as, READER, self.path, self.another("c")).result(), expected)
        self.assertEqual({path.stat().st_uid for path in self.folder.iterdir()}, {OWNER})
        Child(note_as, OWNER, self.path, self.another("c")).result()
        self.assertEqual((ids_in(self.path), self.names()), (expected, [self.path.name]))


def read_as(user, path, practice):
    become(user, practice)
    return ids_in(path)


def note_as(user, path, practice):
    become(user, practice)
    with ClientStore(path, "a") as store:
        store.metadata = {"by": user}


def become(user, practice):
    """First uses the store `practice`, which imports what that user may have no right to."""
    with ClientStore(practice, "a") as store:
        store.metadata = {"by": ids_in(practice)}
    warnings.simplefilter("ignore")
    os.setgid(user)
    os.setuid(user)


if __name__ == "__main__":
    absltest.main()
