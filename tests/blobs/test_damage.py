"""Damaged, foreign and oversized zips."""

import io
import json
import random
import struct
import zipfile
from unittest import mock

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import dataset_serialization as ds
from dataset_serialization._container import limits
from dataset_serialization._graph.runtime import evaluation
from tests import pipelines, support
from tests.support import D, members_of, values, with_manifest, zip_of


def small():
    return ds.serialize_dataset(D.range(3).map(lambda x: x * 7))


def with_tensor(**options):
    return ds.serialize_dataset(D.from_tensor_slices(np.arange(2100)).batch(2100).map(tf.reduce_sum), **options)


class DamageTest(support.TestCase):
    @parameterized.parameters(None, "deflate")
    def test_flipped_bit_is_refused_before_tensorflow_or_changes_nothing(self, compression):
        blob, draw = with_tensor(compression=compression), random.Random(0)
        # Half of the flips hit the headers and the directory, which no checksum covers.
        places = [*draw.sample(range(len(blob)), 300), *range(60), *range(len(blob) - 400, len(blob))]
        refused = 0
        for place in places:
            damaged = bytearray(blob)
            damaged[place] ^= 1 << draw.randrange(8)
            with mock.patch.object(evaluation, "evaluate", wraps=evaluation.evaluate) as evaluate:
                try:
                    restored = ds.deserialize_dataset(damaged)
                except ds.CorruptDataError:
                    evaluate.assert_not_called()
                    refused += 1
                    continue
            self.assertEqual(values(restored), [2100 * 2099 // 2], place)
        self.assertGreater(refused, len(places) / 2)

    @parameterized.parameters(None, "deflate")
    def test_flipped_bit_in_rows_is_refused_or_changes_nothing(self, compression):
        columns = [3, 1, 2], [b"a", b"", b"bc"]
        blob, path = (
            ds.serialize_dataset(D.from_tensor_slices(columns), compression=compression),
            self.folder() / "blob",
        )
        readers = [lambda: zip(*ds.arrays.load_arrays(path)[:], strict=True)]
        readers += [lambda: values(ds.load_dataset(path, mmap=True))] * (compression is None)
        refused = 0
        for place in range(0, len(blob), 9):
            path.unlink(missing_ok=True)
            path.write_bytes(blob[:place] + bytes([blob[place] ^ 1 << place % 8]) + blob[place + 1 :])
            for read in readers:
                try:
                    self.assertEqual(list(read()), list(zip(*columns, strict=True)), place)
                except ValueError as error:
                    self.assertTrue(isinstance(error, ds.CorruptDataError) or "cannot be mapped" in str(error), error)
                    refused += 1
        self.assertGreater(refused, len(blob) // 9 * len(readers) / 2)

    def test_truncated(self):
        blob = small()
        for size in range(0, len(blob), 7):
            for part in (blob[:size], blob[size + 1 :]):
                for read in (ds.deserialize_dataset, ds.arrays.load_arrays):
                    self.assertRaises(ds.CorruptDataError, read, part)

    @parameterized.named_parameters(
        ("text", lambda: b"not a blob"),
        ("graph", lambda: support.graph_of(D.range(3))),
        ("empty zip", lambda: zip_of({})),
        ("other zip", lambda: zip_of({"a.txt": "a"})),
        ("other manifest", lambda: zip_of({"manifest.json": '{"name": "extension"}'})),
        ("other program", lambda: with_manifest(small(), format="other")),
        ("no graph", lambda: zip_of({**members_of(small()), "saved_model.pb": b"\xff" * 9})),
        ("no manifest", lambda: zip_of({"saved_model.pb": members_of(small())["saved_model.pb"]})),
        ("bzip2", lambda: zip_of(members_of(small()), zipfile.ZIP_BZIP2)),
        ("wrong spec", lambda: with_manifest(small(), element_spec={"type": "tensor", "dtype": "bool", "shape": []})),
        ("no spec", lambda: with_manifest(small(), element_spec=3)),
        ("lost tensor", lambda: zip_of({k: v for k, v in members_of(with_tensor()).items() if "tensors" not in k})),
        ("short tensor", lambda: zip_of({**members_of(with_tensor()), "assets/tensors/0.0": b"12345678"})),
    )
    def test_is_corrupt(self, build):
        with self.assertRaises(ds.CorruptDataError):
            ds.deserialize_dataset(build())

    def test_newer_format_says_to_upgrade(self):
        blob = zip_of({"manifest.json": json.dumps({"format": "dataset_serialization", "format_version": 3})})
        for read in (ds.deserialize_dataset, ds.inspect_dataset):
            with self.assertRaisesRegex(ds.SerializationError, "version 3.*upgrade") as caught:
                read(blob)
            self.assertNotIsInstance(caught.exception, ds.CorruptDataError)

    @parameterized.parameters(lambda state: state[1:], lambda state: state[::-1], lambda state: state + state[:1])
    def test_extension_type_with_other_fields_than_it_declares(self, change):
        value = pipelines.Weighted(tf.ragged.constant([["a"], []]), tf.ones([2]))
        blob = ds.serialize_dataset(tf.data.Dataset.from_tensors(value))
        spec = json.loads(members_of(blob)["manifest.json"])["element_spec"]
        changed = with_manifest(blob, element_spec={**spec, "state": change(spec["state"])})
        for read in (ds.deserialize_dataset, ds.inspect_dataset):
            self.assertRaisesRegex(ds.CorruptDataError, "not the fields of", read, changed)

    def test_zip_of_another_program_with_the_same_members_opens(self):
        members = {"assets/": b"", "__MACOSX/._x": b"x", **dict(reversed(members_of(with_tensor()).items()))}
        self.assertLen(values(ds.deserialize_dataset(zip_of(members, zipfile.ZIP_DEFLATED))), 1)

    def test_no_name_of_a_member_becomes_a_path(self):
        folder = self.folder()
        (folder / "a.txt").write_text("a")
        blob = ds.serialize_dataset(tf.data.TextLineDataset(str(folder / "a.txt")), embed_files=True)
        stray = {f"assets/files/0/{'../' * 9}{folder}/stray": b"x", f"{folder}/absolute": b"x"}
        self.assertEqual(values(ds.deserialize_dataset(zip_of({**members_of(blob), **stray}))), [b"a"])
        [entry] = json.loads(members_of(blob)["manifest.json"])["files"]
        with self.assertRaises(ds.CorruptDataError):
            ds.deserialize_dataset(with_manifest(blob, files=[{**entry, "inside": "../stray"}]))
        self.assertEqual([path.name for path in folder.iterdir()], ["a.txt"])


class LimitsTest(support.TestCase):
    def test_members(self):
        blob = zip_of({**members_of(small()), **{str(number): b"" for number in range(20)}})
        with mock.patch.object(limits, "MAX_MEMBERS", 20), self.assertRaisesRegex(ds.SizeLimitError, "members"):
            ds.deserialize_dataset(blob)

    def test_expansion(self):
        blob = bytearray(zip_of({**members_of(small()), "last": bytes(1000)}, zipfile.ZIP_DEFLATED))
        struct.pack_into("<L", blob, blob.rindex(b"PK\x01\x02") + 24, 2**31)
        with self.assertRaisesRegex(ds.CorruptDataError, "once expanded") as caught:
            ds.deserialize_dataset(blob)
        self.assertIsInstance(caught.exception, ds.SizeLimitError)

    def test_writer_stays_within_the_expansion_that_the_reader_takes(self):
        with mock.patch.object(limits, "_FREE_EXPANSION_BYTES", 2**20):
            blob = ds.serialize_dataset(D.from_tensors(tf.zeros(2**23)), compression="deflate")
            self.assertLess(len(blob), 2**23)
            self.assertEqual(next(iter(ds.deserialize_dataset(blob))).shape, [2**23])

    def test_depth_of_a_spec(self):
        spec = {"type": "tensor", "dtype": "int64", "shape": []}
        for _ in range(101):
            spec = {"type": "tuple", "items": [spec]}
        with self.assertRaisesRegex(ds.SizeLimitError, "100 levels"):
            ds.deserialize_dataset(with_manifest(small(), element_spec=spec))


class ZipTest(support.TestCase):
    @parameterized.parameters(None, "deflate")
    def test_zipfile_agrees(self, compression):
        with zipfile.ZipFile(io.BytesIO(with_tensor(compression=compression))) as archive:
            self.assertIsNone(archive.testzip())
            self.assertEqual(archive.read("assets/tensors/0.0"), np.arange(2100, dtype="<i8").tobytes())

    def test_deflate_shrinks(self):
        self.assertLess(len(with_tensor(compression="deflate")), len(with_tensor()) / 2)

    @parameterized.parameters(None, "deflate")
    def test_zip64(self, compression):
        with mock.patch("dataset_serialization._container.zip_writer._LARGE", 1000):
            blob = with_tensor(compression=compression)
        self.assertIn(b"PK\x06\x06", blob)
        self.assertEqual(members_of(blob), members_of(with_tensor()))
        self.assertLen(values(ds.deserialize_dataset(blob)), 1)

    def test_client_costs_about_its_data(self):
        pixels, labels = np.ones((100, 784), np.float32), np.arange(100, dtype=np.int32)
        client = D.from_tensor_slices((pixels, labels)).shuffle(100).batch(20).map(lambda x, y: (x / 255, y))
        self.assertLess(len(ds.serialize_dataset(client)), 1.05 * (pixels.nbytes + labels.nbytes))


if __name__ == "__main__":
    absltest.main()
