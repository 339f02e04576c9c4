import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import dataset_serialization
from dataset_serialization.composite import composite_tensor_from_variant, composite_tensor_to_variants


class Pair(tf.experimental.ExtensionType):
    left: tf.Tensor
    right: tf.Tensor
    unit: str = "m"


class Twin(tf.experimental.ExtensionType):
    left: tf.Tensor
    right: tf.Tensor
    unit: str = "m"


class Outer(tf.experimental.ExtensionType):
    pair: Pair
    rows: tf.RaggedTensor


def ragged():
    return tf.ragged.constant([[1.0, 2.0], [], [3.0]])


def sparse():
    return tf.SparseTensor([[0, 1], [2, 3]], [1.5, 2.5], [3, 4])


VALUES = (
    ("ragged", ragged),
    ("ragged_twice", lambda: tf.ragged.constant([[[b"a"], []], []], row_splits_dtype=tf.int32)),
    ("uniform_rows", lambda: tf.RaggedTensor.from_uniform_row_length(ragged(), 3)),
    ("sparse", sparse),
    ("slices", lambda: tf.IndexedSlices(tf.ones([2, 2]), tf.constant([0, 3]), tf.constant([5, 2]))),
    ("slices_without_shape", lambda: tf.IndexedSlices(tf.ones([2, 2]), tf.constant([0, 3]))),
    ("optional", lambda: tf.experimental.Optional.from_value({"a": ragged()})),
    ("empty_optional", lambda: tf.experimental.Optional.empty(tf.TensorSpec([], tf.int32))),
    ("extension", lambda: Pair([1.0], 2)),
    ("nested", lambda: Outer(Pair([1.0], 2), ragged())),
    ("structured", lambda: tf.experimental.StructuredTensor.from_pyval([{"a": [1]}, {"a": [2, 3]}])),
)


def contents(value):
    if isinstance(value, tf.experimental.Optional):
        return contents(value.get_value()) if value.has_value() else None
    return [tensor.numpy().tolist() for tensor in tf.nest.flatten(value, expand_composites=True)]


def round_trip(value):
    return composite_tensor_from_variant(composite_tensor_to_variants(value), tf.type_spec_from_value(value))


class RoundTripTest(parameterized.TestCase):
    def assert_same(self, found, expected):
        self.assertIs(type(found), type(expected))
        self.assertEqual(tf.type_spec_from_value(found), tf.type_spec_from_value(expected))
        self.assertEqual(contents(found), contents(expected))

    @parameterized.named_parameters(*VALUES)
    def test_eagerly(self, make):
        encoded = composite_tensor_to_variants(make())
        self.assertEqual((encoded.dtype, encoded.shape), (tf.variant, []))
        self.assert_same(round_trip(make()), make())

    @parameterized.named_parameters(*VALUES)
    def test_in_a_function(self, make):
        self.assert_same(tf.function(round_trip, autograph=False)(make()), make())

    @parameterized.named_parameters(*VALUES)
    def test_in_a_dataset_that_travels(self, make):
        spec = tf.type_spec_from_value(make())
        encoded = tf.data.Dataset.range(2).map(lambda _: composite_tensor_to_variants(make()))
        decoded = encoded.map(lambda variant: composite_tensor_from_variant(variant, spec))
        first, second = (
            list(dataset_serialization.deserialize_dataset(dataset_serialization.serialize_dataset(dataset)))
            for dataset in (encoded, decoded)
        )
        self.assertEqual(
            [contents(composite_tensor_from_variant(item, spec)) for item in first], [contents(make())] * 2
        )
        self.assertEqual([contents(item) for item in second], [contents(make())] * 2)

    def test_a_dataset_is_a_composite(self):
        self.assertEqual(list(round_trip(tf.data.Dataset.range(3)).as_numpy_iterator()), [0, 1, 2])

    def test_specs_may_be_less_exact(self):
        value = Pair([1.0], 2)
        loose = Pair.Spec(left=tf.TensorSpec(None), right=tf.TensorSpec(None, tf.int32), unit="m")
        for written, read in ((None, loose), (loose, tf.type_spec_from_value(value))):
            found = composite_tensor_from_variant(composite_tensor_to_variants(value, written), read)
            self.assertEqual(contents(found), [[1.0], 2])

    def test_ops_take_the_name(self):
        with tf.Graph().as_default() as graph:
            encoded = composite_tensor_to_variants(ragged(), name="pack")
            composite_tensor_from_variant(encoded, tf.RaggedTensorSpec([3, None], tf.float32), name="unpack")
        self.assertContainsSubset({"pack", "unpack"}, {op.name for op in graph.get_operations()})


def through_ragged(x):
    return round_trip(tf.RaggedTensor.from_row_splits(x * x, [0, 1, 3])).values * x


def through_sparse(x):
    return tf.sparse.to_dense(round_trip(tf.SparseTensor([[0], [2], [3]], tf.sin(x), [4])))


def through_both_fields(x):
    pair = round_trip(Pair(x * x, tf.exp(x)))
    return pair.left * pair.right


