"""`arrays.load_arrays`."""

import collections
import contextlib
import dataclasses
import io
import json
import mmap
import pickle
import struct
import textwrap
import zipfile

import numpy as np
import psutil
import tensorflow as tf
from absl.testing import absltest, parameterized

import dataset_serialization as ds
from dataset_serialization import arrays
from dataset_serialization._cli import main
from testdata import make_blobs  # noqa: F401  It loads the classes that the frozen blobs name.
from tests import support
from tests.support import D

Pair = collections.namedtuple("Pair", ["number", "word"])
WORDS = [b"", b"a\0", b"\xffbc", b"d"]


@dataclasses.dataclass
class Box:
    size: tf.Tensor

    def __tf_flatten__(self):
        return None, (self.size,)

    @classmethod
    def __tf_unflatten__(cls, metadata, items):
        return cls(*items)


def pairs():
    return D.from_tensor_slices(Pair(np.arange(8).reshape(4, 2), WORDS))


def as_lists(value):
    if isinstance(value, arrays.Rows):
        return list(map(as_lists, value))
    if isinstance(value, tuple):
        return tuple(map(as_lists, value))
    if isinstance(value, np.ndarray) and value.dtype == object:
        return list(map(as_lists, value))
    return value if isinstance(value, bytes) else value.tolist()


