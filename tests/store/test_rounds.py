"""Sampling cohorts, and pinning them."""

import collections
import contextlib
import os
import shutil
import sqlite3
from unittest import mock

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

from dataset_serialization import ClientStore, CorruptDataError, NotAllowedError, SerializationError, publish_store
from dataset_serialization._cli import stores
from dataset_serialization._io import file_io
from dataset_serialization._store.core import pin_conditions, sampling
from dataset_serialization._store.datasets import instantiation
from dataset_serialization._store.sqlite.store import SqliteStore
from tests.replay.support import draw_in_a_case
from tests.store.support import AWKWARD_IDS, StoreTestCase, contents, documented_sample, noise, numbers, sql
from tests.support import values

D = tf.data.Dataset
COPIES = ("published", "converted")
IDS = [f"client {index}" for index in range(20)]


class SampleTest(StoreTestCase):
    def store_of(self, ids):
        self.fill(dict.fromkeys(ids, numbers(1)))
        return self.open("r")

    def test_the_draw_never_changes(self):
        store = self.store_of(IDS)
        self.assertEqual(store.sample(size=4, round_number=7), ["client 5", "client 11", "client 10", "client 14"])
        self.assertEqual(store.sample(size=3, round_number=0, seed=-5), ["client 8", "client 0", "client 5"])
        self.assertEqual(sampling.draw(10**6, 3, round_number=1, seed=2), [165969, 32306, 476158])

    @parameterized.parameters(1, -1)
    def test_follows_the_documented_method_whatever_the_order_of_insertion(self, step):
        ids = [*IDS, *AWKWARD_IDS, "\udc80", "\uffff", "\U0001f600"]
        store = self.store_of(ids[::step])
        for size in (0, 1, 9, len(ids)):
            self.assertEqual(store.sample(size, np.int64(size), 3), documented_sample(ids, size, size, 3))

    def test_among(self):
        store = self.store_of(IDS)
        self.assertEqual(store.sample(3, 1, among=reversed(IDS[:8] * 2)), documented_sample(IDS[:8], 3, 1, 0))
        self.assertRaisesRegex(KeyError, "stranger", store.sample, 1, 1, among=[*IDS, "stranger"])
        self.assertRaisesRegex(ValueError, "1 of 0", store.sample, 1, 1, among=[])
        self.assertRaises(TypeError, store.sample, 1, 1, among=IDS[0])

    def test_a_subset_looks_up_its_clients_again_only_after_one_came_or_went(self):
        self.fill(dict.fromkeys(IDS, numbers(1)))
        store, other = self.open(), self.open()
        train, _ = store.split(0.5, by="clients")
        ids = list(train)
        other.pin_round(1, ids[:1])
        other.update({ids[0]: numbers(2), "another": numbers(2)})
        with mock.patch.object(SqliteStore, "find", side_effect=AssertionError("It looked up the clients.")):
            self.assertEqual((train.sample(4, 1), len(train)), (documented_sample(ids, 4, 1, 0), 10))
        del other[ids[0]]
        other["a newcomer"] = numbers(3)
        self.assertEqual(train.sample(9, 1), documented_sample(ids[1:], 9, 1, 0))
        other[ids[0]] = numbers(4)
        self.assertEqual(train.sample(10, 1), documented_sample(ids, 10, 1, 0))
        self.open("w").update(dict.fromkeys(map(str, range(22)), numbers(5)))
        self.assertEmpty(train)

    def test_bad_arguments(self):
        store = self.store_of(IDS)
        self.assertRaisesRegex(ValueError, "21 of 20", store.sample, 21, 0)
        self.assertRaises(ValueError, store.sample, -1, 0)
        self.assertRaisesRegex(TypeError, "seed", store.sample, 1, 0, seed=None)
        self.assertRaisesRegex(TypeError, "round_number", store.sample, 1, 1.0)

    def test_every_ordered_cohort_is_as_likely(self):
        counts = collections.Counter(tuple(sampling.draw(4, 2, number, 0)) for number in range(12_000))
        self.assertLen(counts, 12)
        for count in counts.values():
            self.assertBetween(count, 880, 1120)  # Four standard deviations.


