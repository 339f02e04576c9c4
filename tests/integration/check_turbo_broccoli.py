"""The real turbo-broccoli reads our documents, and we read its own.

It runs in an environment of its own, with turbo-broccoli==4.12.2, setuptools<81, networkx, joblib and
safetensors==0.7.0.
"""

import collections
import itertools
import pathlib
import tempfile

import numpy as np
import tensorflow as tf
import turbo_broccoli
from absl.testing import absltest, parameterized

from dataset_serialization import tensor_json

Point = collections.namedtuple("Point", ["y", "x"])
DTYPES = ["bool", "float16", "float32", "float64", "complex64"]
DTYPES += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def tensor(dtype, shape):
    return tf.constant(np.random.default_rng(0).uniform(0, 100, shape).astype(dtype))


def bits(value):
    if isinstance(value, tf.SparseTensor):
        return [bits(part) for part in (value.indices, value.values, value.dense_shape)]
    if isinstance(value, (tf.Tensor, tf.Variable, np.ndarray)):
        array = np.asarray(value)
        return type(value), array.dtype, array.shape, array.tobytes(), getattr(value, "trainable", None)
    return value


class ExchangeTest(parameterized.TestCase):
    def assert_exchanges(self, value):
        for writer, reader in itertools.permutations((tensor_json, turbo_broccoli)):
            with self.subTest(writer=writer.__name__), tempfile.TemporaryDirectory() as folder:
                path = pathlib.Path(folder, "round.1.json")
                writer.save_json(value, path)
                found = reader.load_json(path)
                self.assertEqual(tf.nest.map_structure(bits, found), tf.nest.map_structure(bits, value))

    @parameterized.product(dtype=DTYPES, shape=[(), (0, 3), (2, 3), (1100, 1000)])
    def test_dense(self, dtype, shape):
        self.assert_exchanges(tensor(dtype, shape))

    def test_sparse(self):
        self.assert_exchanges(tf.SparseTensor([[0, 1], [2, 3]], [1.5, 2.5], [3, 4]))

    @parameterized.parameters(True, False)
    def test_variable(self, trainable):
        self.assert_exchanges(tf.Variable([1.0, 2.0], name="w", trainable=trainable))

    def test_nest(self):
        self.assert_exchanges(
            {
                "a": [tf.constant(1), None, b"\xff", np.arange(3)],
                "b": (Point(1, tf.constant(2.0)), {1: "s"}, collections.OrderedDict(z=1), {1, 2}),
                "c": collections.deque([1], 2),
            }
        )


if __name__ == "__main__":
    absltest.main()
