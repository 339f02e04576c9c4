"""Pipelines on which a plain round trip gives wrong data with no error."""

import concurrent.futures
import contextlib
import itertools
import os
import sqlite3
import sys
import time
import warnings

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from google.protobuf import descriptor_pb2, duration_pb2

import dataset_serialization as ds
from tests import support
from tests.graph.test_files import working_in
from tests.graph.test_recording import Endless, through_python
from tests.pipelines import write_text
from tests.support import D, generated, round_trip, values

EVERYTHING = ("read_files", "write_files")


def failing_at(bad):
    def check(x):
        with tf.control_dependencies([tf.debugging.Assert(x != bad, ["a bad element"])]):
            return tf.identity(x)

    return check


def noisy(dataset, seed=5):
    return dataset.map(lambda _: tf.random.uniform([], 0, 10**9, tf.int64, seed=seed))


def cycle_lengths_in(blob):
    """Returns the constants that the blob's top-level interleaves take, as its reader sees them."""
    nodes = ds.deserialize_dataset(blob)._pipeline.nodes()
    return [node.scalar("cycle_length") for node in nodes if "Interleave" in node.op]


class BoundsTest(support.TestCase):
    @parameterized.named_parameters(
        ("map", lambda d: d.map(failing_at(1)).take(3).ignore_errors()),
        ("batch", lambda d: d.map(failing_at(1)).batch(2).take(3).ignore_errors()),
        ("zip", lambda d: D.zip((d.map(failing_at(2)), D.range(4))).ignore_errors()),
    )
    def test_elements_that_fail_do_not_count(self, rest):
        self.assert_arrives(rest(generated(range(12))))

    def test_guard_raises_where_a_reader_pulls_past_the_recording(self):
        iterator = iter(round_trip(generated(Endless()).map(failing_at(0)).take(2)))
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "a bad element"):
            next(iterator)
        self.assertEqual(next(iterator), 1)
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "than the writer recorded"):
            next(iterator)

    def test_whole_recording_has_no_guard(self):
        self.assertNotIn(b"than the writer recorded", support.write(generated(range(3)).take(9)))
        self.assertIn(b"than the writer recorded", support.write(generated(range(30)).take(9)))

    @parameterized.parameters(20, tf.data.INFINITE_CARDINALITY)
    def test_asserted_cardinality_holds(self, length):
        source = generated(range(20) if length == 20 else Endless())
        self.assert_arrives(D.zip((source.apply(tf.data.experimental.assert_cardinality(length)), D.range(3))))

    def test_cardinality_is_kept(self):
        endless = through_python(D.range(4).repeat())
        for dataset in endless.take(6).batch(4), D.sample_from_datasets([endless, D.range(3)], seed=2).take(5):
            self.assertEqual(round_trip(dataset).cardinality(), dataset.cardinality())

    def test_recording_corrects_a_miscounted_cardinality(self):
        empty = through_python(D.range(3).filter(lambda x: x < 0).repeat().take(60))
        self.assertEqual((int(empty.cardinality()), values(empty)), (60, []))
        copy = round_trip(empty)
        self.assertEqual((int(copy.cardinality()), values(copy)), (0, []))

    def test_part_of_a_stage_does_not_finish_a_cache_file(self):
        cached = generated(range(50)).cache(str(self.folder() / "kept"))
        for _ in round_trip(cached.prefetch(4).take(2), allow=EVERYTHING):
            time.sleep(0.05)
        self.assertEqual(values(cached), list(range(50)))


