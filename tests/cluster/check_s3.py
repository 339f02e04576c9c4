"""Published stores and single files on a real S3 server."""

import multiprocessing
import os
import pickle
import traceback
import warnings
from unittest import mock

import fsspec
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import dataset_serialization as ds
from dataset_serialization import arrays
from dataset_serialization._io import urls
from dataset_serialization._store.published import election
from tests.cluster import support
from tests.command import test_command
from tests.store.support import contents, noise, numbers
from tests.support import values


class StoreTest(support.ClusterTestCase):
    def test_publish_read_and_overwrite(self):
        local = self.numbered(3000)
        local.pin_round(0, ["7", "5"])
        ds.publish_store(local, self.url, **self.reach)
        store, cohort = ds.ClientStore(self.url, **self.reach), local.sample(50, 0)
        self.assertEqual(store.sample(50, 0), cohort)
        self.assertEqual(
            contents(pickle.loads(pickle.dumps(store)).cohort(0, cohort)), contents(local.cohort(0, cohort))
        )
        self.assertEqual(contents(store.round(0)), contents(local.round(0)))
        self.assertRaises(FileExistsError, ds.publish_store, local, self.url, **self.reach)
        ds.publish_store(self.url, self.url + "-copy/", **self.reach)
        ds.publish_store(self.numbered(2, offset=5), self.url, overwrite=True, **self.reach)
        self.assertRaisesRegex(RuntimeError, "replaced", store.__getitem__, "1")
        self.assertEqual((len(self.names()), len(ds.ClientStore(self.url + "-copy", **self.reach))), (3, 3000))

    def test_shard_of_several_parts(self):
        self.fill({"large": noise(0, 2**23 + 2**20), "small": noise(1, 2**23 + 2**20).take(0)})
        ds.publish_store(self.path, self.url, **self.reach)
        with arrays.open_store(self.url, **self.reach) as clients, arrays.open_store(self.path) as local:
            self.assertTrue(np.array_equal(clients["large"][:], local["large"][:]))

    def test_each_cause_has_its_own_error(self):
        options = self.reach["storage_options"]
        self.assertRaises(FileNotFoundError, ds.ClientStore, self.url, **self.reach)
        self.assertRaises(FileNotFoundError, ds.ClientStore, "s3://no-such-bucket/store", **self.reach)
        ds.publish_store(self.numbered(2), self.url, **self.reach)
        with self.assertRaises(PermissionError) as caught:
            ds.ClientStore(self.url, storage_options={**options, "secret": options["secret"] + "x"})
        self.assertNotRegex("".join(traceback.format_exception(caught.exception)), "{key}|{secret}".format(**options))
        nobody = {**options, "endpoint_url": "http://127.0.0.1:9", "config_kwargs": {"retries": {"max_attempts": 0}}}
        self.assertRaises(ConnectionError, ds.ClientStore, self.url, storage_options=nobody)
        s3, store = fsspec.filesystem("s3", **options), ds.ClientStore(self.url, **self.reach)
        [shard] = (f"{self.url}/{name}" for name in self.names() if name.startswith("shard"))
        for damaged in bytes(s3.size(shard)), s3.cat_file(shard)[:-1], b"x":
            s3.pipe_file(shard, damaged)
            self.assertRaises(ds.CorruptDataError, store.__getitem__, "1")
        s3.rm_file(shard)
        self.assertRaisesRegex(ds.CorruptDataError, "missing", store.__getitem__, "1")
        s3.pipe_file(f"{self.url}/store-root", b"")
        self.assertRaises(ds.CorruptDataError, ds.ClientStore, self.url, **self.reach)

    def test_place_that_holds_other_things_is_refused(self):
        fsspec.filesystem("s3", **self.reach["storage_options"]).pipe_file(f"{self.url}/deep/notes", b"mine")
        for url in self.url, f"{self.url}/deep/notes":
            self.assertRaises(FileExistsError, ds.publish_store, self.numbered(1), url, overwrite=True, **self.reach)
        self.assertEqual(self.names(), ["notes"])

    @parameterized.parameters(False, True)
    def test_a_writer_that_is_overtaken_after_its_checks_is_refused_by_the_server(self, exists):
        def overtaken(*arguments):
            with mock.patch.object(election, "_write_root", write_root):
                ds.publish_store(self.numbered(1, offset=7), self.url, overwrite=True, **self.reach)
            write_root(*arguments)

        write_root = election._write_root
        if exists:
            ds.publish_store(self.numbered(1), self.url, **self.reach)
        with mock.patch.object(election, "_write_root", overtaken), self.assertRaisesRegex(FileExistsError, "Another"):
            ds.publish_store(self.numbered(2), self.url, overwrite=True, **self.reach)
        with arrays.open_store(self.url, **self.reach) as clients:
            self.assertEqual((len(clients), clients["0"][0]["value"][0]), (1, 7))

    def test_a_blob_that_another_process_adds_after_a_listing_is_found(self):
        ds.save_dataset(numbers(1), f"{self.url}/first", **self.reach)
        urls.Endpoint(self.url, **self.reach).call(lambda s3: s3.ls(self.url))
        other = fsspec.filesystem("s3", **self.reach["storage_options"], skip_instance_cache=True)
        for name in "first", "second":
            other.pipe_file(f"{self.url}/{name}", ds.serialize_dataset(numbers(2, 3)))
        for name in "second", "first":
            self.assertEqual(values(ds.load_dataset(f"{self.url}/{name}", **self.reach)), [2, 3])

    def test_forked_reader(self):
        ds.publish_store(self.numbered(8), self.url, **self.reach)
        clients = arrays.open_store(self.url, **self.reach)
        child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(clients["7"][0]["value"][0]))
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child.start()
        child.join(60)
        self.assertEqual(child.exitcode, 7)

    def test_commands_take_their_credentials_from_fsspec(self):
        self.fill({"a": numbers(4)})
        self.enter_context(mock.patch.dict(fsspec.config.conf, s3=self.reach["storage_options"]))
        self.assertEqual(test_command.run("convert", self.path, self.url), (0, "", ""))
        self.assertEqual(test_command.run("verify", self.url), (0, f"{self.url}: ok\n", ""))
        self.assertEqual(test_command.run("head", self.url, "a"), (0, "4\n", ""))
        ds.save_dataset(numbers(5), blob := f"{self.url}.zip")
        self.assertEqual(test_command.run("convert", blob, blob + "2"), (0, "", ""))
        self.assertEqual(test_command.run("head", blob + "2"), (0, "5\n", ""))
        self.assertIn("cardinality", test_command.run("inspect", blob)[1])


class SingleFileTest(support.ClusterTestCase):
    def test_save_load_and_inspect(self):
        self.assertRaises(FileNotFoundError, ds.load_dataset, self.url, **self.reach)
        data = np.random.RandomState(0).randint(2**62, size=(64, 2**17))
        ds.save_dataset(tf.data.Dataset.from_tensor_slices(data), self.url, **self.reach)
        self.assertEqual(ds.inspect_dataset(self.url, **self.reach).cardinality, 64)
        self.assertTrue(np.array_equal(ds.load_dataset(self.url, **self.reach).batch(64).get_single_element(), data))

    def test_failed_save_leaves_the_old_file(self):
        ds.save_dataset(numbers(1), self.url, **self.reach)
        with self.assertRaises(ds.SizeLimitError):
            options = {"compression": "deflate", "max_serialized_size_bytes": 2**20}
            ds.save_dataset(noise(0, 2**20), self.url, **options, **self.reach)
        self.assertEqual(values(ds.load_dataset(self.url, **self.reach)), [1])
