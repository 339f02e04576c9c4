"""What is particular to reading a published store. tests/store/test_contract.py has what it shares with a file."""

import json
import os
import threading

import tensorflow as tf
from absl.testing import absltest, parameterized

import dataset_serialization as ds
from tests import support as shared
from tests.command import test_command
from tests.published import support
from tests.store.support import contents, numbers
from tests.support import TESTDATA, values


class ReadingTest(support.PublishedTestCase):
    def test_commands(self):
        self.fill({"a": numbers(100), "b": numbers(1)})
        self.assertEqual(test_command.run("convert", self.path, self.url), (0, "", ""))
        self.assertEqual(test_command.run("convert", self.url, f"{self.folder}/slash/")[0], 0)
        self.assertEqual(support.kinds_in(self.folder / "slash"), {"store", "index", "shard"})
        summary = json.loads(test_command.run("inspect", "--json", self.url)[1])
        size = sum(path.stat().st_size for path in self.place.iterdir())
        self.assertEqual((summary["clients"], summary["size"]), (2, size))
        self.assertEqual(test_command.run("verify", self.url, self.folder / "slash")[::2], (0, ""))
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
