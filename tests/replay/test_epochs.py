"""`epochs` gives the passes of a seeded load, and `start` and `even_shards` give what the plain calls give."""

import pickle
from unittest import mock

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import dataset_serialization as ds
from dataset_serialization import _pickled_datasets
from tests import support
from tests.replay.support import D, batch_size, draw, draw_in_a_case, load, noisy, one_pass, passes


def costly(number):
    """Returns the number, by way of ops that are worth saving."""
    return tf.strings.to_number(tf.strings.strip(tf.strings.as_string(number)), tf.int64)


def of_unknown_size(count=11):
    return D.range(3).interleave(lambda part: D.range(part, count, 3), cycle_length=2)


def counting():
    count = tf.Variable(0, dtype=tf.int64)
    return D.range(4).map(lambda x: x + 10 * count.assign_add(1))


def with_options(dataset):
    options = tf.data.Options()
    options.threading.private_threadpool_size = 3
    return dataset.with_options(options)


SEEDED = {
    "nothing_random": lambda: D.range(5).batch(2),
    "reshuffle": lambda: D.range(11).shuffle(11).batch(3),
    "noise": lambda: with_options(D.range(7).map(noisy).batch(2, drop_remainder=True)),
    "inner_epochs": lambda: D.range(4).shuffle(4).map(noisy).repeat(2).batch(3),
    "decoded_then_shuffled": lambda: D.range(11).map(costly).map(noisy).shuffle(5).batch(2),
    "unknown_size": lambda: of_unknown_size().shuffle(4).map(costly).map(noisy).batch(3).map(noisy).prefetch(1),
    "maps_in_an_interleave": lambda: D.range(3).interleave(
        lambda part: D.range(part + 2).map(lambda x: (costly(x), noisy(part), tf.cast(x, tf.int32))), 2, 1, 2
    ),
    "cache": lambda: D.range(6).map(noisy).cache().shuffle(6),
    "mixture": lambda: D.sample_from_datasets([D.range(4).shuffle(4), D.range(10, 15).shuffle(5)]),
    "seeded_filter": lambda: of_unknown_size().filter(lambda _: tf.random.gamma([], 2.0, seed=1) > 1).shuffle(9),
    "variable": lambda: counting().shuffle(4),
    "windows": lambda: D.range(9).shuffle(9).window(2).flat_map(lambda window: window.batch(2)),
}
UNSEEDED = {
    "batches_of_a_mixture": lambda: D.sample_from_datasets([D.range(4), D.range(10, 15)], seed=1).batch(2),
    "seeded_reshuffle": lambda: D.range(9).shuffle(9, seed=1).batch(2),
    "fused_with_its_repeat": lambda: with_options(D.range(4).shuffle(4, seed=1).repeat(2).batch(3)),
    "seeded_op": lambda: D.range(4).map(lambda _: draw(seed=1)),
    "rerandomized": lambda: D.random(seed=3, rerandomize_each_iteration=True).take(3),
    "cache_of_a_reshuffle": lambda: D.range(6).shuffle(6, seed=2).cache(),
    "branches_that_take_turns": lambda: D.zip((D.range(5).shuffle(5, seed=1),) * 2),
    "variable": counting,
}
if hasattr(D, "global_shuffle"):
    SEEDED["global_shuffle"] = lambda: D.range(7).global_shuffle()
CASES = [(f"{name}_under_a_seed", build, 7) for name, build in SEEDED.items()]
CASES += [(f"{name}_with_no_seed", build, None) for name, build in UNSEEDED.items()]


