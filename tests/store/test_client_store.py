"""The store as a mapping: what goes in, what comes out, and what is refused."""

import collections
import concurrent.futures
import os
import pickle
import sqlite3
import warnings

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

from dataset_serialization import (
    ClientStore,
    CorruptDataError,
    NotAllowedError,
    RecordedStageWarning,
    SerializationError,
    SizeLimitError,
)
from dataset_serialization._io.file_io import CHUNK_BYTES
from tests.store.support import AWKWARD_IDS, StoreTestCase, contents, flip_a_bit, noise, numbers, sql
from tests.support import values

D = tf.data.Dataset
Point = collections.namedtuple("Point", ["y", "x"])


class MappingTest(StoreTestCase):
    def test_any_string_is_an_id(self):
        expected = {client_id: [index] for index, client_id in enumerate([*AWKWARD_IDS, "\udc80", "x" * 100_000])}
        self.fill({client_id: numbers(*held) for client_id, held in expected.items()})
        store = self.open("r")
        self.assertEqual(contents(store), expected)
        self.assertEqual(list(store), sorted(expected))

    def test_iterates_over_several_pages_while_clients_are_deleted(self):
        ids = [f"{index:04}" for index in range(1100)]
        self.fill({ids[0]: numbers(1)})
        sql(
            self.path,
            "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 1099) "
            "INSERT INTO clients SELECT CAST(printf('%04d', i) AS BLOB), id FROM n, contents",
        )
        store, seen = self.open(), []
        for client_id in store:
            seen.append(client_id)
            del store[client_id]
        self.assertEqual(seen, ids)
        self.assertEmpty(store)

    def test_missing_ids_and_wrong_types(self):
        store = self.open()
        for call in (store.__getitem__, store.__delitem__, store.cardinality):
            self.assertRaisesRegex(KeyError, "nobody", call, "nobody")
            self.assertRaisesRegex(TypeError, "must be a str", call, 7)
        self.assertNotIn(7, store)
        self.assertIsNone(store.get("nobody"))
        self.assertRaisesRegex(TypeError, "'a'.*tf.data.Dataset", store.update, a=[1, 2])

    def test_elements_of_every_kind_come_back_exactly(self):
        dataset = D.from_tensor_slices(
            {
                "point": Point(np.array([0.1, 1e-300]), [True, False]),
                "ragged": tf.ragged.constant([[[1], []], [[2, 3]]]),
                "sparse": tf.sparse.from_dense([[0, 1], [2, 0]]),
                "text": (["\0", "é"],),
            }
        )
        self.fill({"a": dataset})
        store = self.open("r")
        self.assertEqual(store.element_spec, dataset.element_spec)
        self.assertEqual(values(store["a"]), values(dataset))

    def test_cardinality(self):
        store = self.open()
        store.update(
            three=D.range(3), none=D.range(0), endless=D.range(3).repeat(), some=D.range(3).filter(lambda x: x > 0)
        )
        self.assertEqual(
            {name: store.cardinality(name) for name in store}, {"three": 3, "none": 0, "endless": -1, "some": -2}
        )

    def test_a_dataset_outlives_its_store(self):
        self.fill({"a": noise(0, 2**20)})
        with ClientStore(self.path) as store:
            dataset = store["a"]
        os.remove(self.path)
        self.assertEqual(values(dataset), values(noise(0, 2**20)))
        self.assertRaisesRegex(ValueError, "closed", len, store)

    def test_a_large_client_is_split_into_bounded_values(self):
        self.fill({"a": noise(0, 3 * CHUNK_BYTES // 8)})
        self.assertEqual(sql(self.path, "SELECT count(*), max(length(data)) FROM chunks"), [(4, CHUNK_BYTES)])

    @parameterized.parameters(2**15, 2**20)
    def test_identical_content_is_stored_once(self, size):
        one = self.fill({"a": noise(0, size)})
        self.assertEqual(self.fill({"b": noise(0, size), "c": noise(0, size)}), one)
        store = self.open()
        del store["a"], store["b"]
        self.assertEqual(values(store["c"]), values(noise(0, size)))

    def test_compact_gives_back_space(self):
        full = self.fill({"a": noise(0), "b": noise(1), "c": noise(2)})
        store = self.open()
        del store["a"], store["b"]
        store.compact()
        self.assertLess(sum(file.stat().st_size for file in self.folder.iterdir()), 0.4 * full)
        self.assertEqual(values(store["c"]), values(noise(2)))

    def test_a_failed_update_changes_nothing(self):
        def pairs():
            yield "a", numbers(2)
            yield "b", noise(0).unbatch()
            raise sqlite3.OperationalError("from the user's own database")

        store = self.open()
        store["a"] = numbers(1)
        self.assertRaisesRegex(sqlite3.OperationalError, "user's own", store.update, pairs())
        self.assertEqual(contents(store), {"a": [1]})
        self.assertEqual(sql(self.path, "SELECT count(*) FROM chunks"), [(1,)])

    def test_an_update_can_read_the_store_from_any_thread(self):
        store = self.open()
        store["a"] = numbers(1, 2)
        store.update((client_id, store[client_id].map(lambda x: x * 10)) for client_id in store)
        with self.assertWarns(RecordedStageWarning):
            store["b"] = D.from_generator(lambda: values(store["a"]), output_signature=store.element_spec)
        self.assertEqual(contents(store), {"a": [10, 20], "b": [10, 20]})

    def test_threads_share_a_store(self):
        def write_and_read(index):
            store[str(index)] = numbers(index)
            return values(store[str(index)])

        store = self.open()
        with concurrent.futures.ThreadPoolExecutor(4) as threads:
            self.assertEqual(list(threads.map(write_and_read, range(24))), [[index] for index in range(24)])

    def test_a_second_writer_gives_up_in_time(self):
        def pairs():
            yield "a", numbers(1)
            self.assertRaisesRegex(TimeoutError, "Another writer", second.update, b=numbers(2))
            self.assertEmpty(second)

        first, second = self.open(), self.open(timeout=0.05)
        first.update(pairs())
        self.assertEqual(contents(second), {"a": [1]})

    def test_a_pickled_store_neither_empties_nor_creates_the_file(self):
        with ClientStore(self.path, "w", allow=(), max_serialized_size_bytes=10**5) as store:
            store["a"] = numbers(1)
            pickled = pickle.dumps(store)
        with pickle.loads(pickled) as copy:
            self.assertEqual(contents(copy), {"a": [1]})
            self.assertRaises(SizeLimitError, copy.update, b=noise(0).unbatch())
        os.remove(self.path)
        self.assertRaises(FileNotFoundError, pickle.loads, pickled)


class SpecTest(StoreTestCase):
    @parameterized.parameters(
        ({"x": [1.0, 2.0], "label": 1.5}, "label"),
        ({"x": [1.0], "label": 1}, "'x'"),
        ({"x": [1.0, 2.0]}, "label"),
        ({"x": [1.0, 2.0], "label": 1, "extra": 1}, "extra"),
    )
    def test_a_client_that_does_not_fit_is_refused(self, element, field):
        self.fill({"a": D.from_tensors({"x": [1.0, 2.0], "label": 1})})
        store = self.open()
        self.assertRaisesRegex(ValueError, f"'misfit'.*{field}", store.update, misfit=D.from_tensors(element))
        self.assertEqual(list(store), ["a"])

    def test_fields_are_matched_by_name(self):
        store = self.open()
        store.update(a=D.from_tensors(Point(y=1, x=2)), b=D.from_tensors({"x": 20, "y": 10}))
        self.assertEqual(store["b"].element_spec, store.element_spec)
        self.assertEqual(values(store["b"]), [Point(y=10, x=20)])

    def test_element_spec_gives_the_readers_containers(self):
        self.fill({"a": D.from_tensors(Point(y=1, x=2))})
        own = {"x": tf.TensorSpec([], tf.int32), "y": tf.TensorSpec([], tf.int32)}
        store = self.open("r", element_spec=own)
        self.assertEqual((store.element_spec, values(store["a"])), (own, [{"x": 2, "y": 1}]))

    def test_element_spec_lets_a_new_store_take_several_shapes(self):
        loose = tf.TensorSpec([None], tf.int32)
        self.fill({"a": D.from_tensors([1]), "b": D.from_tensors([2, 3])}, element_spec=loose)
        store = self.open("r")
        self.assertEqual((store.element_spec, contents(store)), (loose, {"a": [[1]], "b": [[2, 3]]}))

    def test_a_store_without_data_has_no_spec(self):
        store = self.open()
        self.assertIsNone(store.element_spec)
        store["a"] = numbers(1)
        store.clear()
        store["a"] = D.from_tensors("text")
        self.assertEqual(store.element_spec, tf.TensorSpec([], tf.string))


class OptionsTest(StoreTestCase):
    def test_the_writers_options(self):
        python = D.from_generator(lambda: [1, 2], output_signature=tf.TensorSpec([], tf.int64))
        self.assertRaisesRegex(SerializationError, "'a'", self.open(record="never").update, a=python)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RecordedStageWarning)
            self.assertRaises(SizeLimitError, self.open(max_recorded_elements=1).update, a=python)
        self.open(compression="deflate")["zeros"] = numbers(*[0] * 10**5)
        self.assertLess(sql(self.path, "SELECT size FROM contents")[0][0], 10**5)

    def test_allow_and_embed_files(self):
        lines = self.folder / "lines.txt"
        lines.write_text("one\n")
        self.fill({"outside": tf.data.TextLineDataset(str(lines))})
        self.fill({"inside": tf.data.TextLineDataset(str(lines))}, embed_files=True)
        self.assertRaisesRegex(NotAllowedError, "'outside'.*read_files", self.open("r", allow=()).get, "outside")
        lines.unlink()
        self.assertEqual(values(self.open("r")["inside"]), [b"one"])

    @parameterized.parameters(
        ({"mode": "x"}, ValueError),
        ({"record": "some"}, ValueError),
        ({"allow": "read_files"}, TypeError),
        ({"element_spec": 3}, TypeError),
        ({"timeout": -1}, ValueError),
        ({"timeout": "long"}, TypeError),
    )
    def test_a_bad_argument_erases_nothing(self, options, error):
        self.fill({"a": numbers(1)})
        self.assertRaises(error, ClientStore, self.path, **{"mode": "w", **options})
        self.assertLen(self.open("r"), 1)


class FileTest(StoreTestCase):
    def test_modes(self):
        full = self.fill({"a": noise(0)})
        with ClientStore(self.path, "a") as store:
            store.pin_round(1, ["a"])
        before = self.path.read_bytes()
        with ClientStore(self.path) as store:
            for write in (store.clear, store.compact, lambda: store.pop("a"), lambda: store.unpin_round(1)):
                self.assertRaisesRegex(PermissionError, "read-only", write)
        self.assertEqual(self.path.read_bytes(), before)
        with ClientStore(self.path, "w") as store:
            self.assertEqual((len(store), store.runs(), store.element_spec), (0, [], None))
        self.assertLess(self.path.stat().st_size, full / 10)

    def test_the_last_to_close_leaves_one_plain_file(self):
        writer, reader = self.open(), self.open("r")
        writer["a"] = numbers(1)
        self.assertLen(reader, 1)
        writer.close()
        reader.close()
        self.assertEqual(os.listdir(self.folder), [self.path.name])
        self.assertEqual(sql(self.path, "PRAGMA journal_mode"), [("delete",)])

    @parameterized.parameters("a?mode=ro", "50%25 #1", ":memory:", "file:x", "é'\"")
    def test_any_file_name(self, name):
        self.path = self.folder / name
        self.fill({"a": numbers(1)})
        self.assertEqual(os.listdir(self.folder), [name])

    def test_a_path_that_is_no_file(self):
        self.assertRaisesRegex(FileNotFoundError, "No such store", ClientStore, self.path)
        self.assertRaisesRegex(FileNotFoundError, "folder", ClientStore, self.path / "deeper", "a")
        self.assertRaises(IsADirectoryError, ClientStore, self.folder, "w")
        self.assertRaisesRegex(ValueError, "local file", ClientStore, "ram://store", "w")
        self.assertEmpty(os.listdir(self.folder))

    @parameterized.product(data=[b"x", b"my notes", bytes(5000), None], mode=["r", "a", "w"])
    def test_a_file_that_is_not_a_store_is_left_alone(self, data, mode):
        if data is None:
            sql(self.path, "CREATE TABLE clients (id)")
        else:
            self.path.write_bytes(data)
        before = self.path.read_bytes()
        self.assertRaisesRegex(CorruptDataError, "not a client store", ClientStore, self.path, mode)
        self.assertEqual((self.path.read_bytes(), os.listdir(self.folder)), (before, [self.path.name]))

    def test_an_empty_file_becomes_a_store(self):
        self.path.touch()
        self.assertRaisesRegex(CorruptDataError, "empty", ClientStore, self.path)
        self.assertEmpty(self.open())

    @parameterized.parameters("r", "a", "w")
    def test_a_newer_format_is_refused(self, mode):
        self.fill({"a": numbers(1)})
        sql(self.path, "PRAGMA user_version = 4")
        self.assertRaisesRegex(SerializationError, "version 4.*newer.*Upgrade", ClientStore, self.path, mode)
        self.assertLen(sql(self.path, "SELECT * FROM clients"), 1)

    @parameterized.parameters("DROP TABLE pins", "CREATE TRIGGER t AFTER INSERT ON pins BEGIN DELETE FROM chunks; END")
    def test_other_tables_are_refused(self, change):
        self.fill({})
        sql(self.path, change)
        self.assertRaisesRegex(CorruptDataError, "tables", ClientStore, self.path)

    def test_a_truncated_store(self):
        os.truncate(self.path, self.fill({"a": noise(0)}) // 2)
        self.assertRaisesRegex(CorruptDataError, "damaged", ClientStore, self.path)

    @parameterized.parameters(
        None,
        "DELETE FROM chunks WHERE content = ?",
        "UPDATE chunks SET data = substr(data, 1, 100) WHERE content = ?",
        "UPDATE chunks SET data = 5 WHERE content = ?",
        "UPDATE contents SET size = 'large' WHERE id = ?",
        "UPDATE contents SET size = -1 WHERE id = ?",
        "DELETE FROM contents WHERE id = ?",
        "UPDATE clients SET content = content + 1 WHERE content = ?",
    )
    def test_a_damaged_client_is_named_and_can_be_written_again(self, damage):
        self.fill({"bad": noise(0, 2**13), "good": noise(1, 2**13)})
        if damage is None:
            flip_a_bit(self.path, "bad")
        else:
            sql(self.path, damage, *sql(self.path, "SELECT content FROM clients WHERE id = ?", b"bad")[0])
        store = self.open()
        self.assertRaisesRegex(CorruptDataError, "'bad'", store.get, "bad")
        self.assertEqual(values(store["good"]), values(noise(1, 2**13)))
        store["bad"] = noise(0, 2**13)
        self.assertEqual(values(store["bad"]), values(noise(0, 2**13)))

    def test_no_lookup_scans_a_table(self):
        """So that its time does not grow with the number of clients."""
        self.fill({"a": numbers(1)})
        store, statements = self.open(), []
        store._file().database.read(lambda connection: connection.sqlite.set_trace_callback(statements.append))
        store["a"], store.cardinality("a"), "b" in store
        store["a"] = numbers(2)
        queries = [text for text in statements if text.startswith(("SELECT", "DELETE")) and " WHERE " in text]
        self.assertGreater(len(queries), 8)
        for query in queries:
            self.assertNotRegex(str(sql(self.path, f"EXPLAIN QUERY PLAN {query}")), "SCAN (?!CONSTANT)", query)


if __name__ == "__main__":
    absltest.main()
