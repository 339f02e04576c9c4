"""`load_dataset(mmap=True)`: the same dataset, with its data left in the file."""

import itertools
import json
import pickle
import random
import struct
from unittest import mock

import numpy as np
import psutil
import tensorflow as tf
from absl.testing import absltest, parameterized

import dataset_serialization as ds
from dataset_serialization import _pickled_datasets
from dataset_serialization._container.zip_reader import Archive
from dataset_serialization._io import file_io
from dataset_serialization._saved_model import tensor_members
from tests import support
from tests.blobs.test_round_trip import ALL
from tests.fuzz.targets import with_checksums_repaired
from tests.replay.support import batch_size
from tests.support import D, values

TYPES = "bool", "float16", "bfloat16", "complex64", "uint64", "int8"


def rows(count=300):
    words = [b"\0w" * (number % 200) for number in range(count)]
    return D.from_tensor_slices({"x": np.arange(count * 20).reshape(count, 20), "word": words})


def varying():
    def element(x):
        words = tf.strings.as_string(tf.range(x % 4))
        return {
            "words": words,
            "grid": tf.fill([x % 3, 2], x),
            "ragged": tf.RaggedTensor.from_row_lengths(words, [0, x % 4]),
            "sparse": tf.sparse.from_dense(tf.range(x % 5)),
            "nested": D.range(x % 3).map(tf.strings.as_string),
            "flags": tf.range(x % 3) > 0,
        }

    return D.range(8).map(element)


def anonymous_megabytes():
    memory = psutil.Process().memory_info()
    return (memory.rss - memory.shared) / 1e6


class MappingCase(support.TestCase):
    def saved(self, dataset, **options):
        path = self.folder() / "blob.zip"
        path.write_bytes(support.write(dataset, **options))
        return path

    def both(self, dataset, **options):
        path = self.saved(dataset, **options)
        return ds.load_dataset(path), ds.load_dataset(path, mmap=True)

    def assert_alike(self, plain, mapped):
        self.assertEqual(support.observe(plain), support.observe(mapped))
        self.assertEqual(batch_size(plain), batch_size(mapped))


