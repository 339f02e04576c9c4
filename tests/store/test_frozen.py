"""A store that the first release wrote opens, and can be extended, for good."""

import collections
import json
import shutil

import tensorflow as tf
from absl.testing import absltest

from dataset_serialization._cli import stores
from tests.store.support import TESTDATA, StoreTestCase, sql, values


def elements(labels):
    return [collections.OrderedDict(y=label, x=(label / 3, list(range(label % 3)))) for label in labels]


class FrozenTest(StoreTestCase):
    def setUp(self):
        super().setUp()
        shutil.copyfile(TESTDATA / "store-1" / "clients.store", self.path)
        self.labels = json.loads((TESTDATA / "store-1" / "labels.json").read_text())

    def assert_holds(self, clients, labels):
        found = {client_id: values(dataset.take(3)) for client_id, dataset in clients.items()}
        self.assertEqual(found, {client_id: elements(held) for client_id, held in labels.items()})

    def test_clients(self):
        store = self.open("r")
        self.assert_holds(store, self.labels["clients"])
        self.assertEqual(list(store.element_spec), ["y", "x"])
        self.assertEqual([store.cardinality(name) for name in ("", "chunked", "infinite")], [0, 2, -1])
        stores.verify(self.path, ["read_files"])

    def test_rounds(self):
        store = self.open("r")
        self.assertEqual(store.runs(), list(self.labels["rounds"]))
        for run, rounds in self.labels["rounds"].items():
            self.assertEqual(store.rounds(run), list(map(int, rounds)))
            for number, labels in rounds.items():
                self.assertEqual(list(store.round(int(number), run)), list(labels))
                self.assert_holds(store.round(int(number), run), labels)

    def test_extending(self):
        store = self.open("a")
        store["new"] = tf.data.Dataset.range(4, 5).map(lambda y: {"x": (y / 3, tf.range(y % 3)), "y": y})
        self.assertEqual(values(store["new"]), elements([4]))
        self.assertWarnsRegex(UserWarning, "read files", store.pin_round, 1, ["outside"])
        self.assertWarnsRegex(UserWarning, "unseeded", store.pin_round, 2, ["unseeded"])

    def test_a_new_store_has_the_same_schema(self):
        def schema():
            rows = sql(self.path, "SELECT sql FROM sqlite_master WHERE sql NOT NULL ORDER BY name")
            return ["".join(text.split()) for (text,) in rows], sql(self.path, "PRAGMA user_version")

        frozen = schema()
        self.path.unlink()
        self.fill({})
        self.assertEqual(schema(), frozen)


if __name__ == "__main__":
    absltest.main()
