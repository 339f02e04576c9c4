"""pandas, polars, DuckDB and Hugging Face's `datasets` give us tables, and read the Parquet that we write."""

# ruff: noqa: E402

import atexit
import contextlib
import io
import os
import runpy
import tempfile

# Before `datasets` is imported, which reads them once. It then asks no server, and writes nothing in the home folder.
HUGGING_FACE_HOME = tempfile.TemporaryDirectory()
atexit.register(HUGGING_FACE_HOME.cleanup)
os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", HF_HOME=HUGGING_FACE_HOME.name)

import datasets
import duckdb
import numpy as np
import pandas as pd
import PIL.Image
import polars as pl
import tensorflow as tf
from absl.testing import absltest

import dataset_serialization as ds
from dataset_serialization import tables
from tests import pages, support
from tests.command.test_command import run
from tests.tables.support import rows_of, write_parquet

COLUMNS = {
    "id": [2**53 + 1, 7],
    "name": ["a long name, of over 12 bytes", "é"],
    "x": [[0.5], []],
    "s": [{"a": 1}, {"a": 2}],
}
ROWS = [
    {"id": 2**53 + 1, "name": b"a long name, of over 12 bytes", "x": [0.5], "s": {"a": 1}},
    {"id": 7, "name": "é".encode(), "x": [], "s": {"a": 2}},
]


def png(shade):
    PIL.Image.new("L", (2, 2), shade).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def listed(value):
    """Returns what a library has read, with lists for its arrays and tuples."""
    if isinstance(value, dict):
        return {key: listed(child) for key, child in value.items()}
    return list(map(listed, value)) if isinstance(value, (list, tuple, np.ndarray)) else value


class LibrariesTest(support.TestCase):
    def duckdb(self):
        return self.enter_context(duckdb.connect(config={"autoinstall_known_extensions": False}))

    def test_each_gives_a_table_and_a_file(self):
        frame, folder = pl.DataFrame(COLUMNS), self.folder()
        relation = self.duckdb().from_arrow(frame.to_arrow())
        for number, (table, write) in enumerate(
            [
                (pd.DataFrame(COLUMNS), pd.DataFrame.to_parquet),
                (frame, pl.DataFrame.write_parquet),
                (frame.with_columns(pl.col("name").cast(pl.Categorical)), pl.DataFrame.write_parquet),
                (relation, type(relation).write_parquet),
                (datasets.Dataset.from_dict(COLUMNS), datasets.Dataset.to_parquet),
            ]
        ):
            write(table, path := str(folder / f"{number}.parquet"))
            self.assertEqual((rows_of(table), rows_of(path)), (ROWS, ROWS), type(table))

    def test_folders_of_keys(self):
        frame = pl.DataFrame(COLUMNS)
        frame.write_parquet(of_polars := self.folder(), partition_by="id")
        self.duckdb().from_arrow(frame.to_arrow()).write_parquet(of_duckdb := str(self.folder()), partition_by=["id"])
        self.assertEqual((rows_of(of_polars), rows_of(of_duckdb)), (ROWS[::-1], ROWS[::-1]))

    def test_each_reads_what_we_write(self):
        def element(n):
            return {
                "image": tf.fill([2, 2], n),
                "r": tf.ragged.range([n, 1]),
                "s": {"it's": tf.as_string(n), "raw": b"\xff"},
            }

        with ds.ClientStore(store := self.folder() / "store", "w") as clients:
            clients["007"] = tf.data.Dataset.range(2).map(element)
        self.assertEqual(run("convert", store, path := f"{self.folder()}/rows.parquet", "--text=s.it's"), (0, "", ""))
        expected = [
            {"client_id": "007", "image": [[n] * 2] * 2, "r": [[0] * n, [0]], "s": {"it's": str(n), "raw": b"\xff"}}
            for n in range(2)
        ]
        relation = self.duckdb().read_parquet(path)
        found = {
            "pandas": pd.read_parquet(path).to_dict("records"),
            "polars": pl.read_parquet(path).to_dicts(),
            "DuckDB": [dict(zip(relation.columns, row, strict=True)) for row in relation.fetchall()],
            "datasets": datasets.Dataset.from_parquet(path, cache_dir=str(self.folder())).to_list(),
        }
        self.assertEqual(listed(found), dict.fromkeys(found, expected))

    def test_duckdb_queries_the_stream(self):
        reader = tables.to_arrow(tf.data.Dataset.range(1000))
        self.assertEqual(self.duckdb().from_arrow(reader).sum("value").fetchall(), [(499500,)])

    def test_refusals(self):
        self.assertRaisesRegex(TypeError, "'price'.*decimal", rows_of, self.duckdb().sql("select 1.10 as price"))
        self.assertRaisesRegex(TypeError, "'o'.*object", rows_of, pl.DataFrame({"o": [object()]}))
        self.assertRaisesRegex(TypeError, r"polars.*DataFrame.*tables\.", ds.serialize_dataset, pl.DataFrame(COLUMNS))


