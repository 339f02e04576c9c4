"""A new pickle names nothing private but the functions of `_pickling`, and the names in old ones still import."""

import collections
import io
import pickle
import pkgutil

import numpy as np
from absl.testing import absltest, parameterized

import dataset_serialization as ds
from tests.pickling.test_pickling import PicklingCase
from tests.support import D

NAMED_BY_RELEASE_2 = (
    "_container.rows:_Bytes",
    "_container.rows:_File",
    "_inspection:File",
    "_inspection:Stage",
    "_pickling:unpickle_dataset",
    "_pickling:unpickle_dataset_with_code",
    "_rows.form:_form_of_text",
    "_rows.rows:_reopen",
    "_rows.rows:from_packed",
    "_structure.classes:_unpickle_rebuilt",
)


class NotingUnpickler(pickle.Unpickler):
    def __init__(self, data):
        super().__init__(io.BytesIO(data))
        self.modules = set()

    def find_class(self, module, name):
        self.modules.add(module)
        return super().find_class(module, name)


class PickledNamesTest(PicklingCase):
    def things(self):
        folder = self.folder()
        point = collections.namedtuple("Point", "x y", module="not_loaded")
        ds.save_dataset(D.from_tensors(point(1, 2)), folder / "point.zip", record="all")
        with ds.ClientStore(folder / "clients.store", "w") as store:
            store["a"] = D.from_tensor_slices(np.arange(4))
        store = self.enter_context(ds.ClientStore(folder / "clients.store"))
        clients = self.enter_context(ds.arrays.open_store(folder / "clients.store"))
        return {
            "dataset": D.range(3),
            "rows of a file": ds.arrays.load_arrays(folder / "point.zip"),
            "rows of bytes": ds.arrays.load_arrays((folder / "point.zip").read_bytes()),
            "rows of a client": clients["a"],
            "rebuilt namedtuple": next(ds.load_dataset(folder / "point.zip").as_numpy_iterator()),
            "inspection": ds.inspect_dataset(folder / "point.zip"),
            "store": store,
            "view": store.split(0.5)[0].preprocess(lambda client: client.batch(2)),
            "arrays": clients,
            "partitioner": ds.partitioners.dirichlet(2, "y", 0.5, seed=1),
        }

    def test_new_pickles(self):
        private = {}
        for name, thing in self.things().items():
            unpickler = NotingUnpickler(pickle.dumps(thing))
            copy = unpickler.load()
            if hasattr(copy, "close"):
                copy.close()
            if found := {module for module in unpickler.modules if module.startswith("dataset_serialization._")}:
                private[name] = found
        self.assertEqual(private, {name: {"dataset_serialization._pickling"} for name in private})
        self.assertIn("dataset", private)

    @parameterized.parameters(*NAMED_BY_RELEASE_2)
    def test_old_name_still_imports(self, name):
        """`replay/test_frozen_seeds.py` loads that release's pickles, with its partitioners."""
        self.assertTrue(callable(pkgutil.resolve_name(f"dataset_serialization.{name}")))


if __name__ == "__main__":
    absltest.main()
