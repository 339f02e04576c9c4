"""Datasets through pickle, and through each engine in both directions."""

import collections
import concurrent.futures
import copy
import multiprocessing
import pickle
import textwrap
from unittest import mock

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import dataset_serialization as ds
from dataset_serialization import _pickled_datasets
from tests import support
from tests.support import D, values

SENT, RETURNED = [0, 1, 2], [0, 10, 20]


def times_ten(dataset):
    return dataset.map(lambda x: x * 10)


def produce():
    return D.from_tensor_slices(RETURNED)


def compression_used(dataset):
    return pickle.loads(pickle.dumps(dataset)), _pickled_datasets._senders_options.compression


class PicklingCase(support.TestCase):
    def setUp(self):
        super().setUp()
        for name in ("_own_options", "_senders_options"):
            self.enter_context(mock.patch.object(_pickled_datasets, name, getattr(_pickled_datasets, name)))
        ds.enable_pickling()


class PickleTest(PicklingCase):
    def test_importing_patches_nothing_and_the_round_trip_needs_neither_fcntl_nor_fork(self):
        """Both need a fresh process, so they share one."""
        script = """
            import os, pickle, sys, tensorflow as tf
            sys.modules["fcntl"] = None
            del os.register_at_fork
            import dataset_serialization as ds
            ds.save_dataset(tf.data.Dataset.range(2), "blob.zip")
            print(len(list(ds.load_dataset("blob.zip"))))
            dataset = ds.deserialize_dataset(ds.serialize_dataset(tf.data.Dataset.range(2)))
            ds.enable_pickling
            pickle.dumps(dataset)
        """
        result = support.python("-c", textwrap.dedent(script), cwd=self.folder())
        self.assertEqual(result.stdout, "2\n", result.stderr)
        self.assertIn("Cannot convert a Tensor of dtype variant", result.stderr)

    @parameterized.parameters(range(2, pickle.HIGHEST_PROTOCOL + 1))
    def test_protocols_and_classes(self, protocol):
        sent = [D.range(3), tf.compat.v1.data.Dataset.range(3), support.round_trip(D.range(3)), D.range(5).take(3)]
        data = pickle.dumps(sent, protocol)
        self.assertIn(b"unpickle_dataset", data)
        self.assertEqual(list(map(values, pickle.loads(data))), [SENT] * 4)

    def test_blob_travels_out_of_band(self):
        buffers, dataset = [], D.from_tensors(np.arange(50_000))
        data = pickle.dumps(dataset, 5, buffer_callback=buffers.append)
        self.assertLess(len(data), 500)
        self.assertEqual([bytes(buffer) for buffer in buffers], [ds.serialize_dataset(dataset)])
        self.assertEqual(values(pickle.loads(data, buffers=buffers)), values(dataset))

    def test_copy_shares_and_deepcopy_does_not(self):
        count = tf.Variable(0)
        dataset = D.range(1).map(lambda _: count.assign_add(1))
        shallow, deep = copy.copy(dataset), copy.deepcopy(dataset)
        self.assertIs(type(shallow), type(dataset))
        self.assertEqual([values(each) for each in (dataset, shallow, deep)], [[1], [2], [1]])

    def test_pickle_is_allowed_what_it_needs(self):
        path = self.folder() / "cache"
        self.assertEqual(values(pickle.loads(pickle.dumps(D.range(3).cache(str(path))))), SENT)

    def test_writers_options_apply(self):
        ds.enable_pickling(record="never")
        self.assertRaisesRegex(ds.SerializationError, "from_generator", pickle.dumps, support.generated(SENT))

    def test_one_shot_generator_can_be_pickled_twice(self):
        once = iter(SENT)
        dataset = support.generated(lambda: once)
        with self.assertWarns(ds.RecordedStageWarning):
            pickles = pickle.dumps(dataset), pickle.dumps(dataset)
        self.assertEqual([values(pickle.loads(data)) for data in pickles], [SENT, SENT])


class EnginesTest(PicklingCase):
    """A worker that only produces has an initializer. One that is sent a dataset has no set-up.

    Each worker imports this file, so an engine is imported only by its own test.
    """

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        multiprocessing.set_forkserver_preload(["tensorflow"])  # Two tests then share that import.

    @parameterized.parameters("spawn", "forkserver")
    def test_multiprocessing(self, method):
        with multiprocessing.get_context(method).Pool(1) as pool:
            self.assertEqual(values(pool.apply(times_ten, [D.range(3)])), RETURNED)

    def test_futures_with_an_initializer(self):
        context = multiprocessing.get_context("forkserver")
        with concurrent.futures.ProcessPoolExecutor(1, context, initializer=ds.enable_pickling) as pool:
            self.assertEqual(values(pool.submit(produce).result()), RETURNED)
            self.assertEqual(values(pool.submit(times_ten, D.range(3)).result()), RETURNED)

    def test_worker_takes_the_senders_options(self):
        ds.enable_pickling(compression="deflate")
        dataset, compression = support.elsewhere(compression_used, D.range(3))
        self.assertEqual((values(dataset), compression), (SENT, "deflate"))

    def test_joblib_carries_a_local_class(self):
        import joblib
        from joblib.externals import loky

        self.addCleanup(lambda: loky.get_reusable_executor(reuse=True).shutdown())
        local = collections.namedtuple("Local", ["n"])
        sent = D.range(3).map(local)
        [returned] = joblib.Parallel(2)([joblib.delayed(lambda d: d.map(lambda row: local(row.n * 10)))(sent)])
        self.assertIs(type(returned.element_spec), local)
        self.assertEqual(values(returned), list(map(local, RETURNED)))

    def test_dask(self):
        import distributed

        with (
            support.dask_cluster(self.folder()) as cluster,
            distributed.Client(cluster, set_as_default=False) as client,
        ):
            self.assertEqual(values(client.submit(times_ten, D.range(3)).result()), RETURNED)
            self.assertEqual(values(client.submit(times_ten, client.scatter(D.range(3))).result()), RETURNED)
            self.assertEqual(values(client.submit(produce).result()), RETURNED)
            once = iter(SENT)
            with self.assertWarns(ds.RecordedStageWarning):
                future = client.submit(times_ten, support.generated(lambda: once))
            self.assertEqual(values(future.result()), RETURNED)


if __name__ == "__main__":
    absltest.main()
