"""`inspect_dataset`."""

import dataclasses
from unittest import mock

import numpy as np
import tensorflow as tf
from absl.testing import absltest

import dataset_serialization as ds
from dataset_serialization._graph.runtime import evaluation
from tests import support
from tests.pipelines import write_text
from tests.support import D


class InspectionTest(support.TestCase):
    def test_describes_the_blob(self):
        folder = self.folder()
        path = write_text(folder / "lines.txt", "a\nb\n")
        rows = D.from_tensor_slices(np.zeros((3, 5000))).skip(1)
        dataset = D.zip((rows, support.generated(range(3)), tf.data.TextLineDataset(path))).cache(str(folder / "cache"))
        blob = support.write(dataset)
        with mock.patch.object(evaluation, "evaluate", side_effect=AssertionError("ran")):
            info = ds.inspect_dataset(blob)
        self.assertEqual((info.format_version, info.writer["tensorflow"]), (2, tf.__version__))
        self.assertEqual((info.element_spec, info.cardinality), (dataset.element_spec, -2))
        tree = [(stage.depth, stage.name) for stage in info.stages[:4]]
        self.assertEqual(tree, [(0, "cache"), (1, "zip"), (2, "skip"), (3, "from_tensor_slices")])
        self.assertEqual((info.sizes["tensors"], sum(info.sizes.values())), (120_000, len(blob)))
        self.assertEqual((info.recorded, info.needs), (("from_generator",), ("read_files", "write_files")))
        self.assertEqual([(file.path, file.size, file.embedded) for file in info.files], [(path, 4, False)])
        self.assertRaises(dataclasses.FrozenInstanceError, setattr, info, "needs", ())
        self.assertIsInstance(ds.deserialize_dataset(blob, allow=info.needs), D)

    def test_reads_no_large_member(self):
        blob = bytearray(ds.serialize_dataset(D.from_tensor_slices(np.zeros(50_000))))
        blob[len(blob) // 2] ^= 1
        path = self.folder() / "blob"
        path.write_bytes(blob)
        self.assertEqual(ds.inspect_dataset(path).cardinality, 50_000)
        self.assertRaises(ds.CorruptDataError, ds.load_dataset, path)

    def test_needs_come_from_the_graph(self):
        blob = ds.serialize_dataset(tf.data.TextLineDataset(["ram://a"] * 3000))
        self.assertEqual(ds.inspect_dataset(blob).needs, ("network", "read_files"))
        self.assertIn("read_files", ds.inspect_dataset(support.with_manifest(blob, files=[])).needs)

    def test_text_of_the_blob_stays_text(self):
        blob = ds.serialize_dataset(D.from_tensors({"<b>[red]\x1b[2J": 1}).repeat())
        info = ds.inspect_dataset(support.with_manifest(blob, recorded=["[/bold]\x1b]0;\a"]))
        self.assertNotIn("\x1b", str(info))
        for text in ("[red]", "[/bold]", "int32[]", "infinite", "from_tensors"):
            self.assertIn(text, str(info))
        self.assertIn("&lt;b&gt;", info._repr_html_())

    def test_wrong_type(self):
        self.assertRaises(TypeError, ds.inspect_dataset, D.range(1))


if __name__ == "__main__":
    absltest.main()
