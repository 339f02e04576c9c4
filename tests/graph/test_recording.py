"""Stages that cannot travel."""

import contextlib
import enum
import io
import itertools
import time
import warnings

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import dataset_serialization as ds
from dataset_serialization import _progress
from tests import support
from tests.support import D, generated, round_trip, values


class Endless:
    """A generator that counts what was pulled from it."""

    def __init__(self):
        self.pulled = 0

    def __call__(self):
        for number in itertools.count():
            self.pulled += 1
            yield number


def through_python(dataset):
    return dataset.map(lambda x: tf.ensure_shape(tf.numpy_function(np.copy, [x], tf.int64), []))


def debug_mode_blob():
    tf.data.experimental.enable_debug_mode()
    try:
        dataset = D.range(3).map(lambda x: {"b": tf.range(x), "a": x})
        return support.write(ds.coerce_dataset_elements(dataset, (support.INT, tf.TensorSpec([None], tf.int64))))
    finally:
        from tensorflow.python.data.ops import debug_mode

        debug_mode.toggle_debug_mode(False)


class BoundsTest(support.TestCase):
    @parameterized.named_parameters(
        ("take", lambda d: d.take(5), 5),
        ("take_nothing", lambda d: d.take(0), 0),
        ("skip_and_batch", lambda d: d.skip(2).map(tf.negative).batch(3).prefetch(2).take(2), 8),
        ("shuffle", lambda d: d.shuffle(10, seed=1).take(5), 14),
        ("repeat", lambda d: d.repeat().take(4).repeat(), 4),
        ("zip", lambda d: D.zip((d, D.range(6))), 7),
        ("enumerate", lambda d: d.enumerate().take(3), 3),
        ("two_branches", lambda d: d.take(2).concatenate(d.skip(4).take(3)), 7),
        ("shard", lambda d: d.shard(3, 2).take(2), 6),
        ("window", lambda d: d.window(3, 2, 2).take(2), 7),
        ("cache", lambda d: d.cache().take(3), 3),
        ("filter", lambda d: d.filter(lambda x: x % 3 == 0).take(3), 7),
        ("filter_then_shuffle", lambda d: d.filter(lambda x: x % 2 == 0).shuffle(3, seed=1).take(2), 7),
        ("flat_map", lambda d: d.flat_map(D.range).take(4), 4),
        ("take_while", lambda d: d.take_while(lambda x: x < 4), 5),
        ("choose", lambda d: D.choose_from_datasets([d, D.range(9)], D.range(2).repeat(2)), 4),
    )
    def test_pulls_only_what_the_bound_needs(self, rest, needed):
        source = Endless()
        dataset = rest(generated(source))
        restored = round_trip(dataset)
        self.assertEqual(source.pulled, needed)
        self.assertEqual(support.exact_pass(restored), support.exact_pass(dataset))

    def test_input_that_ends_a_zip_is_recorded_to_its_end(self):
        short = generated(range(9)).take(2).map(lambda x: tf.ensure_shape(tf.numpy_function(abs, [x], tf.int64), []))
        restored = round_trip(D.zip((generated(range(5, 9)), short)))
        self.assertEqual((values(restored), restored.cardinality()), ([(5, 0), (6, 1)], 2))

    def test_does_not_freeze_a_shuffle_to_reach_a_bound(self):
        def rest(source):
            return source.shuffle(40).filter(lambda x: x >= 0).take(30)

        restored = round_trip(rest(generated(range(40))))
        self.assertNotEqual(values(restored), values(restored))
        with self.assertRaises(ds.SizeLimitError):
            support.write(rest(generated(Endless())), max_recorded_elements=100)

    def test_later_stages_stay_lazy(self):
        restored = round_trip(generated(range(30)).shuffle(30).repeat())
        self.assertEqual(restored.cardinality(), tf.data.INFINITE_CARDINALITY)
        first, second = values(restored.batch(30).take(2))
        self.assertCountEqual(first, second)
        self.assertNotEqual(first, second)

    def test_endless_part_is_refused_at_once(self):
        source = Endless()
        with self.assertRaisesRegex(ds.SerializationError, r"map.*never ends.*take\(\)"):
            support.write(through_python(generated(source).repeat()))
        self.assertEqual(source.pulled, 0)

    @parameterized.parameters("max_recorded_elements", "max_serialized_size_bytes")
    def test_part_that_turns_out_endless_stops_at_a_limit(self, option):
        with self.assertRaisesRegex(ds.SizeLimitError, f"from_generator.*{option}=200"):
            support.write(generated(Endless()), **{option: 200})

    def test_limit_counts_nested_elements_and_is_inclusive(self):
        self.assertLen(round_trip(generated(range(5)), max_recorded_elements=5), 5)
        with self.assertRaises(ds.SizeLimitError):
            support.write(D.range(2).map(lambda _: D.range(10)), record="all", max_recorded_elements=15)

    def test_features_and_labels_shuffled_apart_stay_in_step(self):
        features, labels = (D.range(20).shuffle(20, seed=3) for _ in range(2))
        restored = round_trip(D.zip((through_python(features), labels)).repeat(2))
        self.assertEqual([a - b for a, b in values(restored)], [0] * 40)

    def test_table_filled_before_the_recorded_stage_is_read_in_step(self):
        last = tf.Variable(0, dtype=tf.int64)
        options = tf.data.Options()
        options.autotune.enabled = False
        options.experimental_optimization.apply_default_optimizations = False
        dataset = through_python(D.range(1, 4).map(last.assign)).map(lambda x: x + last).with_options(options)
        self.assertEqual(values(round_trip(dataset.take(3))), [2, 4, 6])