class PinTest(StoreTestCase):
    def test_a_round_keeps_its_data_and_order(self):
        with ClientStore(self.path, "a") as store:
            store.update(a=numbers(1), b=numbers(2))
            store.pin_round(7, ["b", "a"])
            store["a"] = numbers(10)
            del store["b"]
            store.compact()
        self.assertEqual(list(contents(self.open("r").round(7)).items()), [("b", [2]), ("a", [1])])

    def test_pinning_copies_nothing_and_unpinning_frees(self):
        size = self.fill({"a": noise(0)})
        with ClientStore(self.path, "a") as store:
            for number in range(10):
                store.pin_round(number, ["a"])
            store.clear()
        self.assertEqual(os.path.getsize(self.path), size)
        with ClientStore(self.path, "a") as store:
            for number in store.rounds():
                self.assertEqual(values(store.round(number)["a"]), values(noise(0)))
                store.unpin_round(number)
            store.compact()
        self.assertLess(os.path.getsize(self.path), size / 10)

    def test_runs_are_apart_and_a_round_is_not_overwritten(self):
        store = self.open()
        store.update(a=numbers(1), b=numbers(2))
        store.pin_round(10, ["a"])
        store.pin_round(9, [])
        store.pin_round(10, ["b"], run="it's other")
        self.assertRaisesRegex(ValueError, "already pinned round 10", store.pin_round, 10, ["b"])
        self.assertEqual((store.runs(), store.rounds(), store.rounds("none")), (["default", "it's other"], [9, 10], []))
        self.assertEqual(
            [list(store.round(9)), list(store.round(10)), list(store.round(10, "it's other"))], [[], ["a"], ["b"]]
        )
        store.unpin_round(10, run="it's other")
        self.assertEqual((store.runs(), store.rounds()), (["default"], [9, 10]))

    @parameterized.parameters(
        (1, ["a", "stranger"], KeyError),
        (1, ["a", "a"], ValueError),
        (1, "a", TypeError),
        ("1", ["a"], TypeError),
        (2**63, ["a"], ValueError),
    )
    def test_a_refused_pin_leaves_nothing(self, number, ids, error):
        store = self.open()
        store["a"] = numbers(1)
        self.assertRaises(error, store.pin_round, number, ids)
        self.assertEqual((store.runs(), sql(self.path, "SELECT * FROM pins")), ([], []))
        for call in (store.round, store.unpin_round):
            self.assertRaisesRegex(KeyError, "round 1 of the run 'default'", call, 1)

    @parameterized.named_parameters(
        ("shuffle", lambda: D.range(9).shuffle(9), "unseeded"),
        ("op", lambda: D.range(9).map(lambda x: x + tf.random.uniform([], 0, 99, tf.int64)), "unseeded"),
        ("any_order", lambda: D.range(9).map(tf.square, num_parallel_calls=2, deterministic=False), "timing"),
        ("shared_stream", lambda: D.range(9).map(lambda _: tf.random.uniform([], seed=1), 2), "timing"),
        ("stream_in_a_case", lambda: D.range(9).map(draw_in_a_case), "timing"),
    )
    def test_a_client_that_would_differ_needs_a_seed(self, make, cause):
        store = self.open()
        store["a"] = make()
        self.assertRaisesRegex(ValueError, f"'a'.*{cause}.*seed=", store.pin_round, 1, ["a"])
        store.pin_round(1, ["a"], seed=3)
        self.assertEqual(contents(store.round(1)), contents(store.cohort(1, ["a"], seed=3)))

    def test_a_client_that_is_the_same_on_each_load_needs_none(self):
        self.fill({"recorded": D.range(9).shuffle(9)}, record="all")
        store = self.open()
        store["seeded"] = D.range(9).shuffle(9, seed=1).map(tf.square, num_parallel_calls=2)
        store["drawn_once"] = D.range(9).shuffle(9, reshuffle_each_iteration=False)
        store.pin_round(1, store)
        self.assertEqual(contents(store.round(1)), contents(store))

    def test_every_client_is_tried_before_the_round_is_pinned(self):
        store = self.open()
        store.update(a=numbers(1), empty=numbers(), clock=D.range(2).map(lambda _: tf.cast(tf.timestamp(), tf.int64)))
        self.assertRaisesRegex(SerializationError, "'clock'", store.pin_round, 1, ["a", "clock"], seed=0)
        whole = store.preprocess(lambda client: client.batch(client.cardinality()))
        self.assertRaisesRegex(tf.errors.InvalidArgumentError, "'empty'", whole.pin_round, 1, ["a", "empty"])
        self.assertEqual(store.rounds(), [])

    def test_a_client_that_is_replaced_meanwhile_is_examined_again(self):
        store, atomically = self.open(), SqliteStore.atomically
        store["a"] = numbers(1)

        def replace_first(file, work):
            with mock.patch.object(SqliteStore, "atomically", atomically):
                store["a"] = D.range(9).shuffle(9)
            return atomically(file, work)

        with mock.patch.object(SqliteStore, "atomically", replace_first):
            self.assertRaisesRegex(ValueError, "unseeded", store.pin_round, 1, ["a"])

    def test_a_round_that_lost_a_client_is_not_replayed(self):
        store = self.open()
        store.update(a=numbers(1), b=numbers(2))
        store.pin_round(1, ["a", "b"])
        sql(self.path, "DELETE FROM pins WHERE position = 0")
        self.assertRaisesRegex(CorruptDataError, "1 of 2 clients", store.round, 1)


