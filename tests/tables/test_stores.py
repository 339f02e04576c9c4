"""Tables that become stores and stores that become tables, also through the command."""

import datetime
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf
from absl.testing import absltest, parameterized

import dataset_serialization as ds
from dataset_serialization import tables
from dataset_serialization._rows import spooling
from dataset_serialization._store.partitioning import grouping
from tests import support
from tests.command.test_command import run
from tests.support import D
from tests.tables.support import elements

RATINGS = pa.table({"user": ["007", "7", "007"], "stars": [5, 3, 4], "tags": [["é"], [], ["a", "b"]]})


class StoreTestCase(support.TestCase):
    def store(self, path=None):
        return self.enter_context(ds.ClientStore(path or self.folder() / "clients.store", "w"))


class PartitionTest(StoreTestCase):
    def test_every_kind_of_table_gives_the_same_clients(self):
        pq.write_table(RATINGS, path := self.folder() / "ratings.parquet")
        columns = {name: RATINGS[name] for name in RATINGS.column_names}
        for table in RATINGS, RATINGS.to_reader(), RATINGS.to_pandas(), path, str(path), RATINGS.to_pydict(), columns:
            store = self.store()
            store.add_partitioned(table, "user", drop_key=True)
            self.assertEqual(elements(store["007"])[1], {"stars": 4, "tags": [b"a", b"b"]})
            self.assertEqual(store.counts(), {"007": 2, "7": 1})

    def test_tables_in_a_nest(self):
        store = self.store()
        store.add_partitioned((RATINGS.select(["stars"]), pd.Series([1, 2, 1])), 1)
        self.assertEqual(elements(store["2"]), [({"stars": 3}, 2)])

    def test_another_librarys_table_is_not_one_matrix(self):
        matrix = type("Frame", (), {"columns": ["a"], "__array__": lambda *_: np.ones((2, 1)), "__module__": "other"})()
        self.assertRaisesRegex(TypeError, "other.Frame", self.store().add_partitioned, matrix, ds.partitioners.iid(1))

    def test_a_null_in_an_arrow_column_is_not_a_float(self):
        with self.assertRaisesRegex(ValueError, "'x'.*missing value in row 1"):
            self.store().add_partitioned({"user": [1, 2], "x": pa.array([2**53 + 1, None])}, "user")

    @parameterized.parameters(
        (
            "Asia/Tokyo",
            ["2024-02-29 00:00", "2024-02-29 09:00", "2024-02-29 10:30"],
            ["2024-02-29", "2024-02-29T00:00", "2024-02-29T01:30"],
        ),
        ("America/Sao_Paulo", ["2018-11-03 00:00", "2018-11-04 01:00"], ["2018-11-03", "2018-11-04"]),
    )
    def test_a_local_day_keeps_its_date_as_a_key(self, zone, times, expected):
        days = pd.to_datetime(times).tz_localize(zone)
        for table in pd.DataFrame({"day": days}), {"day": days}, {"day": list(days)}:
            store = self.store()
            store.add_partitioned(table, "day")
            self.assertEqual(list(store), expected)

    def test_other_dates_as_keys(self):
        for days in pa.array([datetime.date(2024, 2, 29)]), np.array(["2024-02-29"], "M8[D]"):
            store = self.store()
            store.add_partitioned((days, [1]), 0)
            self.assertEqual(list(store), ["2024-02-29"])

    def test_the_text_of_a_tensor_is_no_key(self):
        for key_fn in str, repr:
            self.assertRaisesRegex(ValueError, "how a tensor prints", self.store().add_partitioned, [1, 2], key_fn)

    @parameterized.parameters(0, 2**30)
    def test_a_table_that_waits_in_files(self, most_unsorted_bytes):
        """Some clients fill a group together, and one is larger than a group."""
        users = np.random.default_rng(0).integers(-300, 300, 2000).clip(0)
        table = pa.table(
            {"user": users, "n": np.arange(2000), "words": [["w" * (n % 5)] * (n % 3) for n in range(2000)]}
        )
        store = self.store()
        with (
            mock.patch.object(spooling, "MEMORY_BYTES", 2**12),
            mock.patch.multiple(
                grouping, _GATHERED_BYTES=2**12, _SLICE_BYTES=2**8, _MOST_UNSORTED_BYTES=most_unsorted_bytes
            ),
        ):
            store.add_partitioned(table, "user")
        back = tables.to_arrow(store, text=["words"]).read_all().to_pylist()
        expected = sorted(table.to_pylist(), key=lambda row: str(row["user"]))
        self.assertEqual(back, [{"client_id": str(row["user"]), **row} for row in expected])


