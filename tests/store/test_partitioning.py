"""Splitting a pooled dataset into clients."""

import collections

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

from tests.store.support import StoreTestCase, contents, numbers, values

D = tf.data.Dataset
Pair = collections.namedtuple("Pair", ["z", "a"])


class PartitionTest(StoreTestCase):
    @parameterized.named_parameters(
        ("dense", lambda i: Pair(tf.cast(i, tf.float64) / 3, (i > 2, tf.strings.as_string([i, i])))),
        ("odd_arrays", lambda i: (tf.cast(i, tf.bfloat16), tf.zeros([2, 0]), tf.zeros([0], tf.string), "nul\0")),
        ("changing_shape", lambda i: tf.range(i)),
        ("ragged", lambda i: tf.ragged.range([i, 2])),
        ("sparse", lambda i: tf.sparse.from_dense([i, 0, 1])),
        ("none", lambda i: None),
    )
    def test_each_client_has_its_elements_in_order(self, make):
        pooled = D.range(7).map(lambda i: {"user": i * i % 3, "value": make(i)})
        expected = {str(user): [each for each in values(pooled) if each["user"] == user] for user in (0, 1)}
        for key_fn in (lambda element: element["user"], lambda element: int(element["user"].numpy())):
            store = self.open("w")
            store.add_partitioned(pooled, key_fn)
            self.assertEqual(contents(store), expected)
            self.assertEqual((store.element_spec, store.cardinality("0")), (pooled.element_spec, 3))

    @parameterized.named_parameters(
        ("traced", lambda name, number: name),
        ("python", lambda name, number: name.numpy().decode()),
        ("python_branch", lambda name, number: "é" if number == 2 else "O'Brien"),
    )
    def test_tuples_are_unpacked_as_map_does(self, key_fn):
        store = self.open()
        store.add_partitioned(D.from_tensor_slices((["O'Brien", "é", "O'Brien"], [1, 2, 3])), key_fn)
        self.assertEqual(contents(store), {"O'Brien": [(b"O'Brien", 1), (b"O'Brien", 3)], "é": [("é".encode(), 2)]})

    def test_a_formatted_key_is_not_that_of_a_symbolic_tensor(self):
        store = self.open()
        store.add_partitioned(D.range(4), lambda x: f"client {x % 2}")
        self.assertEqual(contents(store), {"client 0": [0, 2], "client 1": [1, 3]})

    def test_reads_the_pool_once_and_replaces_only_its_clients(self):
        once = iter(range(3000))
        store = self.open(record="never", max_recorded_elements=1)
        store.update({"0": numbers(-1), "other": numbers(-2)})
        store.add_partitioned(D.from_generator(lambda: once, output_signature=store.element_spec), lambda x: x // 1500)
        self.assertEqual(list(store), ["0", "1", "other"])
        np.testing.assert_array_equal(store["1"].batch(2000).get_single_element(), np.arange(1500, 3000))
        self.assertEqual(store.cardinality("0"), 1500)

    @parameterized.named_parameters(
        ("float_key", lambda: D.range(3), lambda x: tf.cast(x, tf.float32), TypeError, "string or integer"),
        ("many_keys", lambda: D.range(4).batch(2), lambda x: x, TypeError, "one string"),
        ("binary_key", lambda: D.range(3), lambda x: tf.constant(b"\xff"), ValueError, "UTF-8"),
        ("failing_key", lambda: D.range(3), lambda x: 1 // (2 - int(x)), ZeroDivisionError, "zero"),
        ("no_function", lambda: D.range(3), "user", TypeError, "key_fn"),
        ("infinite", lambda: D.range(3).repeat(), lambda x: x, ValueError, "infinite"),
        ("windows", lambda: D.range(3).window(2), lambda x: 0, TypeError, "hold datasets"),
        ("misfit", lambda: D.from_tensors("text"), lambda x: x, ValueError, "does not fit"),
    )
    def test_a_failure_changes_nothing(self, make, key_fn, error, message):
        store = self.open()
        store["0"] = numbers(9)
        self.assertRaisesRegex(error, message, store.add_partitioned, make(), key_fn)
        self.assertEqual(contents(store), {"0": [9]})


if __name__ == "__main__":
    absltest.main()
