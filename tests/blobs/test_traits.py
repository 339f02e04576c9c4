"""What comes with a dataset: its attributes, its batch size, and the user's metadata."""

import collections
import json
import pathlib
import pickle
import warnings

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from tensorflow.python.data.experimental.ops.distribute import compute_batch_size

import dataset_serialization as ds
from dataset_serialization import _pickled_datasets, _reader
from tests import support
from tests.support import D

PLAIN = {
    "class_names": ["cat", "d\udc80g"],
    "pipeline": (None, True, 2**70, -0.0, float("inf"), b"\xff", {1}, pathlib.Path("a")),
    "statistics": {"mean": np.arange(3, dtype=">f4"), "count": np.int8(3), "by_id": {(1, 2): {"dict": 1}}},
    "ordered": collections.OrderedDict(b=np.array([["é"]]), a=np.array([b"a", None], object)),
}


def described(dataset, **attributes):
    vars(dataset).update(attributes)
    return dataset


def public(dataset):
    return repr(sorted(item for item in vars(dataset).items() if not item[0].startswith("_")))


class TravelCase(support.TestCase):
    def copies(self, dataset, **options):
        """Yields the dataset after each way to travel."""
        path = self.folder() / "blob"
        ds.save_dataset(dataset, path, **options)
        yield ds.load_dataset(path, element_spec=dataset.element_spec)
        yield ds.load_dataset(path, mmap=True)
        function, arguments = _pickled_datasets._reduce(ds.load_dataset(path), pickle.DEFAULT_PROTOCOL)
        yield function(*arguments)
        with ds.ClientStore(path.with_name("store"), "w", **options) as store:
            store["a"] = dataset
            yield store["a"]

    def lines(self):
        (path := self.folder() / "lines.txt").write_text("a\n" * 10)
        return tf.data.TextLineDataset(str(path))


class AttributesTest(TravelCase):
    def test_arrive_as_they_were(self):
        for dataset in (D.from_tensor_slices([1]), D.range(3), self.lines()):
            for copy in self.copies(described(dataset, **PLAIN), embed_files=True):
                self.assertEqual(public(copy), public(dataset))

    def test_survive_the_containers_of_a_store(self):
        with ds.ClientStore(self.folder() / "store", "w") as store:
            store["a"] = D.from_tensors(collections.OrderedDict(x=1))
            store["b"] = described(D.from_tensors({"x": 2}), name_of="b")
            self.assertEqual((public(store["a"]), store["b"].name_of), ("[]", "b"))

    def test_stay_behind_on_request(self):
        for copy in self.copies(described(D.range(3), odd=object(), **PLAIN), attributes=False):
            self.assertEqual(public(copy), "[]")

    def test_warning_names_each_that_cannot_travel(self):
        (loop := []).append(loop)
        odd = {"model": {"a": [print]}, "loop": loop, "half": tf.ones(1, tf.bfloat16).numpy(), "batch": 3}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            copy = support.round_trip(described(D.range(3), fine=1, **odd))
        self.assertEqual([str(warning.message).split("'")[1] for warning in caught], sorted(odd))
        self.assertEqual(public(copy), "[('fine', 1)]")

    @parameterized.named_parameters(
        ("wide", [(f"feature_{index}", "f4") for index in range(5000)]),
        ("not_latin", [("長さ", "f4", (2,)), (("a title", "inner"), [("a", "i1")])]),
    )
    def test_structured_array_arrives(self, fields):
        table = np.ones(2, fields)
        blob = ds.serialize_dataset(described(D.range(3), table=table), metadata={"table": table})
        for found in ds.deserialize_dataset(blob).table, _reader.read_contents(blob).metadata()["table"]:
            self.assertEqual((found.dtype, found.tobytes()), (table.dtype, table.tobytes()))

    @parameterized.named_parameters(
        ("fields_out_of_order", lambda: np.ones(1, [("a", "i4"), ("b", "f8")])[["b", "a"]]),
        ("foreign_field", lambda: np.ones(1, [("a", tf.bfloat16.as_numpy_dtype)])),
        ("endless_header", lambda: np.ones(1, [("a" * 2**22, "i1")])),
        ("huge_number", lambda: [1, 10**5000]),
    )
    def test_value_that_could_not_be_read_is_not_written(self, make):
        with self.assertWarnsRegex(UserWarning, "'odd' stays behind"):
            self.assertEqual(public(support.round_trip(described(D.range(3), odd=make()))), "[]")
        self.assertRaisesRegex(TypeError, "'odd'", ds.serialize_dataset, D.range(3), metadata={"odd": make()})

    def test_blob_sets_no_private_name_and_hides_no_method(self):
        def forged(**attributes):
            members = support.members_of(ds.serialize_dataset(D.range(3)))
            return support.zip_of({**members, "attributes.json": json.dumps(attributes)})

        self.assertRaisesRegex(ds.CorruptDataError, "private", ds.deserialize_dataset, forged(_element_spec=1))
        with self.assertWarnsRegex(UserWarning, "'map'.*hide"):
            self.assertTrue(callable(ds.deserialize_dataset(forged(map=1)).map))


class MetadataTest(support.TestCase):
    def test_arrives(self):
        notes = {"run": [1, "a", None], "mean": np.ones([2, 1]), "counts": collections.Counter("aa")}
        found = _reader.read_contents(ds.serialize_dataset(D.range(3), metadata=notes)).metadata()
        self.assertEqual(repr(found), repr({**notes, "counts": {"a": 2}}))

    @parameterized.parameters(([1], "must be a dict"), ({1: 2}, "keys are strings"), ({"a": [print]}, r"\['a'\]\[0\]"))
    def test_is_refused_before_a_generator_is_spent(self, metadata, message):
        once = iter(range(3))
        with self.assertRaisesRegex(TypeError, message):
            ds.save_dataset(support.generated(lambda: once), self.folder() / "blob", metadata=metadata)
        self.assertEqual(next(once), 0)


class BatchSizeTest(TravelCase):
    def assert_answers_alike(self, dataset, size, **options):
        def answers(dataset):
            return int(compute_batch_size(dataset.prefetch(1))), int(getattr(dataset, "_batch_size", 0))

        self.assertEqual(answers(dataset)[0], size)
        for copy in self.copies(dataset, **options):
            self.assertEqual(answers(copy), answers(dataset))
            self.assert_same(support.observe(dataset), support.observe(copy))

    @parameterized.parameters(
        (lambda d: d.batch(5), 5),
        (lambda d: d.batch(40), 40),
        (lambda d: d.batch(4).repeat(3).skip(1), 4),
        (lambda d: d.map(tf.range).padded_batch(4), 4),
        (lambda d: d.map(lambda x: tf.range(x // 5)).padded_batch(4), 4),  # The first batch holds no values.
        (lambda d: d.map(lambda x: (x, tf.zeros([0]))).batch(4), 4),
        (lambda d: d.map(lambda x: (tf.as_string(x), tf.sparse.from_dense([x, 0]))).batch(4), 4),
        (lambda d: d.map(tf.range).ragged_batch(4), 4),
        (lambda d: d.batch(4).map(tf.negative), -1),
    )
    def test_recorded(self, stages, size):
        self.assert_answers_alike(stages(D.range(10)), size, record="all")

    def test_embedded_files(self):
        self.assert_answers_alike(self.lines().batch(4), 4, embed_files=True)


if __name__ == "__main__":
    absltest.main()
