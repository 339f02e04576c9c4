"""`build_store`, alone and on executors."""

import concurrent.futures
import contextlib
import io
import multiprocessing
import os
import threading
from unittest import mock

import distributed
import psutil
import tensorflow as tf
from absl.testing import absltest, parameterized

from dataset_serialization import ClientStore, CorruptDataError, _progress, build_store
from tests.store.processes import Child
from tests.store.support import StoreTestCase, contents, numbers, values
from tests.support import dask_cluster

IDS = [str(index) for index in range(6)]
EXPECTED = {client_id: [int(client_id)] * 2 for client_id in IDS}


def twice(client_id):
    return numbers(int(client_id), int(client_id))


def process_id(client_id):
    return numbers(int(client_id), os.getpid())


def read_client(store, client_id):
    return values(store[client_id])


def build_and_read(path, executor):
    build_store(path, IDS, process_id, executor=executor)
    with ClientStore(path) as store:
        return os.getpid(), executor.submit(read_client, store, "3").result()


def use_a_process_pool(path):
    """Forking is safe here, and saves importing TensorFlow again: this process has not run it."""
    with concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        return build_and_read(path, pool)


class BuildTest(StoreTestCase):
    def executor(self, threads):
        return self.enter_context(concurrent.futures.ThreadPoolExecutor(threads)) if threads else None

    @parameterized.parameters(0, 2)
    def test_an_interrupted_run_is_resumed(self, threads):
        def fails_at_four(client_id):
            if client_id == "4":
                raise ConnectionError("lost")
            return twice(client_id)

        with self.assertRaisesRegex(ConnectionError, "lost") as caught:
            build_store(self.path, IDS, fails_at_four, executor=self.executor(threads))
        self.assertIn("'4'", caught.exception.__notes__[0])
        self.assertRaisesRegex(FileExistsError, "resume=True", build_store, self.path, IDS, twice)
        counted = mock.Mock(side_effect=twice)
        build_store(self.path, iter(IDS + IDS), counted, executor=self.executor(threads), resume=True)
        self.assertCountEqual(counted.call_args_list, [mock.call("4"), mock.call("5")])
        self.assertEqual(contents(self.open("r")), EXPECTED)

    def test_a_failed_run_leaves_no_thread_and_no_log(self):
        threads = set(threading.enumerate())
        self.assertRaises(ValueError, build_store, self.path, [*IDS, "not a number"], twice)
        self.assertEmpty(set(threading.enumerate()) - threads)
        self.assertFalse(os.path.exists(f"{self.path}-wal"))

    @parameterized.parameters(0, 2)
    def test_clients_are_fitted_to_the_first(self, threads):
        elements = {"first": {"x": 1, "y": 2}, "tuple": (3, 4), "misfit": {"x": 1, "y": "text"}}
        with self.assertRaisesRegex(ValueError, "'misfit'.*'y'"):
            build_store(
                self.path,
                elements,
                lambda name: tf.data.Dataset.from_tensors(elements[name]),
                executor=self.executor(threads),
            )
        self.assertEqual(contents(self.open("r")), {"first": [{"x": 1, "y": 2}], "tuple": [{"x": 3, "y": 4}]})

    def test_the_executor_is_given_only_a_few_clients_at_once(self):
        def ids():
            with ClientStore(self.path) as store:
                for index, client_id in enumerate(IDS):
                    self.assertGreaterEqual(len(store), index - 1)
                    yield client_id

        build_store(self.path, ids(), twice, executor=self.executor(2), max_pending=2)
        self.assertEqual(contents(self.open("r")), EXPECTED)

    def test_bad_arguments_create_nothing(self):
        self.assertRaisesRegex(TypeError, "client_ids", build_store, self.path, "012", twice)
        self.assertRaisesRegex(TypeError, "dataset_fn", build_store, self.path, IDS, {})
        self.assertRaisesRegex(TypeError, "executor", build_store, self.path, IDS, twice, executor=4)
        self.assertRaisesRegex(ValueError, "max_pending", build_store, self.path, IDS, twice, max_pending=0)
        self.assertEmpty(os.listdir(self.folder))

    def test_resume_leaves_another_file_alone(self):
        self.path.write_text("my notes")
        self.assertRaises(CorruptDataError, build_store, self.path, IDS, twice, resume=True)
        self.assertEqual(self.path.read_text(), "my notes")

    @parameterized.parameters(True, False)
    def test_progress_shows_only_on_a_terminal(self, is_terminal):
        stream = io.StringIO()
        stream.isatty = lambda: is_terminal
        self.enter_context(mock.patch.object(_progress, "_QUIET_SECONDS", 0))
        with mock.patch.dict(os.environ, TERM="xterm"), contextlib.redirect_stderr(stream):
            build_store(self.path, IDS, twice)
        self.assertEqual("6/6" in stream.getvalue(), is_terminal)

    def check_built_and_read_by_workers(self, builder, read):
        stored = contents(self.open("r"))
        self.assertEqual([held[0] for held in stored.values()], list(range(6)))
        self.assertNotIn(builder, [held[1] for held in stored.values()])
        self.assertEqual(read, stored["3"])

    def test_a_process_pool(self):
        self.check_built_and_read_by_workers(*Child(use_a_process_pool, self.path).result())

    def test_dask(self):
        cluster = dask_cluster(self.folder)
        with cluster, distributed.Client(cluster, set_as_default=False) as client:
            processes = [psutil.Process(), *(psutil.Process(pid) for pid in client.run(os.getpid).values())]
            sockets = [each for process in processes for each in process.net_connections() if each.status == "LISTEN"]
            self.assertEqual({each.laddr.ip for each in sockets}, {"127.0.0.1"})
            self.check_built_and_read_by_workers(*build_and_read(self.path, client.get_executor()))


if __name__ == "__main__":
    absltest.main()
