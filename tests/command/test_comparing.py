"""Stages' arguments, `fingerprint` and the `diff` command."""

import collections
import json

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import dataset_serialization as ds
from tests import pipelines, support
from tests.command.test_command import TFF_BLOB, run
from tests.pipelines import write_text
from tests.support import D


def pipeline(last=0, scale=2, seed=1, word="a", value=1, size=4):
    rows = np.zeros((6, 1000))
    rows[-1, -1] = last
    table = pipelines.static_table(["a"], [value])
    source = D.from_tensor_slices({"x": rows, "word": [word] * 6})
    return source.map(lambda e: (e["x"] * scale, table.lookup(e["word"]))).shuffle(6, seed=seed).batch(size)


def fingerprint_here(**options):
    return ds.fingerprint(ds.serialize_dataset(pipeline(), **options))


CHANGES = (
    ("tensor", {"last": 1}, ["from_tensor_slices: its tensors differ"]),
    ("string", {"word": "b"}, ["from_tensor_slices: its tensors differ"]),
    ("table", {"value": 2}, ["map: its tensors differ"]),
    ("function", {"scale": 3}, ["map: its function differs"]),
    ("seed", {"seed": 2}, ["< shuffle(6, seed=1)", "> shuffle(6, seed=2)"]),
    ("size", {"size": 5}, ["< batch(4)", "> batch(5)"]),
)


class ArgumentsTest(support.TestCase):
    @parameterized.parameters(
        (lambda d: d.shuffle(1000, seed=1), "shuffle(1000, seed=1)", {"buffer_size": 1000, "seed": 1}),
        (lambda d: d.shuffle(7), "shuffle(7)", {"buffer_size": 7}),
        (lambda d: d.batch(32), "batch(32)", {"batch_size": 32}),
        (lambda d: d.batch(2, True), "batch(2, drop_remainder=True)", {"batch_size": 2, "drop_remainder": True}),
        (lambda d: d.repeat(), "repeat", {}),
        (lambda d: d.shard(4, 0), "shard(4, 0)", {"num_shards": 4, "index": 0}),
        (lambda d: d.prefetch(-1), "prefetch(AUTOTUNE)", {"buffer_size": -1}),
        (lambda d: d.map(abs, 3, False), "deterministic=False", {"num_parallel_calls": 3, "deterministic": False}),
        (lambda d: d, "range(9)", {"stop": 9}),
        (lambda _: tf.data.TFRecordDataset("/a"), "TFRecordDataset", {}),
        (lambda d: d.cache("/tmp/[b]"), "cache('/tmp/[b]')", {"filename": "/tmp/[b]"}),
    )
    def test_stage_shows_its_call(self, stage, call, arguments):
        info = ds.inspect_dataset(ds.serialize_dataset(stage(D.range(9))))
        self.assertEqual(info.stages[0].arguments, arguments)
        self.assertIn(call, str(info))

    def test_metadata_is_shown(self):
        path = self.folder() / "blob.zip"
        ds.save_dataset(D.range(2), path, metadata={"source": "census", "mean": np.arange(2)})
        self.assertEqual(ds.inspect_dataset(path).metadata["source"], "census")
        self.assertIn("source: 'census'", run("inspect", path)[1])
        self.assertEqual(
            json.loads(run("inspect", "--json", path)[1])["metadata"], {"source": "census", "mean": [0, 1]}
        )


