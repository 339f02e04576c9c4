"""The registry of types that describe themselves as a message."""

import tensorflow as tf
from absl.testing import absltest, parameterized
from google.protobuf import wrappers_pb2

import dataset_serialization as ds
from dataset_serialization import type_specs
from tests import support
from tests.support import D


class Length(tf.__internal__.CompositeTensor):
    def __init__(self, amount, unit):
        self.amount, self.unit = amount, unit

    @property
    def _type_spec(self):
        return LengthSpec(self.unit)


@type_specs.register_serializable
class LengthSpec(tf.TypeSpec, type_specs.Serializable):
    value_type = Length
    _component_specs = support.INT

    def __init__(self, unit):
        self.unit = unit

    def _serialize(self):
        return (self.unit,)

    def _to_components(self, value):
        return value.amount

    def _from_components(self, components):
        return Length(components, self.unit)

    def _to_legacy_output_types(self):
        return self

    _to_legacy_output_shapes = _to_legacy_output_classes = _to_legacy_output_types

    @classmethod
    def experimental_type_proto(cls):
        return wrappers_pb2.StringValue

    @classmethod
    def experimental_from_proto(cls, proto):
        return cls(proto.value)

    def experimental_as_proto(self):
        return wrappers_pb2.StringValue(value=self.unit)


def serializable(name, declared, returned):
    methods = {
        "experimental_type_proto": classmethod(lambda cls: declared),
        "experimental_from_proto": classmethod(lambda cls, proto: cls()),
        "experimental_as_proto": lambda self: returned(),
    }
    return type(name, (type_specs.Serializable,), methods)


class TypeSpecsTest(support.TestCase):
    @parameterized.parameters(
        {"value": value}
        for value in (
            LengthSpec("m"),
            tf.TensorSpec([None, 2], tf.string),
            tf.RaggedTensorSpec([2, None]),
            tf.SparseTensorSpec([3]),
            tf.data.DatasetSpec({"a": support.INT}),
            tf.TensorShape([None, 3]),
            tf.bfloat16,
        )
    )
    def test_round_trip(self, value):
        message = type_specs.serialize(value)
        self.assertTrue(message.representation.Is(value.experimental_type_proto().DESCRIPTOR))
        restored = type_specs.deserialize(type(message).FromString(message.SerializeToString()))
        self.assertEqual(repr(restored), repr(value))

    def test_registered_spec_travels_in_a_blob(self):
        restored = support.round_trip(D.range(2).map(lambda x: Length(x, "km")))
        self.assertEqual([(int(length.amount), length.unit) for length in restored], [(0, "km"), (1, "km")])

    def test_receiver_without_the_spec_is_told_what_to_import(self):
        blob = ds.serialize_dataset(D.range(2).map(lambda x: Length(x, "km")))
        with (
            absltest.mock.patch.dict(type_specs._registered, clear=True),
            self.assertRaisesRegex(ds.SerializationError, "LengthSpec.*Import"),
        ):
            ds.deserialize_dataset(blob)

    def test_second_class_for_one_message(self):
        with self.assertRaisesRegex(ValueError, "Second.*StringValue.*LengthSpec"):
            type_specs.register_serializable(serializable("Second", wrappers_pb2.StringValue, None))

    def test_value_that_is_not_serializable(self):
        self.assertRaisesRegex(ValueError, "complex", type_specs.serialize, 1j)

    def test_value_that_returns_the_wrong_message(self):
        liar = serializable("Liar", wrappers_pb2.BoolValue, wrappers_pb2.Int32Value)
        self.assertRaisesRegex(ValueError, "Liar.*Int32Value.*BoolValue", type_specs.serialize, liar())

    def test_unknown_message(self):
        message = type_specs.serialize(serializable("Stranger", wrappers_pb2.BoolValue, wrappers_pb2.BoolValue)())
        self.assertRaisesRegex(ValueError, "BoolValue", type_specs.deserialize, message)


if __name__ == "__main__":
    absltest.main()