class ArraysTest(support.TestCase):
    def saved(self, dataset, **options):
        path = self.folder() / "blob.zip"
        ds.save_dataset(dataset, path, **options)
        return path

    @parameterized.product(compression=[None, "deflate"], read=[str, lambda path: bytearray(path.read_bytes())])
    def test_indexing(self, compression, read):
        rows = arrays.load_arrays(read(self.saved(pairs().with_options(tf.data.Options()), compression=compression)))
        self.assertLen(rows, 4)
        self.assertIsInstance(rows[0], Pair)
        self.assertEqual(as_lists(rows[np.int32(-2)]), ([4, 5], b"\xffbc"))
        self.assertEqual(as_lists(rows[1:3]), ([[2, 3], [4, 5]], WORDS[1:3]))
        self.assertEqual(as_lists(rows[[3, 0]]), ([[6, 7], [0, 1]], [b"d", b""]))
        self.assertEqual((as_lists(rows[:].word), as_lists(rows[[]])), (WORDS, ([], [])))
        self.assertRaises(IndexError, rows.__getitem__, 4)
        self.assertRaises(TypeError, rows.__getitem__, 0.5)
        for array in (rows[0].number, rows[:].number, rows[[0]].number):
            self.assertRaisesRegex(ValueError, "read-only", array.fill, 0)

    def test_leaves_whose_shapes_differ(self):
        ragged, sparse = tf.ragged.constant([[[1], []], [[2, 3]]]), tf.sparse.from_dense([[0, 5], [0, 0]])
        rows = arrays.load_arrays(self.saved(D.from_tensor_slices((ragged, sparse))))
        self.assertEqual([type(leaf) for leaf in rows[0]], [arrays.Ragged, arrays.Sparse])
        self.assertEqual(as_lists(rows), [(([1], [0, 1, 1]), ([[1]], [5], [2])), (([2, 3], [0, 2]), ([], [], [2]))])
        recorded = D.range(1, 3).map(lambda x: (tf.fill([x, 1], x), D.range(x)))
        rows = arrays.load_arrays(self.saved(recorded, record="all"))
        self.assertEqual(as_lists(rows[::-1]), ([[[2], [2]], [[1]]], [[0, 1], [0]]))

    def test_no_rows(self):
        self.assertEmpty(arrays.load_arrays(self.saved(pairs().take(0), record="all"))[:].word)

    def test_file_is_mapped(self):
        owner = arrays.load_arrays(self.saved(pairs()))[:].number
        while isinstance(owner, (np.ndarray, memoryview)):
            owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
        self.assertIsInstance(owner, mmap.mmap)

    def test_checking_a_file_leaves_little_of_it_resident(self):
        path = self.folder() / "rows.zip"
        ds.save_dataset(D.from_tensor_slices(np.ones((128, 2**20), np.uint8)), path)
        rows = arrays.load_arrays(path)
        [resident] = [each.rss for each in psutil.Process().memory_maps() if each.path == str(path.resolve())]
        self.assertLen(rows, 128)
        self.assertLess(resident, 2**23)

    def test_pickles_as_its_path_or_its_bytes(self):
        path = self.saved(D.from_tensor_slices(np.arange(9000)))
        with contextlib.chdir(path.parent):
            of_file, of_bytes = map(pickle.dumps, map(arrays.load_arrays, (path.name, path.read_bytes())))
        self.assertLess(len(of_file), 1000)
        self.assertEqual(pickle.loads(of_file)[8999], 8999)
        ds.save_dataset(D.from_tensor_slices(np.arange(9000)[::-1]), path)
        self.assertRaisesRegex(ds.SerializationError, "has changed", pickle.loads, of_file)
        self.assertEqual(pickle.loads(of_bytes)[8999], 8999)

    def test_needs_neither_tensorflow_nor_the_classes(self):
        dataset = D.zip((pairs(), D.range(4).map(lambda x: Box(tf.cast(x, tf.bfloat16)))))
        script = """
            import pickle, sys
            from dataset_serialization import arrays
            rows = pickle.loads(pickle.dumps(arrays.load_arrays(sys.argv[1])))
            pair, box = rows[3]
            print(sorted(pair), pair["word"], float(box["size"]), "tensorflow" in sys.modules)
        """
        result = support.python("-c", textwrap.dedent(script), self.saved(dataset, record="all"))
        self.assertEqual(result.stdout, "['number', 'word'] b'd' 3.0 False\n", result.stderr)

    def test_refusals(self):
        for dataset in (pairs().shuffle(2), D.range(3)):
            self.assertRaisesRegex(ds.SerializationError, 'record="all"', arrays.load_arrays, self.saved(dataset))
        self.assertRaisesRegex(ValueError, "URL", arrays.load_arrays, "ram://blob")
        self.assertRaises(TypeError, arrays.load_arrays, 3)
        (empty := self.folder() / "empty").touch()
        for damaged in (empty, support.zip_of({"a": "b"}), ds.serialize_dataset(pairs()).replace(b"\xffbc", b"\xffbd")):
            self.assertRaises(ds.CorruptDataError, arrays.load_arrays, damaged)

    def test_manifest_cannot_show_other_rows_than_the_graph(self):
        blob = ds.serialize_dataset(D.from_tensor_slices(([1], [2])))
        swapped = support.with_manifest(blob, rows=[{"values": 1}, {"values": 0}])
        self.assertRaisesRegex(ds.CorruptDataError, "other rows", ds.deserialize_dataset, swapped)

    def test_convert_upgrades_version_1(self):
        have_rows = 0
        for old in sorted(support.TESTDATA.glob("blob-1/tensorflow-2.14.1/*.zip")):
            self.assertRaisesRegex(ds.SerializationError, "version 1.*convert", arrays.load_arrays, old)
            self.assertEqual(main.main(["convert", str(old), str(new := self.folder() / "new")]), 0)
            before, after = ds.load_dataset(old), ds.load_dataset(new, mmap=True)
            self.assertEqual(support.observe(before), support.observe(after), old.name)
            with contextlib.suppress(ds.SerializationError):
                have_rows += len(arrays.load_arrays(new)) == len(before)
        self.assertGreater(have_rows, 0)

    def test_reader_written_from_the_format_page(self):
        words = [b"w%d" % number for number in range(70_000)]
        blob = ds.serialize_dataset(D.from_tensor_slices((np.arange(70_000, dtype=np.int16), words)))
        archive = zipfile.ZipFile(io.BytesIO(blob))

        def start(index, part):
            header = archive.getinfo(f"assets/tensors/{index}.{part}").header_offset
            position = header + 30 + sum(struct.unpack_from("<2H", blob, header + 26))
            self.assertEqual(position % 64, 0)
            return position

        numbers, strings = (column["values"] for column in json.loads(archive.read("manifest.json"))["rows"])
        self.assertEqual(struct.unpack_from("<h", blob, start(numbers, 0) + 2 * 999), (999,))
        first, last = struct.unpack_from("<2q", blob, start(strings, 0) + 8 * 69_999)
        self.assertEqual(blob[start(strings, 1) :][first:last], b"w69999")


if __name__ == "__main__":
    absltest.main()
