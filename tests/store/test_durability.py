"""Killed writers, full disks, other processes and read-only folders. STORE_KILLS sets the number of kills."""

import collections
import contextlib
import errno
import itertools
import os
import random
import resource
import shutil
import time

from absl.testing import absltest, parameterized

from dataset_serialization import ClientStore
from dataset_serialization._cli import stores
from tests.store.processes import Child
from tests.store.support import StoreTestCase, contents, noise, numbers, sql
from tests.support import values

NOBODY = 65534
PAIR = ("left", "right")


def wait_for(path):
    deadline = time.monotonic() + 60
    while not (path.exists() and path.stat().st_size):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Nothing was written to {path}.")
        time.sleep(0.005)


def version(step, side):
    """Names its step, and at every eighth is large enough to reach the disk before its transaction ends."""
    return numbers(step, side).concatenate(noise(step, 2**10 if step % 8 else 2**19).unbatch())


def step_of(dataset):
    return values(dataset.take(1))[0]


def write_steps(path, first, acknowledgements):
    """Uses every kind of write, and closes the store now and then, which switches its journal."""
    steps = itertools.count(first)
    with open(acknowledgements, "ab", buffering=0) as log:
        while True:
            with ClientStore(path, "a") as store:
                for step in itertools.islice(steps, 3):
                    store.update({name: version(step, side) for side, name in enumerate(PAIR)})
                    log.write(b"updated %d\n" % step)
                    store[f"step {step}"] = numbers(step)
                    log.write(b"added %d\n" % step)
                    if step % 8:
                        store.pin_round(step, PAIR)
                        log.write(b"pinned %d\n" % step)
                    if step % 13 == 0:
                        store.compact()


def read_until(path, last_step):
    """Returns the steps that it saw."""
    seen = [0]
    while seen[-1] < last_step:
        with ClientStore(path) as store:
            left, right = (step_of(store[name]) for name in PAIR)
        if not seen[-1] <= left <= right:
            raise AssertionError(f"Time went back: {seen[-1]}, {left}, {right}.")
        seen.append(right)
    return seen


def read_all(path):
    with ClientStore(path) as store:
        return contents(store)


def write_and_wait(path, ready):
    store = ClientStore(path, "a")
    store["late"] = numbers(2)
    ready.write_text("written")
    time.sleep(100)


def read_as_another_user(path, writable_path):
    read_all(writable_path)  # Imports what that user may have no right to.
    if os.geteuid() == 0:
        os.setgid(NOBODY)
        os.setuid(NOBODY)
    with contextlib.suppress(PermissionError):
        ClientStore(path, "a")
        raise AssertionError("The folder is not read-only.")
    return read_all(path)


def write_past_the_size_limit(path):
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
    with ClientStore(path, "a") as store:
        try:
            store.update(a=numbers(2), large=noise(0, 2**19).unbatch())
        except OSError as error:
            store["small"] = numbers(3)
            return str(error)


class DurabilityTest(StoreTestCase):
    def test_a_killed_writer_loses_nothing_that_it_acknowledged(self):
        moments = random.Random(0)
        acknowledged = collections.defaultdict(set)
        latest = 0
        for kill in range(int(os.environ.get("STORE_KILLS", 4))):
            log = self.folder / f"{kill}.log"
            writer = Child(write_steps, self.path, latest + 1, log)
            wait_for(log)
            time.sleep(moments.uniform(0, 0.3))
            writer.kill()
            fresh = [(kind, int(step)) for kind, step in map(str.split, log.read_text().splitlines())]
            for kind, step in fresh:
                acknowledged[kind].add(step)
            with ClientStore(self.path) as store:
                latest, right = (step_of(store[name]) for name in PAIR)
                self.assertEqual(latest, right)
                self.assertBetween(latest - max(acknowledged["updated"]), 0, 1)
                self.assertContainsSubset({f"step {step}" for step in acknowledged["added"]}, store)
                self.assertContainsSubset(acknowledged["pinned"], store.rounds())
                for step in (step for kind, step in fresh if kind == "pinned"):
                    self.assertEqual(list(map(step_of, store.round(step).values())), [step, step])
        stores.verify(self.path, ())

    def test_many_processes_read_while_one_writes(self):
        log = self.folder / "log"
        self.fill(dict.fromkeys(PAIR, numbers(0)))
        readers = [Child(read_until, self.path, 20) for _ in range(3)]
        writer = Child(write_steps, self.path, 1, log)
        self.addCleanup(writer.kill)
        for reader in readers:
            self.assertGreater(len(set(reader.result())), 2)

    def test_a_long_update_neither_shows_nor_blocks(self):
        def pairs():
            yield "large", noise(0, 2**20).unbatch()
            self.assertEqual(Child(read_all, self.path).result(), {"a": [1]})

        self.fill({"a": numbers(1)})
        self.open().update(pairs())

    def test_a_file_that_cannot_grow(self):
        self.fill({"a": numbers(1)})
        self.assertRegex(Child(write_past_the_size_limit, self.path).result(), "disk (is|may be) full")
        self.assertEqual(read_all(self.path), {"a": [1], "small": [3]})
        stores.verify(self.path, ())

    def test_a_full_database(self):
        self.fill({"a": numbers(1)})
        store = self.open()
        # It gives the same result code as a full disk.
        store._file().database.read(lambda connection: connection.run("PRAGMA max_page_count = 100"))
        with self.assertRaisesRegex(OSError, "disk is full") as caught:
            store.update(a=numbers(2), large=noise(0).unbatch())
        self.assertEqual(caught.exception.errno, errno.ENOSPC)
        self.assertEqual(contents(store), {"a": [1]})

    @parameterized.parameters("closed", "at work", "killed", "killed, and copied without its index", "in log mode")
    def test_a_read_only_folder(self, writer_state):
        self.fill({"early": numbers(1)})
        shared = self.folder / "shared"
        shared.mkdir()
        path = shutil.copy(self.path, shared)
        expected = {"early": [1]}
        if writer_state == "in log mode":
            sql(path, "PRAGMA journal_mode = WAL")
        elif writer_state != "closed":
            writer = Child(write_and_wait, path, self.folder / "ready")
            wait_for(self.folder / "ready")
            expected["late"] = [2]
            self.addCleanup(writer.kill) if writer_state == "at work" else writer.kill()
            if "index" in writer_state:
                os.remove(f"{path}-shm")
        for file in shared.iterdir():
            file.chmod(0o444)
        self.folder.chmod(0o755)
        shared.chmod(0o555)
        self.addCleanup(shared.chmod, 0o755)
        self.assertEqual(Child(read_as_another_user, path, self.path).result(), expected)


if __name__ == "__main__":
    absltest.main()
