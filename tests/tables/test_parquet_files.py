"""Parquet files and folders as other programs write them give the same rows as a clean file."""

import datetime

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from absl.testing import absltest, parameterized

import dataset_serialization as ds
from dataset_serialization import tables
from tests import support
from tests.tables.support import rows_of

CLEAN = pa.table({"id": range(12), "user": ["a/b é"] * 6 + ["bo"] * 6, "x": [[n] * (n % 3) for n in range(12)]})


def write(path, table, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, **options)
    return path


class ParquetTest(support.TestCase):
    def assert_is_clean(self, path):
        found, clean = tables.to_dataset(path), tables.to_dataset(CLEAN)
        self.assertEqual((found.element_spec, rows_of(path)), (clean.element_spec, rows_of(CLEAN)))

    @parameterized.parameters("none", "snappy", "gzip", "zstd", "lz4", "brotli")
    def test_codecs_and_row_groups(self, codec):
        self.assert_is_clean(write(self.folder() / "[a] b", CLEAN, compression=codec, row_group_size=5))

    def test_parts_in_natural_order_among_other_files(self):
        folder = self.folder() / "_table"
        for row in range(12):
            part = CLEAN[row : row + 1] if row % 2 else pa.Table.from_pylist(CLEAN[row : row + 1].to_pylist())
            write(folder / f"part.{row}{'.parquet' * (row != 3)}", part.select([2, 1, 0]) if row == 5 else part)
        write(folder / "part.00.parquet", pa.table({"id": pa.nulls(0)}))
        write(folder / "_temporary" / "part.0.parquet", CLEAN)
        for name in ("_SUCCESS", ".part.0.parquet.crc", "._part.0.parquet", "README.md"):
            (folder / name).write_text("")
        self.assert_is_clean(folder)

    def test_folders_of_keys(self):
        folder = self.folder()
        for user, start in ("a%2Fb é", 0), ("bo", 6):
            write(folder / f"user={user}" / "part-0.parquet", CLEAN[start : start + 6].drop_columns("user"))
        self.assert_is_clean(folder)
        self.assertEqual(rows_of(folder, columns=["user"])[5:7], [{"user": "a/b é".encode()}, {"user": b"bo"}])
        write(folder / "user=__HIVE_DEFAULT_PARTITION__" / "0.parquet", CLEAN[:1].drop_columns("user"))
        self.assertRaisesRegex(ValueError, "'user' has a missing value", rows_of, folder)

    @parameterized.parameters(
        (["2", "10"], [2, 10]),
        (["007", "7"], [b"007", b"7"]),
        (["1970-01-02"], [86_400 * 10**9]),
        (["false", "true"], [False, True]),
        ([str(2**64)], [b"18446744073709551616"]),
    )
    def test_a_key_is_text_unless_a_type_keeps_it(self, texts, expected):
        folder = self.folder()
        for text in texts:
            write(folder / f"k={text}" / "0.parquet", pa.table({"x": [1]}))
        self.assertEqual([row["k"] for row in rows_of(folder)], expected)

    def test_keys_keep_the_types_that_pandas_noted(self):
        frame = pd.DataFrame({"zip": ["1", "2"], "n": np.int8([3, 4]), "f": [0.5, 1.0], "x": [5, 6]})
        frame.to_parquet(folder := self.folder(), partition_cols=["zip", "n", "f"])
        self.assertEqual(tables.to_dataset(folder).element_spec, tables.to_dataset(frame).element_spec)
        self.assertEqual(rows_of(folder), rows_of(frame))

    def test_the_index_that_pandas_writes(self):
        frame, path = CLEAN.to_pandas(), self.folder() / "rows.parquet"
        unnamed, numbered = frame.set_axis(np.arange(12) ** 2), frame.drop(columns="id").rename_axis("id")
        for same in unnamed, numbered, frame.set_index("user"), frame.set_index("user", drop=False):
            same.to_parquet(path, row_group_size=5)
            self.assert_is_clean(path)
        unnamed.rename_axis("id").to_parquet(path)
        self.assertRaisesRegex(ValueError, "'id'.*an index", rows_of, path)

    def test_no_rows(self):
        dataset = tables.to_dataset(write(self.folder() / "rows.parquet", CLEAN[:0]))
        self.assertEqual((len(dataset), dataset.element_spec), (0, tables.to_dataset(CLEAN).element_spec))

    def test_the_timestamps_of_spark(self):
        path, options = self.folder() / "rows.parquet", {"use_deprecated_int96_timestamps": True, "store_schema": False}
        before_1970 = -86_400 * 10**9  # A midnight, since pyarrow 18 writes any other such time with a negative hour.
        write(path, pa.table({"t": pa.array([before_1970, 7], pa.timestamp("ns"))}), **options)
        self.assertEqual(rows_of(path), [{"t": before_1970}, {"t": 7}])
        write(path, pa.table({"t": [[datetime.datetime(2020, 1, 1)], [datetime.datetime(9999, 12, 31)]]}), **options)
        self.assertRaisesRegex(ValueError, "'t' has a time .* row 1", rows_of, path)

    def test_many_rows_in_one_group(self):
        table = pa.table({"n": np.arange(50_000)})
        tables.save_table(write(self.folder() / "rows.parquet", table), blob := self.folder() / "rows.zip")
        np.testing.assert_array_equal(ds.arrays.load_arrays(blob)[:]["n"], np.arange(50_000))

    def test_a_url(self):
        with fsspec.open("memory://tables/rows.parquet", "wb") as file:
            pq.write_table(CLEAN, file)
        self.assert_is_clean("memory://tables/rows.parquet")

    @parameterized.named_parameters(
        ("other_columns", "b.parquet", {"y": [1]}, ValueError, "not parts of one table"),
        ("other_types", "b.parquet", {"x": ["a"]}, TypeError, "'x' has several types"),
        ("rounded", "b.parquet", {"x": [0.5]}, ValueError, "'x'.*does not fit"),
        ("two_splits", "test-00000-of-00001.parquet", {"x": [1]}, ValueError, r"several splits \(test, train\)"),
        ("delta", "_delta_log/0.parquet", {"x": [1]}, ValueError, "Delta Lake"),
    )
    def test_a_folder_that_is_not_one_table(self, name, columns, error, message):
        folder = self.folder()
        write(folder / "train-00000-of-00001.parquet", pa.table({"x": [2**53 + 1]}))
        write(folder / name, pa.table(columns))
        self.assertRaisesRegex(error, message, rows_of, folder)

    def test_a_damaged_file_leaves_nothing_behind(self):
        path = write(self.folder() / "rows.parquet", CLEAN, write_page_checksum=True, compression="none")
        whole = path.read_bytes()
        for damaged in whole[:-1], whole[:100], whole[:2], b"", whole.replace(b"bo", b"BO", 1):
            path.write_bytes(damaged)
            for source in path, path.parent:
                with self.assertRaisesRegex(ds.CorruptDataError, "rows.parquet' is cut short or damaged"):
                    tables.save_table(source, path.parent / "rows.zip")
            self.assertEqual(list(path.parent.iterdir()), [path])

    @parameterized.parameters(
        ("rows.csv", "x,y\n1,2\n", "CSV, which is pandas's job.*read_csv"),
        ("rows.txt", "x;y\n1;2\n", "not a Parquet file.*CSV.*pandas"),
        ("rows.parquet", "version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    )
    def test_another_kind_of_file_is_named(self, name, text, message):
        (path := self.folder() / name).write_text(text)
        self.assertRaisesRegex(ValueError, message, rows_of, path)

    def test_nothing_there(self):
        self.assertRaises(FileNotFoundError, rows_of, self.folder() / "rows.parquet")
        self.assertRaisesRegex(ValueError, "no Parquet file", rows_of, self.folder())


if __name__ == "__main__":
    absltest.main()