class FingerprintTest(support.TestCase):
    def test_ignores_compression_metadata_and_the_process(self):
        path = self.folder() / "blob.zip"
        ds.save_dataset(pipeline(), path, metadata={"note": 1})
        zipped_again = support.zip_of(dict(reversed(support.members_of(path.read_bytes()).items())))
        found = {fingerprint_here(), ds.fingerprint(path), ds.fingerprint(zipped_again)}
        self.assertEqual(found, {support.elsewhere(fingerprint_here, compression="deflate")})
        self.assertRegex(found.pop(), "^[0-9a-f]{64}$")

    def test_every_change_counts(self):
        pair = collections.namedtuple("Pair", "x y")
        changed = [pipeline(**change) for _, change, _ in CHANGES]
        changed += [pipeline(), ds.coerce_dataset_elements(pipeline(), pair(*pipeline().element_spec))]
        found = {ds.fingerprint(ds.serialize_dataset(dataset)) for dataset in changed} | {ds.fingerprint(TFF_BLOB)}
        self.assertLen(found, len(changed) + 1)

    def test_contents_of_a_file_count_only_if_it_is_embedded(self):
        path, found = self.folder() / "lines.txt", collections.defaultdict(set)
        for text in ("a", "b", "longer"):
            lines = tf.data.TextLineDataset(write_text(path, text))
            for embed_files in (False, True):
                found[embed_files].add(ds.fingerprint(ds.serialize_dataset(lines, embed_files=embed_files)))
        self.assertEqual([len(found[False]), len(found[True])], [1, 3])

    def test_damage_is_an_error(self):
        blob = bytearray(ds.serialize_dataset(pipeline()))
        blob[len(blob) // 2] ^= 1
        self.assertRaises(ds.CorruptDataError, ds.fingerprint, blob)


class DiffTest(support.TestCase):
    def saved(self, dataset, **options):
        ds.save_dataset(dataset, path := self.folder() / "blob.zip", **options)
        return path

    def assert_differences(self, first, second, lines):
        self.assertEqual(run("diff", first, second), (int(bool(lines)), "".join(f"{line}\n" for line in lines), ""))

    def test_equal_blobs(self):
        self.assert_differences(self.saved(pipeline()), self.saved(pipeline(), compression="deflate"), [])

    @parameterized.named_parameters(*CHANGES)
    def test_names_the_change(self, change, lines):
        self.assert_differences(self.saved(pipeline()), self.saved(pipeline(**change)), lines)

    def test_added_stage_and_other_elements(self):
        first, second = D.range(4).map(abs).take(2), D.range(4).skip(1).map(abs).take(2).batch(2)
        lines = ["< elements int64[]", "> elements int64[?]", "> batch(2)", "> skip(1)"]
        self.assert_differences(self.saved(first), self.saved(second), lines)

    def test_one_shuffle_is_not_two(self):
        one, other = (D.range(4).shuffle(4, seed=1) for _ in range(2))
        self.assertEqual(run("diff", self.saved(D.zip((one, one))), self.saved(D.zip((one, other))))[0], 1)

    def test_embedded_files_and_attributes(self):
        path, saved = self.folder() / "lines.txt", []
        for text in "ab":
            dataset = tf.data.TextLineDataset(write_text(path, text))
            dataset.class_names = [text]
            saved.append(self.saved(dataset, embed_files=True))
        self.assert_differences(*saved, [f"embedded file '{path}' differs", "attribute 'class_names' differs"])

    def test_stores(self):
        first, second = (self.folder() / "store.db" for _ in range(2))
        with ds.ClientStore(first, "w") as one, ds.ClientStore(second, "w", compression="deflate") as other:
            for store, own, last in ((one, "left", 1), (other, "right", 2)):
                store.update({"same": D.from_tensor_slices([0]), own: D.from_tensor_slices([0])})
                store["changed"] = D.from_tensor_slices([0, last])
                store.pin_round(1, ["same"])
                store.pin_round(2, ["changed"])
        lines = ["< client 'left'", "> client 'right'", "client 'changed': from_tensor_slices: its tensors differ"]
        status, output, _ = run("diff", first, second)
        self.assertEqual((status, output.splitlines()[:-1]), (1, lines))
        self.assertRegex(output.splitlines()[-1], "^round 2 .*differs")
        with ds.ClientStore(first) as store:
            ds.publish_store(store, published := self.folder() / "published")
        self.assert_differences(first, published, [])
        self.assertEqual(run("diff", first, TFF_BLOB)[0], 2)

    def test_trouble_has_the_status_two(self):
        status, output, errors = run("diff", TFF_BLOB, self.folder() / "absent")
        self.assertEqual((status, output), (2, ""))
        self.assertIn("absent", errors)


if __name__ == "__main__":
    absltest.main()
