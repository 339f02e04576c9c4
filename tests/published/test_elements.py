"""What `beam.WriteClients` does with each element, which needs no Beam."""

import collections
import pickle

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

from dataset_serialization import arrays
from dataset_serialization._store.datasets import decoding, loading
from dataset_serialization._store.published.elements import ElementCoder
from dataset_serialization._structure import codec
from tests.support import values

Pair = collections.namedtuple("Pair", "y x")
INT, FLOAT, TEXT = (tf.TensorSpec([], dtype) for dtype in (tf.int32, tf.float32, tf.string))
RAGGED, SPARSE = tf.RaggedTensorSpec([None, None], tf.int64, 1), tf.SparseTensorSpec([3], tf.int64)


def through(spec, *elements):
    coder = pickle.loads(pickle.dumps(ElementCoder(codec.encode(spec))))
    return loading.as_written(decoding.decode(coder.client(map(coder.pack, elements)).joined()), allow=None)


class ElementsTest(parameterized.TestCase):
    @parameterized.parameters(
        ({"b": INT, "a": (FLOAT, TEXT)}, [{"a": [0.5, "é"], "b": np.int32(1)}], [{"a": (0.5, "é".encode()), "b": 1}]),
        (Pair(INT, INT), [{"x": 1, "y": 2}, (3, 4), Pair(5, 6)], [Pair(2, 1), Pair(3, 4), Pair(5, 6)]),
        (collections.OrderedDict(b=INT, a=INT), [{"a": 1, "b": 2}], [collections.OrderedDict(b=2, a=1)]),
        (tf.TensorSpec([None], tf.string), [[b"a\0", b""], [], np.array(["c"])], [[b"a\0", b""], [], [b"c"]]),
        (tf.TensorSpec(None, tf.int64), [np.array([[1, 2]], ">i8").T, 2**63 - 1], [[[1], [2]], 2**63 - 1]),
        (RAGGED, [arrays.Ragged([1, 2], [0, 2, 2])], [[[1, 2], []]]),
        (SPARSE, [arrays.Sparse([[1]], [7], [3])], [[0, 7, 0]]),
        (tf.TensorSpec([2], tf.bool), [[True, False]], [[True, False]]),
    )
    def test_elements_arrive(self, spec, elements, expected):
        dataset = through(spec, *elements)
        self.assertEqual((dataset.element_spec, values(dataset)), (spec, expected))

    @parameterized.parameters(
        (FLOAT, np.float64(0.1), "float64"),
        (FLOAT, 1e300, "float32"),
        (FLOAT, "1", "float32"),
        (FLOAT, None, "float32"),
        (INT, 1.5, "int32"),
        (INT, 2**31, "int32"),
        (tf.TensorSpec([], tf.uint8), -1, "uint8"),
        (tf.TensorSpec([], tf.bool), 2, "bool"),
        (TEXT, 7, "string"),
        (INT, np.zeros(2, np.int32), "shape"),
        (tf.TensorSpec([1], tf.int64), np.ma.array([1], mask=[True]), "mask"),
        (tf.TensorSpec([1, 1], tf.float32), [np.array([0.1])], "float64"),
        ({"a": INT}, {"a": 1, "b": 2}, "fields"),
        ({"a": INT, "b": INT}, (1, 2), "fields"),
        ({"a": (INT, INT)}, {"a": (1,)}, r"2 fields at element\['a'\]"),
        (RAGGED, [[1]], "Ragged"),
        (RAGGED, arrays.Ragged([1], [0, 2]), "do not fit"),
        (tf.RaggedTensorSpec([2, None], tf.int64), arrays.Ragged([1], [0, 1]), "shape"),
        (SPARSE, arrays.Sparse([[3]], [7], [3]), "shape"),
        (tf.data.DatasetSpec(INT), 1, "one element"),
    )
    def test_misfit_is_refused(self, spec, element, pattern):
        self.assertRaisesRegex((TypeError, ValueError), pattern, through, spec, element)


if __name__ == "__main__":
    absltest.main()