class EpochsTest(support.TestCase):
    @parameterized.named_parameters(*CASES)
    def test_are_the_passes_and_can_be_dealt_out(self, build, seed):
        blob = support.write(build())
        plain = load(blob, seed=seed)
        _, *later = passes(plain, 4)
        expected = [element for each in later for element in each]

        epochs = load(blob, seed=seed, epochs=range(1, 4))
        next(iter(epochs))  # A peek changes nothing.
        self.assertEqual(passes(epochs), [expected] * 2)
        self.assertEqual(epochs.cardinality(), plain.repeat(3).cardinality())
        self.assertEqual((epochs.element_spec, epochs.options()), (plain.element_spec, plain.options()))
        self.assertEqual(batch_size(epochs), batch_size(plain))
        self.assertEqual(one_pass(load(blob, seed=seed, epochs=range(3, 4))), later[-1])

        part = load(blob, seed=seed, epochs=range(1, 4), start=2, shard=(1, 3), even_shards=True, skip=1)
        self.assertEqual(one_pass(part), expected[2:][1::3][: (len(expected) - 2) // 3][1:])
        self.assertEqual(batch_size(part), batch_size(plain))

    @parameterized.parameters(1, 2)
    def test_seeded_ops_in_a_switch_case_do_not_race(self, epochs):
        def kept_sums(dataset):
            return dataset.map(draw_in_a_case).filter(lambda x: x % 3 > 0).batch(50).map(tf.reduce_sum)

        in_sequence = tf.data.Options()
        in_sequence.experimental_optimization.map_parallelization = False
        expected = one_pass(kept_sums(D.range(2000)).with_options(in_sequence))
        copy = load(support.write(kept_sums(D.range(2000))), seed=1, epochs=epochs)
        self.assertEqual([one_pass(copy) for _ in range(4)], [expected * epochs] * 4)

    def test_a_far_epoch_is_reached_at_once(self):
        blob = support.write(D.range(20).shuffle(20).map(noisy))
        far, next_one = (one_pass(load(blob, seed=1, epochs=range(k, k + 1))) for k in (10**12, 10**12 + 1))
        self.assertNotEqual(far, next_one)
        self.assertEqual(one_pass(load(blob, seed=1, epochs=range(10**12, 10**12 + 2))), far + next_one)
        self.assertEqual(one_pass(load(blob, seed=1, epochs=10**12 + 1, start=20 * 10**12)), far)

    def test_graph_gives_what_its_iterators_give(self):
        epochs = load(D.range(7).shuffle(7).batch(3), seed=1, epochs=2)
        expected = one_pass(epochs)
        self.assertEqual(one_pass(epochs.cache()), expected)
        self.assertEqual(one_pass(epochs.map(lambda x: x)), expected)
        self.assertEqual(one_pass(load(epochs.skip(1).prefetch(1))), expected[1:])
        self.assertEqual(batch_size(epochs.take(2).prefetch(1)), 3)

    @parameterized.parameters(SEEDED["unknown_size"], SEEDED["variable"])
    def test_can_be_pickled(self, build):
        epochs = load(build(), seed=1, epochs=range(1, 3), shard=(0, 2))
        with mock.patch.object(_pickled_datasets, "_own_options", None):
            ds.enable_pickling()
            self.assertEqual(passes(pickle.loads(pickle.dumps(epochs))), [one_pass(epochs)] * 2)

    @parameterized.parameters("decoded_then_shuffled", "unknown_size")
    def test_checkpoint_goes_on_into_the_next_epoch(self, name):
        blob, options = support.write(SEEDED[name]()), {"seed": 1, "epochs": 3, "shard": (1, 2), "even_shards": True}
        iterator = iter(load(blob, **options))
        next(iterator)
        path = tf.train.Checkpoint(iterator=iterator).write(str(self.folder() / "position"))
        again = iter(load(blob, **options))
        tf.train.Checkpoint(iterator=again).read(path)
        self.assertEqual(one_pass(again), one_pass(iterator))
        with self.assertRaises(tf.errors.OpError):
            tf.train.Checkpoint(iterator=iter(load(blob, **options, start=2))).read(path)

    def test_mapped_rows(self):
        path = self.folder() / "rows.zip"
        ds.save_dataset(D.from_tensor_slices(np.arange(4000).reshape(20, -1)).shuffle(20).batch(3), path)
        options = {"seed": 1, "epochs": range(2, 4), "start": 3, "shard": (1, 2)}
        mapped = ds.load_dataset(path, mmap=True, **options)
        self.assertEqual((one_pass(mapped), batch_size(mapped)), (one_pass(ds.load_dataset(path, **options)), 3))

    def test_one_epoch_of_an_endless_pipeline(self):
        blob = support.write(D.range(5).shuffle(5).repeat())
        self.assertEqual(one_pass(load(blob, seed=1, epochs=range(1, 2))), passes(load(blob, seed=1))[1])


class StartTest(support.TestCase):
    @parameterized.parameters(D.range, of_unknown_size)
    def test_resumes_on_any_number_of_workers(self, numbers):
        blob = support.write(numbers(23).shuffle(9).map(costly).batch(2))
        whole = one_pass(load(blob, seed=3, epochs=2))
        for start, workers in (4, 3), (13, 2), (22, 3), (99, 2):
            rest = whole[start:]
            for index in range(workers):
                options = {"seed": 3, "epochs": 2, "start": start, "shard": (index, workers)}
                even = load(blob, even_shards=True, **options)
                self.assertEqual(one_pass(even), rest[index::workers][: len(rest) // workers])
                self.assertIn(even.cardinality(), (len(rest) // workers, tf.data.UNKNOWN_CARDINALITY))
            self.assertEqual(one_pass(load(blob, **options)), rest[index::workers])

    def test_applies_to_every_pass_without_epochs(self):
        blob = support.write(D.range(6).shuffle(6))
        self.assertEqual(passes(load(blob, seed=1, start=4)), [each[4:] for each in passes(load(blob, seed=1))])

    @parameterized.parameters(
        (D.range(3), {"start": -1}, "start cannot be negative"),
        (D.range(3), {"epochs": 0}, "epochs must hold"),
        (D.range(3), {"epochs": range(0, 4, 2)}, "epochs must be a range with no step"),
        (D.range(3), {"epochs": range(-1, 2)}, "epochs are numbered from 0"),
        (D.range(3), {"epochs": 2**64}, "epochs must end"),
        (D.range(3), {"shard_by": "file"}, "shard_by must be"),
        (D.range(3), {"shard": (0, 2), "shard_by": "source", "start": 1}, "start does not go with"),
        (D.range(3), {"shard": (0, 2), "shard_by": "source", "even_shards": True}, "even_shards does not go with"),
        (D.range(3).repeat().filter(lambda x: x > 0), {"epochs": 2}, "epochs .* endless"),
        (D.range(3).interleave(lambda x: D.range(2).repeat()), {"epochs": 2}, "epochs .* endless"),
        (D.range(3).shuffle(3, seed=1).repeat(), {"epochs": range(1, 2)}, "stage shuffle depends on"),
        (D.range(3).shuffle(3), {"epochs": 2}, "epochs needs the same order .* shuffle has no seed"),
        (D.range(3).shuffle(3), {"start": 2}, "start needs the same order"),
    )
    def test_bad_argument_is_named(self, dataset, options, message):
        with self.assertRaisesRegex(ValueError, message):
            load(dataset, **options)


if __name__ == "__main__":
    absltest.main()
