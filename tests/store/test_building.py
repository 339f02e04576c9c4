"""`build_store`, alone and on executors."""

import concurrent.futures
import contextlib
import functools
import io
import multiprocessing
import os
import pathlib
import shutil
import threading
from unittest import mock

import distributed
import numpy as np
import psutil
import tensorflow as tf
from absl.testing import absltest, parameterized

from dataset_serialization import ClientStore, CorruptDataError, _progress, arrays, build_store
from dataset_serialization._store.datasets import building
from tests.store.processes import Child
from tests.store.support import StoreTestCase, contents, numbers
from tests.support import dask_cluster, values

IDS = [str(index) for index in range(6)]
EXPECTED = {client_id: [int(client_id)] * 2 for client_id in IDS}


def twice(client_id):
    return numbers(int(client_id), int(client_id))


def process_id(client_id):
    return numbers(int(client_id), os.getpid())


def from_file(folder, client_id):
    return numbers(int(pathlib.Path(folder, client_id).read_text()))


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

    def test_groups_keep_each_client_as_it_was_built(self):
        reused = np.zeros(2**13, np.int64)

        def fill_again(client_id):
            reused[:] = int(client_id)
            return tf.data.Dataset.from_tensor_slices(np.tile(reused, 4) if client_id == "3" else reused)

        self.enter_context(mock.patch.object(building, "_GROUP_BYTES", 3 * reused.nbytes))
        counted = mock.Mock(side_effect=fill_again)
        build_store(self.path, [name for name in IDS for _ in range(2)] + IDS, counted)
        self.assertEqual(counted.call_count, len(IDS))
        with arrays.open_store(self.path) as clients:
            found = {name: (set(rows[:].tolist()), len(rows)) for name, rows in clients.items()}
        self.assertEqual(found, {name: ({int(name)}, 2**15 if name == "3" else 2**13) for name in IDS})

    def test_a_failure_to_save_a_group_is_raised(self):
        def delete_the_store(client_id):
            if client_id == IDS[-1]:
                self.path.unlink()
            return twice(client_id)

        self.assertRaisesRegex(OSError, "deleted", build_store, self.path, IDS, delete_the_store)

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
            for published in False, True:
                self.check_nothing_is_remembered(client.get_executor(), self.folder / f"{published}", published)

    def check_nothing_is_remembered(self, executor, folder, published):
        """Dask keeps a task's outcome while anything holds its future, as the traceback in a notebook does."""
        folder.mkdir()
        futures, submit = [], executor._client.submit
        keeping = lambda *arguments, **keywords: futures.append(submit(*arguments, **keywords)) or futures[-1]  # noqa: E731
        build = functools.partial(
            build_store, folder / "store", ["a", "b"], functools.partial(from_file, folder), published=published
        )
        with mock.patch.object(executor._client, "submit", keeping):
            (folder / "a").write_text("1")
            self.assertRaises(FileNotFoundError, build, executor=executor)
            (shutil.rmtree if published else os.remove)(folder / "store")
            for name in "ab":
                (folder / name).write_text("2")
            build(executor=executor)
        with ClientStore(folder / "store") as store:
            self.assertEqual(contents(store), {"a": [2], "b": [2]})


if __name__ == "__main__":
    absltest.main()
