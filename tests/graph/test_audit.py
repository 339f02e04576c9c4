"""The load policy. Network names are `ram://` URLs, which reach nothing outside the process."""

import contextlib
import sqlite3

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import dataset_serialization as ds
from dataset_serialization import _reader
from dataset_serialization._graph.ir import ops
from dataset_serialization._options import permissions
from dataset_serialization._tensorflow import protos, runtime
from tests import support
from tests.pipelines import static_table, write_text
from tests.support import INT, D, values

EVERYTHING = ("read_files", "write_files", "network")


def doing(action):
    def stage(x):
        with tf.control_dependencies([action()]):
            return tf.identity(x)

    return D.range(2).map(stage)


def nested(graph):
    """A dataset that builds another from a graph, which may be a function of a number."""

    def build(number):
        variant = tf.raw_ops.DatasetFromGraph(graph_def=graph(number) if callable(graph) else graph)
        return tf.data.experimental.from_variant(variant, INT)

    return D.range(1).flat_map(build)


def foreign(dataset, allow=EVERYTHING):
    """Reads the graph that TensorFlow writes, which has had none of the writer's passes."""
    return _reader.read_graph(support.graph_of(dataset), dataset.element_spec, allow=permissions(allow))


WRITERS = {
    "WriteFile": lambda path: doing(lambda: tf.io.write_file(path, "x")),
    "PrintV2": lambda path: doing(lambda: tf.print("x", output_stream=f"file://{path}")),
    "CacheDatasetV2": lambda path: D.range(2).cache(path),
    "SnapshotDatasetV2": lambda path: D.range(2).snapshot(path),
    "SaveV2": lambda path: doing(
        lambda: tf.raw_ops.SaveV2(prefix=path, tensor_names=["a"], shape_and_slices=[""], tensors=[1])
    ),
}


