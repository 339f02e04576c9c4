"""Tables that become rows and then tables again, and datasets that become Parquet and then datasets again."""

import collections
import random
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf
from absl.testing import absltest, parameterized

import dataset_serialization as ds
from dataset_serialization import tables
from dataset_serialization._arrow import layout
from tests import support
from tests.support import D
from tests.tables.support import elements, rows_of, write_parquet

Pair = collections.namedtuple("Pair", ["z", "a"])
NUMBERS = [pa.int8(), pa.uint8(), pa.int16(), pa.uint32(), pa.int64(), pa.uint64(), pa.float32(), pa.float64()]
TIMES = {pa.date32(): 86_400 * 10**9, pa.timestamp("ms", "UTC"): 10**6, pa.duration("us"): 10**3}
TEXTS = [pa.string(), pa.large_string(), pa.dictionary(pa.int32(), pa.string())]
NAMES = ["a", "b", "a.b", "é", "", "0", "x y", "value", "B"]


def random_type(draw, depth):
    choice = draw.randrange(6 if depth else 2)
    if choice < 2:
        return draw.choice([*NUMBERS, *TIMES, *TEXTS, pa.bool_(), pa.binary(), pa.large_binary()])
    if choice == 2:
        return pa.struct([(name, random_type(draw, depth - 1)) for name in draw.sample(NAMES, draw.randint(1, 3))])
    inner = random_type(draw, depth - 1)
    return draw.choice([pa.list_(inner), pa.large_list(inner), pa.list_(inner, draw.randint(1, 3))])


def random_value(draw, kind, sizes):
    """Returns a Python value of an Arrow type. `sizes` are the lengths that its lists may have."""
    if pa.types.is_struct(kind):
        return {field.name: random_value(draw, field.type, sizes) for field in kind}
    if pa.types.is_nested(kind):
        size = kind.list_size if pa.types.is_fixed_size_list(kind) else draw.choice(sizes)
        sizes = draw.choice([sizes, [draw.choice(sizes)]])  # Often rectangular.
        return [random_value(draw, kind.value_type, sizes) for _ in range(size)]
    if pa.types.is_integer(kind):
        limits = np.iinfo(kind.to_pandas_dtype())
        return draw.choice([limits.min, limits.max, draw.randint(limits.min, limits.max)])
    if pa.types.is_floating(kind):
        return draw.choice([float("inf"), draw.randint(-99, 99) / 8])
    if kind in TIMES:
        return draw.randint(-50_000, 50_000)
    if kind == pa.bool_():
        return draw.random() < 0.5
    return draw.choice(["", "é\0", "word" * 9]) if kind in TEXTS else draw.randbytes(draw.randrange(4))


def expected_value(value, kind, text):
    """Returns what a value should become: times in nanoseconds, and a list of structs as a struct of lists."""
    if pa.types.is_struct(kind):
        return {field.name: expected_value(value[field.name], field.type, text) for field in kind}
    if pa.types.is_nested(kind):
        return turned_inside_out([expected_value(item, kind.value_type, text) for item in value], kind)
    return text(value) if kind in TEXTS else value * TIMES[kind] if kind in TIMES else value


def turned_inside_out(items, kind):
    while pa.types.is_nested(kind) and not pa.types.is_struct(kind):
        kind = kind.value_type
    if not pa.types.is_struct(kind):
        return items
    return {field.name: turned_inside_out([item[field.name] for item in items], field.type) for field in kind}


def random_table(seed):
    """Returns a table in uneven chunks that do not start at their buffers' starts, and its rows as Python values."""
    draw = random.Random(seed)
    kind = pa.struct([(name, random_type(draw, 3)) for name in draw.sample(NAMES, draw.randint(1, 3))])
    sizes = draw.choice([[2], [0, 2], [0, 1, 2, 3]])
    rows = [random_value(draw, kind, sizes) for _ in range(1 + draw.choice([0, 1, 7]))]
    table = pa.Table.from_pylist(rows, pa.schema(kind))[1:]
    return pa.Table.from_batches(table.to_batches(draw.choice([1, 3, 9])), table.schema), rows[1:], kind


