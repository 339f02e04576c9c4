"""What the tests of `seed`, `shard` and `skip` share."""

import itertools

import numpy as np
import tensorflow as tf
from tensorflow.python.data.experimental.ops.distribute import compute_batch_size

import dataset_serialization as ds
from tests import support

D = tf.data.Dataset
AUTOTUNE = tf.data.AUTOTUNE
MOST = 60


def draw(seed=None):
    return tf.random.uniform([], 0, 2**40, tf.int64, seed=seed)


def draw_in_a_case(number):
    """TensorFlow takes this function for a stateless one, and so runs a plain `map` of it in parallel."""
    return tf.switch_case(tf.cast(number % 2, tf.int32), [lambda: draw(5), lambda: draw(6)])


def noisy(number):
    """Keeps the number in the last three digits."""
    return draw() * 1000 + number


def load(dataset, **options):
    return ds.deserialize_dataset(dataset if isinstance(dataset, bytes) else support.write(dataset), **options)


def one_pass(dataset, most=MOST):
    return support.values(itertools.islice(dataset, most))


def passes(dataset, count=2, most=MOST):
    return [one_pass(dataset, most) for _ in range(count)]


def passes_of_blob(blob, **options):
    tf.random.set_seed(123)
    try:
        return passes(load(blob, **options))
    finally:
        tf.random.set_seed(None)


def flat(values):
    if isinstance(values, (list, tuple)):
        return [leaf for value in values for leaf in flat(value)]
    return [values]


def batch_size(dataset):
    """`compute_batch_size` fails on scalars."""
    try:
        return int(compute_batch_size(dataset))
    except IndexError:
        return None


def images(count=6):
    return D.from_tensor_slices(np.arange(count * 48, dtype=np.float32).reshape(count, 4, 4, 3))
