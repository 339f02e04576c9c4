"""The steps of random pipelines that cover tf.data itself: each of its sources and stages, over any kind of leaf."""

import itertools

import numpy as np
import tensorflow as tf

from tests import pipelines, support
from tests.differential.given import EPOCHS, FRESH, UNSEEDED, Step, Trait
from tests.differential.leaves import as_written, number
from tests.support import D

experimental = tf.data.experimental
NEWEST = hasattr(D, "global_shuffle")


def _through_python(function, call=tf.numpy_function):
    return as_written(lambda *element: (tf.reshape(call(function, [number(element)], tf.int64), []), element))


def _failing(n):
    def check(*element):
        with tf.control_dependencies([tf.debugging.Assert(number(element) % (n + 2) != 1, ["a bad element"])]):
            return tf.identity(number(element))

    return as_written(check)


def _refusing(value):
    if value % 5 == 3:
        raise ValueError("a bad element")
    return value


def _generated_leaves(g):
    if g.kind in ("dataset", "optional", "tensor array", "namedtuple"):  # from_generator cannot yield these.
        return support.generated(range(6)).map(g.leaf)
    return support.generated(g.leaves, D.range(1).map(g.leaf).element_spec)


def _spread(g):
    return as_written(lambda *element: D.range(number(element), number(element) + number(element) % (g.n + 1)))


def _looked_up(g):
    table = pipelines.static_table(tf.range(7, dtype=tf.int64), tf.range(7, dtype=tf.int64) * g.n)
    scale = tf.Variable(g.n, dtype=tf.int64)
    return g.numbers.map(as_written(lambda x: table.lookup(x % 9) * scale))


def _reduced(g):
    # The groups come in the order of a hash map, so there is only one.
    reducer = experimental.Reducer(as_written(lambda key: key), as_written(number), as_written(tf.negative))
    return g.numbers.take(20).apply(experimental.group_by_reducer(as_written(lambda x: 0 * x), reducer))


def _with_options(g):
    options = tf.data.Options()
    options.autotune.enabled = g.n % 2 == 0
    options.threading.private_threadpool_size = g.n
    return g.a.with_options(options)


def _counted(g):
    return g.a.apply(experimental.assert_cardinality(len(g.a))) if g.a.cardinality() >= 0 else g.a


def _globally_shuffled(g):
    return D.range(8).global_shuffle(seed=g.n) if NEWEST else D.range(8).shuffle(8, seed=g.n)


def _inner(g):
    inner = g.other_numbers.take(2)
    return g.numbers.interleave(as_written(lambda x: inner.map(as_written(lambda y: x + y))), cycle_length=g.n)


def _opaque(g):
    dataset = support.opaque(g.a)
    dataset._keeping_alive = [g.a]  # TensorFlow forgets a Python callback with the stage that made it.
    return dataset


def _snapshot(g):
    return g.numbers.take(20).snapshot(g.new_folder(), shard_func=as_written(lambda x: 0 * x))


