"""The package beside the real TensorFlow Federated. Whatever starts its runtime is in runtime_cases.py."""

import collections
import os
import pathlib
import pickle
import subprocess
import sys

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff
from absl.testing import absltest, parameterized
from tensorflow_federated.proto.v0 import executor_pb2

from dataset_serialization import ClientStore, SerializationError, federated
from tests import support
from tests.docs.test_examples_in_docstrings import NEEDS_TFF, PUBLIC, failures_of
from tests.store.support import StoreTestCase, contents, numbers
from tests.support import values

D = tf.data.Dataset
Fields = collections.OrderedDict
Point = collections.namedtuple("Point", ["y", "x"])
Sorted = collections.namedtuple("Sorted", ["a", "b"])
ROOT = pathlib.Path(__file__).parents[2]


class SequenceTest(parameterized.TestCase):
    @parameterized.parameters(Fields, Point, dict)
    def test_tff_reads_unsorted_fields(self, container):
        data = federated.serialize_sequence_value(D.from_tensors(Fields(z=container(y=100, x=1), a=("text",))))
        value = executor_pb2.Value(sequence=executor_pb2.Value.Sequence.FromString(data))
        dataset, _ = tff.framework.deserialize_value(value)
        self.assertEqual(values(dataset), [Fields(z={"y": 100, "x": 1}, a=(b"text",))])

    def test_reads_unsorted_fields_from_tff(self):
        source = D.from_tensors(Fields(z=Fields(y=100, x=1), a=2))
        written_type = tff.SequenceType(tff.types.tensorflow_to_type(source.element_spec))
        value, _ = tff.framework.serialize_value(source, written_type)
        for message in (value, value.sequence, value.sequence.SerializeToString()):
            dataset, sequence_type = federated.deserialize_sequence_value(message)
            self.assertEqual(values(dataset), [Fields(z=Fields(y=100, x=1), a=2)])
            self.assertIsInstance(sequence_type, tff.SequenceType)
            self.assertTrue(sequence_type.is_equivalent_to(written_type))


