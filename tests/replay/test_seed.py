"""`seed` decides every pass, and keeps what the sender had fixed."""

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import dataset_serialization as ds
from tests import support
from tests.replay.support import (
    AUTOTUNE,
    D,
    batch_size,
    draw,
    flat,
    images,
    load,
    noisy,
    one_pass,
    passes,
    passes_of_blob,
)


def with_generator():
    generator = tf.random.Generator.from_seed(1)
    return D.range(8).map(lambda _: (generator.normal([]), generator.binomial([], 1e6, 0.5)), AUTOTUNE).repeat(2)


def with_keras_layers():
    layers = [tf.keras.layers.RandomFlip(), tf.keras.layers.RandomRotation(0.2, seed=1), tf.keras.layers.Dropout(0.2)]
    model = tf.keras.Sequential([tf.keras.Input([4, 4, 3]), *layers])
    return images().batch(2).map(lambda batch: model(batch, training=True), AUTOTUNE)


def with_captured_dataset():
    inner = D.range(6).shuffle(6).map(noisy)
    return D.range(3).interleave(lambda _: D.range(2).flat_map(lambda _: inner), 2, num_parallel_calls=2)


def in_loop(number):
    return tf.map_fn(lambda _: draw(), tf.range(3, dtype=tf.int64))


def fused_shuffle():
    from tensorflow.python.data.experimental.ops import shuffle_ops

    return shuffle_ops._ShuffleAndRepeatDataset(D.range(9), 9, 2)


def sampled(number):
    return tf.random.log_uniform_candidate_sampler([[number]], 1, 5, True, 10**6)[0]


def resized_and_sometimes_jittered(image):
    image = tf.image.resize(image, [2, 2])
    branches = [lambda: tf.image.random_brightness(image, 0.1), lambda: image + tf.random.normal([3]), lambda: image]
    return tf.cond(coin(), branches[0], lambda: tf.switch_case(tf.cast(draw() % 3, tf.int32), branches))


def coin(*_):
    return tf.random.uniform([], seed=1) < 0.6


@tf.function(jit_compile=True)
def compiled(number):
    """XLA ignores seeds, so the two draws differ."""
    twice = [tf.random.uniform([], 0, 2**40, tf.int64, seed=1) for _ in range(2)]
    return twice, in_loop(number), tf.random.shuffle(tf.stack([draw(), draw(), draw()]))


def with_int32_labels():
    rows = D.from_tensor_slices((np.arange(9), np.arange(9, dtype=np.int32))).filter(lambda _, label: label > 1)
    return rows.map(lambda number, label: (noisy(number), label)).repeat().batch(4)


def cut_permutation(cut):
    return lambda: D.range(30).batch(30).flat_map(lambda rows: D.from_tensor_slices(cut(rows)))


def looked_up(count):
    def epoch(_):
        order = tf.random.shuffle(tf.range(30, dtype=tf.int64), seed=1)
        return D.range(count).map(lambda position: tf.gather(order, position))

    return D.range(1).flat_map(epoch)


def ranks():
    return tf.random.uniform([30], seed=1)