class EffectsTest(support.TestCase):
    def test_every_registered_op_is_classified(self):
        self.assertEmpty(set(runtime.registered_ops()) - ops.CLASSIFIED, "sort these into op_effects.txt")

    def test_every_op_that_reads_files_has_its_input_named(self):
        """Otherwise `read_from` would have nothing to judge."""
        self.assertContainsSubset(ops.BY_EFFECT["read_files"], ops.PATH_INPUTS)

    def test_each_path_input_exists(self):
        for op, names in ops.PATH_INPUTS.items():
            if known := ops.signature(op):
                self.assertContainsSubset(names, [argument.name for argument in known.definition.input_arg], op)

    @parameterized.parameters(*WRITERS)
    def test_writing_is_refused_and_nothing_is_written(self, op):
        folder = self.folder()
        dataset = WRITERS[op](str(folder / "out"))
        blob = ds.serialize_dataset(dataset)
        before = list(folder.rglob("*"))
        with self.assertRaisesRegex(ds.NotAllowedError, f"{op} in the stage (map|cache|snapshot).*allow=.*write_files"):
            ds.deserialize_dataset(blob)
        self.assertEqual(list(folder.rglob("*")), before)
        self.assertEqual(ds.inspect_dataset(blob).needs, ("write_files",))
        self.assertEqual(values(ds.deserialize_dataset(blob, allow=["write_files"])), [0, 1])
        self.assertNotEqual(list(folder.rglob("*")), before)

    def test_reading_needs_read_files(self):
        blob = ds.serialize_dataset(tf.data.TextLineDataset(write_text(self.folder() / "a.txt", "x")))
        with self.assertRaisesRegex(PermissionError, "TextLineDataset.*read_files"):
            ds.deserialize_dataset(blob)

    def test_attribute_that_names_a_file(self):
        def decode(x):
            return tf.io.decode_proto(x, "a.B", [], [], descriptor_source="/descriptors.pb").sizes

        self.assertEqual(
            ds.inspect_dataset(ds.serialize_dataset(D.from_tensors("").map(decode))).needs, ("read_files",)
        )

    def test_printing_and_a_memory_cache_need_nothing(self):
        self.assertEqual(ds.inspect_dataset(ds.serialize_dataset(doing(lambda: tf.print("x")).cache())).needs, ())

    @parameterized.parameters(1, 5000)
    def test_url_counts_as_network(self, copies):
        url = f"ram://audit/{copies}.txt"
        tf.io.write_file(url, "far")
        blob = ds.serialize_dataset(D.from_tensor_slices([url] * copies).map(tf.io.read_file).take(1))
        self.assertEqual(ds.inspect_dataset(blob).needs, ("network", "read_files"))
        with self.assertRaisesRegex(ds.NotAllowedError, "ReadFile.*network"):
            ds.deserialize_dataset(support.with_manifest(blob, files=[]))
        self.assertEqual(values(ds.deserialize_dataset(blob, allow=EVERYTHING)), [b"far"])

    def test_computed_url_fails_when_it_is_opened(self):
        tf.io.write_file("ram://audit/b.txt", "far")
        blob = ds.serialize_dataset(D.from_tensors("ram:").map(lambda start: tf.io.read_file(start + "//audit/b.txt")))
        with self.assertRaisesRegex(tf.errors.OpError, "allow=.*network"):
            list(ds.deserialize_dataset(blob, allow=["read_files"]))
        self.assertEqual(values(ds.deserialize_dataset(blob, allow=EVERYTHING)), [b"far"])

    def test_data_service_counts_as_network(self):
        blob = support.with_nodes(
            ds.serialize_dataset(D.range(2).take(1)),
            "TakeDataset",
            lambda node: setattr(node, "op", "DataServiceDatasetV4"),
        )
        with self.assertRaisesRegex(ds.NotAllowedError, "DataServiceDatasetV4.*network"), support.without_validation():
            ds.deserialize_dataset(blob)

    def test_database_is_only_read(self):
        path = self.folder() / "rows #1?.db"
        with contextlib.closing(sqlite3.connect(path)) as connection:
            connection.executescript("CREATE TABLE t (n); INSERT INTO t VALUES (4);")

        def query(text):
            return ds.serialize_dataset(tf.data.experimental.SqlDataset("sqlite", str(path), text, (tf.int64,)))

        with self.assertRaisesRegex(ds.NotAllowedError, "write_files"):
            ds.deserialize_dataset(query("DELETE FROM t RETURNING n"))
        blob = query("select n from t")
        self.assertEqual(values(ds.deserialize_dataset(blob, read_from=path)), [(4,)])
        path.unlink()
        with self.assertWarnsRegex(UserWarning, "missing"), self.assertRaises(tf.errors.OpError):
            list(ds.deserialize_dataset(blob, read_from=path))
        self.assertFalse(path.exists())

    def test_unknown_op_is_refused_by_name(self):
        blob = ds.serialize_dataset(D.range(2).map(tf.negative))
        blob = support.with_nodes(blob, "Neg", lambda node: setattr(node, "op", "FutureOp"))
        with self.assertRaisesRegex(ds.NotAllowedError, "FutureOp in the stage map.*allow=.*'FutureOp'"):
            ds.deserialize_dataset(blob)
        blob = support.with_manifest(blob, writer={"tensorflow": "9.1.0"})
        with self.assertRaisesRegex(ds.SerializationError, f"FutureOp.*{tf.__version__} lacks.*9.1.0"):
            ds.deserialize_dataset(blob, allow=["FutureOp"])

    def test_unknown_op_runs_once_it_is_allowed(self):
        blob = ds.serialize_dataset(D.range(2).map(tf.negative))
        with (
            absltest.mock.patch.object(ops, "CLASSIFIED", ops.CLASSIFIED - {"Neg"}),
            absltest.mock.patch("dataset_serialization._graph.read.audit._HARMLESS", ops.COMPUTE - {"Neg"}),
        ):
            self.assertEqual(ds.inspect_dataset(blob).needs, ("Neg",))
            self.assertEqual(values(ds.deserialize_dataset(blob, allow=["Neg"])), [0, -1])

    def test_attribute_of_a_newer_tensorflow(self):
        blob = ds.serialize_dataset(D.range(2).take(1))

        def with_flag(name):
            return support.with_nodes(blob, "TakeDataset", lambda node: setattr(node.attr[name], "b", True))

        self.assertEqual(values(ds.deserialize_dataset(with_flag("force_synchronous"))), [0])
        with self.assertRaisesRegex(ds.SerializationError, "'backwards' of the op TakeDataset"):
            ds.deserialize_dataset(with_flag("backwards"))

    def test_python_is_never_allowed(self):
        calls = []
        dataset = doing(lambda: tf.numpy_function(calls.append, [0], []))
        with self.assertRaisesRegex(ds.NotAllowedError, "PyFunc.*no value of allow"):
            foreign(dataset, [*EVERYTHING, "PyFunc"])
        self.assertEmpty(calls)