class ClientDataTest(StoreTestCase):
    def client_data(self, clients, **options):
        with ClientStore(self.path, "w", **options) as store:
            store.update(clients)
            return federated.as_client_data(store)

    def test_by_id_pooled_and_preprocessed(self):
        data = self.client_data({"O'Brien": numbers(1, 2), "b": numbers(3)})
        self.assertIsInstance(data, tff.simulation.datasets.ClientData)
        self.assertEqual(
            (data.client_ids, data.element_type_structure), (["O'Brien", "b"], tf.TensorSpec([], tf.int64))
        )
        self.assertEqual(values(data.create_tf_dataset_for_client("O'Brien")), [1, 2])
        self.assertRaisesRegex(ValueError, "stranger", data.create_tf_dataset_for_client, "stranger")
        self.assertCountEqual(values(data.create_tf_dataset_from_all_clients(seed=1)), [1, 2, 3])
        tenfold = data.preprocess(lambda client: client.map(lambda x: x * 10))
        self.assertEqual(values(tenfold.create_tf_dataset_for_client("b")), [30])
        self.assertCountEqual(values(tenfold.create_tf_dataset_from_all_clients()), [10, 20, 30])
        halves = data.train_test_client_split(data, 1)
        self.assertCountEqual([values(client) for half in halves for client in half.datasets()], [[1, 2], [3]])
        self.assertEqual(values(pickle.loads(pickle.dumps(data)).serializable_dataset_fn(tf.constant("b"))), [3])

    def test_a_symbolic_id_gives_the_readers_containers(self):
        self.fill({"a": D.from_tensors(Point(y=100, x=1))})
        own = Fields(y=tf.TensorSpec([], tf.int32), x=tf.TensorSpec([], tf.int32))
        data = federated.as_client_data(self.open("r", element_spec=own))
        self.assertEqual(values(data.create_tf_dataset_from_all_clients()), [Fields(y=100, x=1)])

    def test_no_way_out_gives_a_namedtuple_with_unsorted_fields(self):
        element = (Point(y=100, x=1), Sorted(a=tf.ragged.constant([[2]]), b=3))
        data = self.client_data({"a": D.from_tensors(element)})
        swapped = data.preprocess(lambda client: client.map(lambda point, rest: (Point(point.x, point.y), rest)))
        for each, expected in ((data, [("y", 100), ("x", 1)]), (swapped, [("y", 1), ("x", 100)])):
            for dataset in (
                each.create_tf_dataset_for_client("a"),
                each.serializable_dataset_fn("a"),
                each.create_tf_dataset_from_all_clients(),
                *each.datasets(),
            ):
                [(point, rest)] = dataset
                self.assertEqual((list(point.items()), rest.b), (expected, 3))
                self.assertEqual(dataset.element_spec, each.element_type_structure)

    def test_the_export_keeps_to_the_stores_grant(self):
        self.fill({"a": tf.data.TextLineDataset(__file__).take(1)})
        pooled = federated.as_client_data(self.open("r", read_from=__file__)).create_tf_dataset_from_all_clients()
        self.assertEqual(values(pooled), [__doc__.join(['"""'] * 2).encode()])
        with self.assertRaisesRegex(SerializationError, "read_from"):
            federated.as_client_data(self.open("r")).create_tf_dataset_from_all_clients()

    def test_only_a_symbolic_id_needs_the_export(self):
        data = self.client_data({"files": tf.data.TextLineDataset(__file__).take(1)}, embed_files=True)
        self.assertLen(values(data.preprocess(lambda client: client).create_tf_dataset_for_client("files")), 1)
        with self.assertRaisesRegex(SerializationError, "'files' cannot be exported"):
            _ = data.dataset_computation

    def test_writes_after_tensorflow_has_read_reach_other_processes(self):
        store = self.open()
        store["a"] = numbers(1)
        self.assertEqual(values(federated.as_client_data(store).create_tf_dataset_from_all_clients()), [1])
        store["b"] = numbers(2)
        count = "import sqlite3, sys; print(*sqlite3.connect(sys.argv[1]).execute('SELECT count(*) FROM clients'))"
        self.assertEqual(subprocess.check_output([sys.executable, "-c", count, self.path], text=True), "(2,)\n")

    def test_what_is_no_client_data(self):
        self.assertRaisesRegex(ValueError, "at least one client", self.client_data, {})
        self.assertRaisesRegex(TypeError, "ClientStore", federated.as_client_data, self.path)
        self.assertRaisesRegex(TypeError, "ClientData", federated.save_client_data, {}, self.path)

    def test_save_client_data(self):
        source = tff.simulation.datasets.TestClientData(
            {"a": Fields(y=np.array([0.1]), x=["é"]), "b": Fields(y=np.ones(1), x=["x"])}
        )
        federated.save_client_data(source, self.path)
        self.assertEqual(contents(self.open("r")), {"a": [Fields(y=0.1, x="é".encode())], "b": [Fields(y=1, x=b"x")]})
        self.assertRaises(FileExistsError, federated.save_client_data, source, self.path)

    def test_a_copy_of_sql_client_data_outlives_its_source(self):
        database = str(self.folder / "source.sqlite")
        client = D.from_tensor_slices(Fields(x=np.array([1, 2])))
        tff.simulation.datasets.save_to_sql_client_data(["a"], lambda _: client, database)
        federated.save_client_data(
            tff.simulation.datasets.load_and_parse_sql_client_data(database, client.element_spec), self.path
        )
        os.remove(database)
        self.assertEqual(contents(self.open("r", allow=())), {"a": values(client)})


class DocstringTest(support.TestCase):
    @parameterized.parameters(*NEEDS_TFF)
    def test_example(self, name):
        report = failures_of(PUBLIC[name].__doc__, self.folder())
        self.assertFalse(report, f"\n{report}")


class RuntimeTest(absltest.TestCase):
    def test_in_tffs_own_runtime(self):
        """In a process of its own, because only a process without threads can enter a network namespace."""
        script = (
            "import loopback_only; loopback_only.enter(); from tests.tff import runtime_cases; runtime_cases.main()"
        )
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "examples"), *sys.path])}
        done = subprocess.run(
            [sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=600
        )
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertRegex(done.stderr, r"Ran [1-9]\d* tests")


if __name__ == "__main__":
    absltest.main()
