"""Several writers to one URL, whose requests interleave in seeded orders. RIVAL_RUNS sets the number of orders."""

import concurrent.futures
import itertools
import os
import random
import threading
import time
from unittest import mock

from absl.testing import absltest, parameterized

import dataset_serialization as ds
from dataset_serialization._io import urls
from dataset_serialization._store.published import election
from dataset_serialization._store.published.folder import Folder
from dataset_serialization._store.published.store import PublishedStore
from tests.published import support
from tests.published.servers import Server
from tests.store.support import numbers

RUNS = int(os.environ.get("RIVAL_RUNS", 25))
EXCLUSIVE = "disk", "conditional-bucket", "zonal-bucket"  # These can stop a rival who has passed its checks.
OTHERS = "plain-bucket", "old-bucket"


class Killed(BaseException):
    pass


def interleave(jobs, draw, check):
    """Runs the jobs one request at a time, with `check` after each. Returns each one's error, or None."""
    paused, turns, own = threading.Semaphore(0), [threading.Semaphore(0) for _ in jobs], threading.local()
    running = set(range(len(jobs)))

    def pause():
        if hasattr(own, "turn"):
            paused.release()
            own.turn.acquire()

    def run(number):
        own.turn = turns[number]
        try:
            own.turn.acquire()
            jobs[number]()
        finally:
            running.discard(number)
            paused.release()

    problems = []
    with mock.patch.object(Server, "before", staticmethod(pause)), concurrent.futures.ThreadPoolExecutor(9) as threads:
        futures, number = [threads.submit(run, number) for number in range(len(jobs))], None
        patience = draw.choice([0.5, 0.8, 0.95])
        while running:
            if number not in running or draw.random() > patience:
                number = draw.choice(sorted(running))
            turns[number].release()
            paused.acquire()
            problems += check()
    assert not problems, problems[0]
    return [future.exception() for future in futures]


class RivalsTest(support.PublishedTestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(mock.patch.dict(Server.files))
        self.enter_context(mock.patch.object(Folder, "at_once", lambda folder, work, items: list(map(work, items))))
        self.enter_context(mock.patch.object(election, "_PAUSE_MILLISECONDS", 1))
        self.stores = [self.numbered(2, offset) for offset in (0, 10, 20)]
        self.needs = {}

    def missing_files(self):
        if (version := Server.files.get("place/store-root")) is None:
            return []
        try:
            if version not in self.needs:
                self.needs[version] = PublishedStore(urls.Endpoint("disk://place"), version).file_names()
        except ds.CorruptDataError as error:
            return [error]
        return [name for name in self.needs[version] if f"place/{name}" not in Server.files]

    def publishing(self, number, url, overwrite=True):
        return lambda: ds.publish_store(self.stores[number], url, overwrite=overwrite)

    @parameterized.parameters(*EXCLUSIVE, *OTHERS)
    def test_the_store_is_always_whole_and_a_winners(self, protocol):
        url = f"{protocol}://place"
        for seed in range(RUNS):
            draw = random.Random(seed)
            Server.files.clear()
            if exists := seed % 3:
                ds.publish_store(self.stores[0], url)
            chosen = [draw.randrange(3) for _ in range(3)]  # The same bytes again are the hard case.
            errors = interleave([self.publishing(n, url, bool(exists)) for n in chosen], draw, self.missing_files)
            self.assertContainsSubset(map(type, errors), [type(None), FileExistsError], f"{seed}: {errors}")
            winners = {10 * number for number, error in zip(chosen, errors, strict=True) if error is None}
            self.assertIn(self.values_at(url)["0"], winners, seed)
            if protocol in EXCLUSIVE and not exists:
                self.assertLen(winners, 1, seed)
            ds.publish_store(self.stores[0], url, overwrite=True)
            self.assertLen(Server.files, 3, seed)

    @parameterized.parameters(*EXCLUSIVE, *OTHERS)
    def test_a_writer_that_stalls_at_any_request_while_others_finish(self, protocol):
        url = f"{protocol}://place"
        for step in itertools.count():
            Server.files.clear()
            ds.publish_store(self.stores[0], url)
            requests = itertools.count()

            def come_between(step=step, requests=requests):
                if next(requests) == step:
                    ds.publish_store(self.stores[2], url, overwrite=True)
                    ds.publish_store(self.stores[0], url, overwrite=True)

            try:
                with mock.patch.object(Server, "before", staticmethod(come_between)):
                    ds.publish_store(self.stores[1], url, overwrite=True)
                expected = [0, 10]
            except FileExistsError:
                expected = [0]
            self.assertIn(self.values_at(url)["0"], expected, step)
            if next(requests) <= step:
                break
        self.assertGreater(step, 8)

    def test_two_builds_that_extend_one_store_lose_no_client_in_silence(self):
        def extending(name):
            return lambda: ds.build_store(url, [name], lambda _: dataset, published=True, resume=True)

        url, dataset = "disk://place", numbers(1)
        for seed in range(RUNS // 2):
            Server.files.clear()
            extending("first")()
            errors = interleave([extending("a"), extending("b")], random.Random(seed), self.missing_files)
            self.assertContainsSubset(map(type, errors), [type(None), FileExistsError], f"{seed}: {errors}")
            built = [name for name, error in zip("ab", errors, strict=True) if error is None]
            self.assertNotEmpty(built)
            self.assertContainsSubset(["first", *built], support.rows_of(url), seed)

    def test_files_that_a_killed_writer_may_need_stay_for_a_day(self):
        def die_before_the_root():
            if any("commit-" in name for name in Server.files):
                raise Killed

        url = "plain-bucket://place"
        with mock.patch.object(Server, "before", staticmethod(die_before_the_root)), self.assertRaises(Killed):
            ds.publish_store(self.stores[1], url)
        ds.publish_store(self.stores[0], url)
        self.assertLen(Server.files, 6)
        with mock.patch.object(time, "time", return_value=time.time() + 25 * 3600):
            ds.publish_store(self.stores[0], url, overwrite=True)
        self.assertLen(Server.files, 3)


if __name__ == "__main__":
    absltest.main()
