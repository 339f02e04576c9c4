"""What every kind of store promises its readers. One class states it, and a subclass runs it on each backend."""

import concurrent.futures
import inspect
import pathlib
import pickle
import tempfile
from unittest import mock

import numpy as np
import tensorflow as tf
from absl.testing import absltest

import dataset_serialization as ds
from dataset_serialization import arrays
from dataset_serialization._cli import stores
from dataset_serialization._store import opening
from dataset_serialization._store.core.source import ClientSource
from dataset_serialization._store.published import index, shards
from tests.store.support import AWKWARD_IDS, contents, documented_sample, numbers
from tests.support import values

FIRST_IDS = [*AWKWARD_IDS, "\ud83d\ude00", "\U0001f600", "long" * 20_000]
FIRST = {name: list(range(n, 2 * n + 2)) for n, name in enumerate(FIRST_IDS)}
ROWS = {**{name: data for name, data in FIRST.items() if name != "7"}, "a": [100], "empty": []}
CLIENTS = dict(sorted({**ROWS, "pipeline": [0, 2, 4]}.items()))
IDS = list(CLIENTS)
WRITES = {"add_partitioned", "clear", "compact", "pin_round", "pop", "popitem", "setdefault", "unpin_round", "update"}


def in_pairs(client):
    return client.batch(2)


