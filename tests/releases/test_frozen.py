"""What a release stored opens for good, whichever TensorFlow wrote it. So do the programs written against it."""

import json
import pickle
import sys
import types
from unittest import mock

import tensorflow as tf
from absl.testing import absltest, parameterized

import dataset_serialization as ds
from dataset_serialization import _pickled_datasets
from testdata import make_blobs, make_release_2, make_release_3
from tests import support
from tests.releases.public_names import MODULES, declaration, public_things
from tests.support import TESTDATA
from tests.values import test_type_specs

# The frozen blobs name a spec's class by the module that held it when they were written.
sys.modules["tests.test_type_specs"] = test_type_specs

WRITERS = ("tensorflow-2.14.1", "tensorflow-2.22.0")
WRITERS_OF_2 = ("tensorflow-2.14.1", "tensorflow-2.22.1")


class FrozenTest(support.TestCase):
    def assert_holds(self, dataset, expected):
        found = make_blobs.summary(dataset)
        self.assertEqual(found["first"], expected["first"])
        self.assertIn(expected["cardinality"], (found["cardinality"], tf.data.UNKNOWN_CARDINALITY))

    @parameterized.product(writer=WRITERS, name=list(make_blobs.BUILDERS))
    def test_blob(self, writer, name):
        folder = TESTDATA / "blob-1" / writer
        expected = json.loads((folder / "expected.json").read_text())[name]
        self.assert_holds(ds.load_dataset(folder / f"{name}.zip"), expected)

    @parameterized.product(writer=WRITERS_OF_2, name=list(make_release_2.BUILDERS))
    def test_blob_of_version_2(self, writer, name):
        folder = TESTDATA / "blob-2" / writer
        expected = json.loads((folder / "expected.json").read_text())[name]
        self.assert_holds(ds.load_dataset(folder / f"{name}.zip", mmap=name not in make_blobs.DEFLATED), expected)

    @parameterized.parameters(*WRITERS_OF_2)
    def test_rows_and_notes_of_version_2(self, writer):
        folder = TESTDATA / "blob-2" / writer
        row = ds.arrays.load_arrays(folder / "rows_of_every_kind.zip")[2]
        found = [row["text"], row["matrix"].tolist(), row["ragged"].row_splits.tolist(), list(row["nested"])]
        self.assertEqual(found, [b"100", [[b"2", b"2"]] * 2, [0, 2, 3], [0, 1]])
        with self.assertWarnsRegex(UserWarning, "no-such-file"):
            dataset = ds.load_dataset(folder / "notes.zip", read_from="/no-such-file")
        for notes in (vars(dataset), ds.inspect_dataset(folder / "notes.zip").metadata):
            self.assertEqual(repr({name: notes[name] for name in make_release_2.NOTES}), repr(make_release_2.NOTES))
        self.assertEqual(dataset._batch_size, 3)

    @parameterized.parameters(*WRITERS_OF_2)
    def test_pickle_with_code(self, writer):
        """Python 3.11 wrote it, which is the version that the tests run on."""
        with mock.patch.object(_pickled_datasets, "_senders_options", None):
            dataset = pickle.loads((TESTDATA / "pickle-2" / f"{writer}.pickle").read_bytes())
        self.assertEqual(support.values(dataset.take(3)), [10, 20, 30])

    def test_parquet(self):
        expected = make_release_3.elements_of_every_kind()
        rows = ds.tables.to_dataset(TESTDATA / "parquet-1" / "rows.parquet")
        self.assertEqual(
            (rows.element_spec, support.exact_pass(rows)), (expected.element_spec, support.exact_pass(expected))
        )
        with ds.ClientStore(self.folder() / "clients.store", "w") as store:
            store.add_partitioned(TESTDATA / "parquet-1" / "clients.parquet", "client_id", drop_key=True)
            found = {client_id: support.exact_pass(client) for client_id, client in store.items()}
        self.assertEqual(found, {"007": support.exact_pass(expected), "7": support.exact_pass(expected.skip(2))})

    def test_pickled_rows(self):
        pickled = pickle.loads((TESTDATA / "pickle-2" / "rows.pickle").read_bytes())
        self.assertEqual([rows[:]["x"].tolist() for rows in pickled], [[1, 3, 5, 7, 9, 11], [7]])

    @parameterized.parameters(2, 5)
    def test_pickle(self, protocol):
        folder = TESTDATA / "pickle-1"
        with mock.patch.object(_pickled_datasets, "_senders_options", None):
            dataset = pickle.loads((folder / f"protocol-{protocol}.pickle").read_bytes())
            self.assertEqual(_pickled_datasets._senders_options.max_recorded_elements, 7)
        self.assert_holds(dataset, json.loads((folder / "expected.json").read_text()))

    def test_state_of_a_pickled_store(self):
        path = str(self.folder() / "store")
        with ds.ClientStore(path, "w") as original:
            original["a"] = support.D.range(2)
        state = {"path": path, "writable": False, "timeout": 60, "allow": [], "element_spec": None}
        store = object.__new__(ds.ClientStore)
        store.__setstate__({**state, "options": {"record": "all", "compression": None}})
        with store:
            self.assertEqual(support.values(store["a"]), [0, 1])


class InterfaceTest(support.TestCase):
    def test_signatures(self):
        """A line of that file may gain an optional argument. No other change to it is allowed."""
        found = sorted(declaration(*thing) for thing in public_things())
        self.assertSequenceEqual(found, (TESTDATA / "interface.txt").read_text().splitlines())

    def test_every_public_name_has_a_docstring(self):
        self.assertEmpty([label for label, value in public_things() if not value.__doc__])

    def test_nothing_else_of_the_package_is_public(self):
        for module in MODULES:
            own = [
                name
                for name, value in vars(module).items()
                if not name.startswith("_") and isinstance(value, (type, types.FunctionType))
                if value.__module__ == module.__name__
            ]
            self.assertContainsSubset(own, module.__all__)


if __name__ == "__main__":
    absltest.main()
