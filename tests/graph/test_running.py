"""A lone `from_tensor_slices` is built without a graph, and must come out as a graph would give it."""

from unittest import mock

import tensorflow as tf
from absl.testing import absltest, parameterized

import dataset_serialization as ds
from dataset_serialization._graph.runtime import evaluation
from dataset_serialization._tensorflow import protos
from tests import support

D = tf.data.Dataset


def source_of(dataset):
    [node] = [node for node in protos.GraphDef.FromString(support.graph_of(dataset)).node if "Slice" in node.op]
    return dict(node.attr)


class PlainSlicesTest(support.TestCase):
    @parameterized.parameters(
        lambda: D.from_tensor_slices({"x": tf.ones([100, 784]), "y": tf.range(100)}, name="client"),
        lambda: D.from_tensor_slices((["a", ""], [True, False]), name="strings"),
        lambda: D.from_tensor_slices(tf.zeros([0, 3], tf.float16), name="empty"),
    )
    def test_matches_the_graph(self, build):
        blob = ds.serialize_dataset(build())
        with mock.patch.object(evaluation, "_builder", side_effect=AssertionError):
            direct = ds.deserialize_dataset(blob)
        with mock.patch.object(evaluation, "_is_plain_slices", return_value=False):
            through_graph = ds.deserialize_dataset(blob)
        self.assert_same(support.observe(build()), support.observe(direct))
        self.assertEqual(source_of(direct), source_of(through_graph))

    @parameterized.parameters(
        ("TensorSliceDataset", lambda node: node.ClearField("input")),
        ("TensorSliceDataset", lambda node: node.attr["output_shapes"].list.shape.add()),
        ("TensorSliceDataset", lambda node: node.attr["output_shapes"].list.shape[0].dim.add(size=-5)),
    )
    def test_a_malformed_stage_is_refused(self, op, change):
        blob = support.with_nodes(ds.serialize_dataset(D.from_tensor_slices([1, 2])), op, change)
        self.assertRaises(ds.CorruptDataError, ds.deserialize_dataset, blob)

    @parameterized.parameters(("float32", [2]), ("int64", []), ("int32", [3]))
    def test_a_tensor_that_does_not_fit_is_refused(self, dtype, shape):
        entry = {"dtype": dtype, "shape": shape, "encoding": "raw", "parts": 1}
        blob = support.with_manifest(ds.serialize_dataset(D.from_tensor_slices([1, 2])), tensors=[entry], rows=None)
        self.assertRaises(ds.CorruptDataError, ds.deserialize_dataset, blob)


if __name__ == "__main__":
    absltest.main()