class RecordingTest(support.TestCase):
    def test_warning_names_the_stage_at_the_callers_line(self):
        with self.assertWarnsRegex(ds.RecordedStageWarning, "from_generator.*one pass.*spent.*randomness") as caught:
            ds.serialize_dataset(generated(range(2)).batch(2))
        self.assertEqual(caught.filename, __file__)

    def test_never_refuses_and_runs_nothing(self):
        source = Endless()
        with self.assertRaisesRegex(ds.SerializationError, "from_generator 'rows'"):
            ds.serialize_dataset(D.from_generator(source, output_signature=support.INT, name="rows"), record="never")
        self.assertEqual(source.pulled, 0)

    def test_all_stores_the_elements_without_a_warning(self):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            blob = ds.serialize_dataset(through_python(D.range(30).shuffle(30)), record="all")
        restored = ds.deserialize_dataset(blob)
        self.assertCountEqual(values(restored), range(30))
        self.assertEqual(values(restored), values(restored))
        with self.assertRaisesRegex(ds.SerializationError, "never ends"):
            ds.serialize_dataset(D.range(2).repeat(), record="all")

    @parameterized.parameters(support.INT, tf.RaggedTensorSpec([1, None]))
    def test_error_of_the_generator_reaches_the_user_as_it_is(self, spec):
        error = KeyError("no such row")

        def failing():
            raise error
            yield

        with self.assertRaises(KeyError) as caught:
            support.write(generated(failing, spec).batch(2))
        self.assertIs(caught.exception, error)

    def test_spec_that_could_not_be_read_is_refused_first(self):
        part = enum.Flag("Part", "HEAD TAIL")
        source = Endless()
        with self.assertRaisesRegex(ds.SerializationError, "could not be read back"):
            support.write(generated(source).take(2).map(lambda x: {part.HEAD | part.TAIL: x}))
        self.assertEqual(source.pulled, 0)

    def test_generator_still_works_afterwards(self):
        dataset = generated(range(3))
        support.write(dataset)
        self.assertEqual(values(dataset), [0, 1, 2])

    def test_captured_iterator(self):
        source = iter(D.range(10, 20))
        self.assertEqual(values(round_trip(D.range(3).map(lambda _: source.get_next()))), [10, 11, 12])

    def test_debug_mode(self):
        restored = ds.deserialize_dataset(support.elsewhere(debug_mode_blob))
        self.assertEqual(values(restored), [(0, []), (1, [0]), (2, [0, 1])])

    def test_cache_of_random_values_is_the_same_on_both_sides(self):
        self.assert_arrives(D.range(5).map(lambda _: tf.random.uniform([])).cache().repeat(2))

    def test_snapshot_of_random_values_is_the_same_on_both_sides(self):
        self.assert_arrives(D.range(5).map(lambda _: tf.random.uniform([])).snapshot(str(self.folder() / "kept")))

    @parameterized.named_parameters(
        ("mapped", lambda d, _: support.opaque(d.map(tf.reduce_max))),
        ("endless", lambda d, _: support.opaque(d.repeat().map(tf.reduce_max)).take(7)),
        ("two readers", lambda d, _: support.opaque(D.zip((d.map(tf.reduce_max), d.map(tf.reduce_min))))),
        ("snapshot", lambda d, folder: d.map(tf.reduce_max).snapshot(folder)),
    )
    def test_random_cache_of_ragged_elements_that_no_stage_object_describes(self, finish):
        cached = D.range(1, 7).map(lambda n: tf.random.uniform([n])).ragged_batch(2).cache()
        values(cached)
        dataset = finish(cached, str(self.folder() / "kept"))
        self.assertEqual(values(round_trip(dataset, allow=("read_files", "write_files"))), values(dataset))

    def test_warning_names_a_later_shuffle_that_the_recording_covers(self):
        cached = D.range(1, 7).map(lambda n: tf.random.uniform([n])).ragged_batch(2).cache()
        values(cached)
        with self.assertWarnsRegex(ds.RecordedStageWarning, r"stage cache .* with all up to shuffle\. Recording"):
            ds.serialize_dataset(support.opaque(cached.shuffle(3)), record="frozen")

    def test_two_readers_of_a_ragged_python_stage_that_no_stage_object_describes(self):
        rows = D.range(1, 4).map(lambda n: tf.ragged.range(tf.reshape(tf.numpy_function(np.copy, [n], tf.int64), [1])))
        dataset = support.opaque(D.zip((rows.map(tf.reduce_max), rows.map(tf.reduce_sum))))
        self.assertEqual(values(round_trip(dataset)), [(0, 0), (1, 1), (2, 3)])

    def test_cache_of_fixed_values_stays_lazy(self):
        self.assertEqual(values(round_trip(D.range(3).cache().shuffle(1), record="never")), [0, 1, 2])

    @parameterized.named_parameters(
        ("scalars", lambda d: d, 8),
        ("strings", lambda d: d.take(20_000).map(lambda x: tf.strings.as_string(x, width=60)), 60),
        ("varying", lambda d: d.take(20_000).map(lambda x: tf.range(4 + x % 2)), 36),
    )
    def test_elements_cost_about_their_raw_size(self, change, raw_bytes):
        dataset = change(D.range(1_000_000))
        self.assertLess(len(ds.serialize_dataset(dataset, record="all")), 1.07 * raw_bytes * len(dataset))

    def test_suits_the_data_service(self):
        varying = generated([[1], [2, 3]], tf.TensorSpec([None], tf.int64))
        graph = support.graph_of(round_trip(D.zip((generated(range(9000)), varying)).repeat()))
        self.assertIn(b"TensorSliceDataset", graph)
        self.assertNotIn(b"PyFunc", graph)

    @parameterized.parameters(True, False)
    def test_progress_shows_only_on_a_terminal(self, is_terminal):
        def slow():
            time.sleep(_progress._QUIET_SECONDS + 0.1)
            yield 1

        screen = io.StringIO()
        screen.isatty = lambda: is_terminal
        with contextlib.redirect_stderr(screen), absltest.mock.patch.dict("os.environ", TERM="xterm"):
            support.write(generated(slow))
        self.assertEqual("Recording from_generator" in screen.getvalue(), is_terminal)


if __name__ == "__main__":
    absltest.main()
