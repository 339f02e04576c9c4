"""The `dataset-serialization` command."""

import collections
import contextlib
import io
import json
import os
import sys
from unittest import mock

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import dataset_serialization as ds
from dataset_serialization import _presentation, _progress
from dataset_serialization._cli import main
from tests import support
from tests.pipelines import write_text
from tests.support import D, values

TFF_BLOB = support.TESTDATA / "tff-0.13.1" / "scalars.zip"


def run(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(io.StringIO()) as errors:
        return main.main(list(map(str, arguments))), output.getvalue(), errors.getvalue()


class CommandTest(support.TestCase):
    def saved(self, dataset, **options):
        path = self.folder() / "[blob].zip"
        ds.save_dataset(dataset, path, **options)
        return path

    def output(self, *arguments):
        status, output, errors = run(*arguments)
        self.assertEqual((status, errors), (0, ""))
        return output

    def assert_fails(self, pattern, *arguments, status=1):
        found, output, errors = run(*arguments)
        self.assertEqual((found, output), (status, ""))
        self.assertRegex(errors, rf"\Adataset-serialization: error: .*{pattern}.*\n\Z")

    @parameterized.parameters(("--help", "usage:"), ("--version", ds.__version__))
    def test_answers_without_tensorflow(self, flag, expected):
        result = support.python("-X", "importtime", "-m", "dataset_serialization", flag)
        self.assertEqual(result.returncode, 0)
        self.assertIn(expected, result.stdout)
        self.assertNotIn("tensorflow", result.stderr)

    def test_inspects_a_store_of_rows_without_tensorflow(self):
        pair = collections.namedtuple("Pair", ["r", "s"])
        rows = D.range(2).map(
            lambda n: {"y": n, 'a"': (pair(tf.ragged.range([n]), tf.sparse.from_dense([n])),), "z": None}
        )
        with ds.ClientStore(path := self.folder() / "store", "w", record="all") as store:
            store["ann"] = rows
        result = support.python("-X", "importtime", "-m", "dataset_serialization", "inspect", "--json", "--by=y", path)
        summary = json.loads(result.stdout)
        self.assertEqual(summary["element_spec"], _presentation.describe_spec(rows.element_spec))
        self.assertEqual(summary["labels"]["clients"], {"ann": {"0": 1, "1": 1}})
        self.assertNotRegex(result.stderr, "tensorflow|pyarrow")

    def test_convert_shows_progress_on_a_terminal(self):
        source, (screen, terminal), saved_stderr = self.saved(D.range(3)), os.openpty(), os.dup(2)
        for descriptor in screen, terminal, saved_stderr:
            self.addCleanup(os.close, descriptor)
        os.dup2(terminal, 2)
        try:
            with mock.patch.object(_progress, "_QUIET_SECONDS", -1), mock.patch.dict(os.environ, TERM="xterm"):
                self.output("convert", source, self.folder() / "rows.parquet")
        finally:
            os.dup2(saved_stderr, 2)
        os.set_blocking(screen, False)
        self.assertIn(b"Writing rows", os.read(screen, 4096))

    def test_real_process_prints_only_the_result(self):
        def noisy(x):
            tf.print("noise", output_stream=sys.stdout)
            return x

        result = support.python("-m", "dataset_serialization", "head", "-n", 2, self.saved(D.range(9).map(noisy)))
        self.assertEqual((result.returncode, result.stdout, result.stderr), (0, "0\n1\n", ""))

    def test_inspect(self):
        path = self.saved(D.zip({"a": D.range(4), "b": D.range(4).shuffle(2)}).batch(2))
        self.assertRegex(self.output("inspect", path), r"(?s)int64\[\?\].*batch\s+└── zip\s+├── range\s+└── shuffle")
        described = json.loads(self.output("inspect", "--json", path))
        self.assertEqual((described["cardinality"], described["stages"][0]["name"]), (2, "batch"))

    def test_head_shows_text_as_text(self):
        path = self.saved(D.from_tensors({"[red]": ("\x1b[2J", np.eye(2, dtype=int))}).repeat())
        self.assertEqual(self.output("head", path), "{'[red]': (b'\\x1b[2J', [[1 0] [0 1]])}\n" * 5)

    def test_head_shortens_large_values(self):
        pixels = np.ones((5, 224, 224, 3), np.uint8)
        large = D.from_tensor_slices((pixels, [b"x" * 10**5] * 5, [[b"y" * 10**5] * 2] * 5))
        output = self.output("head", self.saved(large.map(lambda *leaves: (*leaves, tf.sparse.from_dense(leaves[0])))))
        self.assertLess(len(output), 20_000)
        self.assertIn("xxx'... (100,000 bytes)", output)

    def test_verify_names_a_missing_file(self):
        (lines := self.folder() / "lines.txt").write_text("a")
        with ds.ClientStore(store := self.folder() / "store", "w") as clients:
            clients["a"] = tf.data.TextLineDataset(str(lines))
        blob = self.saved(tf.data.TextLineDataset(str(lines)))
        lines.unlink()
        for path in (blob, store):
            self.assertRegex(run("verify", "--read_from", lines, path)[2], "lines.txt' is missing")

    def test_head_and_verify_follow_the_policy(self):
        cache = self.folder() / "cache"
        path = self.saved(D.range(1).cache(str(cache)))
        for command in ("head", "verify"):
            self.assert_fails("writes files", command, path)
        self.assertEmpty(list(cache.parent.iterdir()))
        self.assertEqual(self.output("head", "--allow", "read_files,write_files", path), "0\n")

    def test_files_are_read_only_from_the_granted_folders(self):
        paths = [write_text(self.folder() / "a,b" / "label.txt", text) for text in ("cat", "dog")]
        dataset = tf.data.TextLineDataset(paths).map(lambda line: {"label": line})
        with ds.ClientStore(store := self.folder() / "store", "w") as clients:
            clients["a"] = dataset
        blob, flags = self.saved(dataset), [f"--read_from={os.path.dirname(path)}" for path in paths]
        self.assertCountEqual(
            json.loads(self.output("inspect", "--json", blob))["read_from"], map(os.path.dirname, paths)
        )
        for expected, *command in (
            ("dog", "head", blob),
            ("dog", "head", store, "a"),
            ("ok", "verify", blob),
            ("ok", "verify", store),
            ("dog", "inspect", "--json", "--by", "label", store),
        ):
            self.assert_fails("read_from=", *command, flags[0])
            self.assertIn(expected, self.output(*command, *flags))

    def test_verify_goes_through_every_file(self):
        good, bad = self.saved(D.range(1)), self.saved(D.from_tensors(np.zeros(9000)))
        bad.write_bytes(bad.read_bytes().replace(bytes(5000), bytes(4999) + b"!", 1))
        status, output, errors = run("verify", bad, good, TFF_BLOB)
        self.assertEqual((status, output), (1, f"{good}: ok\n{TFF_BLOB}: ok\n"))
        self.assertRegex(errors, r"\A.*checksum.*\n\Z")

    def test_convert_a_blob_of_tff(self):
        target = self.folder() / "new"
        self.assertEqual(self.output("convert", TFF_BLOB, target), "")
        self.assertEqual(ds.inspect_dataset(target).format_version, 2)
        self.assertEqual(values(ds.load_dataset(target)), [0, 2, 4, 6, 8])

    @parameterized.parameters(None, "GZIP", "SNAPPY")
    def test_convert_a_saved_folder(self, compression):
        folder, target = self.folder(), self.folder() / "new"
        dataset = D.range(3).map(lambda x: {"x": x, "y": tf.range(x)})
        dataset.save(str(folder), compression=compression)
        if compression:
            self.assert_fails("--saved_compression", "convert", folder, target)
        self.output("convert", *([f"--saved_compression={compression}"] if compression else []), folder, target)
        self.assertEqual(values(ds.load_dataset(target, allow=())), values(dataset))

    def test_convert_changes_the_compression_in_place(self):
        path = self.saved(D.from_tensors(np.zeros(9000)))
        original = path.read_bytes()
        self.output("convert", "--overwrite", "--compression", "deflate", path, path)
        self.assertLess(path.stat().st_size, len(original) / 10)
        self.output("convert", "--overwrite", path, path)
        self.assertEqual(support.members_of(path.read_bytes()), support.members_of(original))

    def test_convert_replaces_a_blob_only_when_told_to(self):
        folder, saved = self.folder(), self.folder()
        D.range(3).save(str(saved))
        for source in (self.saved(D.range(3)), saved, TFF_BLOB):
            for target in (folder / "a.zip", f"file://{folder}/b.zip", "ram://command/c.zip", "memory://command/d.zip"):
                ds.save_dataset(D.range(1), target)
                self.assert_fails("exists. Pass --overwrite", "convert", source, target)
                self.assertEqual(values(ds.load_dataset(target)), [0])
                self.output("convert", "--overwrite", source, target)
                self.assertEqual(
                    values(ds.load_dataset(target)), values(D.range(0, 9, 2) if source is TFF_BLOB else D.range(3))
                )
        for target in ("ram://command/new.zip", "memory://command/new.zip"):
            self.output("convert", TFF_BLOB, target)

    def test_convert_replaces_a_store_only_when_told_to(self):
        folder = self.folder()
        for name in ("old", "new"):
            with ds.ClientStore(folder / name, "w") as store:
                store[name] = D.range(2)
        for target in (folder / "copy", f"{folder}/published/", "memory://command/published/"):
            self.output("convert", folder / "old", target)
            self.assert_fails("exists. Pass --overwrite", "convert", folder / "new", target)
            self.assertEqual(self.output("head", target, "old"), "0\n1\n")
            self.output("convert", "--overwrite", folder / "new", target)
            self.assert_fails("no client 'old'", "head", target, "old")
        self.assert_fails("exists. Pass --overwrite", "convert", folder / "old", folder / "old")

    def test_store(self):
        path = self.folder() / "clients.store"
        with ds.ClientStore(path, "w") as store:
            store.update({"-a": D.range(2), "b": D.range(3, 9)})
        self.assertRegex(self.output("inspect", path), "clients +2")
        self.assertEqual(json.loads(self.output("inspect", "--json", path))["examples"]["total"], 8)
        self.assertEqual(self.output("verify", path), f"{path}: ok\n")
        self.assertEqual(self.output("head", "-n", 1, path, "b"), "3\n")
        self.assertEqual(self.output("head", "--client=-a", path), "0\n1\n")
        self.assert_fails("no client 'c'", "head", path, "c")
        self.assert_fails("client's id", "head", path)

    def test_errors_are_one_line(self):
        self.assert_fails("No such file", "inspect", self.folder() / "missing\n")
        self.assert_fails("not a zip", "head", __file__)
        self.assert_fails("dataset_spec.pb", "convert", self.folder(), self.folder() / "new")
        for arguments in ([], ["look"], ["inspect"], ["inspect", "-n", "1", "a"], ["head", "--colour", "a"]):
            self.assert_fails("--help", *arguments, status=2)


if __name__ == "__main__":
    absltest.main()
