"""Kills a worker, the driver or the server at random moments. `KILLS` in the environment repeats each more often."""

import concurrent.futures
import contextlib
import os
import random
import signal
import time
import warnings
from unittest import mock

import dataset_serialization as ds
from dataset_serialization._store.published import shards
from tests.cluster import support
from tests.store.support import numbers

KILLS = int(os.environ.get("KILLS", 1))
IDS = [str(n) for n in range(150)]
OLD, NEW = ({name: [int(name) + offset] for name in IDS} for offset in (0, 1000))


def slow_client(client_id):
    time.sleep(0.01)
    return numbers(*NEW[client_id])


def drive(started, job, url, reach):
    """With small shards, so that a job has many moments to be killed at."""
    numbers(0), ds.ClientStore(url, **reach)  # The slow start of TensorFlow and of the connection is no such moment.
    started.set()
    with mock.patch.object(shards, "MOST_CLIENTS", 15):
        if job == "build":
            ds.build_store(url, IDS, slow_client, published=True, resume=True, **reach)
        else:
            ds.publish_store(job, url, overwrite=True, **reach)


class KillTest(support.ClusterTestCase):
    def setUp(self):
        super().setUp()
        self.draw = random.Random(0)
        self.old, self.new, self.part = (self.folder / name for name in ("old", "new", "part"))
        for path, clients in (self.old, OLD), (self.new, NEW), (self.part, {"0": NEW["0"]}):
            ds.build_store(path, clients, lambda name, clients=clients: numbers(*clients[name]))

    def start_with(self, path):
        ds.publish_store(path, self.url, overwrite=True, **self.reach)

    def run_driver(self, job, kill_after=None):
        """Returns the seconds that it ran for."""
        context = support.quick_processes()
        started = context.Event()
        driver = context.Process(target=drive, args=(started, job, self.url, self.reach))
        driver.start()
        self.assertTrue(started.wait(120))
        since = time.monotonic()
        driver.join(120 if kill_after is None else kill_after)
        driver.kill()
        driver.join()
        self.assertIn(driver.exitcode, [0] if kill_after is None else [0, -signal.SIGKILL])
        return time.monotonic() - since

    def test_driver_that_publishes(self):
        self.start_with(self.old)
        whole = self.run_driver(self.new)
        for _ in range(5 * KILLS):
            self.start_with(self.old)
            self.run_driver(self.new, kill_after=self.draw.uniform(0, whole))
            self.assertIn(self.rows(), [OLD, NEW])

    def test_driver_that_builds(self):
        for _ in range(KILLS):
            self.start_with(self.part)
            for _ in range(3):
                self.run_driver("build", kill_after=self.draw.uniform(0.1, 1))
                self.assertIn(self.rows(), [{"0": NEW["0"]}, NEW])
            built = []
            build = lambda name, built=built: built.append(name) or numbers(*NEW[name])  # noqa: E731
            ds.build_store(self.url, IDS, build, published=True, resume=True, **self.reach)
            self.assertEqual(self.rows(), NEW)
            self.assertLess(len(built), len(IDS) - 1)
            self.assertEmpty([name for name in self.names() if name.startswith("receipt")])

    def test_worker(self):
        cluster = support.dask_cluster()
        with concurrent.futures.ThreadPoolExecutor(1) as driver:
            for _ in range(KILLS):
                self.start_with(self.part)
                cluster.wait_for_workers(2)
                options = {"executor": cluster.get_executor(), "resume": True, **self.reach}
                job = driver.submit(ds.build_store, self.url, IDS, slow_client, published=True, **options)
                victims, enough = cluster.run(os.getpid), self.draw.randrange(5, 20)
                while len(self.names()) < enough and not job.done():
                    time.sleep(0.02)
                busy = [worker for worker, tasks in cluster.processing().items() if tasks]
                os.kill(victims[self.draw.choice(busy)], signal.SIGKILL)
                self.assertIn(self.rows(), [{"0": NEW["0"]}, NEW])
                job.result(120)
                self.assertEqual(self.rows(), NEW)

    def test_server(self):
        server = support.server()
        impatient = {**server.storage_options, "config_kwargs": {"retries": {"max_attempts": 0}}}
        self.enter_context(mock.patch.object(shards, "MOST_CLIENTS", 15))
        driver = self.enter_context(concurrent.futures.ThreadPoolExecutor(1))
        for _ in range(KILLS):
            ds.publish_store(self.new, self.url, overwrite=True, storage_options=impatient)
            since = time.monotonic()
            self.start_with(self.old)
            moment = self.draw.uniform(0, time.monotonic() - since)
            job = driver.submit(ds.publish_store, self.new, self.url, overwrite=True, storage_options=impatient)
            time.sleep(moment)
            server.kill()
            try:
                with contextlib.suppress(ConnectionError), warnings.catch_warnings(action="ignore"):
                    job.result(120)
            finally:
                server.start()
            self.assertIn(self.rows(), [NEW] if job.exception() is None else [OLD, NEW])
