"""What each kind of column becomes, and which values are refused."""

import datetime
import decimal
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import tensorflow as tf
from absl.testing import absltest, parameterized

import dataset_serialization as ds
from dataset_serialization import tables
from dataset_serialization._arrow import layout
from tests import support
from tests.tables.support import column_of, elements, rows_of

T, R = tf.TensorSpec, tf.RaggedTensorSpec
DAY = 86_400 * 10**9


def tensors(values, shape, **options):
    kind = pa.fixed_shape_tensor(pa.int64(), shape, **options)
    return pa.ExtensionArray.from_storage(kind, pa.array(values, kind.storage_type))


def objects(*values):
    column = np.empty(len(values), object)
    for row, value in enumerate(values):
        column[row] = value
    return pd.Series(column, dtype=object)


class ArrowColumnsTest(support.TestCase):
    @parameterized.named_parameters(
        ("uint64", pa.array([2**64 - 1], pa.uint64()), T([], tf.uint64), [2**64 - 1]),
        ("float16", pa.array(np.float16([0.5])), T([], tf.float16), [0.5]),
        ("sliced_booleans", pa.array([True, False, True])[1:], T([], tf.bool), [False, True]),
        ("large_text", pa.array(["é", "", "\0"], pa.large_string())[1:], T([], tf.string), [b"", b"\0"]),
        ("text_view", pa.array(["a" * 20, "b"], pa.string_view()), T([], tf.string), [b"a" * 20, b"b"]),
        ("fixed_bytes", pa.array([b"a\0", b"\0\0"], pa.binary(2))[1:], T([], tf.string), [b"\0\0"]),
        ("dictionary", pa.array(["u", "v", "u"]).dictionary_encode(), T([], tf.string), [b"u", b"v", b"u"]),
        ("runs", pa.RunEndEncodedArray.from_arrays([2, 3], [7, 8])[1:], T([], tf.int64), [7, 8]),
        ("date", pa.array([-1], pa.date32()), T([], tf.int64), [-DAY]),
        ("zoned_time", pa.array([1], pa.timestamp("s", "Asia/Tokyo")), T([], tf.int64), [10**9]),
        ("time_of_day", pa.array([2], pa.time32("ms")), T([], tf.int64), [2 * 10**6]),
        ("equal_lists", pa.array([[1, 2], [3, 4]]), T([2], tf.int64), [[1, 2], [3, 4]]),
        ("uneven_lists", pa.array([[9], [1, 2], []])[1:], T([None], tf.int64), [[1, 2], []]),
        ("empty_lists", pa.array([[], []]), T([0], tf.string), [[], []]),
        ("list_view", pa.ListViewArray.from_arrays([1, 0], [2, 1], [1, 2, 3]), T([None], tf.int64), [[2, 3], [1]]),
        ("boxes", pa.array([[], [[1, 2]], [[3, 4], [5, 6]]]), T([None, 2], tf.int64), [[], [[1, 2]], [[3, 4], [5, 6]]]),
        ("matrices", pa.array([[[1, 2]], [[3], [4]]]), T([None, None], tf.int64), [[[1, 2]], [[3], [4]]]),
        ("ragged", pa.array([[["a"], []], []]), R([None, None], tf.string), [[[b"a"], []], []]),
        ("tensor", tensors([range(6)], [2, 3]), T([2, 3], tf.int64), [[[0, 1, 2], [3, 4, 5]]]),
        (
            "permuted",
            tensors([range(6)], [1, 2, 3], permutation=[2, 0, 1]),
            T([3, 1, 2], tf.int64),
            [[[[0, 3]], [[1, 4]], [[2, 5]]]],
        ),
        (
            "struct",
            pa.array([{"b": 1, "a": {"c": "x"}}]),
            {"b": T([], tf.int64), "a": {"c": T([], tf.string)}},
            [{"b": 1, "a": {"c": b"x"}}],
        ),
        ("structs", pa.array([[{"a": 1}, {"a": 2}], []]), {"a": T([None], tf.int64)}, [{"a": [1, 2]}, {"a": []}]),
        (
            "map",
            pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8())),
            {"key": T([1], tf.string), "value": T([1], tf.int8)},
            [{"key": [b"k"], "value": [1]}],
        ),
    )
    def test_kinds(self, array, spec, expected):
        self.assertEqual(column_of(array), (spec, expected))

    def test_variable_shape_tensors(self):
        kind = pa.struct([("data", pa.list_(pa.int8())), ("shape", pa.list_(pa.int32(), 2))])
        metadata = {"ARROW:extension:name": "arrow.variable_shape_tensor", "ARROW:extension:metadata": "{}"}
        array = pa.array([{"data": [1, 2], "shape": [1, 2]}, {"data": [3, 4, 5, 6], "shape": [2, 2]}], kind)
        dataset = tables.to_dataset(pa.table([array], pa.schema([pa.field("v", kind, metadata=metadata)])))
        self.assertEqual(dataset.element_spec, {"v": T([None, 2], tf.int8)})
        self.assertEqual(elements(dataset), [{"v": [[1, 2]]}, {"v": [[3, 4], [5, 6]]}])

    def test_only_a_null_float_is_taken(self):
        for array in pa.array([None, 1.5]), pa.array([[None], [1.5]]), pa.array([None, 1.5]).dictionary_encode():
            np.testing.assert_array_equal(np.ravel(column_of(array)[1]), [np.nan, 1.5])

    @parameterized.named_parameters(
        ("integer", pa.array([1, 2, None]), ValueError, "'v' has a missing value in row 2"),
        ("text", pa.array(["a", "b", None]).dictionary_encode(), ValueError, "missing value in row 2"),
        ("no_type", pa.nulls(3), ValueError, "missing value in row 0"),
        ("list", pa.array([[1.0], [], None]), ValueError, "missing value in row 2"),
        ("in_a_list", pa.array([[1, 2, 3], [], [4, None]]), ValueError, "missing value in row 2"),
        ("struct", pa.array([{"a": 1.0}, {"a": 1.0}, None]), ValueError, "'v' has a missing value in row 2"),
        (
            "in_structs",
            pa.array([[{"a": 1}] * 3, [], [{"a": None}]]),
            ValueError,
            r"'v\.a' has a missing value in row 2",
        ),
        ("far_date", pa.array([0, 0, 2932896], pa.date32()), ValueError, "nanoseconds.* in row 2"),
        (
            "long_wait",
            pa.array([[0], [0], [-(2**62)]], pa.list_(pa.duration("s"))),
            ValueError,
            "nanoseconds.* in row 2",
        ),
        ("decimal", pa.array([decimal.Decimal("1.10")]), TypeError, "'v'.*decimal.* row 0"),
        ("interval", pa.array([(1, 2, 3)], pa.month_day_nano_interval()), TypeError, "'v'.*interval"),
    )
    def test_refusals_name_the_column_the_row_and_a_remedy(self, array, error, message):
        for batch_bytes in (layout.BATCH_BYTES, 1):
            with mock.patch.object(layout, "BATCH_BYTES", batch_bytes):
                self.assertRaisesRegex(error, f"{message}.*(?i:cast).*columns=", column_of, array)
        self.assertEqual(rows_of(pa.table({"v": array[:1], "x": [5]}), columns=["x"]), [{"x": 5}])

    def test_names(self):
        twice = pa.table([[1], [2], [3]], names=["a", "a", "b"])
        self.assertRaisesRegex(ValueError, "two columns named 'a'", rows_of, twice)
        self.assertEqual(rows_of(twice, columns=["b"]), [{"b": 3}])
        self.assertRaisesRegex(
            ValueError, "two fields named 'v.a'", column_of, pa.StructArray.from_arrays([[1], [2]], ["a", "a"])
        )
        self.assertRaisesRegex(ValueError, "'c', but the table's columns are", rows_of, twice, columns=["c"])
        self.assertRaisesRegex(TypeError, "list of names", rows_of, twice, columns="b")
        self.assertRaisesRegex(ValueError, "no columns", rows_of, pa.table({}))

    def test_a_refusal_leaves_the_old_file_and_nothing_else(self):
        path = self.folder() / "rows.zip"
        tables.save_table(pa.table({"x": [1]}), path, metadata={"run": 7})
        with mock.patch.object(ds._rows.spooling, "MEMORY_BYTES", 64), mock.patch.object(layout, "BATCH_BYTES", 256):
            self.assertRaisesRegex(ValueError, "row 999", tables.save_table, pa.table({"x": [1] * 999 + [None]}), path)
        self.assertEqual((list(path.parent.iterdir()), ds.inspect_dataset(path).metadata), ([path], {"run": 7}))


