"""A call that is given the wrong kind of thing names its full type, and the call that takes it."""

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from absl.testing import absltest, parameterized

import dataset_serialization as ds
from tests import support
from tests.command.test_command import run
from tests.support import D

TABLE = pa.table({"x": [1]})


class WrongCallsTest(support.TestCase):
    @parameterized.named_parameters(
        ("arrow", lambda: TABLE, r"pyarrow\.lib\.Table.*tables\.save_table"),
        ("pandas", lambda: pd.DataFrame({"x": [1]}), r"pandas\..*DataFrame.*tables\.to_dataset"),
        (
            "hugging_face",
            lambda: type("Dataset", (), {"__module__": "datasets.a"})(),
            r"datasets\.a\.Dataset.*tables\.",
        ),
        ("arrays", lambda: {"x": [1]}, "dict.*from_tensor_slices"),
        ("rows", lambda: ds.arrays.load_arrays(ds.serialize_dataset(D.from_tensor_slices([1]))), "Rows.*load_dataset"),
    )
    def test_values(self, make, message):
        folder = self.folder()
        with ds.ClientStore(folder / "store", "w") as store:
            for call in (
                ds.serialize_dataset,
                ds.deserialize_dataset,
                ds.load_dataset,
                ds.inspect_dataset,
                ds.fingerprint,
                ds.arrays.load_arrays,
                ds.ClientStore,
                lambda value: ds.save_dataset(value, folder / "blob"),
                lambda value: ds.publish_store(value, folder / "published"),
                lambda value: store.update(ann=value),
            ):
                self.assertRaisesRegex(TypeError, message, call, make())

    def test_a_dataset_or_a_path(self):
        for call in ds.tables.to_dataset, ds.load_dataset:
            self.assertRaisesRegex(TypeError, r"tensorflow\..*RangeDataset.*save_dataset", call, D.range(1))
        for call in ds.deserialize_dataset, ds.tables.to_arrow:
            self.assertRaisesRegex(TypeError, "str.*load_dataset", call, "rows.zip")

    def test_files(self):
        folder = self.folder()
        (folder / "parts").mkdir()
        pq.write_table(TABLE, folder / "parts" / "0.parquet")
        (folder / "rows.csv").write_text("x\n1\n")
        D.range(1).save(str(folder / "saved"))
        ds.save_dataset(D.range(1), folder / "blob")
        with ds.ClientStore(folder / "store", "w") as store:
            ds.publish_store(store, folder / "published")
        blob_readers = [ds.load_dataset, ds.inspect_dataset, ds.fingerprint, ds.arrays.load_arrays]
        store_readers, table_readers = [ds.ClientStore, ds.arrays.open_store], [ds.tables.to_dataset]
        for name, readers, message in (
            ("parts/0.parquet", blob_readers + store_readers, "a Parquet file.*tables.to_dataset"),
            ("parts", blob_readers + store_readers, "folder of Parquet.*tables.to_dataset"),
            ("rows.csv", blob_readers + store_readers + table_readers, "pandas.read_csv"),
            ("saved", blob_readers + store_readers + table_readers, "Dataset.save.*convert"),
            ("blob", store_readers + table_readers, "load_dataset"),
            ("store", blob_readers + table_readers, "ClientStore"),
            ("published", blob_readers + table_readers, "ClientStore"),
        ):
            for read in readers:
                self.assertRaisesRegex((ValueError, OSError), message, read, folder / name)
        self.assertRaisesRegex(ValueError, "Parquet", ds.deserialize_dataset, (folder / "parts/0.parquet").read_bytes())
        for command in "inspect", "head", "verify":
            self.assertRegex(run(command, folder / "parts")[2], "Parquet.*convert")


if __name__ == "__main__":
    absltest.main()