class SameDatasetTest(MappingCase):
    @parameterized.parameters(*(name for name in ALL if "unseeded" not in name))
    def test_pipeline_with_every_tensor_in_the_file(self, name):
        with mock.patch.object(tensor_members, "_INLINE_BYTES", 8):
            self.assert_alike(*self.both(ALL[name](self.folder()), embed_files=True))

    def test_recorded_strings_beside_a_leaf_with_no_values(self):
        dataset = D.range(300).map(lambda x: (tf.as_string(x), tf.zeros([0])))
        for copy in self.both(dataset, record="all"):
            self.assertEqual(values(copy), values(dataset))

    def test_every_kind_of_leaf(self):
        self.assert_alike(*self.both(varying(), record="all"))
        numbers = tf.reshape(tf.range(60) % 7, [20, 3])
        typed = [tf.cast(numbers, name) for name in TYPES] + [tf.bitcast(numbers, t) for t in (tf.qint8, tf.qint32)]
        self.assert_alike(*self.both(D.from_tensor_slices((*typed, tf.strings.as_string(numbers), tf.ones([20, 0])))))

    @parameterized.parameters(
        lambda d: d.shuffle(300, seed=1),
        lambda d: d.shard(3, 1).skip(5).shuffle(20, seed=2).take(70).repeat(2),
        lambda d: d.take(30).shuffle(30, seed=1).repeat(2),
        lambda d: d.take(30).shuffle(9, seed=1).repeat().shard(2, 1).batch(7).take(5),
        lambda d: d.repeat().shuffle(500, seed=3, reshuffle_each_iteration=False).take(100),
        lambda d: d.skip(400).shuffle(5),
        lambda d: d.repeat(2).batch(7).prefetch(1).skip(80),
        lambda d: d.shuffle(300, seed=1).batch(64, drop_remainder=True),
        lambda d: d.prefetch(2).with_options(tf.data.Options()).shuffle(9, seed=1).batch(64).map(lambda row: row["x"]),
        lambda d: (lambda shuffled: D.zip((shuffled.take(5), shuffled.skip(290))))(d.shuffle(50, seed=4)),
    )
    def test_stages_on_numbers_in_the_blob_or_after_it(self, stages):
        self.assert_alike(*self.both(stages(rows())))
        self.assert_alike(*map(stages, self.both(rows())))
        written_again = [ds.serialize_dataset(stages(dataset)) for dataset in self.both(rows())]
        self.assert_alike(*map(ds.deserialize_dataset, written_again))

    @parameterized.parameters(False, True)
    def test_full_shuffle_with_no_seed_is_a_new_permutation_in_each_epoch(self, is_in_blob):
        count, stages = 9000, lambda d: d.shuffle(count).repeat(2).batch(64)
        numbers = D.from_tensor_slices(np.arange(count))
        mapped = self.both(stages(numbers))[1] if is_in_blob else stages(self.both(numbers)[1])
        self.assertEqual((mapped.cardinality(), batch_size(mapped)), (282, 64))
        epochs = np.concatenate([np.concatenate(values(mapped)).reshape(2, count) for _ in range(2)])
        np.testing.assert_array_equal(np.sort(epochs), [np.arange(count)] * 4)
        correlations = np.corrcoef([*epochs, np.arange(count)]) - np.eye(5)
        self.assertLess(np.abs(correlations).max(), 0.07)  # More than six standard deviations.
        first, second = iter(mapped), iter(mapped)
        next(first)
        tf.train.Checkpoint(second).read(tf.train.Checkpoint(first).write(str(self.folder() / "checkpoint")))
        # A checkpoint holds the rest of its epoch. With no seed, a later epoch is drawn anew, as in another process.
        (rest, _), (restored, later) = (
            np.split(np.concatenate(values(each)), [count - 64]) for each in (first, second)
        )
        np.testing.assert_array_equal(restored, rest)
        np.testing.assert_array_equal(np.sort(later), np.arange(count))

    def test_shuffle_that_draws_once_travels_with_its_order(self):
        shuffled = self.both(rows())[1].shuffle(300, reshuffle_each_iteration=False)
        self.assertNotEqual(values(shuffled), values(rows()))
        self.assertEqual(values(support.round_trip(shuffled)), values(shuffled))

    def test_variable_that_changes_is_copied(self):
        added, scattered = tf.Variable(np.zeros(50_000)), tf.Variable(np.zeros(50_000))
        change = [lambda x: added.assign_add(np.ones(50_000))[x], lambda x: scattered.scatter_nd_add([[0]], [1])[0]]
        for function in change:
            path = self.saved(D.range(3).map(function))
            before = path.read_bytes()
            self.assertEqual(values(ds.load_dataset(path, mmap=True)), [1, 2, 3])
            self.assertEqual(path.read_bytes(), before)

    def test_outlives_its_file_and_can_be_pickled(self):
        path = self.saved(rows())
        mapped = ds.load_dataset(path, mmap=True)
        ds.save_dataset(mapped.skip(298), path)
        self.assertEqual(values(ds.load_dataset(path, mmap=True)), values(rows().skip(298)))
        path.unlink()
        function, arguments = _pickled_datasets._reduce(mapped.map(lambda row: row["word"]), pickle.DEFAULT_PROTOCOL)
        self.assertEqual(values(function(*arguments)), [row["word"] for row in values(rows())])

    def test_can_be_extended_inside_a_function(self):
        mapped = self.both(rows())[1]
        total = tf.function(lambda n: mapped.take(n).reduce(np.int64(0), lambda sum, row: sum + row["x"][0]))
        self.assertEqual(int(total(tf.constant(3, tf.int64))), 60)

    @parameterized.parameters(False, True)
    def test_checkpoint_holds_numbers(self, is_recorded):
        table = tf.constant(np.arange(20_000.0))
        source = D.from_tensor_slices(np.random.default_rng(0).random((2000, 1000)))
        if is_recorded:
            source = support.round_trip(source.map(lambda x: x[: tf.cast(x[0] * 9, tf.int32) + 990]), record="all")
        path = self.saved(source.shuffle(2000, seed=1).map(lambda x: x[0] + tf.reduce_sum(table)))
        first, second = (iter(ds.load_dataset(path, mmap=True)) for _ in range(2))
        next(first)
        prefix = tf.train.Checkpoint(first).write(str(path.parent / "checkpoint"))
        tf.train.Checkpoint(second).read(prefix)
        self.assertEqual(values(itertools.islice(first, 99)), values(itertools.islice(second, 99)))
        self.assertLess(sum(file.stat().st_size for file in path.parent.glob("checkpoint*")), path.stat().st_size / 10)