called = tf.function(draw)
# Every number in one pass of these differs from all others, unless the name is in `WITH_REPEATS`.
RANDOM = {
    "shuffle": lambda: D.range(20).shuffle(20).batch(3),
    "seeded_shuffle": lambda: D.range(20).shuffle(20, seed=1),
    "map": lambda: D.range(9).map(noisy),
    "seeded_map": lambda: D.range(9).map(lambda _: draw(seed=1), 4, deterministic=False),
    "training": lambda: D.range(9).shuffle(9).repeat().map(noisy, AUTOTUNE).batch(4).prefetch(2),
    "map_before_repeat": lambda: D.range(5).map(noisy).shuffle(3).batch(2).repeat(2).repeat(3),
    "unknown_size": lambda: D.range(9).filter(lambda x: x > 2).map(noisy).repeat().take(20),
    "unknown_size_shuffled": lambda: D.range(9).filter(lambda x: x > 2).shuffle(9).repeat().map(noisy),
    "concatenate": lambda: D.range(3).map(noisy).concatenate(D.range(3).map(noisy)),
    "branches": lambda: D.zip(((d := D.range(5).map(noisy)), d)),
    "called_twice": lambda: D.range(5).map(lambda _: (called(), called())),
    "cond": lambda: D.range(6).map(lambda x: tf.cond(x > 2, draw, lambda: -draw())),
    "loop": lambda: D.range(3).map(lambda _: tf.map_fn(in_loop, tf.range(2, dtype=tf.int64))),
    "filter": lambda: D.range(40).filter(lambda _: draw() % 2 == 0),
    "scan": lambda: D.range(5).scan(np.int64(0), lambda total, _: (total + 1, draw() + total)),
    "interleave": lambda: D.range(4).interleave(
        lambda _: D.range(3).map(noisy).shuffle(3).repeat(2), 2, num_parallel_calls=2, deterministic=False
    ),
    "reduce": lambda: D.range(4).map(lambda _: D.range(3).map(noisy).reduce(np.int64(0), lambda a, b: a + b + draw())),
    "windows": lambda: D.range(8).window(4).flat_map(lambda window: window.map(noisy).shuffle(4)),
    "nested_elements": lambda: D.range(3).map(lambda _: D.range(3).map(noisy)).flat_map(lambda d: d.repeat(2)),
    "captured_dataset": with_captured_dataset,
    "sliced_datasets": lambda: D.from_tensor_slices([D.range(3).map(noisy)] * 2).repeat(2).flat_map(lambda d: d),
    "groups": lambda: D.range(12).group_by_window(lambda _: draw() % 2, lambda _, d: d.map(noisy).shuffle(3), 3),
    "rerandomized": lambda: D.random(1, rerandomize_each_iteration=True).take(4).repeat(2),
    "generator": with_generator,
    "keras": with_keras_layers,
    "fused_shuffle": fused_shuffle,
    "no_stateless_twin": lambda: D.range(6).map(sampled, 2),
    "branch_with_known_shapes": lambda: images().map(resized_and_sometimes_jittered),
    "compiled": lambda: D.range(4).map(lambda number: tf.concat(compiled(number), 0)),
    "int32_labels": with_int32_labels,
    "endless_interleave": lambda: D.range(3).repeat().interleave(lambda _: D.range(3).shuffle(3).map(noisy), 2),
    "whole_permutation": cut_permutation(lambda rows: tf.gather(rows, tf.argsort(ranks()))),
    "whole_permutation_looked_up": lambda: looked_up(30),
}
WITH_REPEATS = {"keras", "generator", "fused_shuffle", "no_stateless_twin", "branch_with_known_shapes", "int32_labels"}


