"""A store read as NumPy arrays."""

import pickle
import subprocess
import sys

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

from dataset_serialization import CorruptDataError, SerializationError, arrays
from tests.store.support import StoreTestCase, contents, flip_a_bit, numbers
from tests.support import TESTDATA, values

D = tf.data.Dataset
WITHOUT_TENSORFLOW = """
import sys
from dataset_serialization import arrays
with arrays.open_store(sys.argv[1]) as clients:
    test = clients.subset(clients.sample(2, 0)).split(1.0)[1]
    print(test["0"][:].tolist(), test.counts(), clients.round(1)["1"][0], dict(clients.metadata))
print("tensorflow" in sys.modules)
"""


def listed(clients):
    return {client_id: rows[:].tolist() for client_id, rows in clients.items()}


class ArraysTest(StoreTestCase):
    def rows(self):
        return self.enter_context(arrays.open_store(self.path))

    def test_never_imports_tensorflow(self):
        store = self.open()
        store.add_partitioned(np.arange(4), lambda x: x % 2)
        store.pin_round(1, ["1"])
        store.metadata = {"alpha": 0.5}
        printed = subprocess.check_output([sys.executable, "-c", WITHOUT_TENSORFLOW, self.path], cwd=TESTDATA.parent)
        self.assertEqual(printed.decode().splitlines(), ["[0, 2] {'0': 2, '1': 2} 1 {'alpha': 0.5}", "False"])

    def test_gives_what_the_store_does(self):
        store = self.open()
        store.add_partitioned(np.arange(60), lambda x: x * x % 7)
        for choose in (
            lambda clients: clients,
            lambda clients: clients.subset(["4", "0"]).split(0.3, seed=2)[0].split(0.5)[1],
            lambda clients: clients.split(0.5, seed=1, by="clients")[1],
        ):
            view, rows = choose(store), pickle.loads(pickle.dumps(choose(self.rows())))
            self.assertEqual((listed(rows), rows.counts(), len(rows)), (contents(view), view.counts(), len(view)))
            self.assertEqual(rows.sample(2, 5, seed=1), view.sample(2, 5, seed=1))
            self.assertRaises(KeyError, rows.__getitem__, "nobody")

    @parameterized.parameters(None, "deflate")
    def test_every_client_that_is_only_its_elements(self, compression):
        sliced = D.from_tensor_slices({"text": ["a", "bc"], "ragged": tf.ragged.constant([[1], [2, 3]])})
        self.fill({"sliced": sliced}, compression=compression)
        self.fill({"recorded": sliced.prefetch(1).with_options(options_with_threads())}, record="all")
        for rows in self.rows().values():
            copy = pickle.loads(pickle.dumps(rows))
            self.assertEqual((copy[:]["text"].tolist(), copy[1]["ragged"].tolist()), ([b"a", b"bc"], [2, 3]))
            self.assertFalse(rows[1]["ragged"].flags.writeable)
        self.assertEqual(self.open("r")["recorded"].options().threading.private_threadpool_size, 3)

    def test_pinned_rounds(self):
        store = self.open()
        store["a"] = numbers(*range(10))
        train = store.split(0.3)[0]
        train.pin_round(1, ["a"])
        train.preprocess(lambda client: client.batch(2)).pin_round(2, ["a"])
        expected = values(train["a"])
        store.clear()
        self.assertEqual(listed(self.rows().round(1)), {"a": expected})
        self.assertRaisesRegex(SerializationError, "preprocessing", self.rows().round, 2)

    def test_errors_name_the_client_and_the_remedy(self):
        self.fill({"lazy": numbers(1).repeat(2), "bad": numbers(*range(99))})
        flip_a_bit(self.path, "bad")
        clients = self.rows()
        self.assertRaisesRegex(SerializationError, "'lazy'.*record=.all", clients.get, "lazy")
        self.assertRaisesRegex(CorruptDataError, "'bad'", clients.get, "bad")
        clients.close()
        self.assertRaisesRegex(ValueError, "closed", clients.get, "bad")

    def test_metadata(self):
        store = self.open()
        self.assertEqual(store.metadata, {})
        notes = {"names": ["é", None, 2**70, 0.1], "dict": {"array": True}}
        store.metadata = {**notes, "mean": np.arange(3, dtype=np.float16)}
        store.clear()
        for found in (self.open("r").metadata, self.rows().metadata):
            self.assertEqual({name: found[name] for name in notes}, notes)
            self.assertEqual((found["mean"].dtype, found["mean"].tolist()), (np.float16, [0, 1, 2]))
            with self.assertRaises(TypeError):
                found["more"] = 1
        self.assertRaisesRegex(TypeError, "odd", setattr, store, "metadata", {"odd": object()})
        self.assertRaises(PermissionError, setattr, self.open("r"), "metadata", {})
        self.assertEqual(self.open("w").metadata, {})


def options_with_threads():
    options = tf.data.Options()
    options.threading.private_threadpool_size = 3
    return options


if __name__ == "__main__":
    absltest.main()