class RandomSchemasTest(support.TestCase):
    def test_there_and_back(self):
        blob, parquet = self.folder() / "rows.zip", self.folder() / "rows.parquet"
        for seed in range(120):
            table, rows, kind = random_table(seed)
            with self.subTest(seed=seed), mock.patch.object(layout, "BATCH_BYTES", 64 if seed % 2 else 2**20):
                pq.write_table(table, parquet, row_group_size=4)
                tables.save_table(table if seed % 3 else parquet, blob)
                spec = ds.inspect_dataset(blob).element_spec
                back = tables.to_arrow(ds.arrays.load_arrays(blob)).read_all()
                back.validate(full=True)
                self.assertEqual(back.to_pylist(), [expected_value(row, kind, str) for row in rows])
                pq.write_table(back, parquet)
                tables.save_table(parquet, blob)
                self.assertEqual(ds.inspect_dataset(blob).element_spec, spec)
                self.assertEqual(tables.to_arrow(ds.arrays.load_arrays(blob)).read_all(), back)
                if seed % 8 == 0:  # TensorFlow takes longer.
                    dataset = ds.load_dataset(blob)
                    self.assertEqual(elements(dataset), [expected_value(row, kind, str.encode) for row in rows])
                    self.assertEqual(tables.to_arrow(dataset).read_all(), back)


def ragged_pairs(n):
    return tf.RaggedTensor.from_row_lengths(tf.fill([n + 1, 2], n), tf.cast([n, 0, 1], tf.int32))


