"""Every kind of leaf and container, made from a number; and a number made from any element."""

import collections

import numpy as np
import tensorflow as tf

from tests.support import D

Pair = collections.namedtuple("Pair", "first second")
as_written = tf.autograph.experimental.do_not_convert  # AutoGraph would take most of the time.
_PRIME = 1009


def _cast(dtype):
    return lambda n: tf.cast(tf.stack([n, n % 3]), dtype)


def _array(n):
    return tf.TensorArray(tf.int64, size=2, element_shape=[]).unstack(tf.stack([n, -n]))


def image(n):
    return tf.reshape(tf.cast((n + tf.range(48, dtype=tf.int64)) * 5 % 256, tf.uint8), [4, 4, 3])


def sentence(n):
    return tf.strings.reduce_join(tf.gather(WORDS, (n + tf.range(1 + n % 4)) % len(WORDS)), separator=" ")


def _example(n):
    return {
        "label": tf.cast(n % 3, tf.int32),
        "weight": tf.cast(n, tf.float16),
        "is_odd": n % 2 == 1,
        "id": tf.as_string(n),
    }


WORDS = ["the", "Cat", "sat", "on", "naïve", "mats"]
_DTYPES = (tf.bool, tf.uint8, tf.int8, tf.int16, tf.int32, tf.uint64, tf.float16, tf.bfloat16, tf.float32, tf.float64)
KINDS = {
    **{dtype.name: _cast(dtype) for dtype in _DTYPES},
    "complex": lambda n: tf.complex(tf.cast(n, tf.float32), -0.0),
    "not finite": lambda n: tf.cast(n % 3 - 1, tf.float32) / 0.0,
    "string": lambda n: tf.strings.substr(
        tf.strings.join([b"\0\xff", tf.as_string(n * 37)]), 0, tf.cast(n % 5, "int32")
    ),
    "strings": lambda n: tf.as_string(tf.range(n % 4)),
    "empty": lambda n: tf.zeros([0, 2]),
    "varying": lambda n: tf.fill([n % 3, 2], n),
    "varying rank": lambda n: tf.fill(tf.ones([n % 3], tf.int32), n),
    "ragged": lambda n: tf.ragged.range(tf.range(n % 4)),
    "sparse": lambda n: tf.sparse.from_dense(tf.stack([n % 2, n % 3, n])),
    "optional": tf.experimental.Optional.from_value,
    "tensor array": _array,
    "dataset": lambda n: D.range(n % 3),
    "dict": lambda n: {"z": n, "a": {"b": tf.as_string(n)}},
    "ordered dict": lambda n: collections.OrderedDict(z=n, a=-n),
    "image and label": lambda n: (image(n), tf.cast(n % 3, tf.int32)),
    "features and label": lambda n: ({"x": tf.cast([n, 1], tf.float64) / 3, "text": sentence(n)}, tf.cast(n, tf.int32)),
    "example": _example,
    "two int32": lambda n: (tf.cast(n, tf.int32), tf.range(tf.cast(n % 3, tf.int32))),
    "namedtuple": lambda n: Pair(n, (None, tf.cast(n, tf.float32))),
}


def number(*element):
    """Returns a small int64 that depends on each leaf."""
    total = tf.constant(0, tf.int64)
    for leaf in tf.nest.flatten(element):
        if leaf is not None:
            total = (3 * total + _number_of_leaf(leaf)) % _PRIME
    return total


def _number_of_leaf(leaf):
    if isinstance(leaf, D):
        return leaf.reduce(np.int64(0), as_written(number))
    if isinstance(leaf, tf.experimental.Optional):
        return number(leaf.get_value())
    if isinstance(leaf, tf.TensorArray):
        return number(leaf.stack())
    if not isinstance(leaf, tf.Tensor):
        return number(tf.nest.flatten(leaf, expand_composites=True))
    if leaf.dtype == tf.string:
        return tf.reduce_sum(tf.strings.to_hash_bucket_fast(leaf, _PRIME))
    if leaf.dtype.is_floating or leaf.dtype.is_complex:
        leaf = tf.cast(tf.math.real(leaf), tf.float32)
        leaf = tf.where(tf.math.is_finite(leaf), leaf, 1.0)
    return tf.reduce_sum(tf.cast(leaf, tf.int64))
