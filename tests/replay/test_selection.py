"""`shard` and `skip` give the elements of the plain calls, and compute no others."""

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import dataset_serialization as ds
from tests import support
from tests.replay.support import AUTOTUNE, D, batch_size, draw, draw_in_a_case, flat, load, noisy, one_pass, passes


def double(number):
    return 2 * number


def rows(seed=None):
    return D.from_tensor_slices(np.arange(11)).shuffle(7, seed=seed)


def counting():
    calls = tf.Variable(0, dtype=tf.int64)
    return D.range(9).map(lambda x: 100 * calls.assign_add(1) + x).map(double).batch(2).repeat(2)


def failing(allowed):
    def check(number):
        with tf.control_dependencies([tf.debugging.Assert(tf.reduce_any(number == allowed), [number])]):
            return tf.identity(number)

    return check


# Each takes a function to map, and a seed for its shuffle.
MOVING = {
    "shuffle_first": lambda f, seed: rows(seed).repeat(3).map(f, AUTOTUNE).batch(4).prefetch(2),
    "short_batches": lambda f, seed: rows(seed).map(f).batch(3).repeat(5).prefetch(1),
    "full_batches": lambda f, seed: rows(seed).take(9).map(f).batch(3).repeat(4),
    "dropped_batches": lambda f, seed: rows(seed).skip(2).map(f).batch(3, drop_remainder=True).repeat(2).repeat(3),
    "empty_rows": lambda f, seed: rows(seed).take(9).map(lambda x: (f(x), tf.range(x // 99))).batch(3).repeat(4),
    "batched_twice": lambda f, seed: rows(seed).repeat(2).map(f).repeat(2).batch(2, True).batch(2),
    "map_before_repeat": lambda f, seed: rows(seed).map(f).repeat(4).batch(2).map(double),
}
OTHERS = {
    "endless": lambda: rows().map(noisy).batch(3).repeat(),
    "zip": lambda: D.zip((rows().repeat().map(noisy), D.range(30).skip(2))).take(25).batch(2),
    "unknown_size": lambda: rows().filter(lambda x: x > 1).map(noisy).batch(2).repeat(3),
    "random_filter": lambda: D.range(40).batch(3).filter(lambda _: draw() % 4 > 0),
    "interleave": lambda: rows().interleave(lambda x: D.range(x).map(noisy), 2).batch(4),
    "ignore_errors": lambda: rows().map(failing([1, 2, 3, 5, 8, 9, 10])).ignore_errors().repeat(4).batch(2),
    "variable": counting,
    "int32_labels": lambda: rows().map(lambda x: (noisy(x), tf.cast(x, tf.int32))).batch(2).repeat(3),
    "nothing_to_save": lambda: rows().batch(2).repeat(3),
    "sparse_slices": lambda: tf.compat.v1.data.Dataset.from_sparse_tensor_slices(tf.sparse.eye(20)).skip(1),
    "ragged": lambda: rows().map(lambda x: tf.range(x)).ragged_batch(3).repeat(4),
    "tensorflow_knows_size": lambda: rows().window(2).repeat(4).map(lambda w: w.reduce(np.int64(0), tf.add)).batch(2),
}


def plain_calls(dataset, shard, skip):
    return (dataset.shard(shard[1], shard[0]) if shard else dataset).skip(skip)


class SelectionTest(support.TestCase):
    def assert_like_plain_calls(self, blob, seed, shard, skip):
        expected, copy = plain_calls(load(blob, seed=seed), shard, skip), load(blob, seed=seed, shard=shard, skip=skip)
        for _ in range(2):
            self.assertEqual(support.exact_pass(copy.take(20)), support.exact_pass(expected.take(20)))
        self.assertEqual(copy.cardinality(), expected.cardinality())
        self.assertEqual(batch_size(copy), batch_size(load(blob)))
        return copy

    @parameterized.product(name=list(MOVING), seed=[None, 3])
    def test_other_elements_are_not_computed(self, name, seed):
        """With no seed, the sender's reshuffle has to go through the same epochs."""
        self.assert_like_plain_calls(support.write(MOVING[name](double, 1)), seed, (1, 3), 1)
        options = {"seed": seed, "shard": (1, 5), "skip": 1}
        [wanted, *_] = one_pass(load(MOVING[name](tf.identity, 1), **options))
        wanted = np.array(flat(wanted)) // (2 if name == "map_before_repeat" else 1)
        self.assertLess(len(set(wanted)), 11)
        self.assertNotEmpty(one_pass(load(MOVING[name](failing(wanted), 1), **options), 1))

    @parameterized.parameters(*OTHERS)
    def test_same_elements(self, name):
        blob = support.write(OTHERS[name]())
        copy = self.assert_like_plain_calls(blob, 1, (2, 3), 1)
        self.assert_like_plain_calls(blob, 1, None, 7)
        self.assertEqual(load(copy).cardinality(), copy.cardinality())

    def test_skip_leaves_out_whole_epochs(self):
        blob = support.write(rows().repeat().map(noisy).batch(4))
        self.assertEqual(
            one_pass(load(blob, seed=1, skip=10**12), 3)[2:], one_pass(load(blob, seed=1, skip=10**12 + 2), 1)
        )

    def test_very_many_shards(self):
        blob = support.write(D.range(10**5).map(double).batch(2))
        self.assertEqual(one_pass(load(blob, shard=(3, 40_000))), [[12, 14], [160_012, 160_014]])

    def test_stage_whose_argument_is_no_count(self):
        snapshot = D.range(5).snapshot(str(self.folder()), shard_func=lambda x: 0 * x)
        self.assertEqual(one_pass(load(snapshot, skip=3, allow=["read_files", "write_files"])), [3, 4])

    def test_skip_past_the_end(self):
        for source in (D.range(5), D.range(5).filter(lambda x: x > 0)):
            blob = support.write(source.map(double).batch(2))
            for skip in (3, 2**31, 10**30):
                self.assertEmpty(one_pass(load(blob, skip=skip)))

    def test_function_that_writes_sees_every_element(self):
        folder = self.folder()

        def write(number):
            with tf.control_dependencies([tf.io.write_file(f"{folder}/" + tf.as_string(number), "")]):
                return tf.identity(number)

        self.assertEqual(one_pass(load(D.range(6).map(write), shard=(0, 3), allow=["write_files"])), [0, 3])
        self.assertLen(list(folder.iterdir()), 6)

    def test_batches_after_an_error_are_whole(self):
        dataset = D.range(7).map(lambda x: noisy(failing([1, 2, 3, 4, 5, 6])(x)), 1).prefetch(0).batch(4).repeat(3)
        # TensorFlow 2.14 fuses the map with the batch, and so loses the rest of a batch that has an error.
        sent, received = (
            [[x % 1000 for x in batch] for batch in one_pass(each.ignore_errors())]
            for each in (dataset, load(dataset, seed=1))
        )
        self.assertIn(sent, [[[1, 2, 3, 4], [5, 6]] * 3, [[4, 5, 6]] * 3])
        self.assertEqual(received, sent)

    def test_shards_make_up_the_whole(self):
        blob = support.write(D.range(100).shuffle(100))
        for one, other in zip(*(passes(load(blob, seed=1, shard=(index, 2))) for index in range(2)), strict=True):
            self.assertCountEqual(one + other, range(100))


def each_epoch(build):
    return lambda: D.range(2).flat_map(lambda _: build())


def looked_up(order):
    return D.range(9).map(lambda position: tf.gather(order, position))


def rotated(offset):
    return D.range(9).map(lambda position: (position + offset) % 9)


def in_batch(function):
    return lambda: D.from_tensor_slices(np.arange(9.0)).batch(9).map(function).unbatch()


# A random value that many elements share may put the examples in another order.
REARRANGED = {
    "seed_of_a_shuffle": each_epoch(lambda: D.range(9).shuffle(9, seed=draw())),
    "permutation": each_epoch(lambda: looked_up(tf.random.shuffle(tf.range(9)))),
    "ranks": each_epoch(lambda: looked_up(tf.argsort(tf.random.uniform([9])))),
    "offset": each_epoch(lambda: rotated(draw())),
    "repeated_tensor": each_epoch(lambda: D.from_tensors(draw()).repeat(9).enumerate().map(lambda i, n: (i + n) % 9)),
    "stateless": in_batch(lambda x: tf.random.experimental.stateless_shuffle(x, [draw(), 0])),
    "reversed": in_batch(lambda x: tf.where(tf.random.uniform([]) < 0.5, x, x[::-1])),
    "scattered": in_batch(lambda x: tf.scatter_nd((tf.range(9, dtype=tf.int64)[:, None] + draw()) % 9, x, [9])),
}
# Each element keeps its place.
AUGMENTED = {
    "branch": lambda: D.range(9).map(lambda x: tf.cond(draw() > 9, lambda: noisy(x), lambda: x)),
    "crop": lambda: D.range(9).map(lambda x: tf.image.random_crop(tf.range(x, x + 5), [2])).batch(2),
    "batched_and_back": lambda: D.range(9).map(noisy).batch(2).unbatch().map(double),
    "running_total": lambda: D.range(9).map(noisy).scan(np.int64(0), lambda total, x: (total + x, total)),
    "noise_on_batches": in_batch(lambda x: x + tf.random.normal(tf.shape(x), dtype=tf.float64)),
}
DIFFERING = {
    "shuffle has no seed": rows,
    "shuffle in the stage flat_map has no seed": lambda: D.range(2).flat_map(lambda _: D.range(3).shuffle(3)),
    "RandomUniformInt in the stage filter": lambda: D.range(9).filter(lambda _: draw() % 2 == 0),
    "RandomShuffle in the stage map": lambda: D.range(9).batch(9).map(tf.random.shuffle).unbatch(),
    "RandomUniform in the stage map": lambda: (
        D.range(9).batch(9).map(lambda x: tf.gather(x, tf.argsort(tf.random.uniform([9])))).unbatch()
    ),
    "map is not deterministic": lambda: D.range(9).map(double, 2, deterministic=False),
    "RandomUniformInt in .* under parallel": lambda: D.range(9).map(draw_in_a_case).filter(lambda x: x % 2 == 0),
    "state under parallel calls": lambda: D.range(9).map(lambda _: draw(1), 2).filter(lambda x: x % 2 == 0),
}


class RefusalTest(support.TestCase):
    @parameterized.parameters(*DIFFERING)
    def test_order_that_would_differ(self, reason):
        blob = support.write(DIFFERING[reason]())
        for option in ({"shard": (0, 2)}, {"skip": 1}):
            with self.assertRaisesRegex(ValueError, f"{next(iter(option))} needs .*{reason}.* Pass seed="):
                load(blob, **option)

    @parameterized.parameters(*REARRANGED)
    def test_shared_value_that_may_decide_the_order(self, name):
        with self.assertRaisesRegex(ValueError, "shard needs the same order.*has no seed"):
            load(REARRANGED[name](), shard=(0, 2))

    @parameterized.parameters(*AUGMENTED)
    def test_augmentation_needs_no_seed(self, name):
        dataset = AUGMENTED[name]()
        self.assertLen(one_pass(load(dataset, shard=(0, 2))), len(one_pass(dataset.shard(2, 0))))

    def test_random_values_in_a_fixed_order_need_no_seed(self):
        self.assertEqual([x % 1000 for x in one_pass(load(D.range(6).map(noisy), shard=(1, 2), skip=1))], [3, 5])

    @parameterized.parameters(
        ({"seed": 1.5}, TypeError, "seed must be an integer"),
        ({"seed": True}, TypeError, "seed must be an integer"),
        ({"shard": 2}, TypeError, "pair"),
        ({"shard": (4, 1)}, ValueError, "other order"),
        ({"shard": (-1, 2)}, ValueError, "0 <= index"),
        ({"skip": -1}, ValueError, "negative"),
        ({"skip": None}, TypeError, "skip must be an integer"),
    )
    def test_bad_arguments(self, options, error, message):
        with self.assertRaisesRegex(error, message):
            ds.deserialize_dataset(b"", **options)

    def test_integers_of_any_kind(self):
        copy = load(D.range(9), seed=np.uint64(2**63), shard=[np.int32(1), tf.constant(2)], skip=tf.Variable(2))
        self.assertEqual(one_pass(copy), [5, 7])


if __name__ == "__main__":
    absltest.main()