class ReplayTest(support.TestCase):
    @parameterized.parameters(*RANDOM)
    def test_seed_decides_each_pass(self, name):
        dataset = RANDOM[name]()
        blob = support.write(dataset)
        copy, again = load(blob, seed=7), load(blob, seed=7)
        first, second, third = passes(copy, 3)
        self.assertNotEqual(first, second)
        self.assertNotEqual(first, one_pass(load(blob, seed=8)))
        # A pass does not depend on how far the earlier ones went.
        one_pass(again, 1)
        iter(again)
        self.assertEqual(one_pass(again), third)
        self.assertEqual(one_pass(load(copy)), first)
        if name not in WITH_REPEATS:
            self.assertCountEqual(flat(first), set(flat(first)))
        self.assertEqual(copy.cardinality(), dataset.cardinality())
        self.assertEqual(batch_size(copy), batch_size(dataset))

    def test_another_process_with_a_global_seed(self):
        for name in ("training", "interleave", "loop"):
            blob = support.write(RANDOM[name]())
            self.assertEqual(support.elsewhere(passes_of_blob, blob, seed=-3), passes(load(blob, seed=-3)))

    def test_first_load_of_a_process(self):
        """Its first shuffle and its first `Dataset.random` are where TensorFlow could mix up two seed generators."""
        shuffles = D.range(3).flat_map(lambda x: D.range(x, x + 5).shuffle(5, reshuffle_each_iteration=False))
        ds.save_dataset(shuffles, path := self.folder() / "blob.zip")
        load_it = f"d = __import__('dataset_serialization').load_dataset({str(path)!r}, seed=-3, skip=2)"
        result = support.python("-c", f"{load_it}; print([list(map(int, d)) for _ in range(2)])")
        self.assertEqual(result.stdout.strip(), str(passes(ds.load_dataset(path, seed=-3, skip=2))), result.stderr)

    def test_values_do_not_depend_on_earlier_elements(self):
        def values(threshold):
            return one_pass(load(D.range(6).map(lambda x: tf.cond(x >= threshold, draw, lambda: x)), seed=1))

        self.assertEqual(values(0)[3:], values(3)[3:])

    def test_copy_of_a_seeded_copy_takes_a_new_seed(self):
        blob = support.write(load(RANDOM["training"](), seed=1))
        self.assertEqual(passes(load(blob, seed=2)), passes(load(blob, seed=2)))
        self.assertNotEqual(one_pass(load(blob, seed=2)), one_pass(load(blob, seed=3)))

    def test_options_stay(self):
        options = tf.data.Options()
        options.deterministic, options.threading.private_threadpool_size = False, 3
        slow_first = D.range(8).map(lambda x: x + 0 * tf.size(tf.sort(tf.range(10**6 // (x + 1) ** 4)), tf.int64), 4)
        copy = load(slow_first.map(noisy).with_options(options).repeat(2), seed=1)
        self.assertEqual(copy.options(), options)
        self.assertEqual([number % 1000 for number in one_pass(copy)], [*range(8)] * 2)

    def test_empty_epochs_end(self):
        self.assertEmpty(one_pass(load(D.range(3).filter(lambda x: x < 0).map(noisy).repeat(), seed=1)))
        self.assertEmpty(one_pass(load(D.range(0).shuffle(2).repeat(), seed=1)))

    def test_variable_runs_in_sequence(self):
        calls = tf.Variable(0, dtype=tf.int64)
        blob = support.write(D.range(40).map(lambda _: calls.assign_add(1), 8).prefetch(8))
        self.assertEqual(passes(load(blob, seed=1), 2, most=5), [[1, 2, 3, 4, 5], [6, 7, 8, 9, 10]])

    def test_clock_is_refused(self):
        with self.assertRaisesRegex(ds.SerializationError, "Timestamp in the stage map.*reads the clock"):
            load(D.range(3).map(lambda _: tf.timestamp()), seed=1)


SPLITS = {
    "shuffled_once": lambda: D.range(30).shuffle(30, reshuffle_each_iteration=False).take(20),
    "repeated_order": lambda: D.range(9).shuffle(4, 1, reshuffle_each_iteration=False).repeat(2).map(noisy).repeat(2),
    "sampled": lambda: D.sample_from_datasets([D.range(9), D.range(10, 19)]),
    "filter": lambda: D.range(30).filter(coin),
    "repeated_filter": lambda: D.range(9).filter(coin).repeat(3),
    "filter_of_unknown_size": lambda: D.range(9).filter(lambda x: x > 0).filter(coin).repeat(3),
    "flag": lambda: D.range(30).map(lambda x: (x, coin())).filter(lambda _, keep: keep).map(lambda x, _: x),
    "flat_map": lambda: D.range(30).flat_map(lambda x: D.from_tensors(x).take(tf.cast(coin(), tf.int64))),
    "inner_shuffle": lambda: D.range(3).flat_map(lambda _: D.range(9).shuffle(9, seed=1).take(4)),
    "sliced_permutation": cut_permutation(lambda rows: tf.random.shuffle(rows, seed=1)[:10]),
    "split_permutation": cut_permutation(lambda rows: tf.split(tf.random.shuffle(rows, seed=1), 2)[1]),
    "sliced_ranks": cut_permutation(lambda rows: tf.gather(rows, tf.argsort(ranks())[20:])),
    "top_ranks": cut_permutation(lambda rows: tf.gather(rows, tf.math.top_k(ranks(), 9).indices)),
    "unbatched_slice": lambda: D.range(30).batch(30).map(lambda rows: tf.random.shuffle(rows, seed=1)[:10]).unbatch(),
    "start_of_permutation": lambda: looked_up(10),
    "taken_from_permutation": lambda: looked_up(30).take(10),
    "drawn_seed": lambda: D.range(2).flat_map(lambda _: D.range(30).shuffle(30, seed=draw(seed=1)).take(9)),
    "generator": lambda: (lambda g: D.range(30).filter(lambda _: g.uniform([]) < 0.6))(
        tf.random.Generator.from_seed(1)
    ),
}


class SplitTest(support.TestCase):
    @parameterized.parameters(*SPLITS)
    def test_split_never_moves(self, name):
        split = SPLITS[name]()
        blob = support.write(split.map(lambda x: draw(seed=2) * 1000 + x % 1000))
        expected, copies = passes(load(blob)), [passes(load(blob, seed=seed)) for seed in (1, 2)]
        for copy in copies:
            self.assertEqual([x % 1000 for x in flat(copy)], [x % 1000 for x in flat(expected)])
        self.assertNotEqual(*copies)

    def test_global_seed_of_the_sender(self):
        tf.random.set_seed(1)
        self.addCleanup(tf.random.set_seed, None)
        kept = D.range(30).filter(lambda _: tf.random.uniform([]) < 0.6)
        blob = support.write(kept.map(lambda x: (x, draw())).filter(lambda x, _: x != 3).take(12))
        (numbers, draws), (same, others) = (zip(*one_pass(load(blob, seed=seed)), strict=True) for seed in (1, 2))
        self.assertEqual(numbers, same)
        self.assertEqual(list(numbers), [x for x in one_pass(kept) if x != 3][:12])
        self.assertTrue(set(draws).isdisjoint(others))


def jittered(number):
    return draw(seed=1) + number


def two_layers():
    one, other = (tf.keras.layers.RandomRotation(0.3, seed=1) for _ in range(2))
    return images().map(lambda image: (one(image, training=True), other(image, training=True)))


def two_generators():
    one, other = (tf.random.Generator.from_seed(1) for _ in range(2))
    return D.zip((D.range(5).map(lambda _: one.normal([])), D.range(5).map(lambda _: other.normal([]))))


def shuffled():
    return D.range(9).shuffle(9, seed=1)


def unsized(count=4):
    return D.range(count).filter(lambda x: x >= 0)


def inside(build):
    return D.range(1).flat_map(lambda _: build())


def twice_in_a_loop(number):
    def step(_):
        return tf.cond(number >= 0, lambda: jittered(number), lambda: number)

    return tf.map_fn(step, tf.zeros(2, tf.int64), parallel_iterations=1)


def generated(source):
    generator = tf.random.Generator.from_seed(1)
    return source.map(lambda _: generator.normal([]))


AGREEING = {
    "one_function": lambda: D.range(5).map(lambda x: (jittered(x), jittered(x))),
    "two_stages": lambda: D.range(5).map(lambda x: (x, jittered(x))).map(lambda x, y: (jittered(x), y)),
    "shuffles": lambda: D.zip((shuffled(), shuffled())),
    "repeated_shuffles": lambda: D.zip((shuffled().repeat(6), shuffled().repeat())),
    "shuffle_of_unknown_size": lambda: D.zip(
        (shuffled().repeat(), D.range(9).filter(lambda x: x >= 0).shuffle(9, seed=1).repeat())
    ),
    "shuffle_after_map": lambda: D.zip((shuffled(), D.range(9).map(noisy).shuffle(9, seed=1).map(lambda x: x % 1000))),
    "around_repeat": lambda: D.zip((D.range(4).map(jittered).repeat(3), D.range(4).repeat(3).map(jittered))),
    "one_size_is_known": lambda: D.zip(D.range(4).map(jittered), unsized().map(jittered)).repeat(3),
    "own_repeats": lambda: D.zip(D.range(4).map(jittered).repeat(), unsized().map(jittered).repeat()),
    "unsized_around_repeat": lambda: D.zip(unsized().map(jittered).repeat(3), unsized().repeat(3).map(jittered)),
    "cut_epochs": lambda: D.zip(D.range(9).map(jittered).take(4).repeat(3), D.range(4).repeat(3).map(jittered)),
    "in_a_function": lambda: D.zip(D.range(4).map(jittered), inside(lambda: D.range(4).map(jittered))).repeat(2),
    "loops_in_a_function": lambda: D.zip(
        D.range(4).map(twice_in_a_loop), inside(lambda: unsized().map(twice_in_a_loop))
    ),
    "one_call_each": lambda: D.zip(
        D.range(4).map(jittered), D.range(4).flat_map(lambda x: D.from_tensors(x).map(jittered))
    ),
    "zip_in_a_function": lambda: inside(
        lambda: D.zip(unsized().map(jittered).repeat(2), unsized().repeat(2).map(jittered))
    ),
    "generators_around_repeat": lambda: D.zip(generated(unsized()).repeat(3), generated(unsized().repeat(3))),
    "shuffles_in_functions": lambda: D.zip(
        *(s.flat_map(lambda _: shuffled()) for s in (D.range(2), unsized(2)))
    ).repeat(2),
    "keras": two_layers,
    "generators": two_generators,
}


class AgreementTest(support.TestCase):
    @parameterized.parameters(*AGREEING)
    def test_stages_still_agree(self, name):
        blob = support.write(AGREEING[name]())
        first, second = passes(load(blob, seed=1))
        for one, other in one_pass(load(blob)) + first + second:
            self.assertEqual(one, other)
        self.assertNotEqual(first, second)

    def test_shuffle_in_a_function_agrees_with_one_outside(self):
        for one, other in one_pass(load(D.zip(shuffled(), inside(shuffled)), seed=1)):
            self.assertEqual(one, other)

    def test_twin_behind_a_cache(self):
        """A blob would hold the cache's values, but a view's preprocessing fills it anew."""
        with ds.ClientStore(self.folder() / "store", "w") as store:
            store["a"] = D.range(4)
            view = store.preprocess(lambda client: D.zip(client.map(jittered).cache(), client.map(jittered)))
            for each in passes(view.cohort(1, ["a"])["a"]):
                self.assertEqual(*zip(*each, strict=True))

    def test_twins_that_a_key_cannot_reach_are_refused(self):
        grouped = D.range(4).group_by_window(lambda x: 0 * x, lambda _, group: group.map(jittered), 4)
        with self.assertRaisesRegex(ds.SerializationError, "group_by_window.*stop agreeing"):
            load(D.zip(D.range(4).map(jittered), grouped), seed=1)

    def test_branches_over_one_reshuffle_still_differ(self):
        source = shuffled()
        self.assertNotEqual(*zip(*one_pass(load(D.zip((source, source)), seed=1)), strict=True))

    def test_one_layer_called_twice_still_differs(self):
        layer = tf.keras.layers.RandomRotation(0.3, seed=1)
        twice = images().map(lambda image: (layer(image, training=True), layer(image, training=True)))
        for one, other in one_pass(load(twice, seed=1)):
            self.assertNotEqual(one, other)


if __name__ == "__main__":
    absltest.main()
