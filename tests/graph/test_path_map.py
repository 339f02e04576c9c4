"""A receiver that has the files in other folders."""

import contextlib
import sqlite3

import tensorflow as tf
from absl.testing import absltest, parameterized

import dataset_serialization as ds
from dataset_serialization._graph.ir import path_maps
from tests import support
from tests.graph.test_files import with_contents, working_in
from tests.pipelines import write_text
from tests.support import D, values


def database(folder):
    with contextlib.closing(sqlite3.connect(folder / "rows.db")) as connection:
        connection.executescript("CREATE TABLE t (n); INSERT INTO t VALUES (3)")
    return tf.data.experimental.SqlDataset("sqlite", str(folder / "rows.db"), "SELECT n FROM t", tf.int64)


def saved(folder):
    D.range(4).save(str(folder / "saved"))
    return D.load(str(folder / "saved"))


def sampled(folder):
    path = write_text(folder / "counts.csv", "a,1\nb,1\nc,1\nd,1\n")
    return D.range(2).map(lambda _: tf.random.fixed_unigram_candidate_sampler([[0]], 1, 1, False, 4, path, seed=1)[1])


READERS = {
    "lines": lambda folder: tf.data.TextLineDataset([str(folder / "a.txt"), str(folder / "b.txt")]),
    "listed": lambda folder: with_contents(D.list_files(f"{folder}/*.txt", shuffle=False)),
    "interleaved": lambda folder: D.list_files(f"{folder}/*.txt", shuffle=False).flat_map(tf.data.TextLineDataset),
    "computed": lambda folder: with_contents(D.from_tensor_slices(["a", "b"]).map(lambda n: f"{folder}/" + n + ".txt")),
    "relative": lambda folder: with_contents(D.from_tensor_slices(["./a.txt", "../old/b.txt"])),
    "listing": lambda folder: with_contents(
        D.range(1).map(lambda _: tf.io.matching_files(f"{folder}/*.txt")).unbatch()
    ),
    "database": database,
    "saved": saved,
    "attribute": sampled,
}


class PathMapTest(support.TestCase):
    @parameterized.parameters(*READERS)
    def test_files_are_opened_in_the_new_folder(self, name):
        old, new = self.folder() / "old", self.folder() / "new [1] \\1 é"
        for stem in "ab":
            write_text(old / f"{stem}.txt", stem * 3)
        with working_in(old):
            dataset = READERS[name](old)
            blob, expected = ds.serialize_dataset(dataset, record="never"), values(dataset)
        old.rename(new := new.with_name("new") if name == "saved" else new)  # Dataset.load takes a name for a pattern.
        copy = ds.deserialize_dataset(blob, path_map={old: new})
        self.assertEqual(values(copy), expected)
        self.assertEqual(values(support.round_trip(copy)), expected)
        embedded = support.write(copy, embed_files=True, record="frozen")  # The sampler is random, and is recorded.
        new.rename(old)
        self.assertEqual(values(ds.deserialize_dataset(embedded, path_map={old: new})), expected)

    @parameterized.parameters(
        ("/data/x", "/mnt/x"),
        ("/data", "/mnt"),
        ("/database/x", "/database/x"),
        ("/data/deep/x", "gs://bucket/x"),
        ("/data/deeper/x", "/mnt/deeper/x"),
        ("/work/a/b/../..//./../data/x", "/mnt/x"),
        ("/data/../x", "/data/../x"),
        ("s3://bucket/a//b", "/copy/a//b"),
        ("/mnt/x", "/elsewhere/x"),
        ("/d", "/d"),
        ("", ""),
    )
    def test_longest_match_of_whole_components_wins(self, path, expected):
        folders = {"/data/": "/mnt", "/data/deep": "gs://bucket/", "s3://bucket": "/copy", "/mnt": "/elsewhere"}
        self.assertEqual(path_maps.apply(path_maps.rules(folders), [path.encode()]), [expected.encode()])

    def test_policy_judges_the_new_paths(self):
        folder = self.folder()
        local, remote = (tf.data.TextLineDataset(path) for path in (write_text(folder / "a", "x"), "ram://far/a"))
        with self.assertRaisesRegex(ds.NotAllowedError, "network"):
            ds.deserialize_dataset(ds.serialize_dataset(local), path_map={folder: "ram://far"})
        copy = ds.deserialize_dataset(ds.serialize_dataset(remote), path_map={"ram://far": folder})
        self.assertEqual(values(copy), [b"x"])

    def test_warning_names_the_new_path(self):
        folder = self.folder()
        ds.save_dataset(tf.data.TextLineDataset(write_text(folder / "a", "x")), folder / "blob.zip")
        with self.assertWarnsRegex(UserWarning, "'/nowhere/a' is missing"):
            ds.load_dataset(folder / "blob.zip", path_map={folder: "/nowhere"})

    def test_listing_over_several_rules_is_refused(self):
        blob = ds.serialize_dataset(D.range(1).map(lambda _: tf.io.matching_files("/data/*/x")))
        with self.assertRaisesRegex(ds.SerializationError, "lists files as it runs"):
            ds.deserialize_dataset(blob, path_map={"/data/a": "/mnt"})

    @parameterized.parameters(
        (TypeError, [("/a", "/b")]),
        (TypeError, {"/a": 1}),
        (ValueError, {"a": "/b"}),
        (ValueError, {"/a": "/b", "/a/": "/c"}),
    )
    def test_bad_argument(self, error, path_map):
        self.assertRaises(error, ds.deserialize_dataset, ds.serialize_dataset(D.range(1)), path_map=path_map)


if __name__ == "__main__":
    absltest.main()
