"""The blobs of TensorFlow Federated 0.13.1."""

import collections

from absl.testing import absltest, parameterized

import dataset_serialization as ds
from tests import support

Pair = collections.namedtuple("Pair", ["u", "v"])
EXPECTED = {
    "scalars": [x * 2 for x in range(5)],
    "singleton_tuple": [(x,) for x in range(5)],
    "namedtuples": [Pair(x, float(x)) for x in range(5)],
    "nested": [{"a": (x, Pair(x * 2, x * 3), {"x": x**2, "y": x**3}), "b": x} for x in range(5)],
    "batched_slices": [{"count": [1, 2], "word": [b"a", b"b"]}, {"count": [3], "word": [b"c"]}],
}


class ForeignTest(support.TestCase):
    @parameterized.parameters(*EXPECTED)
    def test_opens_and_can_be_written_again(self, name):
        path = support.TESTDATA / "tff-0.13.1" / f"{name}.zip"
        dataset = ds.load_dataset(path, allow=())
        self.assertEqual(support.values(dataset), EXPECTED[name])
        self.assertEqual(support.values(support.round_trip(dataset)), EXPECTED[name])
        self.assertEqual(ds.inspect_dataset(path).format_version, 0)

    def test_namedtuple_keeps_its_name(self):
        spec = ds.load_dataset(support.TESTDATA / "tff-0.13.1" / "namedtuples.zip").element_spec
        self.assertEqual((type(spec).__name__, spec._fields), ("Pair", ("u", "v")))

    def test_is_audited(self):
        def rename(node):
            node.op = "Mystery"

        blob = (support.TESTDATA / "tff-0.13.1" / "scalars.zip").read_bytes()
        with self.assertRaisesRegex(ds.NotAllowedError, "Mystery"):
            ds.deserialize_dataset(support.with_nodes(blob, "Mul", rename))


if __name__ == "__main__":
    absltest.main()