class HuggingFaceTest(support.TestCase):
    def images(self):
        (path := self.folder() / "2.png").write_bytes(png(2))
        features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=["cat", "dog"])}
        columns = {
            "image": [{"bytes": png(0), "path": None}, {"bytes": png(1), "path": "1.png"}, str(path)],
            "label": [0, 1, 0],
        }
        return datasets.Dataset.from_dict(columns, datasets.Features(features))

    def test_images_are_their_bytes_and_a_selection_is_honoured(self):
        expected = [{"image": png(shade), "label": shade % 2} for shade in range(3)]
        self.assertEqual(rows_of(self.images()), expected)
        self.assertEqual(rows_of(self.images().select([2, 1])), expected[:0:-1])
        self.assertEqual(rows_of(self.images().with_format("numpy", ["label"])), [{"label": n % 2} for n in range(3)])
        shuffled = datasets.Dataset.from_dict({"n": range(500)}).shuffle(seed=0)
        self.assertEqual(rows_of(shuffled), shuffled.to_list())

    def test_audio_and_arrays(self):
        sounds = datasets.Dataset.from_dict({"sound": [{"bytes": b"RIFF", "path": "a.wav"}], "m": [[[1, 2]]]})
        features = datasets.Features(sound=datasets.Audio(), m=datasets.Array2D((1, 2), "int8"))
        self.assertEqual(rows_of(sounds.cast(features)), [{"sound": b"RIFF", "m": [[1, 2]]}])

    def test_class_names_are_kept(self):
        names, folder = {"label": ["cat", "dog"]}, self.folder()
        self.images().select([0, 1]).to_parquet(folder / "hub.parquet")
        for table in self.images(), folder / "hub.parquet":
            self.assertEqual(tables.to_dataset(table).class_names, names)
            self.assertEqual(rows_of(table)[1], {"image": png(1), "label": 1})
        tables.save_table(self.images(), blob := folder / "rows.zip")
        self.assertEqual(
            (ds.load_dataset(blob).class_names, ds.inspect_dataset(blob).metadata), (names, {"class_names": names})
        )
        with ds.ClientStore(folder / "store", "w") as store:
            store.add_partitioned(self.images(), "label")
            self.assertEqual(store.metadata, {"class_names": names})
            back = datasets.Dataset.from_parquet(
                str(write_parquet(store, folder / "out.parquet")), cache_dir=str(folder)
            )
        self.assertEqual(back.features["label"].names, ["cat", "dog"])

    def test_a_path_in_a_file_is_not_opened(self):
        self.assertRaisesRegex(ValueError, "'image' has a file's name.* row 2", rows_of, self.images().data.table)

    def test_what_is_not_one_table(self):
        self.assertRaisesRegex(ValueError, "transform", rows_of, self.images().with_transform(dict))
        splits = datasets.DatasetDict(train=self.images(), test=self.images())
        self.assertRaisesRegex(TypeError, "DatasetDict.*splits", rows_of, splits)
        with ds.ClientStore(self.folder() / "store", "w") as store:
            self.assertRaisesRegex(TypeError, "DatasetDict.*splits", store.add_partitioned, splits, "label")

    def test_the_recipe(self):
        with contextlib.chdir(folder := self.folder()):
            runpy.run_path(str(pages.write_script("docs/recipes.md", folder, "needs datasets")))


if __name__ == "__main__":
    absltest.main()
