"""A published store gives what the store that it came from does."""

import json
import os
import pickle
import threading
from unittest import mock

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import dataset_serialization as ds
from dataset_serialization import arrays
from dataset_serialization._store.published import pages, shards
from tests import support as shared
from tests import test_command
from tests.published import support
from tests.store.support import AWKWARD_IDS, TESTDATA, contents, numbers, values

IDS = [*AWKWARD_IDS, "\ud83d\ude00", "\U0001f600", "long" * 20_000]


class ReadingTest(support.PublishedTestCase):
    def varied(self):
        store = self.open()
        store.update({name: numbers(*range(n, 2 * n + 2)) for n, name in enumerate(IDS)})
        store["pipeline"] = tf.data.Dataset.range(8).shuffle(8, seed=1).take(5)
        store.metadata = {"classes": np.arange(3), "by": "me"}
        store.pin_round(1, ["a", "7", "A"])
        train, _ = store.subset(["a", "A"]).split(0.3)
        train.preprocess(lambda data: data.shuffle(20, seed=2).batch(3)).pin_round(-2, ["a", "A"], "other", seed=2**70)
        store["a"] = numbers(100)
        del store["7"]
        return store

    def assert_alike(self, local, copy):
        ids = list(local)
        self.assertEqual((list(copy), len(copy), copy.counts()), (ids, len(ids), local.counts()))
        self.assertEqual((copy.element_spec, copy.metadata["by"]), (local.element_spec, "me"))
        self.assertEqual(copy.sample(6, 3, seed=1), local.sample(6, 3, seed=1))
        self.assertEqual(contents(copy.cohort(4, ids[::-1])), contents(local.cohort(4, ids[::-1])))
        self.assertEqual([(run, copy.rounds(run)) for run in copy.runs()], [("default", [1]), ("other", [-2])])
        for key in (1, "default"), (-2, "other"):
            self.assertEqual(list(contents(copy.round(*key)).items()), list(contents(local.round(*key)).items()))

    def test_every_reading_call_with_many_shards_and_levels(self):
        local = self.varied()
        with mock.patch.object(pages, "_MOST_IDS", 2), mock.patch.object(shards, "MOST_CLIENTS", 3):
            ds.publish_store(local, self.url)
        with ds.ClientStore(self.url) as store:
            self.assert_alike(local, store)
            self.assertCountEqual(store.sample(len(store), 0), local)
            for absent in "7", "b", "\U0010ffff", 7:
                self.assertNotIn(absent, store)
            self.assertRaises(KeyError, store.__getitem__, "7")
            self.assertRaises(KeyError, store.round, 2)
            views = [s.subset(IDS[:3]).split(0.5)[1].preprocess(lambda data: data.batch(2)) for s in (local, store)]
            self.assertEqual(*(values(view.stream(1, IDS[:3])) for view in views))
            pooled, copy = views[1].pooled(), pickle.loads(pickle.dumps(views[1]))
        self.assertEqual(values(pooled), values(views[0].pooled()))
        self.assertEqual(contents(copy), contents(views[0]))
        for call in len, list, ds.ClientStore.runs, lambda store: store["a"]:
            self.assertRaisesRegex(ValueError, "closed", call, store)
        with arrays.open_store(self.place) as clients:
            self.assertEqual((clients["a"][:].tolist(), list(clients.round(1))), ([100], ["a", "7", "A"]))

    def test_commands_and_copies_in_both_directions(self):
        local, again, back = self.varied(), self.folder / "again", self.folder / "back.store"
        self.assertEqual(test_command.run("convert", self.path, self.url), (0, "", ""))
        ds.publish_store(self.url, again)
        self.assertEqual(test_command.run("convert", f"file://{again}", back), (0, "", ""))
        with ds.ClientStore(back) as store:
            self.assertTrue(back.is_file())
            self.assert_alike(local, store)
        self.assertEqual(test_command.run("convert", back, f"{self.folder}/slash/")[0], 0)
        self.assertEqual(support.kinds_in(self.folder / "slash"), {"store", "index", "shard"})
        summary = json.loads(test_command.run("inspect", "--json", self.url)[1])
        size = sum(path.stat().st_size for path in self.place.iterdir())
        self.assertEqual((summary["clients"], summary["size"]), (len(local), size))
        self.assertEqual(test_command.run("verify", self.url, again)[::2], (0, ""))
        self.assertEqual(test_command.run("head", self.url, "a"), (0, "100\n", ""))

    def test_store_of_version_1(self):
        path = next(TESTDATA.glob("store-1/**/*.store"))
        ds.publish_store(path, self.place)
        with ds.ClientStore(path) as local, ds.ClientStore(self.place) as store:
            finite = [name for name, count in local.counts().items() if count > 0]
            self.assertEqual((store.counts(), store.runs()), (local.counts(), local.runs()))
            self.assertEqual(contents(store.subset(finite)), contents(local.subset(finite)))
            self.assertNotEmpty(finite)

    def test_empty_store(self):
        ds.publish_store(self.open(), "memory://empty", overwrite=True)
        with ds.ClientStore("memory://empty") as store:
            self.assertEqual((list(store), store.element_spec, store.sample(0, 0)), ([], None, []))
            self.assertNotIn("a", store)

    def test_clients_are_audited(self):
        text = self.folder / "lines.txt"
        text.write_text("line\n")
        self.fill({"a": tf.data.TextLineDataset(str(text))})
        ds.publish_store(self.path, self.url)
        self.assertEqual(values(ds.ClientStore(self.url, read_from=self.folder)["a"]), [b"line"])
        self.assertRaises(ds.NotAllowedError, ds.ClientStore(self.url).__getitem__, "a")

    @parameterized.parameters(
        lambda store, url: store.update(a=numbers(1)),
        lambda store, url: store.pop("0"),
        lambda store, url: store.clear(),
        lambda store, url: store.subset(["0"]).pin_round(0, ["0"]),
        lambda store, url: store.compact(),
        lambda store, url: setattr(store, "metadata", {}),
        lambda store, url: ds.ClientStore(url, "w"),
        lambda store, url: ds.ClientStore(url.removeprefix("watched://"), "a"),
        lambda store, url: ds.ClientStore(url + "/new", "a"),
    )
    def test_write_is_refused_with_the_remedy(self, write):
        ds.publish_store(self.numbered(2), self.url)
        self.assertRaisesRegex(PermissionError, "convert.*publish_store", write, ds.ClientStore(self.url), self.url)

    def test_bytes_and_requests(self):
        ds.publish_store(self.numbered(20_000, width=100), self.url)
        with support.watching() as traffic, ds.ClientStore(self.url) as store:
            self.assertEqual(values(store["12345"])[0]["value"][0], 12345)
            self.assertLen(traffic.reads, 5)  # The root, two pages, the graph and the data.
            self.assertLess(sum(traffic.reads), 30_000)
            store.counts()
            traffic.reads.clear()
            store.cohort(0, store.sample(20, 0))
            self.assertLess(sum(traffic.reads), 1.02 * 20 * 1600)

    def test_cohort_is_fetched_at_the_same_time(self):
        ds.publish_store(self.numbered(100), self.url)
        cohort, together = [str(n) for n in range(20, 40, 2)], threading.Barrier(10, timeout=20)
        with support.watching() as traffic, ds.ClientStore(self.url) as store:
            store["0"], store.element_spec
            traffic.before = lambda operation, path: operation == "read" and together.wait()
            self.assertEqual(list(store.cohort(0, cohort)), cohort)
            self.assertLen(values(store.stream(0, cohort)), 20)

    def test_arrays_need_no_tensorflow_and_survive_a_fork(self):
        ds.publish_store(self.numbered(3), self.place)
        script = """if True:
            import os, sys
            from dataset_serialization import arrays
            clients = arrays.open_store("file://" + sys.argv[1])
            if not os.fork():
                os._exit(int(clients["2"][0]["value"][0]))
            print(os.waitstatus_to_exitcode(os.wait()[1]), "tensorflow" in sys.modules)
        """
        result = shared.python("-c", script, self.place)
        self.assertEqual(result.stdout, "2 False\n", result.stderr)

    def test_odd_folder_name(self):
        place = self.folder / "a [b]*::c?d #é"
        ds.publish_store(self.numbered(2), place)
        ds.publish_store(self.numbered(1), place, overwrite=True)
        self.assertEqual((self.values_at(place), len(os.listdir(place))), ({"0": 0}, 3))


if __name__ == "__main__":
    absltest.main()