class SharedRandomnessTest(support.TestCase):
    @parameterized.parameters(lambda d: d, support.opaque)
    def test_branches_keep_their_turns_at_a_reshuffle(self, hide):
        def build():
            shuffled = D.range(9).shuffle(9, seed=4)
            return D.zip((shuffled.prefetch(1), through_python(hide(shuffled))))

        self.assertEqual(values(round_trip(build(), record="frozen")), values(build()))

    def test_lazy_branches_keep_their_turns_behind_from_variant(self):
        def build():
            shuffled = D.range(9).shuffle(9, seed=4)
            return D.zip((support.opaque(shuffled), shuffled))

        self.assert_same(support.observe(build()), support.observe(round_trip(build())))

    def test_warning_names_the_end_of_a_recording_that_grew(self):
        def build():
            shuffled = D.range(9).shuffle(9, seed=4)
            return shuffled.cache().concatenate(shuffled)

        with self.assertWarnsRegex(ds.RecordedStageWarning, "stage cache .* with all up to concatenate"):
            blob = ds.serialize_dataset(build(), record="frozen")
        self.assertEqual(values(ds.deserialize_dataset(blob)), values(build()))

    def test_one_recording_does_not_serve_two_branches(self):
        def build():
            shuffled = through_python(D.range(9).shuffle(9, seed=4))
            return shuffled.concatenate(shuffled)

        self.assertEqual(values(round_trip(build(), record="frozen")), values(build()))

    def test_ops_with_one_seed_agree_on_every_pass(self):
        pairs = D.zip((through_python(noisy(D.range(5))), noisy(D.range(5)))).repeat(3)
        restored = round_trip(pairs, record="frozen")
        self.assertEqual([a - b for a, b in values(restored) + values(restored)], [0] * 30)

    def test_generators_with_one_seed_agree(self):
        def drawn():
            generator = tf.random.Generator.from_seed(8)
            return D.range(5).map(lambda _: generator.uniform([], 0, 10**9, tf.int64))

        restored = round_trip(D.zip((through_python(drawn()), drawn())), record="frozen")
        self.assertEqual([a - b for a, b in values(restored) + values(restored)], [0] * 10)

    def test_other_seeds_stay_lazy(self):
        pairs = D.zip((through_python(noisy(D.range(5))), noisy(D.range(5), seed=6))).repeat(2)
        restored = round_trip(pairs, record="frozen")
        recorded, lazy = zip(*values(restored), strict=True)
        self.assertEqual(recorded[:5], recorded[5:])
        self.assertNotEqual(lazy[:5], lazy[5:])

    def test_endless_stages_that_agree_are_refused(self):
        pairs = D.zip((through_python(noisy(D.range(5))).repeat(), noisy(D.range(5)).repeat()))
        with self.assertRaisesRegex(ds.SerializationError, "shares a seed.*never ends"):
            support.write(pairs)

    def test_writing_a_mixture_uses_no_epoch(self):
        def parts():
            return [D.range(start, start + 20).shuffle(20, seed=start + 1).repeat() for start in (0, 20)]

        mixture = D.sample_from_datasets(parts())
        restored = round_trip(mixture)
        sent = values(itertools.islice(mixture, 40))
        self.assertEqual(values(restored.take(40)), sent)
        self.assertEqual([x for x in sent if x < 20][:5], values(parts()[0].take(5)))


class CycleLengthTest(support.TestCase):
    @parameterized.parameters(None, 1, tf.data.AUTOTUNE)
    def test_default_is_written_down(self, calls):
        dataset = D.range(300).interleave(lambda x: D.from_tensors(x).repeat(2), num_parallel_calls=calls)
        turn = next(position for position, x in enumerate(values(dataset)) if position != x)
        self.assertEqual(cycle_lengths_in(ds.serialize_dataset(dataset)), [turn])

    def test_nested_and_computed_lengths_on_one_core(self):
        def inner(length):
            return D.range(4).interleave(lambda x: D.range(10 * x, 10 * x + 3), cycle_length=length)

        dataset = D.from_tensor_slices(np.int64([tf.data.AUTOTUNE, 3])).flat_map(inner)
        ds.save_dataset(dataset, path := self.folder() / "blob.zip")
        script = (
            f"import os; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}]); import dataset_serialization as ds;"
            f"print([int(x) for x in ds.load_dataset({str(path)!r})])"
        )
        self.assertEqual(support.python("-c", script).stdout.strip(), str(values(dataset)))