SOURCES = {
    "range": Step(lambda g: D.range(g.n, 4 * g.n + 3), inputs=0),
    "nothing": Step(lambda g: D.range(0), inputs=0),
    "slices": Step(lambda g: D.from_tensor_slices({"y": np.arange(7) ** g.n % 50, "x": list("abcdefg")}), inputs=0),
    "large slices": Step(lambda g: D.from_tensor_slices(np.arange(9 * 4000).reshape(9, -1) * g.n), inputs=0),
    "ragged slices": Step(lambda g: D.from_tensor_slices(tf.ragged.range(np.arange(3 + g.n))), inputs=0),
    "sparse slices": Step(lambda g: tf.compat.v1.data.Dataset.from_sparse_tensor_slices(tf.sparse.eye(4)), inputs=0),
    "one leaf": Step(lambda g: D.from_tensors(g.leaves[2]), inputs=0),
    "list": Step(lambda g: experimental.from_list([{"v": list(range(1, n + 2))} for n in range(g.n)]), inputs=0),
    "seeded random": Step(lambda g: D.random(seed=g.n).take(7), Trait.RANDOM, 0),
    "rerandomized": Step(lambda g: D.random(seed=g.n, rerandomize_each_iteration=True).take(7), EPOCHS, 0),
    "global shuffle": Step(_globally_shuffled, EPOCHS, 0),
    "generator": Step(lambda g: support.generated(range(g.n, 12)), Trait.PYTHON, 0),
    "generated leaves": Step(_generated_leaves, Trait.PYTHON, 0),
    "endless generator": Step(lambda g: support.generated(itertools.count), Trait.PYTHON | Trait.ENDLESS, 0),
}
STAGES = {
    "leaf": Step(lambda g: g.a.map(g.leaf)),
    "parallel leaf": Step(lambda g: g.a.map(g.leaf, num_parallel_calls=g.n)),
    "numpy_function": Step(lambda g: g.a.map(_through_python(np.negative)), Trait.PYTHON),
    "py_function": Step(lambda g: g.a.map(_through_python(tf.square, tf.py_function)), Trait.PYTHON),
    "python filter": Step(
        lambda g: g.a.filter(as_written(lambda *e: _through_python(np.copy)(*e)[0] % 3 > 0)), Trait.PYTHON
    ),
    "nested python": Step(
        lambda g: g.numbers.flat_map(as_written(lambda x: D.range(x % 3).map(_through_python(np.negative)))),
        Trait.PYTHON,
    ),
    "failing python": Step(lambda g: g.a.map(_through_python(_refusing)), Trait.PYTHON | Trait.FAILS),
    "failing": Step(lambda g: g.a.map(_failing(g.n)), Trait.FAILS),
    "ignore_errors": Step(lambda g: g.a.ignore_errors()),
    "table and variable": Step(_looked_up, Trait.RESOURCES),
    "opaque": Step(_opaque, Trait.OPAQUE),
    "options": Step(_with_options),
    "assert_cardinality": Step(_counted),
    "take": Step(lambda g: g.a.take(2 * g.n - 2)),
    "take more": Step(lambda g: g.a.take(3 * g.n)),
    "take_while": Step(lambda g: g.a.take_while(as_written(lambda *e: number(e) % 11 != g.n + 4))),
    "skip": Step(lambda g: g.a.skip(g.n)),
    "shard": Step(lambda g: g.a.shard(g.n, g.n // 2)),
    "filter": Step(lambda g: g.a.filter(as_written(lambda *e: number(e) % (g.n + 1) > 0))),
    "unique": Step(lambda g: g.numbers.take(30).unique()),
    "prefetch": Step(lambda g: g.a.prefetch(g.n)),
    "repeat": Step(lambda g: g.a.repeat(g.n % 3 + 1), Trait.REOPENS),
    "repeat forever": Step(lambda g: g.a.repeat(), Trait.REOPENS | Trait.ENDLESS),
    "cache": Step(lambda g: g.a.cache(), Trait.KEEPS),
    "snapshot": Step(_snapshot, Trait.KEEPS),
    "reshuffle": Step(lambda g: g.a.shuffle(2 * g.n, seed=g.n % 2), EPOCHS),
    "unseeded reshuffle": Step(lambda g: g.a.shuffle(3 * g.n), FRESH | Trait.FRESH_ORDER),
    "fixed shuffle": Step(lambda g: g.a.shuffle(g.n + 1, seed=1, reshuffle_each_iteration=False), Trait.RANDOM),
    "unseeded fixed shuffle": Step(lambda g: g.a.shuffle(g.n + 1, reshuffle_each_iteration=False), UNSEEDED),
    "shuffle_and_repeat": Step(
        lambda g: g.a.apply(experimental.shuffle_and_repeat(3, 2, seed=g.n)), EPOCHS | Trait.REOPENS
    ),
    "seeded noise": Step(
        lambda g: g.numbers.map(as_written(lambda x: x + tf.random.uniform([], 0, 9, tf.int64, seed=g.n % 2))),
        EPOCHS | Trait.SEEDED_OP,
    ),
    "batch": Step(lambda g: g.batchable.batch(g.n, drop_remainder=g.n > 3)),
    "parallel batch": Step(lambda g: g.batchable.batch(g.n, num_parallel_calls=2)),
    "padded_batch": Step(lambda g: g.numbers.map(as_written(lambda x: tf.range(x % 4))).padded_batch(g.n)),
    "sparse_batch": Step(lambda g: g.numbers.batch(2).sparse_batch(g.n, [None])),
    "map_and_batch": Step(lambda g: g.a.apply(experimental.map_and_batch(as_written(number), g.n))),
    "rebatch": Step(lambda g: g.numbers.batch(4).rebatch(g.n)),
    "unbatch": Step(lambda g: g.batchable.batch(g.n).unbatch()),
    "window": Step(lambda g: g.numbers.window(g.n, 2, 1 + g.n % 2)),
    "scan": Step(lambda g: g.numbers.scan(np.int64(g.n), as_written(lambda total, x: (total + x, total)))),
    "enumerate": Step(lambda g: g.a.enumerate(g.n)),
    "group_by_window": Step(
        lambda g: g.numbers.group_by_window(as_written(lambda x: x % 2), as_written(lambda _, w: w.batch(9)), g.n)
    ),
    "group_by_reducer": Step(_reduced),
    "flat_map": Step(lambda g: g.a.flat_map(_spread(g))),
    "interleave": Step(lambda g: g.a.interleave(_spread(g), block_length=g.n)),
    "parallel interleave": Step(lambda g: g.a.interleave(_spread(g), g.n, num_parallel_calls=1)),
    "legacy interleave": Step(lambda g: g.a.apply(experimental.parallel_interleave(_spread(g), g.n))),
    "captured dataset": Step(_inner, Trait.REOPENS | Trait.CAPTURES, 2),
    "zip": Step(lambda g: D.zip((g.a, g.b)), inputs=2),
    "zip a dict": Step(lambda g: D.zip({"z": g.a, "a": g.b}), inputs=2),
    "concatenate": Step(lambda g: D.concatenate(*g.alike), inputs=2),
    "choose": Step(lambda g: D.choose_from_datasets(g.alike, D.range(2).repeat(2 * g.n), g.n % 2 == 0), Trait.MIXES, 2),
    "sample": Step(lambda g: D.sample_from_datasets(g.alike, seed=g.n), Trait.RANDOM | Trait.MIXES, 2),
}
