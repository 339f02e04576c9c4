"""Pipelines that read files."""

import contextlib
import gc
import os
import tempfile
import warnings

import tensorflow as tf
from absl.testing import absltest, parameterized

import dataset_serialization as ds
from tests import support
from tests.pipelines import write_text
from tests.support import D, exact_pass, round_trip, values


@contextlib.contextmanager
def working_in(folder):
    before = os.getcwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


def with_contents(paths):
    return paths.map(lambda path: (path, tf.io.read_file(path)))


class EmbeddingTest(support.TestCase):
    def test_stays_lazy_and_needs_no_permission(self):
        paths = [write_text(self.folder() / "a.txt", str(n)) for n in range(20)]
        dataset = D.from_tensor_slices(paths).shuffle(20).repeat().map(tf.io.read_file).batch(20)
        first, second = values(round_trip(dataset, allow=(), embed_files=True, record="never").take(2))
        self.assertCountEqual(first, second)
        self.assertNotEqual(first, second)

    def test_carries_only_the_files_that_are_read(self):
        folder = self.folder()
        paths = [write_text(folder / f"{n}.txt", str(n)) for n in range(4)]
        dataset = D.from_tensor_slices([*paths, "missing"]).take(4).shard(2, 1).map(tf.io.read_file)
        info = ds.inspect_dataset(ds.serialize_dataset(dataset, embed_files=True))
        self.assertEqual(
            [(file.path, file.size, file.embedded) for file in info.files], [(p, 1, True) for p in paths[1::2]]
        )

    def test_missing_file_is_named(self):
        with self.assertRaisesRegex(ds.SerializationError, "absent.txt"):
            ds.serialize_dataset(tf.data.TextLineDataset(str(self.folder() / "absent.txt")), embed_files=True)

    def test_computed_paths_are_recorded(self):
        folder = self.folder()
        write_text(folder / "0.txt", "zero")
        dataset = D.range(1).map(lambda n: tf.io.read_file(f"{folder}/" + tf.strings.as_string(n) + ".txt")).repeat(2)
        with self.assertWarnsRegex(ds.RecordedStageWarning, "computes the paths"):
            blob = ds.serialize_dataset(dataset, embed_files=True)
        (folder / "0.txt").unlink()
        self.assertEqual(values(ds.deserialize_dataset(blob, allow=())), [b"zero", b"zero"])

    def test_two_blobs_with_one_path_stay_apart(self):
        path, restored = self.folder() / "a.txt", []
        for text in ("one", "two"):
            restored.append(round_trip(tf.data.TextLineDataset(write_text(path, text)), embed_files=True))
        both = restored[0].concatenate(restored[1])
        self.assertEqual(values(round_trip(both)), [b"one", b"two"])
        self.assertEqual(values(round_trip(support.opaque(both))), [b"one", b"two"])

    def test_relative_name_that_is_not_utf8(self):
        with working_in(self.folder()):
            with open(b"caf\xe9.txt", "w") as file:
                file.write("latin")
            blob = ds.serialize_dataset(with_contents(D.from_tensors(b"caf\xe9.txt")), embed_files=True)
        self.assertEqual(values(ds.deserialize_dataset(blob)), [(b"caf\xe9.txt", b"latin")])

    def test_url_is_embedded(self):
        tf.io.write_file("ram://embedded/a.txt", "far")
        blob = ds.serialize_dataset(D.from_tensors("ram://embedded/a.txt").map(tf.io.read_file), embed_files=True)
        tf.io.gfile.remove("ram://embedded/a.txt")
        self.assertEqual(values(ds.deserialize_dataset(blob, allow=())), [b"far"])

    def test_files_of_a_restored_relative_path_can_be_embedded(self):
        with working_in(self.folder()):
            with open("a.txt", "w") as file:
                file.write("near")
            restored = round_trip(with_contents(D.from_tensors("a.txt")))
        again = round_trip(restored, allow=(), embed_files=True, record="never")
        self.assertEqual(values(again), [(b"a.txt", b"near")])

    def test_unpacked_files_live_as_long_as_their_last_iterator(self):
        paths = [write_text(self.folder() / "a.txt", "x") for _ in range(50)]
        blob = ds.serialize_dataset(D.from_tensor_slices(paths).map(tf.io.read_file), embed_files=True)
        scratch = self.folder()
        with absltest.mock.patch.object(tempfile, "tempdir", str(scratch)):
            iterator = iter(ds.deserialize_dataset(blob).skip(1))
        gc.collect()
        self.assertLen(list(iterator), 49)
        self.assertLen(list(scratch.iterdir()), 1)
        del iterator
        gc.collect()
        self.assertEmpty(list(scratch.iterdir()))

    def test_filled_cache_file_is_carried(self):
        cache = str(self.folder() / "cache")
        list(D.range(3).cache(cache))
        self.assertEqual(values(round_trip(D.range(0).cache(cache), allow=(), embed_files=True)), [0, 1, 2])


def lines(path):
    return tf.data.TextLineDataset(path)