class ToArrowTest(StoreTestCase):
    def test_stores_and_views(self):
        store = self.store(path := self.folder() / "store")
        store.update({"007": D.from_tensor_slices(np.arange(4)), "é": D.range(4, 8)})

        def pairs(source):
            return [(row["client_id"], row["value"]) for row in tables.to_arrow(source).read_all().to_pylist()]

        train, _ = store.split(0.5)
        for view in store, train, store.subset(["é"]), train.preprocess(lambda client: client.map(tf.negative)):
            self.assertEqual(pairs(view), [(name, x) for name in view for x in elements(view[name])])
        with ds.arrays.open_store(path) as arrays:
            self.assertEqual(pairs(arrays.subset(["007"]).split(0.5)[0]), pairs(train.subset(["007"])))

    def test_the_ids_come_off_again(self):
        store, back = self.store(), self.store()
        store["a"] = D.range(3).map(lambda n: (tf.ragged.range([n]), {"y": n}))
        back.add_partitioned(tables.to_arrow(store), "client_id", drop_key=True)
        self.assertEqual((back.element_spec, elements(back["a"])), (store.element_spec, elements(store["a"])))

    def test_a_field_named_as_the_ids(self):
        store = self.store()
        store.add_partitioned({"client_id": ["a", "b"]}, "client_id")
        self.assertEqual(tables.to_arrow(store).read_all().to_pydict(), {"client_id": ["a", "b"]})
        store["c"] = store["a"]
        self.assertRaisesRegex(ValueError, "two columns", tables.to_arrow(store).read_all)

    def test_what_a_table_cannot_hold(self):
        store = self.store()
        self.assertRaisesRegex(ValueError, "no clients", tables.to_arrow, store)
        store["empty"] = D.range(0)
        self.assertWarnsRegex(UserWarning, "'empty' have no elements", tables.to_arrow(store).read_all)
        store["endless"] = D.range(1).repeat()
        self.assertRaisesRegex(ValueError, "'endless'.*infinite", tables.to_arrow(store).read_all)


class ConvertTest(StoreTestCase):
    def setUp(self):
        super().setUp()
        self.here = self.folder()
        pq.write_table(RATINGS, self.here / "in.parquet")

    def convert(self, source, target, *flags, error=None):
        status, output, errors = run("convert", f"{self.here}/{source}", f"{self.here}/{target}", *flags)
        self.assertEqual((status, output), (1 if error else 0, ""), errors)
        self.assertRegex(errors, error or r"\A\Z")

    def read(self, name):
        return pq.read_table(self.here / name).to_pylist()

    @parameterized.parameters("none", "deflate")
    def test_a_blob_and_back(self, compression):
        self.convert("in.parquet", "rows.zip", "--compression", compression)
        self.convert("rows.zip", "out.PARQUET", "--compression", compression)
        self.assertEqual(self.read("out.PARQUET"), RATINGS.to_pylist())
        self.convert("in.parquet", "rows.zip", error="--overwrite")
        self.convert("rows.zip", "in.parquet", error="--overwrite")
        self.convert("in.parquet", "rows.zip", "--overwrite", "--columns=stars,user")
        self.assertEqual(ds.arrays.load_arrays(self.here / "rows.zip")[0], {"stars": 5, "user": b"007"})

    @parameterized.parameters("clients.store", "published/")
    def test_a_store_and_back(self, name):
        self.convert("in.parquet", name, "--key", "stars")
        self.convert("in.parquet", name, "--key", "user", error="--overwrite")
        self.convert("in.parquet", name, "--key", "user", "--overwrite")
        self.convert(name, "out.parquet")
        expected = [{"client_id": row["user"], **row} for row in RATINGS.take([0, 2, 1]).to_pylist()]
        self.assertEqual(self.read("out.parquet"), expected)
        self.convert("out.parquet", "again.store", "--key", "client_id")
        self.assertEqual(run("diff", self.here / name, self.here / "again.store"), (0, "", ""))

    def test_a_pipeline_and_a_saved_folder(self):
        dataset = D.range(2).map(lambda n: {"name": tf.as_string(n)})
        ds.save_dataset(dataset, self.here / "pipeline.zip")
        dataset.save(str(self.here / "saved"))
        for source in "pipeline.zip", "saved":
            self.convert(source, "out.parquet", "--text=name", "--overwrite")
            self.assertEqual(self.read("out.parquet"), [{"name": "0"}, {"name": "1"}])

    def test_a_failure_leaves_nothing_behind(self):
        (self.here / "cut.parquet").write_bytes((self.here / "in.parquet").read_bytes()[:-9])
        (self.here / "in.csv").write_text("user\n1\n")
        ds.save_dataset(D.from_tensors(b"\xff"), self.here / "bytes.zip")
        before = set(self.here.iterdir())
        self.convert("cut.parquet", "out.store", "--key=user", error="cut short")
        self.convert("in.parquet", "out.store", "--key=usr", error="columns are")
        self.convert("in.parquet", "out.store", "--key=tags", error="one string or integer")
        self.convert("in.parquet", "out.store", error="pass --key")
        self.convert("in.parquet", "out.parquet", error="Both are Parquet")
        self.convert("in.csv", "out.zip", error="pandas.read_csv")
        self.convert("in.csv", "out.store", "--key=user", error="pandas.read_csv")
        self.convert("bytes.zip", "out.csv", error="pandas's job")
        self.convert("bytes.zip", "out.parquet", "--text=value", error="not UTF-8")
        self.assertEqual(set(self.here.iterdir()), before)


if __name__ == "__main__":
    absltest.main()