def twins(client):
    """Two branches that draw the same numbers, on different sides of a repeat. Only the newer rules keep them alike."""

    def drawn(dataset):
        return dataset.map(lambda _: tf.random.uniform([], seed=1))

    return D.zip((drawn(client).repeat(3), drawn(client.repeat(3))))


class SeedRulesTest(StoreTestCase):
    def pin_as_release_2(self, view, number):
        view.pin_round(number, ["a"])
        sql(self.path, "DELETE FROM steps WHERE number = ? AND position = 0", number)
        sql(self.path, "UPDATE rounds SET steps = steps - 1 WHERE number = ?", number)

    def test_cohorts_and_new_pins_get_the_newest_rules_and_an_old_pin_does_not(self):
        store = self.open()
        store["a"] = numbers(*range(4))
        view = store.preprocess(twins)
        view.pin_round(1, ["a"])
        self.pin_as_release_2(view, 2)
        cohort = values(view.cohort(1, ["a"])["a"])
        self.assertEqual([left == right for left, right in cohort], [True] * 12)
        self.assertEqual(
            (values(store.round(1)["a"]), [pair for _, pair in values(view.stream(1, ["a"]))]), (cohort,) * 2
        )
        self.assertIn(False, [left == right for left, right in values(store.round(2)["a"])])

    @parameterized.named_parameters(("template", lambda: numbers(*range(9))), ("pipeline", lambda: D.range(9)))
    def test_a_round_is_replayed_under_the_rules_that_it_was_pinned_under(self, make):
        store = self.open()
        store["a"] = make()
        view = store.preprocess(lambda client: client.shuffle(9))
        view.pin_round(1, ["a"])
        self.pin_as_release_2(view, 2)
        instantiation._template.cache_clear()
        with mock.patch.object(instantiation, "with_seed", wraps=instantiation.with_seed) as with_seed:
            for number, rules in (2, instantiation.FIRST_RULES), (1, instantiation.LATEST_RULES):
                self.assertCountEqual(values(store.round(number)["a"]), range(9))
                self.assertEqual(with_seed.call_args.args[2], rules)

    def test_newer_rules_are_refused(self):
        store = self.open()
        store["a"] = numbers(1)
        with mock.patch.object(instantiation, "LATEST_RULES", instantiation.LATEST_RULES + 1):
            store.pin_round(1, ["a"], seed=0)
        for call in lambda: store.round(1), lambda: stores.verify(self.path, ()):
            with self.assertRaisesRegex(SerializationError, "round 1.*seeding rules.*Upgrade") as caught:
                call()
            self.assertNotIsInstance(caught.exception, CorruptDataError)


def parsed(lines):
    return lines.map(lambda line: tf.strings.to_number(line, tf.int64))


