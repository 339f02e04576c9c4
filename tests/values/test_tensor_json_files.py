"""Saving atomically, and side files."""

import json
import os
import pathlib
import resource
import tempfile
import uuid
from unittest import mock

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

from dataset_serialization import CorruptDataError, SizeLimitError
from dataset_serialization._json import reader
from dataset_serialization.tensor_json import load_json, save_json


def large(number):
    return tf.fill([2**18 + 1], number)


class FilesTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.root = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.folder = self.root / "folder"
        self.folder.mkdir()
        self.path = self.folder / "round.1.json"

    def side_file(self):
        (path,) = self.folder.glob("round.1.*.tb")
        return path

    def contents(self):
        return {path.name: path.read_bytes() for path in self.folder.iterdir()}

    def test_only_large_payloads_go_to_side_files(self):
        save_json(tf.zeros([1000, 100]), self.path)
        self.assertLen(self.contents(), 1)
        save_json(large(1), self.path)
        self.assertGreater(self.side_file().stat().st_size, 2**20)
        np.testing.assert_array_equal(load_json(self.path), large(1))

    def test_everything_in_one_file(self):
        save_json(large(1), self.path, max_inline_bytes=None)
        np.testing.assert_array_equal(load_json(self.path.rename(self.root / "other.json")), large(1))
        self.assertEmpty(self.contents())

    def test_saving_again_removes_only_its_own_side_files(self):
        save_json(large(1), self.path.with_suffix(".txt"))
        save_json(large(2), self.path)
        save_json(large(3), self.path)
        self.assertLen(self.contents(), 4)
        self.assertEqual([int(load_json(path)[0]) for path in (self.path.with_suffix(".txt"), self.path)], [1, 3])

    def test_a_refused_value_changes_nothing(self):
        save_json(large(1), self.path)
        before = self.contents()
        with self.assertRaises(TypeError):
            save_json([large(2), object()], self.path)
        self.assertEqual(self.contents(), before)

    @parameterized.parameters((".tb", OSError), (".json", OSError), (".json", KeyboardInterrupt))
    def test_a_failed_write_changes_nothing(self, suffix, error):
        def replace(source, target, replace=os.replace):
            if target.endswith(suffix):
                raise error
            replace(source, target)

        save_json(large(1), self.path)
        before = self.contents()
        with mock.patch.object(os, "replace", replace), self.assertRaises(error):
            save_json(large(2), self.path)
        self.assertEqual(self.contents(), before)

    def test_a_save_during_a_load(self):
        def parse(text, path, parse=reader.parse):
            if pending:
                save_json(pending.pop(), self.path)
            return parse(text, path)

        pending = [large(2)]
        save_json(large(1), self.path)
        with mock.patch.object(reader, "parse", parse):
            self.assertEqual(int(load_json(self.path)[0]), 2)

    def test_values_do_not_share_memory_with_the_file(self):
        for rank in range(1, 9):  # The header's length, and so the alignment of the values, varies with the rank.
            save_json(tf.ones([1] * (4 * rank - 1) + [64]), self.path, max_inline_bytes=0)
            tensor = load_json(self.path)
            with self.side_file().open("r+b") as file:
                file.write(bytes(self.side_file().stat().st_size))
            self.assertEqual(float(np.sum(tensor)), 64)

    def test_only_replacing_waits_for_the_disk(self):
        with mock.patch.object(os, "fsync") as sync:
            save_json(large(1), self.path)
            self.assertEqual(sync.call_count, 0)
            save_json(large(2), self.path)
            self.assertEqual(sync.call_count, 3)  # The side file, the document and their folder.

    def test_side_files_take_the_mode_of_the_document(self):
        self.path.touch(0o600)
        save_json(large(1), self.path)
        self.assertEqual(self.side_file().stat().st_mode & 0o777, 0o600)

    def test_a_new_document_and_its_side_files_have_one_mode(self):
        save_json(large(1), self.path)
        self.assertEqual(self.side_file().stat().st_mode, self.path.stat().st_mode)

    def test_a_side_file_that_cannot_be_written_changes_nothing(self):
        save_json(large(1), self.path)
        before, limits = self.contents(), resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
        try:
            self.assertRaisesRegex(OSError, "too large", save_json, large(2), self.path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        self.assertEqual(self.contents(), before)

    def test_through_a_link(self):
        link = self.root / "latest.json"
        link.symlink_to(self.path)
        save_json(large(1), link)
        self.assertEqual([int(load_json(path)[0]) for path in (link, self.path)], [1, 1])

    def test_url(self):
        url = f"file://{self.path}"
        for number in (1, 2):
            save_json(large(number), url)
            self.assertEqual(int(load_json(url)[0]), number)
        self.assertLen(self.contents(), 2)

    @parameterized.named_parameters(
        ("missing", pathlib.Path.unlink),
        ("empty", lambda path: path.write_bytes(b"")),
        ("cut", lambda path: path.write_bytes(path.read_bytes()[:-1])),
        ("extended", lambda path: path.write_bytes(path.read_bytes() + b"\0")),
        ("pipe", lambda path: (path.unlink(), os.mkfifo(path))),
        ("link_out", lambda path: path.symlink_to(path.rename(path.parent.parent / "outside"))),
    )
    def test_bad_side_file_is_named_with_its_place(self, damage):
        save_json({"w": large(1)}, self.path)
        side_file = self.side_file()
        damage(side_file)
        with self.assertRaisesRegex(CorruptDataError, rf"round.1.json\['w'\]\['data'\].*{side_file.name}"):
            load_json(self.path)

    def test_an_id_cannot_leave_the_folder(self):
        (self.root / "secret.tb").write_bytes(b"secret")
        (self.folder / "round.1.x").mkdir()
        for file_id in ("x/../../secret", str(self.root / "secret"), f"{uuid.UUID(int=0)}\n", "\0", ""):
            self.path.write_text(json.dumps({"__type__": "bytes", "__version__": 3, "id": file_id}))
            with self.assertRaisesRegex(CorruptDataError, "not a UUID"):
                load_json(self.path)

    def test_a_side_file_is_used_once(self):
        save_json([large(1)], self.path)
        self.path.write_text(json.dumps(json.loads(self.path.read_text()) * 2))
        with self.assertRaisesRegex(CorruptDataError, r"\[1\].*used twice"):
            load_json(self.path)

    @parameterized.parameters(
        (b"", "line 1"), (b'{"a":\n [1,', "line 2"), (b'"\xff"', "utf-8"), (b'{"a": 1, "a": 2}', "'a' is repeated")
    )
    def test_not_json(self, text, message):
        self.path.write_bytes(text)
        with self.assertRaisesRegex(CorruptDataError, "round.1.json.*" + message):
            load_json(self.path)

    def test_too_deep_for_the_parser(self):
        self.path.write_text("[" * 100_000)
        with self.assertRaisesRegex(SizeLimitError, "100 levels"):
            load_json(self.path)

    def test_bad_arguments(self):
        with self.assertRaises(FileNotFoundError):
            load_json(self.path)
        with self.assertRaises(FileNotFoundError):
            save_json(1, self.folder / "absent" / "a.json")
        with self.assertRaisesRegex(TypeError, "path"):
            save_json(str(self.path), {"a": 1})
        with self.assertRaisesRegex(ValueError, "max_inline_bytes"):
            save_json(1, self.path, max_inline_bytes=-1)


if __name__ == "__main__":
    absltest.main()
