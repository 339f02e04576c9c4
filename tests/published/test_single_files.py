"""Blobs at the URLs of fsspec."""

import os
import traceback

import numpy as np
import tensorflow as tf
from absl.testing import absltest

import dataset_serialization as ds
from tests.command import test_command
from tests.published import support
from tests.store.support import numbers
from tests.support import values


class SingleFileTest(support.PublishedTestCase):
    def test_inspecting_fetches_no_data(self):
        dataset = tf.data.Dataset.from_tensor_slices(np.arange(2**18)).skip(2**18 - 1)
        ds.save_dataset(dataset, self.url)
        with support.watching() as traffic:
            self.assertEqual(ds.inspect_dataset(self.url).cardinality, 1)
        self.assertLess(sum(traffic.reads), 20_000)
        self.assertEqual(values(ds.load_dataset(self.url)), [2**18 - 1])
        self.assertEqual(ds.fingerprint(self.url), ds.fingerprint(ds.serialize_dataset(dataset)))

    def test_options_reach_the_file_system(self):
        for call in (lambda *url, **reach: ds.save_dataset(numbers(1), *url, **reach), *READERS):
            with support.watching() as traffic:
                call(self.url, storage_options={"token": "secret"})
            self.assertIn({"token": "secret"}, traffic.options)

    def test_options_choose_fsspec_over_tensorflow(self):
        ds.save_dataset(numbers(1), f"file://{self.folder}/new/blob", storage_options={"auto_mkdir": True})
        self.assertEqual(values(ds.load_dataset(self.folder / "new" / "blob")), [1])

    def test_failed_save_leaves_only_the_old_file(self):
        def fail_to_write(operation, path):
            if operation == "write":
                raise ConnectionResetError

        ds.save_dataset(numbers(1), self.url)
        with support.watching(before=fail_to_write):
            self.assertRaises(ConnectionError, ds.save_dataset, numbers(2), self.url)
        self.assertEqual(os.listdir(self.folder), [self.place.name])
        self.assertEqual(values(ds.load_dataset(self.url)), [1])

    def test_errors_name_their_cause_and_no_credentials(self):
        def refuse(operation, path):
            raise PermissionError(f"bad token {token}")

        token = "hunter2"
        for read in READERS:
            self.assertRaises(FileNotFoundError, read, self.url)
            with support.watching(before=refuse), self.assertRaises(PermissionError) as caught:
                read(self.url, storage_options={"token": token})
            self.assertNotIn(token, "".join(traceback.format_exception(caught.exception)))
        self.assertRaisesRegex(ValueError, "URL cannot be mapped", ds.load_dataset, self.url, mmap=True)

    def test_commands(self):
        ds.save_dataset(numbers(5), self.url)
        self.assertEqual(test_command.run("convert", self.url, f"{self.url}2"), (0, "", ""))
        self.assertEqual(test_command.run("head", f"{self.url}2"), (0, "5\n", ""))
        self.assertEqual(test_command.run("diff", self.url, f"{self.url}2"), (0, "", ""))


READERS = ds.load_dataset, ds.inspect_dataset, ds.fingerprint

if __name__ == "__main__":
    absltest.main()
