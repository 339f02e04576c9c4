"""Moving elements into other containers."""

import collections

import tensorflow as tf
from absl.testing import absltest, parameterized

import dataset_serialization as ds
from dataset_serialization._federated import sequences
from tests import support
from tests.pipelines import Pixel, Point
from tests.support import INT, D, values

Fields = collections.OrderedDict


def points():
    return D.range(1, 3).map(lambda n: Point(y=n * 100, x=n))


def stage_count(dataset):
    return len(ds.inspect_dataset(ds.serialize_dataset(dataset)).stages)


class CoercionTest(support.TestCase):
    @parameterized.parameters(
        {"spec": {"x": INT, "y": INT}, "first": {"x": 1, "y": 100}, "added": 1},
        {"spec": Fields(y=INT, x=INT), "first": Fields(y=100, x=1), "added": 1},
        {"spec": (INT, INT), "first": (100, 1), "added": 0},
        {"spec": [INT, INT], "first": (100, 1), "added": 0},
        {"spec": Point(INT, tf.TensorSpec(None, tf.int64)), "first": Point(100, 1), "added": 0},
    )
    def test_fields_match_by_name_with_a_map_only_where_leaves_move(self, spec, first, added):
        blob = ds.serialize_dataset(points())
        for coerced in (ds.coerce_dataset_elements(points(), spec), ds.deserialize_dataset(blob, element_spec=spec)):
            self.assertEqual(repr(values(coerced)[0]), repr(first))
            self.assertEqual(repr(values(support.round_trip(coerced))[0]), repr(first))
            self.assertEqual(stage_count(coerced), stage_count(points()) + added)
            self.assertEqual(int(coerced.cardinality()), 2)

    def test_ordered_dict_matches_a_tuple_in_its_own_order(self):
        dataset = D.from_tensors(Fields(y=100, x=1))
        spec = tf.TensorSpec([], tf.int32)
        self.assertEqual(values(ds.coerce_dataset_elements(dataset, (spec, spec))), [(100, 1)])

    def test_into_an_attrs_class(self):
        dataset = D.range(1, 2).map(lambda n: {"alpha": n, "shade": -n})
        self.assertEqual(values(ds.coerce_dataset_elements(dataset, Pixel(INT, INT))), [Pixel(shade=-1, alpha=1)])

    def test_nested_dataset_and_optional(self):
        dataset = D.range(1).map(lambda n: (points(), tf.experimental.Optional.from_value(Point(n + 100, n))))
        fields = {"x": INT, "y": INT}
        [(inner, optional)] = ds.coerce_dataset_elements(
            dataset, (tf.data.DatasetSpec(fields), tf.OptionalSpec(fields))
        )
        self.assertEqual(values(inner), [{"x": 1, "y": 100}, {"x": 2, "y": 200}])
        self.assertEqual(values([optional.get_value()]), [{"x": 0, "y": 100}])

    def test_federated_type(self):
        _, sequence_type = ds.federated.deserialize_sequence_value(ds.federated.serialize_sequence_value(points()))
        self.assertIsInstance(sequence_type, sequences.type_system().types.SequenceType)
        for spec in (sequence_type, sequence_type.element):
            self.assertEqual(repr(values(ds.coerce_dataset_elements(points(), spec))[0]), repr(Fields(y=100, x=1)))

    @parameterized.parameters(
        {"spec": {"x": INT, "z": INT}, "named": "'z'"},
        {"spec": {"x": INT}, "named": "'y'"},
        {"spec": Point(INT, tf.TensorSpec([], tf.int32)), "named": r"\['x'\]"},
        {"spec": Point(tf.TensorSpec([2], tf.int64), INT), "named": r"\['y'\]"},
        {"spec": (INT, (INT,)), "named": r"\['x'\]"},
        {"spec": (INT,), "named": "2 fields"},
    )
    def test_misfit_names_the_field(self, spec, named):
        with self.assertRaisesRegex(ValueError, named):
            ds.coerce_dataset_elements(points(), spec)


if __name__ == "__main__":
    absltest.main()