class DataFrameColumnsTest(support.TestCase):
    @parameterized.named_parameters(
        ("complex", lambda: np.complex64([1j, 2]), T([], tf.complex64), [1j, 2]),
        ("sparse", lambda: pd.arrays.SparseArray([0, 3]), T([], tf.int64), [0, 3]),
        ("big_endian", lambda: np.array([1, 2], ">i2"), T([], tf.int16), [1, 2]),
        ("hashes", lambda: objects([2**63 + 1], [2**62 + 1, 2]), T([None], tf.uint64), [[2**63 + 1], [2**62 + 1, 2]]),
        ("mixed_numbers", lambda: objects(1, np.float32(0.5), 0.1), T([], tf.float64), [1, 0.5, 0.1]),
        ("text_and_bytes", lambda: objects("é", b"\xff"), T([], tf.string), ["é".encode(), b"\xff"]),
        ("nanoseconds", lambda: objects(pd.Timestamp(1), pd.Timestamp(2)), T([], tf.int64), [1, 2]),
        ("short_waits", lambda: objects(pd.Timedelta(1), datetime.timedelta(1)), T([], tf.int64), [1, DAY]),
        (
            "date_and_time",
            lambda: objects(datetime.date(1970, 1, 2), datetime.datetime(1970, 1, 1, 0, 0, 1)),
            T([], tf.int64),
            [DAY, 10**9],
        ),
        ("images", lambda: objects(np.uint8([[1, 2]]), np.uint8([[3, 4]])), T([1, 2], tf.uint8), [[[1, 2]], [[3, 4]]]),
        ("boxes", lambda: objects(np.zeros((0, 2)), np.int8([[3, 4]])), T([None, 2], tf.int8), [[], [[3, 4]]]),
        ("words", lambda: objects(np.array(["a", "b"]), ("c",)), T([None], tf.string), [[b"a", b"b"], [b"c"]]),
        ("dicts", lambda: objects({"a": 1}, {"a": 2}), {"a": T([], tf.int64)}, [{"a": 1}, {"a": 2}]),
    )
    def test_kinds(self, make, spec, expected):
        dataset = tables.to_dataset(pd.DataFrame({"v": make()}))
        self.assertEqual((dataset.element_spec["v"], [element["v"] for element in elements(dataset)]), (spec, expected))

    @parameterized.named_parameters(
        ("huge_integer", lambda: objects(1, 2**64), "row 1"),
        ("both_signs", lambda: objects(-1, 2**63), "row 1"),
        ("rounded", lambda: objects(0.5, 2**53 + 1), "row 1"),
        ("rounded_in_arrays", lambda: objects(np.float32([1]), np.int64([2**53 + 1])), "row 1"),
        ("text_and_number", lambda: objects("a", "b", 1), "row 2"),
        ("far_date", lambda: objects(pd.Timestamp(1), datetime.date(9999, 12, 31)), "row 1"),
        ("far_numpy_date", lambda: objects(np.datetime64(1, "ns"), np.datetime64("9999-12-31")), "row 1"),
        ("long_wait", lambda: objects(datetime.timedelta(1), datetime.timedelta.max), "row 1"),
        ("missing_list", lambda: objects([1.0], np.nan), "missing value in row 1"),
        ("masked", lambda: objects(np.int8([1]), np.ma.array([1], mask=True)), "missing value in row 1"),
        ("decimal", lambda: objects(1, decimal.Decimal(1)), "Decimal.* row 1"),
        ("set", lambda: objects({1, 2}), "set.* row 0"),
        ("surrogate", lambda: objects("a", "\ud800"), "row 1"),
        ("period", lambda: pd.period_range("2020", periods=2, freq="M"), "period"),
    )
    def test_a_value_that_would_change_is_refused(self, make, message):
        self.assertRaisesRegex((TypeError, ValueError), f"'v'.*{message}", rows_of, pd.DataFrame({"v": make()}))

    def test_the_index(self):
        frame = pd.DataFrame({"user": ["a", "b"], "day": [3, 4], "x": [1, 2]})
        expected = rows_of(frame)
        for same in frame.set_index(["user", "day"]), frame.set_index("user", drop=False), frame.set_axis([7, 5]):
            self.assertEqual(rows_of(same), expected)
        self.assertRaisesRegex(ValueError, "'x'.*an index", rows_of, frame.rename_axis("x"))

    def test_labels_that_are_not_text_stay_as_they_are(self):
        frame = pd.DataFrame([[1, 2.5]], columns=[10, 2])
        self.assertEqual((rows_of(frame), rows_of(frame, columns=[2])), ([{10: 1, 2: 2.5}], [{2: 2.5}]))
        self.assertRaisesRegex(ValueError, "Only some", rows_of, frame.rename(columns={2: "x"}))


if __name__ == "__main__":
    absltest.main()
