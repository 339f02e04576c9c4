"""Files, URLs and buffers."""

import os
import signal
import uuid
from unittest import mock

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import dataset_serialization as ds
from dataset_serialization._io import file_io
from tests import support
from tests.store.processes import Child
from tests.support import D, values


def large(start=0):
    return D.from_tensor_slices(np.arange(start, start + 50_000)).skip(49_998)


def die_while_saving(path):
    with mock.patch.object(os, "fsync", lambda _: os.kill(os.getpid(), signal.SIGKILL)):
        ds.save_dataset(D.range(9), path)


class SavingTest(support.TestCase):
    @parameterized.product(name=["plain", "a [1] * é.zip", "x" * 250], kind=[str, lambda path: path])
    def test_paths(self, name, kind):
        path = self.folder() / name
        ds.save_dataset(large(), kind(path))
        self.assertEqual(values(ds.load_dataset(kind(path))), [49_998, 49_999])
        self.assertEqual(path.read_bytes(), ds.serialize_dataset(large()))

    @parameterized.parameters(None, "deflate")
    def test_url(self, compression):
        folder = f"ram://{uuid.uuid4().hex}"
        for start in (0, 2):
            ds.save_dataset(large(start), f"{folder}/blob", compression=compression)
        self.assertEqual(values(ds.load_dataset(f"{folder}/blob")), [50_000, 50_001])
        self.assertEqual(ds.inspect_dataset(f"{folder}/blob").cardinality, 2)
        self.assertLen(tf.io.gfile.glob(f"{folder}/*"), 1)
        self.assertRaises(FileNotFoundError, ds.load_dataset, f"{folder}/missing")

    def test_failed_save_leaves_only_the_old_file(self):
        path = self.folder() / "blob"
        ds.save_dataset(D.range(2), path)
        with self.assertRaises(ds.SizeLimitError):
            ds.save_dataset(large(), path, max_serialized_size_bytes=100_000)
        with mock.patch.object(os, "fsync", side_effect=OSError("full")), self.assertRaisesRegex(OSError, "full"):
            ds.save_dataset(large(), path)
        self.assertEqual(list(path.parent.iterdir()), [path])
        self.assertEqual(values(ds.load_dataset(path)), [0, 1])

    def test_killed_save_leaves_the_old_file(self):
        path = self.folder() / "blob"
        ds.save_dataset(D.range(2), path)
        with self.assertRaisesRegex(AssertionError, f"status {-signal.SIGKILL}"):
            Child(die_while_saving, path).result()
        self.assertEqual(values(ds.load_dataset(path)), [0, 1])

    def test_bad_path_fails_before_a_generator_is_spent(self):
        once, folder = iter(range(3)), self.folder()
        self.assertRaises(FileNotFoundError, ds.save_dataset, support.generated(lambda: once), folder / "no" / "blob")
        self.assertRaises(IsADirectoryError, ds.save_dataset, support.generated(lambda: once), folder)
        self.assertEqual(next(once), 0)
        self.assertRaises(TypeError, ds.load_dataset, 3)

    def test_saving_through_a_link_keeps_the_link_and_the_mode(self):
        folder = self.folder()
        (folder / "target").touch(0o600)
        (folder / "link").symlink_to("target")
        ds.save_dataset(D.range(2), folder / "link")
        self.assertEqual(values(ds.load_dataset(folder / "target")), [0, 1])
        self.assertEqual((folder / "target").stat().st_mode & 0o777, 0o600)

    def test_dataset_outlives_its_file(self):
        path = self.folder() / "blob"
        ds.save_dataset(large(), path)
        dataset = ds.load_dataset(path)
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
        self.assertEqual(values(dataset), [49_998, 49_999])

    @parameterized.parameters(lambda buffer: buffer, memoryview, lambda buffer: memoryview(buffer).cast("c"))
    def test_dataset_outlives_its_buffer(self, wrap):
        buffer = bytearray(ds.serialize_dataset(large()))
        dataset = ds.deserialize_dataset(wrap(buffer))
        buffer[:] = bytes(len(buffer))
        buffer.clear()  # Fails while a view of it is held.
        self.assertEqual(values(dataset), [49_998, 49_999])

    def test_large_tensors_stay_out_of_the_graph(self):
        captured, variable = tf.range(30_000, dtype=tf.int64), tf.Variable(np.arange(30_000))
        dataset = large().map(lambda x: x + captured[1] + variable[2])
        for _ in range(2):
            blob = ds.serialize_dataset(dataset)
            self.assertLess(ds.inspect_dataset(blob).sizes["graph"], 10_000)
            dataset = ds.deserialize_dataset(blob).map(tf.negative)
        self.assertEqual(values(dataset), [50_001, 50_002])

    def test_tensor_is_streamed_without_a_copy(self):
        tensor = tf.range(50_000)
        with mock.patch.object(file_io._LocalFile, "replace") as write:
            ds.save_dataset(D.from_tensors(tensor), "unused")
        chunks = [np.frombuffer(chunk, np.uint8) for chunk in write.call_args.args[0]]
        self.assertTrue(any(np.shares_memory(chunk, np.asarray(tensor)) for chunk in chunks))


if __name__ == "__main__":
    absltest.main()
