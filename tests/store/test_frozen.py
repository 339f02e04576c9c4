"""A store that a release wrote opens, and can be extended, for good."""

import collections
import hashlib
import itertools
import json
import os
import shutil
import signal
import warnings
from unittest import mock

import tensorflow as tf
from absl.testing import absltest, parameterized

from dataset_serialization import ClientStore, SerializationError, arrays, publish_store
from dataset_serialization._cli import stores
from dataset_serialization._store.core import pin_conditions
from dataset_serialization._store.sqlite.connection import Connection
from testdata import make_release_2, make_release_3
from tests.store.processes import Child
from tests.store.support import StoreTestCase, contents, documented_sample, sql
from tests.support import TESTDATA, values


def elements(labels):
    return [collections.OrderedDict(y=label, x=(label / 3, list(range(label % 3)))) for label in labels]


def schema(path):
    rows = sql(path, "SELECT sql FROM sqlite_master WHERE sql NOT NULL ORDER BY name")
    return ["".join(text.split()) for (text,) in rows], sql(path, "PRAGMA user_version")


def migrate_in_a_fork(path, last_statement):
    """Returns whether the process that migrates was killed, which happens before that statement."""
    if child := os.fork():
        return os.waitpid(child, 0)[1] == signal.SIGKILL
    statements, run = itertools.count(), Connection.run

    def run_or_die(*arguments):
        if next(statements) == last_statement:
            os.kill(os.getpid(), signal.SIGKILL)
        return run(*arguments)

    try:
        with ClientStore(path, "a") as store, mock.patch.object(Connection, "run", run_or_die):
            store.metadata = {"migrated": True}
            store.close()
    finally:
        os._exit(0)


