"""What repeating a published experiment needs: its partition, its split, its sampling, and a restart."""

import collections
import itertools
import json
import math
import os
import pickle
from unittest import mock

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from scipy import stats

import dataset_serialization as ds
from dataset_serialization import arrays, partitioners
from dataset_serialization._store.core import sampling
from dataset_serialization._store.datasets import streaming
from dataset_serialization._store.sqlite.store import SqliteStore
from tests.store.support import StoreTestCase, contents, flip_a_bit, numbers
from tests.support import values

D = tf.data.Dataset
Pair = collections.namedtuple("Pair", ["y", "x"])


def parity(example):
    return example % 2


def dealt(partitioner, labels):
    """Each client's labels."""
    distinct, classes = np.unique(labels, return_inverse=True)
    partitioner.check_count(len(labels))
    rows, sizes = partitioner.partition(distinct.tolist(), classes)
    return np.split(np.asarray(labels)[rows], sizes.cumsum()[:-1])


class ShardsTest(StoreTestCase):
    def test_the_result_never_changes(self):
        store = self.open()
        store.add_partitioned(np.arange(13), partitioners.shards(3, parity, 2, seed=1))
        self.assertEqual(contents(store), {"0": [6, 8, 9, 11], "1": [1, 3, 5, 7], "2": [0, 2, 4, 10, 12]})

    def test_a_client_has_whole_shards_of_the_sorted_examples(self):
        clients = dealt(partitioners.shards(10, "y", 2), np.random.RandomState(0).permutation(1000))
        self.assertEqual([np.unique(held // 50, return_counts=True)[1].tolist() for held in clients], [[50, 50]] * 10)

    def test_two_shards_have_one_class_as_often_as_chance_has_it(self):
        labels = np.arange(200) % 10  # Each class fills 10 of the 100 shards.
        clients = [held for seed in range(100) for held in dealt(partitioners.shards(50, "y", 2, seed=seed), labels)]
        with_one_class = sum(len(set(held)) == 1 for held in clients)
        self.assertGreater(stats.binomtest(with_one_class, len(clients), 9 / 99).pvalue, 0.01)


class FromIndicesTest(StoreTestCase):
    def test_overlaps_gaps_and_every_way_to_list_them(self):
        indices = {"b": [3, 1, 1], 10: np.array([1.0, 0.0]), np.int8(2): {4, 0}, "c": range(2), "none": []}
        expected = {"10": [11, 10], "2": [10, 14], "b": [13, 11, 11], "c": [10, 11], "none": []}
        for pooled in np.arange(10, 16), D.range(10, 16).filter(lambda x: True):
            store = self.open("w")
            store.add_partitioned(pooled, partitioners.from_indices(indices))
            self.assertEqual(list(contents(store).items()), list(expected.items()))

    def test_text_and_ragged_rows(self):
        store, pooled = self.open(), {"t": np.array(["a", "bb", ""]), "r": tf.ragged.constant([[1], [], [2, 3]])}
        store.add_partitioned(pooled, partitioners.from_indices({"a": [2, 0, 2]}))
        first, last = {"t": b"a", "r": [1]}, {"t": b"", "r": [2, 3]}
        self.assertEqual(values(store["a"]), [last, first, last])

    @parameterized.parameters(
        ({"a": [0, 5]}, ValueError, "'a' has the index 5, but there are only 5"),
        ({"a": [-1]}, ValueError, "'a'.*whole number from 0"),
        ({"a": [0.5]}, ValueError, "whole number"),
        ({"a": [math.nan]}, ValueError, "whole number"),
        ({"a": np.float16([3000])}, ValueError, "exact in its dtype"),
        ({"a": np.uint64([2**63])}, ValueError, "whole number"),
        ({"a": [True, False]}, TypeError, "list of integers"),
        ({"a": [[0]]}, TypeError, "flat list"),
        ({"a": "01"}, TypeError, "collection"),
        ({7: [0], "7": [1]}, ValueError, "'7' more than once"),
        ({}, ValueError, "no clients"),
        ([[0], [1]], TypeError, "must be a dict"),
    )
    def test_refusals(self, indices, error, message):
        store = self.open()
        with self.assertRaisesRegex(error, message):
            store.add_partitioned(np.arange(5), partitioners.from_indices(indices))
        self.assertEmpty(store)

    def test_only_numbered_ids_are_taken_for_a_second_partition(self):
        store = self.open()
        store.add_partitioned(np.arange(6), partitioners.iid(3))
        store.add_partitioned(np.arange(6), partitioners.from_indices({"server": [0]}))
        with self.assertRaisesRegex(ValueError, "two partitions"):
            store.add_partitioned(np.arange(6), partitioners.from_indices({7: [0]}))


class FromCountsTest(StoreTestCase):
    def test_the_result_never_changes(self):
        store, counts = self.open(), {"a": {0: 1, 1: 2}, "b": {0: 2}, "c": {1: 0.5, 9: 1}}
        store.add_partitioned(np.arange(11), partitioners.from_counts(parity, counts, seed=1))
        self.assertEqual(contents(store), {"a": [1, 5, 6, 7, 8, 9], "b": [0, 2, 4, 10], "c": [3]})

    @parameterized.parameters(([0, 5, -3],), (["cat", "dög", "7"],), ([False, True],), ([1.0, 2.0],))
    def test_a_stores_own_counts_give_them_again(self, *labels):
        store, pooled = self.open(), {"y": np.array(labels * 40).ravel()}
        store.add_partitioned(pooled, partitioners.dirichlet(6, "y", 0.5))
        counts = store.counts(by="y")
        for given in counts, json.loads(json.dumps(counts)):
            store.add_partitioned(pooled, partitioners.from_counts("y", given, seed=3), if_exists="replace")
            self.assertEqual(store.counts(by="y"), counts)

    def test_each_size_is_its_share_rounded_and_right_on_average(self):
        shares = np.array([1, 2, 3, 10, 84])
        counts = {number: {0: share} for number, share in enumerate(shares)}
        rules = (partitioners.from_counts("y", counts, seed=seed) for seed in range(1000))
        sizes = np.array([list(map(len, dealt(rule, [0] * 7))) for rule in rules])
        self.assertLess(abs(sizes - shares * 0.07).max(), 1)
        np.testing.assert_allclose(sizes.mean(axis=0), shares * 0.07, atol=0.05)

    @parameterized.parameters(
        ({"a": {0: 1, 1: 0}}, ValueError, "label 1, so its 2 examples would be lost"),
        ({"a": {0: -1}}, ValueError, "'a'.*zero or more"),
        ({"a": {0: "1"}}, TypeError, "must be a number"),
        ({"a": 4}, TypeError, r"counts\(by="),
    )
    def test_refusals(self, counts, error, message):
        with self.assertRaisesRegex(error, message):
            self.open().add_partitioned(np.arange(4), partitioners.from_counts(parity, counts))


class PrintingTest(parameterized.TestCase):
    @parameterized.parameters(
        "partitioners.iid(3, seed=0)",
        "partitioners.iid(2, weights=[1.0, 0.5], seed=4)",
        "partitioners.dirichlet(20, 'y', alpha=0.5, min_size=1, seed=0)",
        "partitioners.classes_per_client(5, 1, classes_each=2, seed=0)",
        "partitioners.shards(5, parity, shards_each=2, seed=0)",
        "partitioners.from_indices({'a': [2, 0], 'b': []})",
        "partitioners.from_counts('y', {'a': {'cat': 2, 1: 0.5}}, seed=1)",
    )
    def test_a_partitioner_prints_and_pickles_as_its_call(self, call):
        pickled = pickle.dumps(partitioner := eval(call))
        self.assertEqual((repr(partitioner), repr(pickle.loads(pickled))), (call, call))
        self.assertNotIn(b"_store", pickled)

    def test_a_large_one_is_cut_short(self):
        self.assertLess(len(repr(partitioners.from_indices({n: range(1000) for n in range(1000)}))), 1000)


class LabelCountsTest(StoreTestCase):
    def test_every_form_of_client_and_view(self):
        store = self.open()
        rows = D.from_tensor_slices((np.arange(6), {"y": [b"b", b"a\0", b"b", b"\xff", b"b", b"b"]}))
        store.update(rows=rows, lazy=rows.filter(lambda x, _: x < 3), empty=rows.take(0))
        expected = {"empty": {}, "lazy": {"a\0": 1, "b": 2}, "rows": {"a\0": 1, "b": 4, b"\xff": 1}}
        self.assertEqual(store.counts(by="1.y"), expected)
        self.assertEqual(store.preprocess(lambda client: client.batch(4)).counts(by="1.y"), expected)
        test = store.split(0.5)[1]
        held_out = {name: collections.Counter(x for x, _ in held) for name, held in contents(test).items()}
        self.assertEqual(test.counts(by=0), held_out)
        with arrays.open_store(self.path) as clients:
            self.assertEqual(clients.subset(["rows"]).counts(by="1.y"), {"rows": expected["rows"]})
            self.assertEqual(clients.subset(["rows"]).split(0.5)[1].counts(by=0), {"rows": held_out["rows"]})
            self.assertRaisesRegex(ds.SerializationError, "'empty'.*TensorFlow", clients.counts, by=0)

    def test_fields_after_others_of_any_kind_and_in_the_readers_containers(self):
        self.fill({"0": D.from_tensor_slices({"a": tf.ragged.constant([[[1]], [[]]]), "b": None, "y": [7, 7]})})
        with arrays.open_store(self.path) as clients:
            self.assertEqual([self.open().counts(by="y"), clients.counts(by="y")], [{"0": {7: 2}}] * 2)
        self.open("w").add_partitioned({"x": np.int64([1]), "y": np.int64([2])}, "x")
        spec = Pair(tf.TensorSpec([], tf.int64), tf.TensorSpec([], tf.int64))
        self.assertEqual(self.open(element_spec=spec).counts(by="y"), {"1": {2: 1}})

    def test_refusals(self):
        store = self.open()
        self.assertEqual(store.counts(by="y"), {})
        store["a"] = D.from_tensor_slices({"x": np.eye(2), "y": [0, 1]})
        for mapping in store, self.enter_context(arrays.open_store(self.path)):
            self.assertRaisesRegex(ValueError, "no field 'z'. They have 'x', 'y'", mapping.counts, by="z")
            self.assertRaisesRegex(ValueError, "'x' is no label", mapping.counts, by="x")
            self.assertRaisesRegex(TypeError, "name of a field", mapping.counts, by=parity)
        self.assertRaisesRegex(ValueError, "'a'.*endless", store.preprocess(lambda d: d.repeat()).counts, by="y")


class OrderedSplitTest(StoreTestCase):
    def test_the_last_examples_are_held_out_on_every_route(self):
        store = self.open()
        store.update(rows=numbers(*range(10)), lazy=D.range(6).filter(lambda x: x != 2), one=numbers(7))
        train, test = store.split(0.3, by="order", seed=5)
        self.assertEqual(contents(train), {"lazy": [0, 1, 3], "one": [7], "rows": list(range(7))})
        expected = {"lazy": [4, 5], "one": [], "rows": [7, 8, 9]}
        test.pin_round(1, list(expected))
        test.pin_round(2, ["rows"])
        for found in test, pickle.loads(pickle.dumps(test)), store.round(1):
            self.assertEqual(contents(found), expected)
        self.assertEqual((test.counts(), values(test.pooled())), ({"lazy": 2, "one": 0, "rows": 3}, [4, 5, 7, 8, 9]))
        self.assertEqual(values(train.split(0.3, by="order")[1]["rows"]), [5, 6])
        self.assertEqual(values(store.preprocess(lambda d: d.batch(4)).split(0.3, by="order")[1]["rows"]), [[8, 9]])
        with arrays.open_store(self.path) as clients:
            side = pickle.loads(pickle.dumps(clients.split(0.3, by="order")[1]))
            self.assertEqual([side["rows"][:].tolist(), clients.round(2)["rows"][:].tolist()], [[7, 8, 9]] * 2)

    def test_a_client_that_reshuffles_has_no_last_examples(self):
        self.fill({"a": D.range(5).shuffle(5)})
        self.assertRaisesRegex(ValueError, "reshuffles", self.open().split(0.2, by="order")[1].__getitem__, "a")


class SamplingTest(StoreTestCase):
    def clients(self, count):
        self.open().add_partitioned(np.arange(count), partitioners.iid(count))
        return self.enter_context(arrays.open_store(self.path))

    def test_the_cohorts_never_change(self):
        clients = self.clients(10)
        weights = {name: int(name) for name in clients}
        self.assertEqual(clients.sample(4, 2, 1, weights=weights), ["3", "4", "9", "8"])
        self.assertEqual(clients.sample_poisson(0.4, 2, seed=1), ["0", "2", "3", "7", "9"])

    def test_weighted_draws_are_those_of_one_client_after_another(self):
        clients, weights = self.clients(5), {"0": 1, "1": 2.0, "2": np.int64(3), "3": 10, "4": 0}
        drawn = collections.Counter(tuple(clients.sample(2, number, weights=weights)) for number in range(4000))
        pairs = list(itertools.permutations("0123", 2))
        expected = [4000 * weights[a] / 16 * weights[b] / (16 - weights[a]) for a, b in pairs]
        self.assertGreater(stats.chisquare([drawn[pair] for pair in pairs], expected).pvalue, 0.01)

    def test_weights_of_any_scale_on_any_view(self):
        clients, weights = self.clients(3), {"0": 5e-324, "1": 1e308, "2": 1}
        self.assertEqual(clients.sample(3, 0, weights=weights), ["1", "2", "0"])
        self.assertEqual(clients.subset(["0", "2"]).sample(2, 0, weights=weights), ["2", "0"])
        self.assertEqual(clients.sample(1, 0, among=["0"], weights=weights), ["0"])

    @parameterized.parameters(
        ({"0": 1}, KeyError, "lacks '1'"),
        ({"0": 1, "1": 1, "2": 1}, KeyError, "no client: '2'"),
        ({"0": 1, "1": 0}, ValueError, "2 of the 1 clients"),
        ({"0": 1, "1": -2}, ValueError, "weight of '1'"),
        ({"0": 1, "1": math.nan}, ValueError, "weight of '1'"),
        ({"0": 1, "1": "1"}, TypeError, "weight of '1'"),
        ([1, 1], TypeError, "must be a dict"),
    )
    def test_weights_that_are_refused(self, weights, error, message):
        self.assertRaisesRegex(error, message, self.clients(2).sample, 2, 0, weights=weights)

    def test_poisson_clients_join_independently_of_each_other_and_of_the_last_round(self):
        clients = self.clients(200)
        joined = np.zeros((2000, 200), bool)
        for number, row in enumerate(joined):
            row[list(map(int, clients.sample_poisson(0.1, number)))] = True
        self.assertGreater(stats.binomtest(int(joined.sum()), joined.size, 0.1).pvalue, 0.01)
        for sums, trials in (joined.sum(axis=1), 200), (joined.sum(axis=0), 2000):  # Both are binomial.
            spread = ((sums - 0.1 * trials) ** 2 / (0.09 * trials)).sum()
            self.assertBetween(stats.chi2(len(sums)).cdf(spread), 0.005, 0.995)
        self.assertAlmostEqual((joined[1:] & joined[:-1]).mean(), 0.01, delta=0.0006)
        correlations = np.corrcoef(joined.T)[np.triu_indices(200, 1)]
        self.assertAlmostEqual(correlations.std() * math.sqrt(2000), 1, delta=0.03)

    def test_a_poisson_cohort_follows_the_store_and_reads_its_ids_once(self):
        clients = self.clients(50)
        cohort = clients.sample_poisson(0.3, 1)
        with mock.patch.object(sampling, "id_numbers", side_effect=AssertionError):
            self.assertEqual([clients.sample_poisson(0, 2), clients.sample_poisson(1, 2)], [[], list(clients)])
        self.assertNotEqual(clients.sample_poisson(0.3, 1, seed=1), cohort)
        self.open()["new"] = numbers(1)
        self.assertIn("new", clients.sample_poisson(1, 1))
        del self.open()[cohort[0]]
        self.assertEqual([name for name in clients.sample_poisson(0.3, 1) if name != "new"], cohort[1:])
        for rate, error in (1.5, ValueError), (math.nan, ValueError), ("0.1", TypeError):
            self.assertRaisesRegex(error, "rate", clients.sample_poisson, rate, 0)


class PinningAgainTest(StoreTestCase):
    def train(self, store, size=2):
        return store.split(0.2)[0].preprocess(lambda client: client.shuffle(9).map(lambda x: x + 1).batch(size))

    def test_a_restarted_loop_goes_on_and_writes_nothing(self):
        for is_restart in False, True:
            with ds.ClientStore(self.path, "a") as store:
                store.update(a=numbers(*range(5)), b=D.range(3))
                train, writing = self.train(store), mock.patch.object(SqliteStore, "atomically")
                if is_restart:
                    atomically = self.enter_context(writing)
                train.pin_round(1, train.cohort(1, ["b", "a"], seed=3), seed=3)
                store.pin_round(2, ["a"])
        atomically.assert_not_called()

    def test_other_content_is_refused_and_named(self):
        store = self.open()
        store.update(a=numbers(*range(5)), b=numbers(1))
        (train := self.train(store)).pin_round(1, ["a", "b"])
        pinned = contents(store.round(1))
        for message, view, ids, seed in (
            ("another order", train, ["b", "a"], 0),
            ("other clients", train, ["a"], 0),
            ("the seed 0", train, ["a", "b"], 1),
            ("preprocessing", self.train(store, size=3), ["a", "b"], 0),
            ("another split", store, ["a", "b"], 0),
        ):
            self.assertRaisesRegex(ValueError, f"already pinned.*{message}", view.pin_round, 1, ids, seed=seed)
        store["b"] = numbers(2)
        self.assertRaisesRegex(ValueError, "other data for 'b'", train.pin_round, 1, ["a", "b"])
        self.assertEqual(contents(store.round(1)), pinned)

    def test_an_outside_file_counts_by_its_bytes_and_not_its_time(self):
        (lines := self.folder / "lines.txt").write_text("one\n")
        store = self.open(read_from=self.folder)
        store["a"] = tf.data.TextLineDataset(str(lines))
        store.pin_round(1, ["a"])
        os.utime(lines, (1, 1))
        store.pin_round(1, ["a"])
        lines.write_text("two\n")
        self.assertRaisesRegex(ValueError, "other outside files", store.pin_round, 1, ["a"])


def fixed(n):
    return {"x": np.full((n, 2), n, np.float16), "ok": np.arange(n) > 0, "text": tf.fill([n], "é" * n)}


def uneven(n):
    return {"r": tf.RaggedTensor.from_row_lengths(tf.ones([n * n, 2]), np.full(n, n)), "n": np.arange(n)}


class PooledTest(StoreTestCase):
    @parameterized.product(make=[np.arange, fixed, uneven], kept_bytes=[0, 2**20])
    def test_joined_rows_are_each_clients_in_turn(self, make, kept_bytes):
        self.enter_context(mock.patch.multiple(streaming, _KEPT_BYTES=kept_bytes, _BLOCK_CLIENTS=2))
        store = self.open()
        store.update({str(n): D.from_tensor_slices(make(n)) for n in (3, 0, 1, 2, 4, 5)})
        for has_pipeline in False, True:
            if has_pipeline:
                store["25"] = D.from_tensor_slices(make(2)).repeat(2)
            for view in store, store.split(0.4)[1]:
                expected, pooled = [x for held in contents(view).values() for x in held], view.pooled()
                self.assertEqual((values(pooled), len(pooled)), (expected, len(expected)))
                self.assertEqual(pooled.element_spec, store.element_spec)

    @parameterized.parameters(0, 2**20)
    def test_the_readers_containers(self, kept_bytes):
        self.enter_context(mock.patch.object(streaming, "_KEPT_BYTES", kept_bytes))
        self.open().add_partitioned({"x": np.int64([1, 2]), "y": np.int64([3, 4])}, "x")
        store = self.open(element_spec=Pair(tf.TensorSpec([], tf.int64), tf.TensorSpec([], tf.int64)))
        self.assertEqual(values(store.pooled()), [Pair(3, 1), Pair(4, 2)])

    def test_it_is_read_again_only_after_a_change(self):
        store = self.open()
        store.update(a=numbers(1), b=numbers(2))
        first = store.pooled()
        with mock.patch.object(SqliteStore, "fetch_each", side_effect=AssertionError):
            self.assertEqual(values(store.pooled()), [1, 2])
        self.open()["b"] = numbers(3)
        self.assertEqual([values(first), values(store.pooled())], [[1, 2], [1, 3]])

    def test_a_damaged_client_is_named_by_the_pass(self):
        self.fill({"a": numbers(1), "b": numbers(2, 3)})
        flip_a_bit(self.path, "b")
        self.assertRaisesRegex(tf.errors.OpError, "'b'.*damaged", values, self.open().pooled())


if __name__ == "__main__":
    absltest.main()