class DatasetsTest(support.TestCase):
    @parameterized.named_parameters(
        ("bare", lambda n: tf.cast(n, tf.float16)),
        ("tuple", lambda n: tuple(n + k for k in range(12))),
        ("containers", lambda n: collections.OrderedDict(z=Pair(n, (n > 0,)), none=None, e={}, a={2: n, 10: -n})),
        ("images", lambda n: {"x": tf.cast(tf.fill([2, 3, 1], n), tf.uint8), "words": tf.as_string([[n], [n]])}),
        ("no_values", lambda n: (tf.zeros([0]), tf.zeros([2, 0, 3]))),
        ("size_unknown_but_equal", lambda n: tf.range(n - n + 2)),
        ("varying", lambda n: (tf.range(n), tf.ones([n, 2]), tf.ones([2, n]), tf.ones([n + 1, n]))),
        ("empty_with_a_size", lambda n: tf.ones([n, n + 1])),
        ("unknown_rank", lambda n: tf.squeeze(tf.ones([n, 2]))),
        ("ragged", lambda n: (tf.ragged.range([n, 2]), tf.ragged.range([2, 2 + n - n]), ragged_pairs(n))),
        ("twice_ragged", lambda n: tf.RaggedTensor.from_row_lengths(tf.ragged.range(tf.range(n)), [0, n])),
        ("sparse", lambda n: {"s": tf.sparse.from_dense([[n, 0], [1, n % 2]])}),
    )
    def test_parquet_gives_back_the_elements_and_the_spec(self, make):
        dataset = D.range(4).map(make)
        for source in dataset, dataset.take(0):
            back = tables.to_dataset(write_parquet(source, self.folder() / "rows.parquet"))
            self.assertEqual(support.exact(back.element_spec), support.exact(dataset.element_spec))
            self.assertEqual(support.exact_pass(back), support.exact_pass(source))

    def test_slices_of_a_ragged_tensor(self):
        dataset = D.from_tensor_slices(tf.ragged.constant([[1], [], [2, 3]]))
        back = tables.to_dataset(tables.to_arrow(dataset))
        self.assertEqual((back.element_spec, elements(back)), (dataset.element_spec, [[1], [], [2, 3]]))

    def test_names_and_types(self):
        self.assertEqual(tables.to_arrow(D.range(1)).schema.names, ["value"])
        dataset = D.from_tensors((["é"], {"word": "a", "raw": b"\xff"}))
        schema = tables.to_arrow(dataset, text=["1.word"]).schema
        inner = pa.struct([("word", pa.string()), ("raw", pa.binary())])
        self.assertEqual(schema.remove_metadata(), pa.schema({"0": pa.list_(pa.binary(), 1), "1": inner}))
        self.assertRaisesRegex(ValueError, r"'1\.raw'.*UTF-8.* row 0", tables.to_arrow(dataset, text=["1"]).read_all)
        self.assertRaisesRegex(ValueError, "text has 'word'.*'1.word'", tables.to_arrow, dataset, text=["word"])

    def test_save_table_remembers_text(self):
        table, path = pa.table({"text": ["é"], "raw": [b"a"], "s": [{"words": ["b"]}]}), self.folder() / "rows.zip"
        tables.save_table(table, path)
        for source in ds.arrays.load_arrays(path), ds.load_dataset(path, mmap=True):
            self.assertEqual(tables.to_arrow(source).read_all().to_pylist(), table.to_pylist())

    def test_metadata_that_no_longer_fits_is_not_followed(self):
        table = tables.to_arrow(D.from_tensor_slices(([1, 2], [[1, 2], [3, 4]]))).read_all()
        self.assertEqual(rows_of(table.select(["1"])), [{"1": [1, 2]}, {"1": [3, 4]}])
        self.assertEqual(rows_of(table.set_column(0, "0", [[0.5, 1.5]]))[0], {"0": 0.5, "1": [1, 2]})
        uneven = table.set_column(1, "1", pa.array([[1], []], pa.list_(pa.int32())))
        self.assertEqual(rows_of(uneven), [{"0": 1, "1": [1]}, {"0": 2, "1": []}])
        with self.assertWarnsRegex(UserWarning, "metadata"):
            self.assertLen(rows_of(table.replace_schema_metadata({"dataset_serialization": "{"})), 2)

    def test_a_generator_is_read_as_the_stream_is(self):
        made, memory = [], np.zeros(72)
        shared = memory[-memory.ctypes.data % 64 // 8 :][:64]  # TensorFlow would copy an array that is not aligned.

        def generate():
            for number in range(600):
                made.append(number)
                shared[:] = number
                yield shared

        with mock.patch.object(layout, "BATCH_BYTES", 2**12):
            reader = tables.to_arrow(support.generated(generate, tf.TensorSpec([64], tf.float64)))
            first = reader.read_next_batch()
            self.assertLess(len(made), 100)
            table = pa.Table.from_batches([first, *reader])
        self.assertEqual([row[0] for row in table["value"].to_pylist()], list(range(600)))

    @parameterized.named_parameters(
        ("complex", lambda: D.from_tensors({"z": 1j}), TypeError, "'z'.*complex128"),
        ("bfloat16", lambda: D.from_tensors(tf.ones([], tf.bfloat16)), TypeError, "bfloat16"),
        ("windows", lambda: D.range(2).window(1), TypeError, "is a dataset"),
        ("infinite", lambda: D.range(2).repeat(), ValueError, "infinite"),
        ("filtered_infinite", lambda: D.range(2).repeat().filter(lambda x: x > 0), ValueError, "infinite"),
        ("table", lambda: pa.table({"x": [1]}), TypeError, "pyarrow.lib.Table"),
    )
    def test_refusals(self, make, error, message):
        self.assertRaisesRegex(error, message, tables.to_arrow, make())

    def test_a_late_shape_that_lists_would_lose_is_refused(self):
        dataset = D.from_tensor_slices([1] * 9 + [0]).map(lambda n: tf.ones([n, n + 1]))
        with mock.patch.object(layout, "BATCH_BYTES", 16):
            self.assertRaisesRegex(ValueError, r"\(0, 1\).* row 9.*ensure_shape", tables.to_arrow(dataset).read_all)


if __name__ == "__main__":
    absltest.main()