class MemoryTest(MappingCase):
    @parameterized.parameters("rows", "strings", "captured", "variable", "from_tensors", "other containers")
    def test_data_stays_in_the_file(self, kind):
        data = tf.ones([2**13, 2**11])  # 67 MB.
        build = {
            "strings": lambda: D.from_tensor_slices(tf.fill([2**13], b"x" * 2**13)),
            "captured": lambda: D.range(9).map(lambda row: tf.gather(data, row)),
            "variable": lambda: (lambda held: D.range(9).map(lambda row: tf.gather(held, row)))(tf.Variable(data)),
            "from_tensors": lambda: D.from_tensors(data),
        }.get(kind, lambda: D.from_tensor_slices(data))
        options = {"element_spec": tf.TensorSpec([None])} if kind == "other containers" else {}
        path = self.saved(build())
        before = anonymous_megabytes()
        iterator = iter(ds.load_dataset(path, mmap=True, **options).repeat(2).shuffle(2**14))
        next(iterator)
        self.assertLess(anonymous_megabytes() - before, 30)


class RefusalTest(MappingCase):
    def test_names_the_cause_and_the_remedy(self):
        again = self.folder() / "again.zip"
        again.write_bytes(support.zip_of(support.members_of(ds.serialize_dataset(rows()))))
        for path, cause in {
            self.saved(rows(), compression="deflate"): "compressed.*convert",
            next(support.TESTDATA.glob("blob-1/*/*.zip")): "version 1.*convert",
            again: "not aligned.*convert",
            "ram://blob": "URL.*local",
        }.items():
            self.assertRaisesRegex(ValueError, cause, ds.load_dataset, path, mmap=True)

    @parameterized.parameters(False, True)
    def test_verify_skips_only_the_tensors(self, mmap):
        path = self.saved(D.from_tensor_slices([123456789, 2]))
        sound = path.read_bytes()
        path.write_bytes(sound.replace(struct.pack("<i", 123456789), struct.pack("<i", 7)))
        self.assertRaisesRegex(ds.CorruptDataError, "checksum", ds.load_dataset, path, mmap=mmap)
        self.assertEqual(values(ds.load_dataset(path, mmap=mmap, verify=False)), [7, 2])
        path.write_bytes(sound.replace(b"TensorSliceDataset", b"TensorSliceDatasex"))
        self.assertRaisesRegex(ds.CorruptDataError, "checksum", ds.load_dataset, path, mmap=mmap, verify=False)

    def test_wrong_offsets_are_errors(self):
        with mock.patch("dataset_serialization._container.tensors.MOST_STEPS", 1):
            blob = ds.serialize_dataset(varying(), record="all")
        archive, draw, path = Archive(blob), random.Random(0), self.folder() / "blob"
        for index in offsets_of(blob):
            name = f"assets/tensors/{index}.0"
            damaged, place = bytearray(blob), archive.start_of(name) + 8 * draw.randrange(archive.size_of(name) // 8)
            struct.pack_into("<q", damaged, place, draw.choice([-1, 2**40, -(2**63), 2**63 - 1]))
            file_io.write_atomically(path, [with_checksums_repaired(bytes(damaged))], sync=False)
            for options in ({}, {"verify": False}, {"mmap": True}):
                self.assertRaises(ds.CorruptDataError, ds.load_dataset, path, **options)
            with self.assertRaises(tf.errors.InvalidArgumentError, msg=name):
                support.exact_pass(ds.load_dataset(path, mmap=True, verify=False))
            self.assertRaises(ds.CorruptDataError, ds.arrays.load_arrays, path)
            with self.assertRaises(ds.CorruptDataError, msg=name):
                [list(row["nested"]) for row in ds.arrays.load_arrays(path, verify=False)]

    def test_description_of_rows_cannot_make_up_a_handle(self):
        def forge(node):
            attr = node.attr["_dataset_serialization_columns"]
            attr.s = attr.s.replace(
                b'["dense","int64",[null],[]]', b'["encoded","resource",[],[["dense","string",[],[]]]]'
            )

        blob = support.with_nodes(ds.serialize_dataset(D.range(3).map(tf.range), record="all"), "MapDataset", forge)
        self.assertRaisesRegex(ds.CorruptDataError, "do not fit their stage", ds.deserialize_dataset, blob)


def offsets_of(blob):
    """Returns the numbers of the tensors whose first member holds offsets."""
    described = json.loads(support.members_of(blob)["manifest.json"])
    found = {index for index, entry in enumerate(described["tensors"]) if entry["encoding"] == "strings"}
    pending = list(described["rows"])
    for column in pending:
        found |= {column["offsets"]} if "offsets" in column else set()
        pending += column.get("columns", [])
    return sorted(found)


if __name__ == "__main__":
    absltest.main()
