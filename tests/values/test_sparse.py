import collections

import hypothesis
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from hypothesis import strategies
from hypothesis.extra import numpy as numpy_strategies

from dataset_serialization import sparse
from tests.support import seeded

Point = collections.namedtuple("Point", ["y", "x"])
SERIALIZERS = (sparse.serialize_sparse_tensors, sparse.serialize_many_sparse_tensors)


def matrix():
    return tf.SparseTensor([[0, 1], [2, 3]], [1.5, 2.5], [3, 4])


def nest(dense, sparse_leaf):
    return collections.OrderedDict(z=Point(sparse_leaf, dense), a=(dense, (), {"b": sparse_leaf}))


CLASSES = nest(tf.Tensor, tf.SparseTensor)


def parts(value):
    return [part.numpy().tolist() for part in (value.indices, value.values, value.dense_shape)]


class NestTest(parameterized.TestCase):
    def assert_same(self, found, expected):
        self.assertEqual(repr(found), repr(expected))  # Also the containers' classes and order.

    def test_get_classes(self):
        self.assert_same(sparse.get_classes(nest(tf.constant(1), matrix())), CLASSES)
        self.assertIs(sparse.get_classes(matrix()), tf.SparseTensor)
        self.assertEqual(sparse.get_classes(()), ())

    def test_a_list_is_a_leaf(self):
        leaves = [matrix()]
        self.assertIs(sparse.get_classes(leaves), tf.Tensor)
        self.assertFalse(sparse.any_sparse([tf.SparseTensor]))
        self.assertIs(sparse.serialize_sparse_tensors(leaves), leaves)

    def test_any_sparse(self):
        self.assertIs(sparse.any_sparse(CLASSES), True)
        for classes in ((), None, tf.Tensor, nest(tf.Tensor, tf.RaggedTensor)):
            self.assertIs(sparse.any_sparse(classes), False)

    def test_dense_shapes_and_types(self):
        shapes = sparse.as_dense_shapes(nest([2, 2], tf.TensorShape([3, 4])), CLASSES)
        self.assert_same(shapes, nest([2, 2], tf.TensorShape(None)))
        self.assert_same(sparse.as_dense_types(nest(tf.int32, tf.float32), CLASSES), nest(tf.int32, tf.variant))

    def test_dicts_match_by_key(self):
        types = collections.OrderedDict(b=tf.int32, a=tf.int64)
        found = sparse.as_dense_types(types, {"a": tf.Tensor, "b": tf.SparseTensor})
        self.assert_same(found, collections.OrderedDict(b=tf.variant, a=tf.int64))

    @parameterized.parameters(
        ({"a": (1, 2)}, {"a": (1,)}, r"types\['a'\] is a tuple of length 2, but classes\['a'\] is a tuple of length 1"),
        ((1, {"a": 1}), (1, {"b": 1}), r"types\[1\] is a dict with the fields \['a'\]"),
        (Point(1, (1,)), Point(1, 1), r"classes\.x is a leaf"),
        ((1,), ((1,),), r"types\[0\] is a leaf"),
        ({"y": 1, "x": 1}, (1, 1), r"classes is a tuple"),
    )
    def test_mismatch_names_the_place(self, types, classes, message):
        with self.assertRaisesRegex(ValueError, message):
            sparse.as_dense_types(types, classes)

    def test_every_argument_must_match(self):
        with self.assertRaisesRegex(ValueError, r"shapes\[0\] is a tuple"):
            sparse.deserialize_sparse_tensors((1,), (tf.int32,), ((2, 3),), (tf.Tensor,))
        with self.assertRaisesRegex(ValueError, "classes is a leaf"):
            sparse.as_dense_shapes(([1],), tf.Tensor)


class SerializationTest(parameterized.TestCase):
    @parameterized.parameters(zip(SERIALIZERS, ([3], [3, 3]), strict=True))
    def test_nest(self, serialize, shape):
        dense = tf.constant(7)
        serialized = serialize(nest(dense, matrix()))
        self.assertEqual((serialized["z"].y.dtype, serialized["z"].y.shape), (tf.variant, shape))
        found = sparse.deserialize_sparse_tensors(serialized, nest(tf.int32, tf.float32), nest([], [3, 4]), CLASSES)
        self.assertEqual(list(found), ["z", "a"])
        self.assertIs(found["z"].x, dense)
        self.assertEqual(parts(found["a"][2]["b"]), parts(matrix()))

    @seeded(60)
    @hypothesis.given(
        numpy_strategies.arrays(bool, numpy_strategies.array_shapes(min_dims=2, max_dims=3, min_side=0, max_side=3)),
        strategies.sampled_from([tf.bool, tf.int8, tf.int64, tf.bfloat16, tf.float64, tf.complex64, tf.string]),
        strategies.sampled_from(SERIALIZERS),
    )
    def test_any_sparse_tensor(self, mask, dtype, serialize):
        numbers = tf.range(int(mask.sum()))
        values = tf.as_string(numbers) if dtype == tf.string else tf.cast(numbers, dtype)
        value = tf.SparseTensor(np.argwhere(mask), values, mask.shape)
        found = sparse.deserialize_sparse_tensors(serialize(value), dtype, value.shape, tf.SparseTensor)
        self.assertEqual(parts(found), parts(value))

    @parameterized.product(serialize=SERIALIZERS, rows=(0, 3))
    def test_static_rank_in_a_function(self, serialize, rows):
        @tf.function(input_signature=[tf.SparseTensorSpec(None, tf.float32)], autograph=False)
        def round_trip(value):
            found = sparse.deserialize_sparse_tensors(serialize(value), tf.float32, [None, 4], tf.SparseTensor)
            self.assertEqual((found.shape.rank, found.indices.shape.as_list()), (2, [None, 2]))
            return found

        value = tf.sparse.from_dense(tf.ones([rows, 4]))
        self.assertEqual(parts(round_trip(value)), parts(value))

    def test_batching_between_the_two(self):
        batches = (
            tf.data.Dataset.from_tensors(matrix())
            .repeat(2)
            .map(sparse.serialize_sparse_tensors)
            .batch(2)
            .map(lambda rows: sparse.deserialize_sparse_tensors(rows, tf.float32, [None, 3, 4], tf.SparseTensor))
        )
        np.testing.assert_array_equal(tf.sparse.to_dense(next(iter(batches))), [tf.sparse.to_dense(matrix())] * 2)

    def test_rows_of_unsorted_indices(self):
        rows = sparse.serialize_many_sparse_tensors(tf.SparseTensor([[2, 3], [0, 1]], [2.5, 1.5], [3, 4]))
        found = sparse.deserialize_sparse_tensors(rows, tf.float32, None, tf.SparseTensor)
        self.assertEqual(parts(found), parts(matrix()))

    def test_a_vector_has_no_rows(self):
        with self.assertRaisesRegex(ValueError, r"tensors\['a'\].*two dimensions"):
            sparse.serialize_many_sparse_tensors({"a": tf.SparseTensor([[0]], [1], [2])})

    def test_wrong_rank(self):
        with self.assertRaises(tf.errors.InvalidArgumentError):
            sparse.deserialize_sparse_tensors(SERIALIZERS[0](matrix()), tf.float32, [None], tf.SparseTensor)


if __name__ == "__main__":
    absltest.main()
