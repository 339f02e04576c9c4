"""A table's handle hides its kind, and the writer has to find it."""

import gc
from unittest import mock

import tensorflow as tf
from absl.testing import absltest, parameterized

import dataset_serialization as ds
from dataset_serialization._graph.write.capture import resources
from tests import support
from tests.pipelines import static_table
from tests.support import D


class TablesTest(support.TestCase):
    @parameterized.parameters(
        (["a"], [1.5], tf.float32),
        (["a"], [1.5], tf.float64),
        (["a"], [True], tf.bool),
        (["a"], [3], tf.int32),
        ([1], ["b"], tf.string),
        ([1], [1.5], tf.float32),
    )
    def test_types(self, keys, values, dtype):
        keys, values = tf.constant(keys, tf.string if keys == ["a"] else tf.int64), tf.constant(values, dtype)
        fixed = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), tf.zeros([], dtype))
        mutable = tf.lookup.experimental.MutableHashTable(keys.dtype, dtype, tf.zeros([], dtype))
        mutable.insert(keys, values)
        dataset = D.from_tensors(keys).map(lambda key: (fixed.lookup(key), mutable.lookup(key)))
        self.assertEqual(support.exact_pass(support.round_trip(dataset)), [support.exact((values, values))])

    def test_is_probed_once(self):
        """TensorFlow leaks memory for each op that fails."""
        dataset = D.from_tensors(1).map(static_table([1], [2]).lookup)
        first = ds.serialize_dataset(dataset)
        with mock.patch.object(tf.errors.OpError, "__init__", side_effect=AssertionError("An op failed.")):
            self.assertEqual(ds.serialize_dataset(dataset), first)

    def test_kind_is_forgotten_with_the_handle(self):
        table = static_table([1], [2])
        handle = tf.identity(table.resource_handle)
        self.assertEqual(resources.Table.behind(handle).key_dtype, tf.int32)
        key = id(handle)
        del handle
        gc.collect()
        self.assertNotIn(key, resources._KINDS)

    def test_later_entries_travel(self):
        table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, -1)
        dataset = D.range(2).map(table.lookup)
        self.assertEqual(support.values(support.round_trip(dataset)), [-1, -1])
        table.insert(tf.constant([1], tf.int64), tf.constant([7], tf.int64))
        self.assertEqual(support.values(support.round_trip(dataset)), [-1, 7])


if __name__ == "__main__":
    absltest.main()
