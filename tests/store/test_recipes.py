"""The manual's recipes for other programs' federated data, on files laid out as those programs write them."""

import contextlib
import json
import os
import runpy
import sqlite3

import numpy as np
import tensorflow as tf
from absl.testing import absltest

from dataset_serialization import arrays
from tests import pages
from tests.store.support import StoreTestCase

RANDOM = np.random.RandomState(0)


def example(pixels, label):
    features = {
        "pixels": tf.train.Feature(float_list=tf.train.FloatList(value=pixels.ravel())),
        "label": tf.train.Feature(int64_list=tf.train.Int64List(value=[label])),
    }
    return tf.train.Example(features=tf.train.Features(feature=features)).SerializeToString()


class RecipeTest(StoreTestCase):
    def run_recipe(self, name, store):
        """Returns each client's columns as lists."""
        mark = f"recipe: {name}"
        [page] = [page for page in pages.PAGES if f"<!-- {mark} -->" in page.read_text()]
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(self.folder)
        runpy.run_path(str(pages.write_script(page, self.folder, mark)))
        with arrays.open_store(store) as clients:
            return {name: {field: held.tolist() for field, held in rows[:].items()} for name, rows in clients.items()}

    def test_tff_sqlite(self):
        owners, pixels = ["f02", "O'Brien", "f02", "007", "f02"], RANDOM.rand(5, 28, 28).astype(np.float32)
        rows = [("digits_only_train", owner, example(pixels[n], n)) for n, owner in enumerate(owners)]
        rows.insert(1, ("digits_only_test", "f02", example(pixels[0], 9)))
        with contextlib.closing(sqlite3.connect(self.folder / "emnist_all.sqlite")) as database, database:
            database.execute("CREATE TABLE examples (split_name TEXT, client_id TEXT, serialized_example_proto BLOB)")
            database.executemany("INSERT INTO examples VALUES (?, ?, ?)", rows)
        held = {"007": [3], "O'Brien": [1], "f02": [0, 2, 4]}
        expected = {name: {"pixels": pixels[own].tolist(), "label": own} for name, own in held.items()}
        self.assertEqual(self.run_recipe("TFF's SQLite files", "emnist.store"), expected)

    def test_leaf_json(self):
        sizes = {"f01": 3, "none": 0, "é": 1}
        users = {
            name: {"x": (RANDOM.randint(5, size=(size, 784)) / 4).tolist(), "y": RANDOM.randint(62, size=size).tolist()}
            for name, size in sizes.items()
        }
        (folder := self.folder / "femnist/data/train").mkdir(parents=True)
        (folder / "._all_data_0.json").write_bytes(b"\0\5\26\7")  # As an archive from macOS leaves one.
        for number, names in enumerate([["none", "f01"], ["é"]]):
            data = {name: users[name] for name in names}
            document = {"users": names, "num_samples": [sizes[name] for name in names], "user_data": data}
            (folder / f"all_data_{number}.json").write_text(json.dumps(document))
        self.assertEqual(self.run_recipe("LEAF's JSON", "femnist.store"), users)


if __name__ == "__main__":
    absltest.main()
