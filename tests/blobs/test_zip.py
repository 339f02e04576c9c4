"""Where a blob's zip starts and ends, what other programs make of it, and files that fail for a moment."""

import errno
import io
import zipfile
from unittest import mock

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import dataset_serialization as ds
from dataset_serialization import _reader
from tests import support
from tests.support import D, values


def numbers():
    return ds.serialize_dataset(D.from_tensor_slices([1, 2]))


class BoundsTest(support.TestCase):
    @parameterized.parameters(1, 22, 512, 70_000, 2**20 + 1)
    def test_zeros_may_follow(self, count):
        self.assertEqual(values(ds.deserialize_dataset(numbers() + bytes(count))), [1, 2])

    def test_a_comment_is_part_of_the_zip(self):
        with zipfile.ZipFile(file := io.BytesIO(numbers()), "a") as archive:
            archive.comment = b"a note\0"
        self.assertEqual(values(ds.deserialize_dataset(file.getvalue())), [1, 2])

    def test_nothing_else_may_precede_or_follow(self):
        blob = numbers()
        for damaged in (blob + b"\n", blob + bytes(99) + b"x", bytes(4) + blob, blob + blob, blob + blob[:99]):
            self.assertRaises(ds.CorruptDataError, ds.deserialize_dataset, damaged)

    def test_cut_blob_is_not_the_blob_inside_it(self):
        inner = numbers()
        outer = ds.serialize_dataset(D.from_tensors(inner))
        self.assertRaises(ds.CorruptDataError, ds.deserialize_dataset, outer[: outer.index(inner) + len(inner)])

    def test_zipped_again_under_a_folder(self):
        members = {f"my dàta/{name}": data for name, data in support.members_of(numbers()).items()}
        again = support.zip_of({"my dàta/": b"", "__MACOSX/my dàta/._saved_model.pb": b"x", **members})
        self.assertEqual(values(ds.deserialize_dataset(again)), [1, 2])
        self.assertEqual(ds.arrays.load_arrays(again)[:].tolist(), [1, 2])

    def test_store_is_named(self):
        ds.build_store(path := self.folder() / "clients", ["a"], lambda _: D.range(1))
        for read in (ds.load_dataset, ds.inspect_dataset, ds.arrays.load_arrays):
            self.assertRaisesRegex(ds.CorruptDataError, "ClientStore", read, path)

    def test_stored_members_have_their_sizes_in_their_headers(self):
        """Readers that stream, such as Java's, refuse others."""
        (lines := self.folder() / "lines").write_text("a\n")
        dataset = D.zip((tf.data.TextLineDataset(str(lines)), D.from_tensor_slices([b"text" * 9000] * 2)))
        with mock.patch("dataset_serialization._saved_model.tensor_members._JOINED_BYTES", 1):
            blob = ds.serialize_dataset(dataset, embed_files=True)
        self.assertEqual({member.flag_bits for member in zipfile.ZipFile(io.BytesIO(blob)).infolist()}, {0})
        self.assertEqual(values(ds.deserialize_dataset(blob)), values(dataset))


class FailingFile(io.BytesIO):
    def __init__(self, data, good_reads):
        super().__init__(data)
        self.good_reads = good_reads

    def read(self, size):
        self.good_reads -= 1
        if self.good_reads == -1:
            raise OSError(errno.EIO, "for a moment")
        return super().read(size)


class PassingErrorTest(support.TestCase):
    def test_at_any_read(self):
        blob = ds.serialize_dataset(D.from_tensor_slices(np.arange(3)))
        _reader.read_dataset(counted := FailingFile(blob, 1000), allow=None)
        for good_reads in range(1000 - counted.good_reads):
            with self.assertRaisesRegex(OSError, "for a moment"):
                _reader.read_dataset(FailingFile(blob, good_reads), allow=None)

    def test_at_a_url(self):
        ds.save_dataset(D.range(3), url := f"file://{self.folder()}/blob")
        with mock.patch.object(tf.io.gfile.GFile, "read", side_effect=tf.errors.UnavailableError(None, None, "busy")):
            self.assertRaisesRegex(OSError, "busy", ds.load_dataset, url)

    def test_file_to_embed_is_not_called_missing(self):
        (lines := self.folder() / "lines").write_text("a\n")
        dataset = tf.data.TextLineDataset(str(lines))
        with mock.patch("os.path.getsize", side_effect=OSError(errno.ESTALE, "stale")):
            self.assertRaisesRegex(OSError, "stale", ds.serialize_dataset, dataset, embed_files=True)


if __name__ == "__main__":
    absltest.main()