class KeptValuesTest(support.TestCase):
    def test_cache_keeps_the_order_of_a_race(self):
        racing = D.range(6).interleave(
            lambda x: D.range(9 * x, 9 * x + 9), 6, num_parallel_calls=6, deterministic=False
        )
        cached = racing.cache()
        expected = values(cached)
        with self.assertWarnsRegex(ds.RecordedStageWarning, "cache"):
            blob = ds.serialize_dataset(cached.skip(20))
        self.assertEqual(values(ds.deserialize_dataset(blob)), expected[20:])

    def test_cache_that_another_dataset_let_its_input_race_to_fill(self):
        def first_is_slow(x):
            return D.from_tensors(x).map(
                lambda y: y + 0 * tf.reduce_sum(tf.range(3_000_000 * tf.cast(y == 0, tf.int64)))
            )

        cached = D.range(8).interleave(first_is_slow, 8, num_parallel_calls=8).cache()
        options = tf.data.Options()
        options.deterministic = False
        expected = values(cached.with_options(options))
        self.assertEqual(values(round_trip(cached)), expected)

    def test_cache_of_a_restored_dataset(self):
        path = write_text(self.folder() / "words.txt", "old\n")
        middle = round_trip(tf.data.TextLineDataset(path).cache().batch(1))
        self.assertEqual(values(round_trip(middle, record="never")), [[b"old"]])
        values(middle)
        with open(path, "w") as file:
            file.write("new\n")
        self.assertEqual(values(round_trip(middle)), [[b"old"]])

    @parameterized.parameters(True, False)
    def test_snapshot_of_files_that_have_changed(self, embed_files):
        folder = self.folder()
        lines = tf.data.TextLineDataset(write_text(folder / "words.txt", "old\n"))
        dataset = lines.snapshot(str(folder / "kept"), shard_func=lambda _: np.int64(0))
        values(dataset)
        write_text(folder / "words.txt", "new\n")
        self.assertEqual(values(round_trip(dataset, allow=EVERYTHING, embed_files=embed_files)), [b"old"])


class NamedFilesTest(support.TestCase):
    @parameterized.parameters(True, False)
    def test_descriptors_in_an_attribute(self, embed_files):
        folder, described = self.folder(), descriptor_pb2.FileDescriptorSet()
        duration_pb2.DESCRIPTOR.CopyToProto(described.file.add())
        (folder / "types.pb").write_bytes(described.SerializeToString())
        with working_in(folder):
            dataset = D.from_tensors(duration_pb2.Duration(seconds=90).SerializeToString()).map(
                lambda text: tf.io.decode_proto(text, "google.protobuf.Duration", ["seconds"], [tf.int64], "types.pb")
            )
            blob = ds.serialize_dataset(dataset, embed_files=embed_files, record="never")
        if embed_files:
            (folder / "types.pb").unlink()
        [(_, [seconds])] = values(ds.deserialize_dataset(blob, allow=() if embed_files else ["read_files"]))
        self.assertEqual(seconds, [90])

    @parameterized.parameters("my data.db", "file:my%20data.db", "file:my data.db?mode=ro")
    def test_relative_database(self, name):
        with working_in(folder := self.folder()):
            with contextlib.closing(sqlite3.connect("my data.db")) as database:
                database.executescript("CREATE TABLE numbers (n); INSERT INTO numbers VALUES (8)")
            blob = ds.serialize_dataset(
                tf.data.experimental.SqlDataset("sqlite", name, "SELECT * FROM numbers", tf.int64)
            )
        self.assertEqual(values(ds.deserialize_dataset(blob, read_from=folder)), [8])


class ThreadsTest(support.TestCase):
    def write_in_threads(self, build):
        self.addCleanup(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(1e-5)
        with warnings.catch_warnings(), concurrent.futures.ThreadPoolExecutor(4) as pool:
            warnings.simplefilter("ignore", ds.RecordedStageWarning)
            filters = list(warnings.filters)
            blobs = list(pool.map(lambda n: ds.serialize_dataset(build(n)), range(12)))
            self.assertEqual(warnings.filters, filters)
        return [values(ds.deserialize_dataset(blob).take(50)) for blob in blobs]

    def test_one_generator(self):
        """It is long enough for the loop of ops, which must not take the threads that the generator needs."""
        dataset = generated(range(210))
        self.assertEqual(self.write_in_threads(lambda _: dataset), [values(dataset)[:50]] * 12)

    def test_one_mixture(self):
        dataset = D.sample_from_datasets([D.range(30).shuffle(30, seed=seed).repeat() for seed in (1, 2)]).prefetch(2)
        self.assertEqual(self.write_in_threads(lambda _: dataset), [values(itertools.islice(dataset, 50))] * 12)

    def test_new_specs(self):
        datasets = [D.from_tensors(tf.sparse.eye(n + 1)).map(lambda x: x.dense_shape[0]) for n in range(12)]
        self.assertEqual(self.write_in_threads(datasets.__getitem__), [[n + 1] for n in range(12)])


if __name__ == "__main__":
    absltest.main()
