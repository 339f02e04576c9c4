"""A recording keeps the randomness before it live, or is refused."""

import warnings

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import dataset_serialization as ds
from tests import support
from tests.graph.test_recording import Endless
from tests.pipelines import write_text
from tests.support import D, generated, round_trip, values


def python(x):
    return tf.ensure_shape(tf.numpy_function(np.negative, [x], x.dtype), x.shape)


def failing_python(x):
    return tf.ensure_shape(tf.numpy_function(lambda x: np.int64(60 // int(x)), [x], tf.int64), [])


def counting_to(x):
    return D.from_generator(lambda n: range(10 * n, 10 * n + n % 3), output_signature=support.INT, args=[x])


def mixed(x):
    return {"y": tf.cast(x, tf.int32), "text": tf.as_string(x), "ragged": tf.ragged.range([x % 3]), "n": python(x)}


def noise(x, seed=None):
    return x + tf.random.uniform([], 0, 10**9, tf.int64, seed=seed)


def with_threads(dataset):
    options = tf.data.Options()
    options.threading.private_threadpool_size = 2
    return dataset.with_options(options)


def shuffled(size=12, buffer=12, seed=3):
    return D.range(size).shuffle(buffer, seed=seed)


def mixture():
    return D.sample_from_datasets([D.range(30), D.range(30, 60)])


class LiveShuffleTest(support.TestCase):
    @parameterized.named_parameters(
        ("map", lambda: shuffled().map(python)),
        ("small_buffer", lambda: shuffled(buffer=4).map(python)),
        ("repeated", lambda: shuffled(buffer=5).map(python).repeat(3)),
        ("between", lambda: with_threads(shuffled().map(tf.square, 2).prefetch(1)).map(python).batch(5)),
        ("mixed_leaves", lambda: shuffled().map(mixed)),
        ("three_shuffles", lambda: shuffled().shuffle(3, 1, False).map(tf.square).shuffle(5, seed=8).map(python)),
        ("two_python_stages", lambda: shuffled().map(python).shuffle(4, seed=2).map(python).repeat(2)),
        ("generator", lambda: generated(range(12)).shuffle(5, seed=1).map(python)),
        ("whole_batches", lambda: D.range(24).batch(3).shuffle(8, seed=1).map(python).repeat(2)),
        ("short_batch", lambda: D.range(23).batch(3).shuffle(4, seed=1).shuffle(3, seed=2).map(python).repeat(2)),
        ("twins", lambda: D.zip((shuffled().map(python), shuffled())).repeat(2)),
        ("two_readers", lambda: (lambda d: d.concatenate(d))(shuffled().map(python))),
        ("bound_past_the_end", lambda: shuffled().map(python).take(12).enumerate()),
        ("no_error_to_ignore", lambda: shuffled().map(python).map(tf.square).ignore_errors()),
        ("filter", lambda: shuffled(buffer=5).filter(lambda x: python(x) % 3 > 0).repeat(2)),
        ("flat_map", lambda: shuffled().flat_map(counting_to)),
        ("interleave", lambda: shuffled().interleave(counting_to, 3, 1, num_parallel_calls=2)),
        ("from_variant", lambda: (lambda d: (support.opaque(d), d))(shuffled().map(python))),
        ("restored", lambda: round_trip(shuffled()).map(python)),
        ("empty", lambda: shuffled(size=0).map(python)),
    )
    def test_seeded_passes_are_the_senders(self, build):
        (dataset, *_), (again, *_) = kept = [tf.nest.flatten(build()) for _ in range(2)]
        expected = support.observe(again)
        path = self.folder() / "blob.zip"
        path.write_bytes(support.write(dataset))
        for mmap in False, True:
            copy = ds.load_dataset(path, mmap=mmap)
            self.assert_same(expected, support.observe(copy))
        self.assertEqual(support.observe(dataset), expected, "writing used an epoch")
        if dataset.element_spec == tf.TensorSpec([None], tf.int64):
            self.assertEqual(
                *(int(tf.raw_ops.ComputeBatchSize(input_dataset=d._variant_tensor)) for d in (copy, again))
            )
        del kept

    @absltest.skipUnless(hasattr(D, "global_shuffle"), "This TensorFlow has no global_shuffle.")
    def test_global_shuffle(self):
        def build():
            return D.range(12).global_shuffle(seed=4).map(python)

        self.assert_same(support.observe(build()), support.observe(round_trip(build())))

    def test_listed_files_are_loaded_once_and_reshuffled(self):
        folder, loaded = self.folder(), []
        for number in range(20):
            write_text(folder / f"{number}.txt", str(number))

        def load(path):
            with open(path.numpy()) as file:
                loaded.append(int(file.read()))
            return loaded[-1]

        dataset = D.list_files(str(folder / "*.txt")).map(lambda path: tf.py_function(load, [path], tf.int32))
        with self.assertWarnsRegex(ds.RecordedStageWarning, "stays live.*depends on nothing but its element"):
            blob = ds.serialize_dataset(dataset)
        self.assertCountEqual(loaded, range(20))
        copy = ds.deserialize_dataset(blob, allow=())
        first, second = values(copy), values(copy)
        self.assertNotEqual(first, second)
        self.assertEqual([sorted(first), sorted(second)], [list(range(20))] * 2)
        shards = [values(ds.deserialize_dataset(blob, seed=1, shard=(index, 2))) for index in range(2)]
        self.assertCountEqual(shards[0] + shards[1], range(20))

    def test_buffer_holds_no_elements(self):
        images = D.range(30).shuffle(30).map(lambda x: tf.fill([10_000], python(x)))
        options = tf.data.Options()
        options.autotune.enabled = False
        iterator = iter(round_trip(images.map(lambda x: x * tf.range(10_000, dtype=tf.int64)).with_options(options)))
        next(iterator)
        tf.train.Checkpoint(iterator=iterator).write(str((folder := self.folder()) / "position"))
        self.assertLess(sum(path.stat().st_size for path in folder.iterdir()), 40_000)

    def test_elements_that_fail_are_dropped(self):
        copy = round_trip(D.range(-20, 20).shuffle(40).map(failing_python).ignore_errors())
        first, second = values(copy), values(copy)
        self.assertNotEqual(first, second)
        self.assertCountEqual(first, [60 // x for x in range(-20, 20) if x])

    def test_what_a_python_filter_drops_stays_behind(self):
        words = D.from_tensor_slices(["kept word", "secret word"]).shuffle(2)
        blob = support.write(words.filter(lambda x: tf.reshape(tf.numpy_function(b"kept word".__eq__, [x], bool), [])))
        self.assertIn(b"kept word", blob)
        self.assertNotIn(b"secret word", blob)


class RefusalTest(support.TestCase):
    def drawn_by_generator(self, dataset):
        generator = tf.random.Generator.from_seed(1)
        return dataset.map(lambda x: x + generator.uniform([], 0, 10**9, tf.int64))

    @parameterized.named_parameters(
        ("random_op", lambda _, d: d.map(noise).map(python)),
        ("seeded_random_op", lambda _, d: d.map(lambda x: noise(x, seed=1)).map(python)),
        ("same_function", lambda _, d: d.map(lambda x: noise(python(x)))),
        ("in_a_branch", lambda _, d: d.map(lambda x: tf.cond(x > 3, lambda: noise(x), lambda: x)).map(python)),
        ("generator_object", lambda test, d: test.drawn_by_generator(d).map(python)),
        ("inner_shuffle", lambda _, d: d.flat_map(lambda x: D.range(x).shuffle(9)).map(python)),
        ("batch_between", lambda _, d: d.shuffle(9).batch(2).map(python)),
        ("filter_between", lambda _, d: d.shuffle(9).filter(lambda x: x > 1).map(python)),
        ("enumerate_between", lambda _, d: d.shuffle(9).enumerate().map(lambda i, x: python(i * x))),
        ("later_bound", lambda _, d: d.shuffle(9).map(python).take(3)),
        ("bound_behind_a_filter", lambda _, d: d.shuffle(9).map(python).filter(lambda x: x < 0).take(3)),
        ("shared_epochs", lambda _, d: (lambda s: D.zip((s.map(python), s)))(d.shuffle(9, seed=1))),
        ("other_branch", lambda _, d: D.zip((d, D.range(9).map(noise).map(python)))),
        ("endless_cache", lambda _, d: d.repeat().map(noise).cache().map(python).take(5)),
        (
            "rerandomized",
            lambda _, d: D.zip((d, D.random(1, rerandomize_each_iteration=True))).map(lambda *e: python(e[1])),
        ),
    )
    def test_is_refused_before_the_generator_runs(self, build):
        source = Endless()
        dataset = build(self, generated(source).take(9))
        with self.assertRaisesRegex(ds.SerializationError, 'record="frozen".*carry_code'):
            ds.serialize_dataset(dataset)
        self.assertEqual(source.pulled, 0)
        frozen = round_trip(dataset, record="frozen")
        self.assertEqual(values(frozen), values(frozen))

    def test_keras_layer(self):
        dropout = tf.keras.layers.Dropout(0.5)
        dataset = D.from_tensors(tf.ones(9)).map(lambda x: dropout(x, training=True)).map(python)
        self.assertRaisesRegex(ds.SerializationError, "frozen", ds.serialize_dataset, dataset)

    def test_own_iter(self):
        class Doubled(type(shuffled())):
            def __iter__(self):
                return (2 * x for x in super().__iter__())

        self.assertRaisesRegex(ds.SerializationError, "frozen", ds.serialize_dataset, Doubled(D.range(9), 9))

    def test_seeded_order_that_dropped_elements_would_change(self):
        dataset = shuffled().map(failing_python).ignore_errors()
        self.assertRaisesRegex(ds.SerializationError, "ignore_errors drops.*frozen", support.write, dataset)

    def test_frozen_fixes_a_shuffle_that_could_stay_live(self):
        copy = round_trip(shuffled().map(python), record="frozen")
        self.assertEqual([values(copy), values(copy)], [values(shuffled().map(python))] * 2)

    @parameterized.named_parameters(
        ("cache", lambda d, _: d.shuffle(9).map(noise).cache().batch(2)),
        ("snapshot", lambda d, folder: d.map(noise).snapshot(folder, shard_func=lambda x: 0 * x)),
        ("fixed_shuffle", lambda d, _: d.shuffle(9, reshuffle_each_iteration=False).batch(2)),
        ("stateless_op", lambda d, _: d.map(lambda x: tf.random.stateless_normal([], [x, 1]))),
        ("seeded_inner_shuffle", lambda d, _: d.flat_map(lambda x: D.range(x).shuffle(9, seed=1))),
        ("seeded_mixture", lambda d, _: D.sample_from_datasets([d, D.range(4)], seed=1)),
    )
    def test_what_the_sender_fixed_is_accepted(self, build):
        self.assert_arrives(build(D.range(9), str(self.folder() / "kept")).map(python))


class FirstEpochTest(support.TestCase):
    @parameterized.product(
        record=("python", "frozen", "all"),
        wrap=(lambda d: d, support.opaque, lambda d: d.shuffle(5, reshuffle_each_iteration=False)),
    )
    def test_shards_that_are_recorded_one_by_one_do_not_overlap(self, record, wrap):
        inner = shuffled(size=30, buffer=30).map(python)
        dataset = wrap(inner)
        next(iter(dataset))
        shards = [values(round_trip(dataset.shard(2, index), record=record)) for index in range(2)]
        self.assertCountEqual(shards[0] + shards[1], range(-29, 1))

    @parameterized.parameters(lambda d: d, lambda d: d.cache())
    def test_recording_is_the_first_epoch_and_uses_none(self, wrap):
        dataset, first = wrap(shuffled()), values(shuffled())
        self.assertEqual(values(round_trip(dataset.take(5), record="all")), first[:5])
        self.assertEqual(values(round_trip(dataset.skip(5), record="all")), first[5:])
        self.assertEqual(values(dataset), first)

    def test_filled_cache_keeps_its_epoch(self):
        dataset = shuffled()
        values(dataset)
        cached = dataset.cache()
        expected = values(cached)
        self.assertEqual(values(round_trip(cached, record="all")), expected)


class HiddenSeedsTest(support.TestCase):
    def write(self, dataset, **options):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ds.serialize_dataset(dataset, **options)

    @parameterized.parameters(
        lambda d: d.shuffle(4, seed=1),
        lambda d: D.range(2).concatenate(d).repeat(),
        lambda d: support.opaque(d.shuffle(4, seed=1)),
    )
    def test_all_receivers_agree(self, rest):
        blob = self.write(rest(mixture()))
        self.assertEqual(support.elsewhere(support.observe_blob, blob), support.observe_blob(blob))
        self.assertEqual(ds.inspect_dataset(blob).recorded, ())
        self.assertNotEqual(support.observe_blob(self.write(rest(mixture()))), support.observe_blob(blob))

    @parameterized.product(record=("python", "all"), last=(tf.negative, python))
    def test_splits_that_are_written_apart_agree(self, record, last):
        dataset = mixture().shuffle(4, seed=1).map(last)
        parts = [self.write(dataset.shard(2, index), record=record) for index in range(2)]
        self.assertCountEqual([x for part in parts for x in values(ds.deserialize_dataset(part))], range(-59, 1))

    def test_branches_stay_independent(self):
        source = D.random().take(5)
        copy = ds.deserialize_dataset(self.write(D.zip((source.shuffle(1, seed=1), source.shuffle(1, seed=2)))))
        self.assertEqual([pair for pair in values(copy) if pair[0] == pair[1]], [])


if __name__ == "__main__":
    absltest.main()
