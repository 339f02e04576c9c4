"""Ctrl-C, forks, and reads that overlap with writes."""

import contextlib
import errno
import gc
import itertools
import os
import sqlite3
import sys
import threading
from unittest import mock

from absl.testing import absltest, parameterized

from dataset_serialization import ClientStore
from dataset_serialization._store.sqlite import session
from dataset_serialization._store.sqlite.connection import Connection
from tests.store.processes import Child
from tests.store.support import StoreTestCase, contents, noise, numbers


def interrupt(moment, action, install, events):
    """Returns the exception, as a notebook keeps it, or None if the action has fewer such moments."""
    error, moments = KeyboardInterrupt(), itertools.count()

    def hook(frame, event, argument):
        if event in events and "sqlite" in frame.f_code.co_filename and next(moments) == moment:
            raise error
        return hook

    with contextlib.suppress(KeyboardInterrupt):
        install(hook)
        try:
            action()
        finally:
            install(None)
    return error if next(moments) > moment else None


def in_a_fork(action):
    """Returns a function that lets the child go on, and then returns whether its action succeeded."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            os.read(reading, 1)
            action()
            os._exit(0)
        except RuntimeError as error:
            os._exit(1 if "forked while" in str(error) else 2)
        finally:
            os._exit(2)

    def finish():
        os.write(writing, b"!")
        return {0: "done", 1: "refused"}[os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])]

    return finish


def fork_between_calls(path):
    store = ClientStore(path, "a")
    store.pin_round(1, ["a"])
    finish = in_a_fork(lambda: store.pin_round(3, ["a"]))
    store.pin_round(2, ["a"])
    store.close()
    return finish()


def fork_inside_a_write(path):
    def pairs():
        store.pin_round(1, ["a"])
        outcomes.append(in_a_fork(lambda: store.pin_round(2, ["a"]))())
        outcomes.append(in_a_fork(lambda: len(ClientStore(path)))())
        outcomes.append(in_a_fork(store.close)())
        yield from ()

    outcomes = []
    with ClientStore(path, "a") as store:
        store.update(pairs())
    return outcomes


class InterruptionTest(StoreTestCase):
    def setUp(self):
        super().setUp()
        self.fill({"a": numbers(1)})

    @parameterized.product(
        hook=[(sys.setprofile, ("call", "c_return")), (sys.settrace, ("line",))], is_write=[True, False]
    )
    def test_an_interrupt_leaves_no_transaction_open(self, hook, is_write):
        gc.disable()  # Python drops an interrupt that lands in a finalizer.
        self.addCleanup(gc.enable)
        store, other = self.open(timeout=1), self.open(timeout=1)
        for moment in itertools.count():
            action = (lambda number=~moment: store.pin_round(number, ["a"])) if is_write else store.counts
            if not (_kept := interrupt(moment, action, *hook)):
                break
            other.pin_round(2 * moment, ["a"])
            store.pin_round(2 * moment + 1, ["a"])
            self.assertEqual(store.rounds(), other.rounds())
            self.assertEqual(other.rounds()[-2:], [2 * moment, 2 * moment + 1])
        self.assertGreater(moment, 50)

    def test_a_forked_child_writes_after_its_parent_has_closed(self):
        self.assertEqual(Child(fork_between_calls, self.path).result(), "done")
        self.assertEqual(self.open("r").rounds(), [1, 2, 3])

    def test_a_child_that_was_forked_inside_a_write_leaves_it_alone(self):
        self.assertEqual(Child(fork_inside_a_write, self.path).result(), ["refused", "refused", "done"])
        self.assertEqual(self.open("r").rounds(), [1])

    def test_the_log_is_folded_only_while_nobody_can_write(self):
        def watched(connection, statement, *parameters):
            if "wal_checkpoint" in statement:
                with contextlib.closing(sqlite3.connect(self.path, timeout=0)) as rival:
                    self.assertRaisesRegex(sqlite3.OperationalError, "locked", rival.execute, "BEGIN IMMEDIATE")
                folds.append(run(connection, "PRAGMA wal_autocheckpoint"))
            return run(connection, statement, *parameters)

        run, folds = Connection.run, []
        self.enter_context(mock.patch.object(Connection, "run", watched))
        self.enter_context(mock.patch.object(session, "LOG_BYTES", 2**20))
        with ClientStore(self.path, "a") as store:
            for seed in range(6):
                store["large"] = noise(seed).unbatch()
            self.assertLess(os.path.getsize(f"{self.path}-wal"), 3 * 2**20)
            store.compact()
        self.assertGreater(len(folds), 4)
        self.assertEqual({rows[0] for rows in folds}, {(0,)})

    def test_iteration_ends_while_clients_are_added(self):
        store = self.open("w")
        store.add_partitioned(list(range(600)), lambda x: x)
        before, seen = list(store), []
        for client_id in store:
            seen.append(client_id)
            if len(seen) < 10:
                store[f"copy of {client_id}"] = numbers(0)
        self.assertEqual(seen, before)

    def test_compact_waits_for_a_reader_or_says_so(self):
        full = self.fill({"large": noise(0).unbatch()})
        store = self.open(timeout=0.1)
        del store["large"]
        with contextlib.closing(sqlite3.connect(self.path, isolation_level=None, check_same_thread=False)) as reader:
            reader.execute("BEGIN")
            reader.execute("SELECT count(*) FROM clients").fetchall()
            self.assertWarnsRegex(UserWarning, "has not shrunk", store.compact)
            ending = threading.Timer(0.1, reader.execute, ["COMMIT"])
            ending.start()
            self.open().compact()
            ending.join()
        self.assertLess(self.path.stat().st_size, full / 4)

    def test_a_passing_failure_of_the_disk_is_not_damage(self):
        failing = mock.patch.object(os, "stat", side_effect=OSError(errno.EIO, "Input/output error"))
        with failing, self.assertRaises(OSError) as caught:
            ClientStore(self.path)
        self.assertEqual(caught.exception.errno, errno.EIO)
        store, real = self.open("r"), Connection._all_rows
        failures = [sqlite3.DatabaseError("database disk image is malformed")]  # SQLite's report of EIO.

        def failing_once(connection, statement, parameters):
            if "chunks" in statement and failures:
                raise failures.pop()
            return real(connection, statement, parameters)

        with mock.patch.object(Connection, "_all_rows", failing_once):
            self.assertEqual((contents(store), failures), ({"a": [1]}, []))
            failures.append(sqlite3.OperationalError("disk I/O error"))
            self.assertRaisesRegex(OSError, "I/O error", store.get, "a")


if __name__ == "__main__":
    absltest.main()