READERS = {
    "lines": lines,
    "whole_file": lambda path: D.from_tensors(path).map(tf.io.read_file),
    "interleaved": lambda path: D.list_files(path, shuffle=False).interleave(lines),
    "fixed_shuffle": lambda path: lines(path).shuffle(4, reshuffle_each_iteration=False),
    "second_component": lambda path: D.zip(D.range(5), lines(path)),
    "ragged": lambda path: lines(path).batch(2).map(tf.strings.bytes_split),
    "sparse": lambda path: lines(path).batch(2).map(lambda batch: tf.strings.bytes_split(batch).to_sparse()),
    "two_caches": lambda path: lines(path).cache().map(tf.strings.upper),
}


class FilledCacheTest(support.TestCase):
    def filled(self, build):
        self.path = self.folder() / "a.txt"
        dataset = build(write_text(self.path, "a\nb\nc\n")).cache()
        list(dataset)
        return dataset

    @parameterized.parameters(*READERS)
    def test_stays_lazy_while_its_file_is_the_same(self, name):
        dataset = self.filled(READERS[name])
        self.assertEqual(exact_pass(round_trip(dataset, record="never")), exact_pass(dataset))

    @parameterized.product(name=list(READERS), embed_files=[False, True])
    def test_is_recorded_once_its_file_has_changed(self, name, embed_files):
        dataset = self.filled(READERS[name])
        held = exact_pass(dataset)
        self.path.write_text("a\nb\nX\n")
        with self.assertWarnsRegex(ds.RecordedStageWarning, "files may no longer give"):
            blob = ds.serialize_dataset(dataset.repeat(2), embed_files=embed_files)
        self.assertEqual(exact_pass(ds.deserialize_dataset(blob)), held * 2)
        self.assertEqual(exact_pass(dataset), held)

    @parameterized.parameters("a\nb\nc\nd\n", "a\n", "", None)
    def test_file_that_grew_shrank_or_is_gone(self, text):
        dataset = self.filled(lines)
        self.path.unlink()
        if text is not None:
            self.path.write_text(text)
        self.assertEqual(values(round_trip(dataset, allow=())), [b"a", b"b", b"c"])

    def test_nested_datasets(self):
        dataset = self.filled(lambda path: lines(path).window(2))
        self.path.write_text("x\ny\nz\n")
        self.assertEqual([values(window) for window in round_trip(dataset)], [[b"a", b"b"], [b"c"]])

    def test_stage_that_writes_is_not_run_again(self):
        log = self.folder() / "log"

        def logged(line):
            tf.io.write_file(str(log), line)
            return line

        dataset = self.filled(lambda path: lines(path).map(logged))
        log.unlink()
        self.assertEqual(values(round_trip(dataset)), [b"a", b"b", b"c"])
        self.assertFalse(log.exists())

    def test_unfilled_one_is_left_empty(self):
        path = self.folder() / "a.txt"
        dataset = lines(write_text(path, "old")).cache()
        restored = round_trip(dataset, record="never")
        path.write_text("new")
        self.assertEqual([values(dataset), values(restored)], [[b"new"], [b"new"]])

    def test_unfilled_one_after_a_filled_one_is_left_empty(self):
        path = self.folder() / "b.txt"
        dataset = self.filled(lines).concatenate(lines(write_text(path, "old"))).cache()
        support.write(dataset, record="never")
        path.write_text("new")
        self.assertEqual(values(dataset), [b"a", b"b", b"c", b"new"])


class PathsTest(support.TestCase):
    @parameterized.named_parameters(
        ("constant", lambda: with_contents(D.from_tensors("a.txt"))),
        ("computed", lambda: with_contents(D.from_tensors("a").map(lambda stem: stem + ".txt"))),
        ("listed", lambda: with_contents(D.from_tensors("*.txt").flat_map(lambda p: D.list_files(p, shuffle=False)))),
        ("lines", lambda: tf.data.TextLineDataset("a.txt")),
        ("csv", lambda: tf.data.experimental.CsvDataset("a.txt", [""])),
    )
    def test_relative_path_reads_the_senders_file_and_keeps_its_value(self, build):
        sender, receiver = self.folder(), self.folder()
        for path, text in ((sender / "a.txt", "sender"), (receiver / "a.txt", "receiver"), (receiver / "b.txt", "")):
            write_text(path, text)
        with working_in(sender):
            blob, sent = support.write(build()), values(build())
        with working_in(receiver):
            self.assertEqual(values(ds.deserialize_dataset(blob, read_from=sender)), sent)

    def test_reader_warns_about_a_changed_or_missing_file(self):
        path = self.folder() / "a.txt"
        blob = ds.serialize_dataset(tf.data.TextLineDataset(write_text(path, "one")))
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            ds.deserialize_dataset(blob, read_from=path)
        path.write_text("three")
        with self.assertWarnsRegex(UserWarning, "a.txt' differs"):
            ds.deserialize_dataset(blob, read_from=path)
        path.unlink()
        with self.assertWarnsRegex(UserWarning, "a.txt' is missing"):
            ds.deserialize_dataset(blob, read_from=path)

    def test_record_files_have_a_buffer_size_that_every_version_takes(self):
        _, functions = support.functions_of(ds.serialize_dataset(tf.data.TFRecordDataset("/a.tfrecord")))
        [(function, reader)] = [(f, n) for f in functions for n in f.node_def if n.op == "TFRecordDataset"]
        [size] = [node for node in function.node_def if reader.input[2].startswith(node.name + ":")]
        self.assertGreater(tf.make_ndarray(size.attr["value"].tensor), 0)


if __name__ == "__main__":
    absltest.main()
