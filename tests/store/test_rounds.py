"""Sampling cohorts, and pinning them."""

import collections
import os
import warnings

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

from dataset_serialization import ClientStore, CorruptDataError
from dataset_serialization._store import sampling
from tests.store.support import AWKWARD_IDS, StoreTestCase, contents, documented_sample, noise, numbers, sql, values

D = tf.data.Dataset
IDS = [f"client {index}" for index in range(20)]


class SampleTest(StoreTestCase):
    def store_of(self, ids):
        self.fill(dict.fromkeys(ids, numbers(1)))
        return self.open("r")

    def test_the_draw_never_changes(self):
        store = self.store_of(IDS)
        self.assertEqual(store.sample(size=4, round_number=7), ["client 5", "client 11", "client 10", "client 14"])
        self.assertEqual(store.sample(size=3, round_number=0, seed=-5), ["client 8", "client 0", "client 5"])
        self.assertEqual(sampling.draw(10**6, 3, round_number=1, seed=2), [165969, 32306, 476158])

    @parameterized.parameters(1, -1)
    def test_follows_the_documented_method_whatever_the_order_of_insertion(self, step):
        ids = [*IDS, *AWKWARD_IDS, "\udc80", "\uffff", "\U0001f600"]
        store = self.store_of(ids[::step])
        for size in (0, 1, 9, len(ids)):
            self.assertEqual(store.sample(size, np.int64(size), 3), documented_sample(ids, size, size, 3))

    def test_among(self):
        store = self.store_of(IDS)
        self.assertEqual(store.sample(3, 1, among=reversed(IDS[:8] * 2)), documented_sample(IDS[:8], 3, 1, 0))
        self.assertRaisesRegex(KeyError, "stranger", store.sample, 1, 1, among=[*IDS, "stranger"])
        self.assertRaisesRegex(ValueError, "1 of 0", store.sample, 1, 1, among=[])
        self.assertRaises(TypeError, store.sample, 1, 1, among=IDS[0])

    def test_bad_arguments(self):
        store = self.store_of(IDS)
        self.assertRaisesRegex(ValueError, "21 of 20", store.sample, 21, 0)
        self.assertRaises(ValueError, store.sample, -1, 0)
        self.assertRaisesRegex(TypeError, "seed", store.sample, 1, 0, seed=None)
        self.assertRaisesRegex(TypeError, "round_number", store.sample, 1, 1.0)

    def test_every_ordered_cohort_is_as_likely(self):
        counts = collections.Counter(tuple(sampling.draw(4, 2, number, 0)) for number in range(12_000))
        self.assertLen(counts, 12)
        for count in counts.values():
            self.assertBetween(count, 880, 1120)  # Four standard deviations.


class PinTest(StoreTestCase):
    def test_a_round_keeps_its_data_and_order(self):
        with ClientStore(self.path, "a") as store:
            store.update(a=numbers(1), b=numbers(2))
            store.pin_round(7, ["b", "a"])
            store["a"] = numbers(10)
            del store["b"]
            store.compact()
        self.assertEqual(list(contents(self.open("r").round(7)).items()), [("b", [2]), ("a", [1])])

    def test_pinning_copies_nothing_and_unpinning_frees(self):
        size = self.fill({"a": noise(0)})
        with ClientStore(self.path, "a") as store:
            for number in range(10):
                store.pin_round(number, ["a"])
            store.clear()
        self.assertEqual(os.path.getsize(self.path), size)
        with ClientStore(self.path, "a") as store:
            for number in store.rounds():
                self.assertEqual(values(store.round(number)["a"]), values(noise(0)))
                store.unpin_round(number)
            store.compact()
        self.assertLess(os.path.getsize(self.path), size / 10)

    def test_runs_are_apart_and_a_round_is_not_overwritten(self):
        store = self.open()
        store.update(a=numbers(1), b=numbers(2))
        store.pin_round(10, ["a"])
        store.pin_round(9, [])
        store.pin_round(10, ["b"], run="it's other")
        self.assertRaisesRegex(ValueError, "already pinned round 10", store.pin_round, 10, ["b"])
        self.assertEqual((store.runs(), store.rounds(), store.rounds("none")), (["default", "it's other"], [9, 10], []))
        self.assertEqual(
            [list(store.round(9)), list(store.round(10)), list(store.round(10, "it's other"))], [[], ["a"], ["b"]]
        )
        store.unpin_round(10, run="it's other")
        self.assertEqual((store.runs(), store.rounds()), (["default"], [9, 10]))

    @parameterized.parameters(
        (1, ["a", "stranger"], KeyError),
        (1, ["a", "a"], ValueError),
        (1, "a", TypeError),
        ("1", ["a"], TypeError),
        (2**63, ["a"], ValueError),
    )
    def test_a_refused_pin_leaves_nothing(self, number, ids, error):
        store = self.open()
        store["a"] = numbers(1)
        self.assertRaises(error, store.pin_round, number, ids)
        self.assertEqual((store.runs(), sql(self.path, "SELECT * FROM pins")), ([], []))
        for call in (store.round, store.unpin_round):
            self.assertRaisesRegex(KeyError, "round 1 of the run 'default'", call, 1)

    def test_warns_where_a_replay_could_differ(self):
        lines = self.folder / "lines.txt"
        lines.write_text("1\n")
        from_file = tf.data.TextLineDataset(str(lines)).map(lambda line: tf.strings.to_number(line, tf.int64))
        noisy = D.range(3).map(lambda x: x + tf.random.uniform([], 0, 9, tf.int64))
        self.fill({"embedded": from_file}, embed_files=True)
        self.fill({"recorded": noisy}, record="all")
        store = self.open()
        store.update(file=from_file, noisy=noisy, shuffled=D.range(9).shuffle(9), seeded=D.range(9).shuffle(9, seed=1))
        with self.assertWarnsRegex(UserWarning, "'file' read files"):
            store.pin_round(1, ["file", "seeded"])
        with self.assertWarnsRegex(UserWarning, "'noisy', 'shuffled' draw unseeded"):
            store.pin_round(2, ["noisy", "shuffled"])
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            store.pin_round(3, ["seeded", "embedded", "recorded"])
        self.assertEqual(contents(store.round(3)), contents(store.round(3)))

    def test_a_round_that_lost_a_client_is_not_replayed(self):
        store = self.open()
        store.update(a=numbers(1), b=numbers(2))
        store.pin_round(1, ["a", "b"])
        sql(self.path, "DELETE FROM pins WHERE position = 0")
        self.assertRaisesRegex(CorruptDataError, "1 of 2 clients", store.round, 1)


if __name__ == "__main__":
    absltest.main()