class Contract:
    """Attributes: location: what opens the store. trained_on: the cohort of the round that a view pinned."""

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        folder = tempfile.TemporaryDirectory()
        cls.addClassCleanup(folder.cleanup)
        path = pathlib.Path(folder.name) / "clients.store"
        with ds.ClientStore(path, "w") as store:
            store.update({name: numbers(*data) for name, data in FIRST.items()})
            store.update(empty=numbers(), pipeline=tf.data.Dataset.range(0, 6, 2))
            store.metadata = {"classes": np.arange(3), "by": "me"}
            store.pin_round(1, ["a", "7", "A"])
            train = store.subset(["a", "A"]).split(0.3)[0].preprocess(lambda data: data.shuffle(20).batch(3))
            train.pin_round(-2, ["a", "A"], "other", seed=2**70)
            cls.trained_on = contents(train.cohort(-2, ["a", "A"], seed=2**70))
            store["a"] = numbers(100)
            del store["7"]
        cls.location = cls.put_in_backend(path)

    def setUp(self):
        super().setUp()
        self.store = self.enter_context(ds.ClientStore(self.location))

    def test_every_reading_call_is_tried_here(self):
        text = inspect.getsource(Contract)
        for kind in ds.ClientStore, type(self.enter_context(arrays.open_store(self.location))):
            calls = {name for name in dir(kind) if not name.startswith("_")} - WRITES
            self.assertEmpty([name for name in calls if f".{name}" not in text])

    def test_mapping(self):
        store = self.store
        self.assertEqual((list(store), list(store.keys()), len(store)), (IDS, IDS, len(IDS)))
        self.assertEqual({name: values(data) for name, data in store.items()}, CLIENTS)
        self.assertEqual(list(map(values, store.values())), list(CLIENTS.values()))
        for absent in "7", "b", "\U0010ffff":
            self.assertNotIn(absent, store)
            self.assertIsNone(store.get(absent))
            self.assertRaises(KeyError, store.__getitem__, absent)
        self.assertNotIn(7, store)

    def test_facts(self):
        self.assertEqual(self.store.counts(), {name: len(data) for name, data in CLIENTS.items()})
        self.assertEqual(self.store.counts(by=""), {name: dict.fromkeys(data, 1) for name, data in CLIENTS.items()})
        self.assertEqual(self.store.cardinality("A"), len(CLIENTS["A"]))
        self.assertEqual(self.store.element_spec, tf.TensorSpec([], tf.int64))
        self.assertEqual((self.store.metadata["by"], self.store.metadata["classes"].tolist()), ("me", [0, 1, 2]))

    def test_sample(self):
        for size in 0, 6, len(IDS):
            self.assertEqual(self.store.sample(size, 3, seed=1), documented_sample(IDS, size, 3, 1))
        self.assertEqual(self.store.sample(2, 0, among=IDS[:5]), documented_sample(IDS[:5], 2, 0, 0))
        self.assertCountEqual(self.store.sample(len(IDS) - 1, 0, weights=self.store.counts()), set(IDS) - {"empty"})
        self.assertEqual(self.store.sample_poisson(1, 0), IDS)

    def test_rounds(self):
        store = self.store
        self.assertEqual([(run, store.rounds(run)) for run in store.runs()], [("default", [1]), ("other", [-2])])
        self.assertEqual(list(contents(store.round(1)).items()), [(name, FIRST[name]) for name in ("a", "7", "A")])
        self.assertEqual(contents(store.round(-2, "other")), self.trained_on)
        self.assertRaises(KeyError, store.round, 2)

    def test_cohort_stream_and_pooled(self):
        ids = IDS[::-2]
        self.assertEqual(list(contents(self.store.cohort(4, ids)).items()), [(name, CLIENTS[name]) for name in ids])
        expected = [(position, x) for position, name in enumerate(ids) for x in CLIENTS[name]]
        self.assertEqual(values(self.store.stream(4, ids)), expected)
        pooled = self.store.pooled()
        self.store.close()
        self.assertEqual(values(pooled), [x for data in CLIENTS.values() for x in data])

    def test_views_and_their_pickles(self):
        train, test = self.store.subset(["A", "a\0"]).split(0.5)
        batched = pickle.loads(pickle.dumps(test.preprocess(in_pairs)))
        for name in "A", "a\0":
            held_out = values(test[name])
            self.assertEqual((sorted(values(train[name]) + held_out), bool(held_out)), (CLIENTS[name], True))
            self.assertEqual(values(batched[name]), [held_out[n : n + 2] for n in range(0, len(held_out), 2)])
        self.assertCountEqual([name for side in self.store.split(0.25, by="clients") for name in side], IDS)

    def test_arrays(self):
        with arrays.open_store(self.location) as clients:
            self.assertEqual({name: rows[:].tolist() for name, rows in clients.subset(ROWS).items()}, ROWS)
            self.assertEqual(clients.round(1)["7"][:].tolist(), FIRST["7"])
            self.assertEqual(clients.split(0.5)[1]["A"][:].tolist(), values(self.store.split(0.5)[1]["A"]))
            self.assertEqual((clients.counts(), clients.sample(4, 0)), (self.store.counts(), self.store.sample(4, 0)))

    def test_threads(self):
        with concurrent.futures.ThreadPoolExecutor(4) as threads:
            self.assertEqual(list(threads.map(lambda name: values(self.store[name]), IDS)), list(CLIENTS.values()))

    def test_it_is_read_only_and_then_closed(self):
        self.assertRaises(PermissionError, self.store.clear)
        self.store.close()
        for call in len, list, ds.ClientStore.runs, lambda store: store["a"], lambda store: store.metadata:
            self.assertRaisesRegex(ValueError, "closed", call, self.store)

    def test_verify_and_summary(self):
        stores.verify(self.location, ())
        summary = stores.summary(self.location)
        self.assertEqual((summary["clients"], summary["rounds"]), (len(IDS), {"default": [1], "other": [-2]}))

    def test_the_interface_of_a_backend(self):
        source: ClientSource = opening.reopen(self.store._clients.source.state())
        self.addCleanup(source.close)
        listing = source.scan()
        entries = list(listing)
        self.assertEqual(([entry.client_id for entry in entries], list(listing)), (IDS, entries))
        self.assertEqual(source.find([IDS[3], "7", IDS[1]]), [entries[3], entries[1]])
        self.assertEqual(source.ids_at([5, 0, len(IDS) - 1]), [IDS[5], IDS[0], IDS[-1]])
        self.assertEqual([entry for group in source.groups(entries) for entry in group], entries)
        expected = [source.read(name).joined() for name in IDS]
        self.assertEqual([client.joined() for client in source.fetch(entries)], expected)
        for each in source.fetch_each, source.read_each:
            self.assertEqual([client.joined() for _, client in each(entries)], expected)
        self.assertRaises(KeyError, source.require, ["a", "7"])


class FileTest(Contract, absltest.TestCase):
    @staticmethod
    def put_in_backend(path):
        return path


class PublishedTest(Contract, absltest.TestCase):
    """With many shards, and many levels in the index."""

    @staticmethod
    def put_in_backend(path):
        url = f"memory://{path.parent}/published"
        with mock.patch.object(index, "_MOST_IDS", 2), mock.patch.object(shards, "MOST_CLIENTS", 3):
            ds.publish_store(path, url)
        return url


class CopiedBackTest(Contract, absltest.TestCase):
    """A file that was published, copied to another folder, and converted to a file again."""

    @staticmethod
    def put_in_backend(path):
        stores.convert(path, f"{path.parent}/first/", None)
        ds.publish_store(f"file://{path.parent}/first", path.parent / "second")
        stores.convert(path.parent / "second", path.parent / "back.store", None)
        return path.parent / "back.store"


if __name__ == "__main__":
    absltest.main()