class NestedGraphTest(support.TestCase):
    @parameterized.parameters(foreign, support.round_trip)
    def test_is_audited_like_any_other(self, read):
        path = self.folder() / "out"
        dataset = nested(support.graph_of(nested(support.graph_of(WRITERS["WriteFile"](str(path))))))
        with self.assertRaisesRegex(ds.NotAllowedError, "WriteFile"):
            read(dataset, allow=["read_files"])
        self.assertFalse(path.exists())
        self.assertEqual(values(read(dataset, allow=["write_files"])), [0, 1])

    def test_computed_graph_is_refused_by_the_reader_and_recorded_by_the_writer(self):
        graph = support.graph_of(D.range(3))
        dataset = nested(lambda number: tf.strings.substr(graph, number, np.int64(len(graph))))
        with self.assertRaisesRegex(ds.NotAllowedError, "DatasetFromGraph.*run time"):
            foreign(dataset, [*EVERYTHING, "DatasetFromGraph"])
        self.assertEqual(values(support.round_trip(dataset)), [0, 1, 2])


class ReceiversStateTest(support.TestCase):
    def setUp(self):
        self.secret = tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[], shared_name="secret")
        tf.raw_ops.AssignVariableOp(resource=self.secret, value=np.int64(42))

    def read(self, handle):
        return D.range(1).map(lambda _: tf.raw_ops.ReadVariableOp(resource=handle(), dtype=tf.int64))

    def test_variable_is_not_found_by_name(self):
        dataset = self.read(lambda: tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[], shared_name="secret"))
        self.assertEqual(values(support.round_trip(dataset)), [42])  # The sender's own, recorded.
        with self.assertRaises(tf.errors.OpError):
            list(foreign(dataset))

    def test_handle_cannot_be_parsed(self):
        serialized = tf.io.serialize_tensor(self.secret).numpy()
        with self.assertRaisesRegex(ds.NotAllowedError, "ParseTensor"):
            foreign(self.read(lambda: tf.io.parse_tensor(serialized, tf.resource)))

    def test_handle_cannot_be_a_constant(self):
        table = tf.lookup.experimental.DenseHashTable(tf.int64, tf.int64, -1, -2, -3)
        with self.assertRaisesRegex(ds.NotAllowedError, "handle"):
            foreign(D.range(1).map(table.lookup))

    def test_cache_is_not_found_by_name(self):
        scale = tf.Variable(1, dtype=tf.int64)
        cached = D.range(3).map(lambda x: x * scale).cache()
        list(cached)
        scale.assign(2)
        self.assertEqual(values(foreign(cached)), [0, 2, 4])

    def test_table_is_not_found_by_name(self):
        own = static_table(["a"], [1], name="own")
        graph = protos.GraphDef.FromString(support.graph_of(D.from_tensors("a").map(static_table(["a"], [2]).lookup)))
        [table] = [node for node in graph.node if node.op == "HashTableV2"]
        table.attr["shared_name"].s = own._shared_name.encode()
        restored = _reader.read_graph(graph.SerializeToString(), tf.TensorSpec([], tf.int32), allow=permissions())
        self.assertEqual(values(restored), [2])

    @parameterized.named_parameters(
        ("receivers_function", "MapDataset", lambda node: setattr(node.attr["f"].func, "name", "WriteFile")),
        ("attribute_from_the_caller", "PrintV2", lambda node: setattr(node.attr["output_stream"], "placeholder", "s")),
    )
    def test_graph_that_leaves_something_open(self, op, change):
        with self.assertRaises(ds.CorruptDataError):
            ds.deserialize_dataset(support.with_nodes(ds.serialize_dataset(doing(lambda: tf.print("x"))), op, change))

    def test_path_function_of_the_blob_is_not_trusted(self):
        path = write_text(self.folder() / "a.txt", "private")
        blob = ds.serialize_dataset(D.from_tensors(path).map(tf.io.read_file), embed_files=True)
        members = support.members_of(blob)
        model, functions = support.functions_of(blob)
        [function] = [function for function in functions if function.signature.name.startswith("embedded_path")]
        function.ret["output_0"] = "argument_0"
        edited = support.zip_of({**members, "saved_model.pb": model.SerializeToString()})
        with self.assertRaises(tf.errors.NotFoundError):
            list(ds.deserialize_dataset(support.with_manifest(edited, files=[]), allow=()))


if __name__ == "__main__":
    absltest.main()