class OutsideFilesTest(StoreTestCase):
    def setUp(self):
        super().setUp()
        self.data = self.folder / "data"
        self.data.mkdir()
        self.lines = self.data / "lines.txt"
        self.lines.write_text("1\n2\n")
        self.store = self.open(read_from=self.data)

    def from_lines(self):
        return parsed(tf.data.TextLineDataset(str(self.lines)))

    def assert_refused(self, store, change):
        with self.assertRaisesRegex(SerializationError, f"'a'.*round 1.*{change}") as caught:
            store.round(1)
        self.assertNotIsInstance(caught.exception, CorruptDataError)

    def test_a_round_is_refused_while_its_file_differs(self):
        self.store["a"] = self.from_lines()
        self.store.pin_round(1, ["a"])
        publish_store(self.store, self.folder / "published")
        stores.convert(self.folder / "published", self.folder / "converted", None)
        copies = [self.enter_context(ClientStore(self.folder / name, read_from=self.data)) for name in COPIES]
        for store in self.store, *copies:
            self.lines.write_text("1\n3\n")
            self.assert_refused(store, "lines.txt' has changed")
            self.lines.unlink()
            self.assert_refused(store, "lines.txt' is missing")
            self.lines.write_text("1\n2\n")
            self.assertEqual(contents(store.round(1)), {"a": [1, 2]})
        self.lines.write_text("1\n3\n")
        self.assertWarnsRegex(UserWarning, "round 1.*has changed", stores.verify, self.path, ["read_files"])

    def test_a_file_is_hashed_again_only_when_its_size_or_time_differs(self):
        self.store.update(a=self.from_lines(), b=self.from_lines().take(1))
        with mock.patch.object(file_io, "read_chunks", wraps=file_io.read_chunks) as read:
            self.store.pin_round(1, ["a", "b"])
            self.store.pin_round(2, ["b"])
            pin_conditions._sha256.cache_clear()  # As in another process.
            self.store.round(1)
            self.assertEqual(read.call_count, 1)
            os.utime(self.lines, (1, 1))
            self.store.round(1)
            self.store.round(2)
            self.assertEqual(read.call_count, 2)

    def test_files_that_the_preprocessing_opens(self):
        self.store["a"] = D.from_tensor_slices([str(self.lines)])
        self.store.preprocess(lambda paths: paths.map(tf.io.read_file)).pin_round(1, ["a"])
        self.assertEqual(contents(self.store.round(1)), {"a": [b"1\n2\n"]})
        self.lines.write_text("9\n9\n")
        self.assert_refused(self.store, "has changed")

    def test_a_saved_dataset_is_every_file_of_its_folder(self):
        D.range(3).save(str(self.data / "saved"))
        self.store["a"] = D.load(str(self.data / "saved"))
        self.store.pin_round(1, ["a"])
        self.assertEqual(contents(self.store.round(1)), {"a": [0, 1, 2]})
        [shard] = (self.data / "saved").rglob("*.snapshot")
        shutil.copy(shard, shard.with_name("00000001.snapshot"))
        self.assert_refused(self.store, "is new")

    def test_a_database_includes_its_log(self):
        database = self.data / "table.sqlite"
        sql(database, "CREATE TABLE numbers AS SELECT 1")
        sql(database, "PRAGMA journal_mode = WAL")
        self.store["a"] = tf.data.experimental.SqlDataset("sqlite", str(database), "SELECT * FROM numbers", tf.int64)
        self.store.pin_round(1, ["a"])
        with contextlib.closing(sqlite3.connect(database, isolation_level=None)) as writer:
            writer.execute("INSERT INTO numbers VALUES (2)")
            self.assert_refused(self.store, "-wal' is new")

    @parameterized.named_parameters(
        ("computed", lambda paths: paths.map(lambda path: tf.io.read_file(tf.strings.strip(path))), "computes"),
        ("listing", lambda paths: paths.map(tf.io.matching_files), "lists a folder"),
        ("url", lambda paths: paths.map(lambda _: tf.io.read_file("ram://lines.txt")), "URL"),
        ("missing", lambda paths: paths.map(lambda _: tf.io.read_file("no such file")), "missing"),
        ("device", lambda paths: paths.map(lambda _: tf.io.read_file(os.devnull)), "not a regular file"),
    )
    def test_files_that_cannot_be_known_are_pinned_only_by_name(self, fn, cause):
        self.store["a"] = D.from_tensor_slices([str(self.lines)])
        view = self.store.preprocess(fn)
        self.assertRaisesRegex(ValueError, f"'a'.*{cause}.*check_files=False", view.pin_round, 1, ["a"])
        view.pin_round(1, ["a"], check_files=False)
        self.assertEqual(self.store.rounds(), [1])

    def test_a_pin_by_name_reads_the_file_as_it_is(self):
        self.store["a"] = self.from_lines()
        self.store.pin_round(1, ["a"], check_files=False)
        self.lines.write_text("3\n4\n")
        self.assertEqual(contents(self.store.round(1)), {"a": [3, 4]})
        self.assertRaisesRegex(TypeError, "check_files", self.store.pin_round, 2, ["a"], check_files=None)

    def test_embedded_files_and_a_cache_in_memory_need_no_check(self):
        self.fill({"a": self.from_lines().cache()}, embed_files=True)
        store = self.open()
        store.pin_round(1, ["a"], seed=1)
        self.lines.unlink()
        self.assertEqual(contents(store.round(1)), {"a": [1, 2]})

    def test_no_file_is_hashed_for_a_stored_graph_without_a_grant(self):
        writer, stranger = self.open(), self.open()
        writer["a"] = self.from_lines()
        writer.pin_round(1, ["a"])  # The dataset is this caller's own.
        self.lines.write_text("3\n4\n")
        with mock.patch.object(file_io, "read_chunks") as read:
            self.assertRaisesRegex(NotAllowedError, "'a'.*read_from", stranger.pin_round, 2, ["a"])
            self.assertRaisesRegex(NotAllowedError, "'a'.*read_from", stranger.round, 1)
        read.assert_not_called()


if __name__ == "__main__":
    absltest.main()