def through_one_field(x):
    return round_trip(Pair(x * x, tf.exp(x))).left


def through_nested(x):
    rows = tf.RaggedTensor.from_row_splits(tf.cos(x), [0, 3])
    return tf.gather(round_trip(Outer(Pair(x, b"text"), rows)).rows.values, [2, 0])


class GradientTest(parameterized.TestCase):
    @parameterized.product(
        function=(through_ragged, through_sparse, through_both_fields, through_one_field, through_nested),
        mode=("eager", "tape_around_function", "tape_in_function", "symbolic"),
    )
    def test_matches_central_differences(self, function, mode):
        def loss(x):
            return tf.reduce_sum(function(x) ** 2)

        def taped(x, loss=loss):
            with tf.GradientTape() as tape:
                tape.watch(x)
                result = loss(x)
            return tape.gradient(result, x)

        gradient = {
            "eager": taped,
            "tape_around_function": lambda x: taped(x, tf.function(loss, autograph=False)),
            "tape_in_function": tf.function(taped, autograph=False),
            "symbolic": tf.function(lambda x: tf.gradients(loss(x), x)[0], autograph=False),
        }[mode]
        x = tf.constant([0.5, -1.0, 1.5], tf.float64)
        numerical = [(loss(x + step) - loss(x - step)) / 2e-6 for step in np.eye(3) * 1e-6]
        np.testing.assert_allclose(tf.convert_to_tensor(gradient(x)), numerical, rtol=1e-6, atol=1e-8)


class ErrorTest(parameterized.TestCase):
    def test_value_is_not_composite(self):
        for value in (tf.constant(1), [ragged()], None, tf.Variable(1.0)):
            with self.assertRaisesRegex(TypeError, "CompositeTensor"):
                composite_tensor_to_variants(value)

    def test_spec_does_not_fit_the_value(self):
        for spec in (tf.SparseTensorSpec(), tf.RaggedTensorSpec([None, None], tf.int32), tf.TensorSpec(None)):
            with self.assertRaisesRegex(ValueError, "not compatible"):
                composite_tensor_to_variants(ragged(), spec)

    def test_spec_is_not_a_composite_spec(self):
        encoded = composite_tensor_to_variants(ragged())
        with self.assertRaisesRegex(TypeError, "tf.TypeSpec"):
            composite_tensor_to_variants(ragged(), tf.float32)
        with self.assertRaisesRegex(TypeError, "tf.TypeSpec"):
            composite_tensor_from_variant(encoded, None)
        with self.assertRaisesRegex(ValueError, "composite"):
            composite_tensor_from_variant(encoded, tf.TensorSpec([]))

    def test_encoding_is_not_a_variant_tensor(self):
        for encoded in (b"bytes", ragged(), tf.constant(1)):
            with self.assertRaisesRegex(TypeError, "`encoded`"):
                composite_tensor_from_variant(encoded, tf.SparseTensorSpec())

    def test_encoding_is_not_a_scalar(self):
        with self.assertRaisesRegex(ValueError, "scalar"):
            composite_tensor_from_variant(tf.stack([composite_tensor_to_variants(sparse())]), tf.SparseTensorSpec())

    @parameterized.named_parameters(
        ("kind", ragged, lambda: tf.SparseTensorSpec()),
        ("dtype", ragged, lambda: tf.RaggedTensorSpec([None, None], tf.int32)),
        ("ragged_rank", ragged, lambda: tf.RaggedTensorSpec([None, None, None], tf.float32)),
        ("row_count", ragged, lambda: tf.RaggedTensorSpec([4, None], tf.float32)),
        ("row_length", ragged, lambda: tf.RaggedTensorSpec([3, 2], tf.float32, 1)),
        ("sparse_rank", sparse, lambda: tf.SparseTensorSpec([None])),
        ("sparse_size", sparse, lambda: tf.SparseTensorSpec([3, 5])),
        ("class", lambda: Pair(1, 2), lambda: tf.type_spec_from_value(Twin(1, 2))),
        ("static_field", lambda: Pair(1, 2), lambda: tf.type_spec_from_value(Pair(1, 2, "km"))),
        ("field_shape", lambda: Pair(1, 2), lambda: tf.type_spec_from_value(Pair([1], 2))),
        ("optional", lambda: tf.experimental.Optional.from_value(1), lambda: tf.OptionalSpec(tf.TensorSpec([]))),
    )
    def test_encoding_of_another_spec(self, make, make_spec):
        def decode(encoded):
            return composite_tensor_from_variant(encoded, make_spec())

        for function in (decode, tf.function(decode, autograph=False)):
            with self.assertRaises(tf.errors.InvalidArgumentError):
                function(composite_tensor_to_variants(make()))

    def test_variant_of_another_kind(self):
        with self.assertRaises(tf.errors.InvalidArgumentError):
            composite_tensor_from_variant(tf.raw_ops.OptionalNone(), tf.SparseTensorSpec())


if __name__ == "__main__":
    absltest.main()