class FrozenTest(StoreTestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", ".*no-such-file")
        shutil.copyfile(TESTDATA / "store-1" / "clients.store", self.path)
        self.labels = json.loads((TESTDATA / "store-1" / "labels.json").read_text())

    def open(self, mode="a"):
        return super().open(mode, allow=["read_files"])  # One client names a file.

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
        self.assertRaisesRegex(ValueError, "no-such-file.*check_files", store.pin_round, 1, ["outside"])
        self.assertRaisesRegex(ValueError, "unseeded", store.pin_round, 2, ["unseeded"])

    @parameterized.parameters("store-2/clients.store", "published-1/clients")
    def test_release_2(self, name):
        self.copy_of(name)
        self.assert_unchanged()

    @parameterized.parameters("store-2/views.store", "published-1/views")
    def test_pinned_views_and_notes_of_release_2(self, name):
        store, notes = self.enter_context(ClientStore(self.copy_of(name))), make_release_2.NOTES
        trained_on = json.loads((TESTDATA / "store-2" / "cohort.json").read_text())
        self.assertEqual(contents(store.round(1)), trained_on)
        view = store.split(0.3)[0].preprocess(make_release_2.noisy_batches)
        self.assertEqual(contents(view.cohort(1, make_release_2.COHORT, seed=make_release_2.SEED)), trained_on)
        for found in (store.metadata, vars(store["pipeline"])):
            self.assertEqual(repr({name: found[name] for name in notes}), repr(notes))
        with arrays.open_store(self.path) as clients:
            held_out = set(clients.round(2)["0"][:]["x"])
        self.assertEqual(held_out, set(range(0, 12, 2)) - {x % 100 for batch in trained_on["0"] for x in batch})

    @parameterized.parameters("store-3/views.store", "published-2/views")
    def test_pins_with_conditions_of_release_3(self, name):
        store = self.enter_context(ClientStore(self.copy_of(name), read_from=make_release_3.OUTSIDE_FILE))
        trained_on = json.loads((TESTDATA / "store-3" / "cohort.json").read_text())
        self.assertEqual(contents(store.round(1)), trained_on)
        self.assertEqual(contents(store.round(2)), {"0": [{"x": 8}, {"x": 10}]})
        self.assertEqual(repr(dict(store.metadata)), repr(make_release_2.NOTES))
        with mock.patch.object(pin_conditions, "first_change", wraps=pin_conditions.first_change) as check:
            self.assertRaisesRegex(SerializationError, "no-such-file-any-more' is missing", store.round, 3)
        self.assertEqual(check.call_args.args[1][""].sha256, hashlib.sha256(make_release_3.OUTSIDE_TEXT).hexdigest())

    def copy_of(self, name):
        self.path = self.folder / "copy"
        return (shutil.copytree if (TESTDATA / name).is_dir() else shutil.copyfile)(TESTDATA / name, self.path)

    def assert_unchanged(self):
        store = self.open("r")
        self.assert_holds(store, self.labels["clients"])
        self.assertEqual(store.sample(3, 1), documented_sample(self.labels["clients"], 3, 1, 0))
        for run, rounds in self.labels["rounds"].items():
            for number, labels in rounds.items():
                self.assert_holds(store.round(int(number), run), labels)
        stores.verify(self.path, ["read_files"])

    def test_reading_changes_nothing(self):
        before = self.path.read_bytes()
        with ClientStore(self.path, "a") as store:
            self.assertLen(values(store.split(0.5)[0].preprocess(lambda client: client.batch(9))["chunked"]), 1)
            self.assertEqual(store.metadata, {})
            self.assertRaises(TypeError, store.update, a="no dataset")
        self.assertEqual(schema(self.path)[1], [(1,)])
        self.assertEqual(self.path.read_bytes()[100:], before[100:])  # SQLite counts its commits in the header.

    @parameterized.product(
        name=["store-1/clients.store", "store-1-rows/clients.store", "store-2/clients.store"],
        refused=[lambda store: store.__delitem__("nobody"), lambda store: store.unpin_round(99)],
    )
    def test_a_refused_write_undoes_the_migration_and_the_store_reads_on(self, name, refused):
        self.copy_of(name)
        store, before = self.open(), schema(self.path)
        first = next(iter(store))
        expected = values(store[first])
        self.assertRaises(KeyError, refused, store)
        self.assertEqual((values(store[first]), schema(self.path)), (expected, before))

    def test_rounds_of_release_2_keep_their_values_in_the_new_format(self):
        self.copy_of("store-2/views.store")
        trained_on = json.loads((TESTDATA / "store-2" / "cohort.json").read_text())
        self.open().pin_round(9, ["0"], seed=1)
        publish_store(self.path, self.folder / "published")
        stores.convert(self.folder / "published", self.folder / "converted", None)
        for path in self.path, self.folder / "published", self.folder / "converted":
            with ClientStore(path) as store, arrays.open_store(path) as clients:
                self.assertEqual(contents(store.round(1)), trained_on)
                self.assertEqual(len(clients.round(9)["0"]), store.cardinality("0"))

    @parameterized.parameters("store-1/clients.store", "store-2/clients.store")
    def test_the_first_write_gives_the_tables_of_a_new_store(self, name):
        self.copy_of(name)
        self.open().metadata = {"migrated": True}
        ClientStore(self.folder / "new", "w").close()
        self.assertEqual(schema(self.path), schema(self.folder / "new"))
        self.assert_unchanged()

    def test_a_migration_survives_a_kill_at_any_statement(self):
        original = self.path.read_bytes()
        for statement in itertools.count():
            for file in self.folder.iterdir():
                file.unlink()
            self.path.write_bytes(original)
            was_killed = Child(migrate_in_a_fork, self.path, statement).result()
            with ClientStore(self.path) as store:
                self.assertEqual(schema(self.path)[1], [(3 if store.metadata else 1,)])
                self.assertEqual(list(store), sorted(self.labels["clients"]))
                self.assertEqual(store.runs(), list(self.labels["rounds"]))
            self.assertEqual(sql(self.path, "PRAGMA integrity_check"), [("ok",)])
            if not was_killed:
                break
        self.assertGreater(statement, 20)

    @parameterized.parameters("clients.store", "new.store")
    def test_convert(self, name):
        stores.convert(self.path, self.folder / name, None)
        self.path = self.folder / name
        self.assertEqual({file.name for file in self.folder.iterdir()}, {"clients.store", name})
        self.assert_unchanged()

    def test_convert_gives_arrays_each_client_that_is_only_its_elements(self):
        shutil.copyfile(TESTDATA / "store-1-rows" / "clients.store", self.path)
        with arrays.open_store(self.path) as clients:
            self.assertRaisesRegex(SerializationError, "convert", clients.get, "sliced")
            stores.convert(self.path, self.path, "deflate")
            found = {client_id: [row["x"].tolist() for row in rows] for client_id, rows in clients.items()}
            self.assertEqual(clients.round(1)["0"][1]["y"], 2)
        self.assertEqual(found, {"0": [[], [0, 1]], "1": [[0], [0, 1, 2]], "recorded": [[], [0]], "sliced": [[7, 8]]})


if __name__ == "__main__":
    absltest.main()
