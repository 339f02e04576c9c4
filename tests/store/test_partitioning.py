"""Splitting a pooled dataset into clients."""

import collections
import datetime
from unittest import mock

import numpy as np
import pandas as pd
import tensorflow as tf
from absl.testing import absltest, parameterized
from tensorflow.python.data.experimental.ops import distribute

from dataset_serialization import ClientStore, partitioners
from dataset_serialization._cli import stores
from dataset_serialization._store.datasets import batches
from tests.store.support import StoreTestCase, contents, numbers
from tests.support import values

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
        pooled = D.from_generator(lambda: once, output_signature=store.element_spec)
        store.add_partitioned(pooled, lambda x: x // 1500, if_exists="replace")
        self.assertEqual(list(store), ["0", "1", "other"])
        np.testing.assert_array_equal(store["1"].batch(2000).get_single_element(), np.arange(1500, 3000))
        self.assertEqual(store.cardinality("0"), 1500)

    @parameterized.named_parameters(
        ("float_key", lambda: D.range(3), lambda x: tf.cast(x, tf.float32), TypeError, "string or integer"),
        ("many_keys", lambda: D.range(4).batch(2), lambda x: x, TypeError, "one string"),
        ("uneven_batches", lambda: D.range(5).batch(2), lambda x: x, TypeError, "scalar.*unbatch"),
        ("batched_field", lambda: D.from_tensors({"user": [1, 2]}), "user", TypeError, "scalar.*unbatch"),
        ("batched_in_python", lambda: D.range(5).batch(2), lambda x: x.numpy(), TypeError, "scalar.*unbatch"),
        ("no_such_field", lambda: {"user": [1]}, "usr", ValueError, "fields are ..user"),
        ("uneven_arrays", lambda: {"user": [1], "x": [1, 2]}, "user", ValueError, "one length"),
        ("no_arrays", lambda: {"user": "ann"}, "user", TypeError, "nest of arrays"),
        ("csv", lambda: "file.csv", "user", ValueError, "pandas.read_csv"),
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
        self.assertRaisesRegex(error, message, store.add_partitioned, make(), key_fn, if_exists="replace")
        self.assertEqual(contents(store), {"0": [9]})

    def test_if_exists(self):
        store = self.open()
        store.update({"0": numbers(-1), "1": D.range(-3, -1), "other": numbers(-4)})
        with self.assertRaisesRegex(ValueError, "'0', '1' already.*if_exists"):
            store.add_partitioned(np.arange(4), lambda x: x % 3)
        self.assertEqual(list(store), ["0", "1", "other"])
        store.add_partitioned(np.arange(4), lambda x: x % 3, if_exists="append")
        self.assertEqual(contents(store), {"0": [-1, 0, 3], "1": [-3, -2, 1], "2": [2], "other": [-4]})
        store.add_partitioned(np.arange(2), lambda x: x, if_exists="replace")
        self.assertEqual(contents(store), {"0": [0], "1": [1], "2": [2], "other": [-4]})
        self.assertRaisesRegex(ValueError, "if_exists", store.add_partitioned, np.arange(2), abs, if_exists="skip")

    @parameterized.product(sizes=[(10, 11), (11, 10), (4, 3)], if_exists=["error", "replace", "append"])
    def test_a_second_numbered_partition_is_refused_until_the_store_is_cleared(self, sizes, if_exists):
        store, (first, second) = self.open(), map(partitioners.iid, sizes)
        store.add_partitioned(np.arange(44), first)
        before = store.counts()
        self.assertRaisesRegex(
            ValueError, r"clear\(\)", store.add_partitioned, np.arange(44), second, if_exists=if_exists
        )
        self.assertEqual(store.counts(), before)
        store.clear()
        store.add_partitioned(np.arange(44), second, if_exists=if_exists)
        self.assertEqual((len(store), sum(store.counts().values())), (sizes[1], 44))

    def test_a_partition_may_replace_one_whose_ids_it_covers(self):
        store = self.open()
        store.update({"server": numbers(-1), "²": numbers(-2)})
        store.add_partitioned(np.arange(12), partitioners.iid(3))
        store.add_partitioned(np.arange(12), partitioners.iid(4), if_exists="replace")
        self.assertEqual(store.counts(), {"0": 3, "1": 3, "2": 3, "3": 3, "server": 1, "²": 1})

    def test_nothing_is_appended_to_an_endless_client(self):
        store = self.open()
        for endless in D.range(3).repeat(), D.range(3).repeat().filter(lambda x: x > 0):
            store["0"] = endless
            with self.assertRaisesRegex(ValueError, "'0'.*endless"):
                store.add_partitioned(np.arange(1), lambda x: x, if_exists="append")

    def test_appending_keeps_the_attributes(self):
        store = self.open()
        for client in numbers(5), D.range(5, 6):
            client.class_names = ["cat"]
            store["0"] = client
            store.add_partitioned(np.arange(1), lambda x: x, if_exists="append")
            self.assertEqual((values(store["0"]), store["0"].class_names), ([5, 0], ["cat"]))

    @parameterized.parameters(
        ({"z": [1, 2], "user": ["a", "b"], "b": ([3, 4],)}, "user", {"z": 1, "b": (3,)}),
        (([1, 2], ["a", "b"], [3, 4]), 1, (1, 3)),
        (Pair(z=["a", "b"], a=[3, 4]), "z", collections.OrderedDict(a=3)),
        ({"user": tf.constant(["a", "b"]), "r": tf.ragged.constant([[1, 2], []])}, "user", {"r": [1, 2]}),
    )
    def test_drop_key(self, pooled, key, first):
        store = self.open()
        store.add_partitioned(pooled, key, drop_key=True)
        self.assertEqual((list(store), values(store["a"])), (["a", "b"], [first]))
        self.assertRaisesRegex(ValueError, "name of a field", store.add_partitioned, pooled, len, drop_key=True)

    def test_fields_are_fitted_to_the_stores_by_name(self):
        store = self.open()
        store["first"] = D.from_tensors(Pair(z=np.int64(1), a=np.int64(2)))
        store.add_partitioned({"a": [20], "z": [10]}, "z")
        self.assertEqual(contents(store), {"10": [Pair(z=10, a=20)], "first": [Pair(z=1, a=2)]})

    def test_a_small_client_takes_little_more_than_its_data(self):
        with self.open() as store:
            store.add_partitioned(np.arange(3000 * 40).reshape(-1, 4), lambda row: row[0] // 40)
        self.assertLess(self.path.stat().st_size / 3000 - 320, 250)


def batches_of_sizes(sizes):
    """Batches of a dense, a ragged and a sparse leaf, with that many rows each."""

    def batch(size):
        rows = tf.range(size, dtype=tf.int64) + 100
        ragged = tf.ragged.range(rows % 3)
        return {"x": tf.cast(rows, tf.float32), "ragged": ragged, "sparse": tf.sparse.from_dense(rows[:, None] % 2)}

    return numbers(*sizes).map(batch)


def reported_batch_size(dataset):
    return int(distribute.compute_batch_size(dataset))


class AppendToBatchesTest(StoreTestCase):
    def append(self, first, more):
        store = self.open(record="all")
        store["7"] = first
        store.add_partitioned(more, lambda *batch: tf.constant(7), if_exists="append")
        return store

    @parameterized.parameters(([4, 4], 4), ([4, 1], 4), ([2, 3, 4], 4), ([5], -1), ([0, 4], -1))
    def test_each_batch_stays_as_it_was(self, sizes, batch_size):
        first, more = batches_of_sizes([10]).unbatch().ragged_batch(4), batches_of_sizes(sizes)
        self.open("w", element_spec=more.element_spec)["other"] = more
        store = self.append(first, more)
        self.assertEqual(values(store["7"]), values(first) + values(more))
        self.assertEqual((len(store["7"]), reported_batch_size(store["7"])), (3 + len(sizes), batch_size))
        stores.verify(self.path, ())

    def test_leaves_of_different_lengths(self):
        first = D.range(6).map(lambda x: (x, x)).batch(4)
        more = numbers(4).map(lambda size: (tf.range(size), tf.range(size - 1)))
        self.assertEqual(values(self.append(first, more)["7"]), values(first) + values(more))

    def test_a_client_whose_header_an_append_of_release_2_left_behind(self):
        first, more = D.range(10).batch(4), D.range(100, 108).batch(4)
        with mock.patch.object(batches, "to_field", return_value=[4, 1]):  # What is true of `first` alone.
            store = self.append(first, more)
        store.pin_round(1, ["7"])
        for client in store["7"], store.round(1)["7"]:
            self.assertEqual(values(client), values(first) + values(more))


class DataFrameTest(StoreTestCase):
    def test_every_kind_of_column(self):
        frame = pd.DataFrame(
            {
                "text": ["é\0", ""],
                "category": pd.Categorical(["u", "v"]),
                "numbered": pd.Categorical([7, 8]),
                "flag": [True, False],
                "nullable": pd.array([2**60 + 1, 0], "Int64"),
                "gap": pd.array([None, 0.1], "Float64"),
                "time": pd.to_datetime(["1970-01-01 01:00:01", "2020-01-01 00:00:00"]).tz_localize("Etc/GMT-1"),
                "day": [datetime.date(1970, 1, 2), datetime.date(2020, 1, 1)],
                "wait": pd.to_timedelta([1, 2], "ms"),
                "tokens": [[1, 2], []],
                "vector": [np.ones(2, np.float32), np.zeros(2, np.float32)],
            },
            pd.Index(["ann", "bo"], name="user"),
        )
        store = self.open()
        store.add_partitioned(frame, "user", drop_key=True)
        [ann], [bo] = contents(store).values()
        self.assertTrue(np.isnan(ann.pop("gap")))
        expected = {"text": "é\0".encode(), "category": b"u", "numbered": 7, "flag": True, "nullable": 2**60 + 1}
        expected |= {"time": 10**9, "day": 86_400 * 10**9, "wait": 10**6, "tokens": [1, 2], "vector": [1, 1]}
        self.assertEqual((ann, bo["gap"], bo["tokens"]), (expected, 0.1, []))
        self.assertEqual(list(store.element_spec), list(frame.columns))

    def test_a_missing_key_names_its_column(self):
        with self.assertRaisesRegex(ValueError, "'user' has a missing value"):
            self.open().add_partitioned(pd.DataFrame({"user": [1, None]}), "user")

    def test_columns_whose_rows_are_not_whole_words(self):
        store = self.open()
        store.add_partitioned((np.uint8([[1, 2, 3], [4, 5, 6], [7, 8, 9]]), np.int16([1, 2, 1]), np.zeros((3, 0))), 1)
        self.assertEqual(contents(store), {"1": [([1, 2, 3], 1, []), ([7, 8, 9], 1, [])], "2": [([4, 5, 6], 2, [])]})

    def test_a_date_as_the_key_names_the_client(self):
        store = self.open()
        store.add_partitioned(pd.DataFrame({"day": pd.to_datetime(["2024-03-01", "2024-02-29", "2024-03-01"])}), "day")
        self.assertEqual(store.counts(), {"2024-02-29": 1, "2024-03-01": 2})

    @parameterized.named_parameters(
        ("text", lambda: pd.Series(["a", None])),
        ("objects", lambda: pd.Series(["a", np.nan], dtype=object)),
        ("category", lambda: pd.Series([1, None], dtype="Int64").astype("category")),
        ("integers", lambda: pd.Series([1, None], dtype="Int64")),
        ("booleans", lambda: pd.Series([True, None], dtype="boolean")),
        ("plain_booleans", lambda: pd.Series([True, None])),
        ("dates", lambda: pd.Series(pd.to_datetime(["2020-01-01", None]))),
    )
    def test_a_missing_value_names_its_column(self, make):
        with self.assertRaisesRegex(ValueError, "'odd'.*missing value in row 1"):
            self.open().add_partitioned(pd.DataFrame({"user": [1, 2], "odd": make()}), "user")

    @parameterized.parameters(([1, "a"],), ([2**70, 1],), ([{}, {}],), ([datetime.date(1, 1, 1)] * 2,))
    def test_a_column_that_fits_no_dtype_is_named(self, odd):
        with self.assertRaisesRegex((TypeError, ValueError), "'odd'"):
            self.open().add_partitioned(pd.DataFrame({"user": [1, 2], "odd": odd}), "user")


class ComputedKeyTest(StoreTestCase):
    @parameterized.parameters(
        lambda x: x % 2,
        lambda x: tf.cond(x % 2 > 0, lambda: 1, lambda: 0),
        lambda x: tf.while_loop(lambda rest: rest > 1, lambda rest: [rest - 2], [x])[0],
        lambda x: tf.gather(tf.constant(["0", "1"]), x % 2),
        lambda x: tf.ensure_shape(tf.py_function(lambda value: value % 2, [x], tf.int64), []),
        lambda x: tf.ensure_shape(tf.numpy_function(lambda value: value % 2, [x], tf.int64), []),
    )
    def test_any_function_of_ops(self, key_fn):
        with ClientStore(self.path, "w") as store:
            store.add_partitioned(D.range(5), key_fn)
            self.assertEqual({name: values(store[name]) for name in store}, {"0": [0, 2, 4], "1": [1, 3]})

    def test_captured_table_and_variable(self):
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(np.arange(2), ["even", "odd"]), "")
        divisor = tf.Variable(2, dtype=tf.int64)
        with ClientStore(self.path, "w") as store:
            store.add_partitioned(D.range(5), lambda x: table.lookup(x % divisor))
            self.assertEqual({name: values(store[name]) for name in store}, {"even": [0, 2, 4], "odd": [1, 3]})


if __name__ == "__main__":
    absltest.main()
