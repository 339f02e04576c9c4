"""Subsets, splits and preprocessing, and the cohorts that are drawn through them."""

import collections
import enum
import gc
import math
import pickle
import warnings
from unittest import mock

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

from dataset_serialization import (
    ClientStore,
    ClientView,
    CorruptDataError,
    NotAllowedError,
    SerializationError,
    arrays,
    deserialize_dataset,
    serialize_dataset,
)
from dataset_serialization._cli import stores
from dataset_serialization._graph.read import binding
from dataset_serialization._store.datasets import pinning, preprocessing, streaming
from tests.store.processes import Child
from tests.store.support import StoreTestCase, contents, numbers, sql
from tests.support import values

D = tf.data.Dataset
Point = collections.namedtuple("Point", ["y", "x"])
CLIENTS = {"a": list(range(10)), "b": list(range(100, 107)), "c": [200], "d": []}


def noisy(client):
    return client.shuffle(20).repeat(2).batch(4).map(lambda x: x * 1000 + tf.random.uniform([], 0, 999, tf.int64))


def shuffled(client):
    return client.shuffle(20, seed=1).batch(3)


def doubled_in_python(client):
    return client.map(lambda x: tf.ensure_shape(tf.numpy_function(lambda x: 2 * x, [x], tf.int64), []))


def with_own_mean(client):
    mean = client.reduce(np.int64(0), tf.add) // tf.maximum(client.cardinality(), 1)
    return client.map(lambda x: x - mean)


def with_own_resources(client):
    factor = tf.Variable(3, dtype=tf.int64)
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(np.int64([3]), np.int64([-1])), 0)
    return client.map(lambda x: x * factor + table.lookup(x))


def with_dropout(client):
    layer = tf.keras.layers.Dropout(0.5)
    return client.batch(5).map(lambda x: layer(tf.cast(x, tf.float32), training=True))


def with_seeded_filter(client):
    return client.filter(lambda x: tf.random.uniform([], seed=1) < 0.5)


def python_branch(x):
    if x % 2 == 0:
        return x // 2
    return x


def replayed(path, number):
    with ClientStore(path) as store:
        return list(contents(store.round(number)).items())


def contents_of_pickle(pickled):
    return contents(pickle.loads(pickled))


class ViewTestCase(StoreTestCase):
    def setUp(self):
        super().setUp()
        self.store = self.open()
        self.store.update({client_id: numbers(*held) for client_id, held in CLIENTS.items()})


class PreprocessTest(ViewTestCase):
    @parameterized.named_parameters(
        ("nothing", lambda d: d),
        ("containers", lambda d: d.map(lambda x: Point({"r": tf.ragged.range([x % 3, 1])}, (x, None)))),
        ("seeded_shuffle", shuffled),
        ("own_cardinality", lambda d: d.take(d.cardinality() // 2).batch(tf.maximum(d.cardinality(), 1))),
        ("reduce", with_own_mean),
        ("branch", lambda d: tf.cond(d.cardinality() > 7, lambda: d.take(2), lambda: d.repeat(2))),
        ("autograph_in_a_stage", lambda d: d.map(python_branch)),
        ("tf_function", lambda d: tf.function(shuffled)(d)),
        ("used_twice", lambda d: D.zip((d, d.skip(1))).cache()),
        ("own_resources", with_own_resources),
        ("python", doubled_in_python),
    )
    def test_a_view_gives_what_the_function_does(self, fn):
        self.store["pipeline"] = numbers(1, 2, 3).map(lambda x: x * 7)
        view = self.store.preprocess(fn)
        self.assertIsInstance(view, ClientView)
        self.assertEqual(contents(view), {name: values(fn(client)) for name, client in self.store.items()})
        self.assertEqual(view.counts(), {name: fn(client).cardinality() for name, client in self.store.items()})
        self.assertEqual(view["a"].element_spec, view.element_spec)
        self.assertEqual(view.element_spec, fn(self.store["a"]).element_spec)

    def test_traces_once_and_reads_the_store_as_it_is_now(self):
        fn = mock.Mock(side_effect=lambda client: client.map(lambda x: -x))
        view = self.store.preprocess(fn)
        self.store.update(a=numbers(5), new=numbers(6))
        del self.store["b"]
        self.assertEqual(contents(view), {"a": [-5], "c": [-200], "d": [], "new": [-6]})
        fn.assert_called_once()

    def test_copies_what_the_function_captures(self):
        factor, public = tf.Variable(2, dtype=tf.int64), D.range(50).shuffle(50, reshuffle_each_iteration=False).take(3)
        initializer = tf.lookup.KeyValueTensorInitializer(np.array([400], np.int64), np.array([1], np.int64))
        table = tf.lookup.StaticHashTable(initializer, 0)
        view = self.store.preprocess(lambda d: d.map(lambda x: table.lookup(x * factor)).concatenate(public))
        factor.assign(3)
        self.assertEqual(values(view["c"]), [1, *values(public)])

    def test_the_global_seed_counts_as_in_eager_code(self):
        tf.random.set_seed(3)
        self.addCleanup(tf.random.set_seed, None)
        self.assertEqual(values(self.store.preprocess(shuffled)["a"]), values(shuffled(self.store["a"])))
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            self.store.preprocess(noisy)

    def test_each_load_changes_its_own_copy_of_a_variable(self):
        calls = tf.Variable(0, dtype=tf.int64)
        view = self.store.preprocess(lambda client: client.take(2).map(lambda x: calls.assign_add(1)))
        self.assertEqual([values(view["a"]), values(view["a"]), calls.numpy()], [[1, 2], [1, 2], 0])

    def test_an_assertion_between_stages_runs_for_each_client(self):
        def checked(client):
            tf.debugging.assert_positive(client.cardinality(), "no examples")
            return client

        view = self.store.preprocess(checked)
        self.assertEqual(values(view["c"]), [200])
        self.assertRaisesRegex(Exception, "no examples", view.get, "d")

    @parameterized.parameters(
        (lambda d: d.shuffle(len(d)), "cardinality"),
        (lambda d: d.batch(len(list(d.map(abs)))), "cardinality"),
        (lambda d: d.batch(int(d.cardinality())), "cardinality"),
        (lambda d: d.batch(d.cardinality().numpy()), "cardinality"),
        (lambda d: d if d.cardinality() > 1 else d.repeat(), "tf.cond"),
        (lambda d: None, "must return"),
        ("batch", "must be a function"),
    )
    def test_a_function_that_cannot_be_traced_is_refused(self, fn, remedy):
        self.assertRaisesRegex(TypeError, remedy, self.store.preprocess, fn)

    def test_the_function_sees_the_readers_containers(self):
        self.store.clear()
        self.store["a"] = D.from_tensors(Point(y=1, x=20))
        own = {"x": tf.TensorSpec([], tf.int32), "y": tf.TensorSpec([], tf.int32)}
        self.open(element_spec=own).preprocess(lambda d: d.map(lambda e: e["x"] - e["y"])).pin_round(1, ["a"])
        self.assertEqual(contents(self.store.round(1)), {"a": [19]})

    def test_clients_of_another_spec_are_refused(self):
        self.store.clear()
        self.assertRaisesRegex(ValueError, "no clients", self.store.preprocess, shuffled)
        self.store["a"] = D.from_tensors({"x": 1, "y": 2})
        view = self.store.preprocess(lambda client: client.map(lambda element: element["x"]))
        self.store.clear()
        self.store["a"] = D.from_tensors({"w": 2, "x": 1})
        self.assertRaisesRegex(ValueError, "'a'.*traced for", view.get, "a")

    def test_views_chain_and_pickle(self):
        train, _ = self.store.preprocess(lambda d: d.map(lambda x: x + 1)).subset(["b", "a", "b"]).split(0.3)
        view = train.preprocess(lambda d: d.batch(100)).subset(["b"])
        self.assertEqual(contents(view), {"b": [[x + 1 for x in values(self.store.split(0.3)[0]["b"])]]})
        self.assertEqual(Child(contents_of_pickle, pickle.dumps(view)).result(), contents(view))
        python = pickle.dumps(self.store.subset(["c"]).preprocess(doubled_in_python))
        self.assertEqual(contents_of_pickle(python), {"c": [400]})

    def test_a_client_of_a_view_can_be_written_again(self):
        view = self.store.preprocess(noisy)
        copy = deserialize_dataset(serialize_dataset(view.cohort(1, ["a"])["a"]))
        self.assertEqual(values(copy), values(view.cohort(1, ["a"])["a"]))


class SubsetAndSplitTest(ViewTestCase):
    def test_subset(self):
        view = self.store.subset(iter(["c", "a"]))
        self.assertEqual((list(view), len(view), "b" in view, view.counts()), (["a", "c"], 2, False, {"a": 10, "c": 1}))
        self.assertEqual(view.sample(1, 3, seed=2), self.store.sample(1, 3, seed=2, among=["a", "c"]))
        for call in (view.subset, lambda ids: view.cohort(0, ids), lambda ids: view.pin_round(0, ids)):
            self.assertRaisesRegex(KeyError, "b", call, ["b"])
        self.assertRaises(TypeError, self.store.subset, "ac")
        del self.store["a"]
        self.assertEqual(contents(view), {"c": [200]})

    @parameterized.parameters(0, 0.25, 0.5, 1)
    def test_each_example_is_on_one_side_in_its_order(self, fraction):
        self.store["lazy"] = numbers(*range(20)).filter(lambda x: x < 10)
        train, test = self.store.split(fraction, seed=3)
        for name, held in contents(self.store).items():
            kept, held_out = values(train[name]), values(test[name])
            self.assertLen(held_out, math.floor(fraction * len(held) + 0.5))
            self.assertEqual((sorted(kept + held_out), kept, held_out), (held, sorted(kept), sorted(held_out)))
            self.assertEqual([len(test[name]), test.cardinality(name)], [len(held_out)] * 2)

    def test_a_split_never_changes(self):
        test = self.store.split(0.3, seed=1)[1]
        self.assertEqual(contents(test), {"a": [2, 6, 8], "b": [102, 103], "c": [], "d": []})
        expected = values(test["a"])
        self.store.update({"a": D.range(10), "0": numbers(1)})
        self.assertEqual(values(test["a"]), expected)
        self.assertEqual([list(side) for side in self.store.split(0.5, by="clients")], [["a", "c"], ["0", "b", "d"]])

    def test_a_second_split_draws_anew(self):
        self.store["a"] = numbers(*range(1000))
        held_out = values(self.store.split(0.01)[0].split(0.1)[1]["a"])
        self.assertNotEqual(held_out[:3], values(self.store.split(0.1)[1]["a"])[:3])
        self.assertLen(held_out, 99)

    @parameterized.parameters(
        (lambda d: d.repeat(), "endless"),
        (lambda d: d.repeat().filter(lambda x: x < 0), "endless"),
        (lambda d: d.shuffle(5, seed=1), "reshuffles"),
        (lambda d: d.filter(lambda x: tf.random.uniform([]) < 0.5), "other examples"),
        (lambda d: d.batch(5).flat_map(lambda x: D.from_tensor_slices(x).shuffle(5)), "other examples"),
    )
    def test_a_client_whose_sides_would_mix_is_refused(self, fn, message):
        self.assertRaisesRegex(ValueError, f"'a'.*{message}", self.store.preprocess(fn).split(0.5)[0].get, "a")
        self.store["a"] = fn(self.store["a"])
        self.assertRaisesRegex(ValueError, f"'a'.*{message}", self.store.split(0.5)[1].get, "a")

    def test_a_shuffle_that_draws_once_keeps_the_sides_apart(self):
        view = self.store.preprocess(lambda client: client.shuffle(10, reshuffle_each_iteration=False))
        train, test = view.split(0.5)
        self.assertCountEqual(values(train.cohort(1, ["a"])["a"]) + values(test["a"]), CLIENTS["a"])

    @parameterized.parameters(
        ({"test_fraction": 20}, ValueError),
        ({"test_fraction": math.nan}, ValueError),
        ({"test_fraction": "0.2"}, TypeError),
        ({"test_fraction": 0.2, "by": "rows"}, ValueError),
        ({"test_fraction": 0.2, "seed": None}, TypeError),
    )
    def test_bad_arguments(self, arguments, error):
        self.assertRaises(error, self.store.split, **arguments)


class CohortTest(ViewTestCase):
    def test_a_clients_seed_depends_on_the_seed_the_round_and_its_id(self):
        self.store["twin"] = self.store["a"]
        view = self.store.preprocess(noisy)
        first = contents(view.cohort(1, ["twin", "a"]))
        self.assertEqual(list(first), ["twin", "a"])
        self.assertEqual(values(self.store.preprocess(noisy).cohort(1, ["a"])["a"]), first["a"])
        others = [first["twin"], values(view.cohort(2, ["a"])["a"]), values(view.cohort(1, ["a"], seed=1)["a"])]
        self.assertNotIn(first["a"], others)

    @parameterized.named_parameters(
        ("stored", None),
        ("in_a_branch", lambda d: tf.cond(d.cardinality() > 0, lambda: d.shuffle(30), lambda: d)),
        ("own_size", lambda d: d.shuffle(d.cardinality())),
        ("drawn_between_stages", lambda d: d.skip(tf.random.uniform([], 0, 30, tf.int64))),
    )
    def test_every_kind_of_randomness_follows_the_round(self, fn):
        self.store["a"] = numbers(*range(30)) if fn else D.range(30).shuffle(30, seed=1)
        view = self.store.preprocess(fn) if fn else self.store
        rounds = [values(view.cohort(number, ["a"])["a"]) for number in (1, 2, 3, 1)]
        self.assertEqual(rounds[0], rounds[3])
        self.assertGreater(len(set(map(tuple, rounds))), 1)

    @parameterized.parameters(
        noisy, with_dropout, with_seeded_filter, doubled_in_python, lambda d: d.map(lambda x: tf.ragged.range([x % 3]))
    )
    def test_every_pass_of_a_stream_is_the_cohorts_first(self, fn):
        self.store["pipeline"] = D.range(9).shuffle(9)
        view, ids = self.store.preprocess(fn), ["b", "d", "pipeline", "a"]
        cohort = contents(view.cohort(4, ids, seed=2))
        stream = view.stream(4, ids, seed=2)
        self.store.close()
        self.assertEqual(stream.element_spec, (tf.TensorSpec([], tf.int64), view.element_spec))
        for _ in range(2):
            self.assertEqual(values(stream), [(ids.index(name), each) for name in ids for each in cohort[name]])

    def test_a_client_gives_the_same_batches_in_any_form(self):
        view = self.store.preprocess(lambda client: noisy(client).repeat(2))
        as_rows = values(view.cohort(1, ["a"])["a"])
        self.store["a"] = D.range(10)
        self.assertEqual(values(view.cohort(1, ["a"])["a"]), as_rows)

    def test_a_stream_lives_as_long_as_its_iterator(self):
        gc.collect()
        before, iterator = len(streaming._clients_by_key), iter(self.store.stream(0, ["c"]))
        gc.collect()
        self.assertEqual(values(iterator), [(0, 200)])
        del iterator
        gc.collect()
        self.assertLen(streaming._clients_by_key, before)

    def test_pooled(self):
        view = self.store.preprocess(with_seeded_filter)
        self.assertEqual(values(view.pooled()), [x for held in contents(view).values() for x in held])
        self.assertEqual(values(self.store.pooled()), [x for held in CLIENTS.values() for x in held])
        test = self.store.split(0.5)[1]
        self.assertEqual((len(test.pooled()), values(test.pooled())), (10, sum(contents(test).values(), [])))  # noqa: RUF017
        self.assertEqual(values(self.store.subset([]).pooled()), [])

    def test_a_client_that_changes_is_read_as_it_was_or_is_an_error(self):
        pooled, stream = self.store.subset(["c"]).pooled(), self.store.stream(0, ["b"])
        self.store.pin_round(0, ["c"])
        self.store.update(b=numbers(1), c=numbers(2))
        self.assertEqual(values(pooled), [200])
        self.assertRaisesRegex(tf.errors.OpError, "'b' was replaced", values, stream)


class EmptyClientTest(ViewTestCase):
    @parameterized.named_parameters(
        ("whole", lambda d: d.shuffle(d.cardinality()).batch(8).unbatch()),
        ("capped", lambda d: d.shuffle(tf.minimum(d.cardinality(), 1000)).repeat(1)),
        ("unknown_size", lambda d: d.filter(lambda x: x >= 0).shuffle(d.cardinality())),
        ("in_a_branch", lambda d: tf.cond(d.cardinality() < 9, lambda: d.shuffle(d.cardinality()), lambda: d)),
        ("drawn_once", lambda d: d.shuffle(d.cardinality(), reshuffle_each_iteration=False)),
    )
    def test_a_shuffle_of_the_clients_own_size(self, fn):
        self.store["pipeline"] = D.range(2)
        test, ids = self.store.split(0.2)[1], ["b", "c", "d", "pipeline"]
        view, expected = test.preprocess(fn), contents(test.subset(ids))
        view.pin_round(1, ids)
        self.assertEqual([len(held) for held in expected.values()], [1, 0, 0, 0])
        for found in view.subset(ids), view.cohort(1, ids), self.store.round(1):
            self.assertEqual(contents(found), expected)
        self.assertEqual(values(view.stream(1, ids)), [(0, *expected["b"])])
        self.assertEqual(values(deserialize_dataset(serialize_dataset(view["d"]), seed=1)), [])

    def test_a_split_after_such_a_shuffle(self):
        view = self.store.preprocess(lambda d: d.shuffle(d.cardinality(), reshuffle_each_iteration=False))
        self.assertEqual(view.split(0.5)[1].counts(), {"a": 5, "b": 4, "c": 1, "d": 0})

    @parameterized.parameters(lambda: numbers(1, 2), lambda: D.range(2))
    def test_an_error_in_the_preprocessing_names_the_client_and_is_not_damage(self, make):
        self.store["small"] = make()
        view = self.store.subset(["small"]).preprocess(lambda d: d.shuffle(d.cardinality() // 4, 1, False))
        calls = {
            "item": lambda: view["small"],
            "counts": view.counts,
            "cohort": lambda: view.cohort(0, view),
            "split": lambda: view.split(0.5)[0]["small"],
            "pin": lambda: view.pin_round(0, view),
            "stream": lambda: values(view.stream(0, view)),
            "pooled": lambda: values(view.pooled()),
        }
        for name, call in calls.items():
            with self.subTest(name), self.assertRaisesRegex(tf.errors.OpError, "Client 'small'.*buffer_size"):
                call()


class ErrorTest(StoreTestCase):
    def test_an_error_in_writing_names_the_client(self):
        failing = D.range(1).map(lambda x: tf.debugging.check_numerics(tf.cast(x, tf.float32) / 0, "not finite"))
        self.assertRaisesRegex(Exception, "(?s)Client 'a'.*not finite", self.open(record="all").update, a=failing)

    def test_a_client_that_tensorflow_cannot_build_is_not_damaged(self):
        store = self.open()
        store["a"] = D.range(3)
        failure = tf.errors.InvalidArgumentError(None, None, "no such kernel")
        with mock.patch.object(binding, "bind", side_effect=failure), self.assertRaises(SerializationError) as caught:
            store["a"]
        self.assertRegex(str(caught.exception), "'a'.*cannot build.*no such kernel")
        self.assertNotIsInstance(caught.exception, CorruptDataError)


class Site(str, enum.Enum):
    PARIS = "paris"
    LYON = "lyon"


class TextSubclassTest(StoreTestCase):
    def test_a_member_of_an_enum_is_its_text(self):
        store = self.open()
        store.add_partitioned({"site": [*Site] * 20, "x": np.arange(40)}, "site", drop_key=True)
        store.add_partitioned({"x": np.arange(40, 60)}, lambda _: Site.LYON, if_exists="append")
        self.assertEqual(store.counts(), {"lyon": 40, "paris": 20})
        train = store.split(0.3)[0].preprocess(lambda d: d.shuffle(40, reshuffle_each_iteration=False).shuffle(5))
        once = store.split(0.3)[0].preprocess(lambda d: d.shuffle(40, reshuffle_each_iteration=False))
        self.assertEqual(values(once[Site.PARIS]), values(once["paris"]))
        self.assertEqual(train.subset(Site).cardinality(Site.PARIS), 14)
        self.assertEqual(store.sample(1, 0, among=Site), store.sample(1, 0))
        expected = contents(train.cohort(1, ["paris", "lyon"]))
        train.pin_round(1, Site, run=Site.LYON)
        for cohort in train.cohort(1, Site), store.round(1, "lyon"):
            self.assertEqual((contents(cohort), list(map(type, cohort))), (expected, [str, str]))
        with arrays.open_store(self.path) as clients:
            rows = clients.split(0.3)[0].subset([Site.PARIS])[Site.PARIS]
        self.assertCountEqual(rows[:]["x"], [element["x"] for element in expected["paris"]])


class ReadFromTest(StoreTestCase):
    def setUp(self):
        super().setUp()
        self.data, self.private = self.folder / "data", self.folder / "private.txt"
        self.data.mkdir()
        (self.data / "open.txt").write_text("open")
        self.private.write_text("private")
        self.fill({"a": tf.data.TextLineDataset(str(self.data / "open.txt"))})

    def test_a_client_reads_only_what_is_granted(self):
        self.assertRaisesRegex(NotAllowedError, "'a'.*read_from", self.open("r").get, "a")
        view = self.open("r", read_from=[self.data]).subset(["a"])
        self.assertEqual(contents_of_pickle(pickle.dumps(view)), {"a": [b"open"]})

    def test_the_callers_function_needs_no_grant_and_gives_the_client_none(self):
        def with_private(client):
            return client.map(lambda line: line + tf.io.read_file(str(self.private)))

        self.assertRaises(NotAllowedError, self.open("r").preprocess(with_private).get, "a")
        store = self.open(read_from=self.data)
        view = store.preprocess(with_private)
        for found in view, view.cohort(1, ["a"]), view.split(0)[0], pickle.loads(pickle.dumps(view)):
            self.assertEqual(contents(found), {"a": [b"openprivate"]})
        view.pin_round(1, ["a"])
        self.assertRaisesRegex(NotAllowedError, "private.txt", store.round, 1)

    def test_a_pinned_graph_fills_no_table_from_a_file_before_the_audit(self):
        def looked_up(client):
            table = tf.raw_ops.AnonymousHashTable(key_dtype=tf.string, value_dtype=tf.int64)
            tf.raw_ops.InitializeTableFromTextFileV2(
                table_handle=table, filename=str(self.private), key_index=-2, value_index=-1
            )
            missing = tf.constant(-1, tf.int64)
            return client.map(
                lambda key: tf.raw_ops.LookupTableFindV2(table_handle=table, keys=key, default_value=missing)
            )

        store = self.open()
        store["a"] = D.from_tensors("private")
        # Tracing copies a table's contents. A graph from elsewhere can still hold the op that reads the file.
        with mock.patch.multiple(preprocessing, _fill_tables=mock.DEFAULT, _copy_resources=mock.DEFAULT):
            view = store.preprocess(looked_up)
        with mock.patch.object(pinning, "_conditions", return_value=None):
            view.pin_round(1, ["a"])
        self.assertEqual(contents(self.open("r", read_from=self.private).round(1)), {"a": [0]})
        self.private.unlink()  # Opening it would now be another error.
        self.assertRaisesRegex(NotAllowedError, "private.txt", self.open("r", read_from=self.data).round, 1)


class PinTest(ViewTestCase):
    def test_another_process_replays_the_very_batches(self):
        self.store["pipeline"] = D.range(9).shuffle(9)
        view = self.store.split(0.2)[0].preprocess(noisy).subset(["a", "b"])
        expected = {7: view.cohort(7, ["b", "a"], seed=5), 8: self.store.cohort(8, ["pipeline"], seed=2**70)}
        view.pin_round(7, ["b", "a"], seed=5)
        self.store.pin_round(8, ["pipeline"], seed=2**70)
        self.store.clear()
        self.store.compact()
        for number, cohort in expected.items():
            self.assertEqual(Child(replayed, self.path, number).result(), list(contents(cohort).items()))
        stores.verify(self.path, ())

    def test_the_graph_is_stored_once_and_goes_with_its_last_round(self):
        def stored():
            return [sql(self.path, f"SELECT count(*) FROM {table}")[0][0] for table in ("graphs", "contents")]

        before = stored()
        for number in range(3):
            self.store.preprocess(noisy).pin_round(number, ["a"])
        self.assertEqual(stored(), [count + 2 for count in before])  # The graph, and the conditions.
        for number in range(3):
            self.store.unpin_round(number)
        self.assertEqual(stored(), before)

    def test_the_graph_is_audited_and_checked(self):
        view = self.store.preprocess(lambda client: client.map(lambda x: tf.io.read_file(__file__)))
        view.pin_round(1, ["c"])
        self.assertEqual(contents(self.open("r", read_from=__file__).round(1)), contents(view.subset(["c"])))
        for options in {}, {"read_from": self.folder}:
            self.assertRaisesRegex(NotAllowedError, "'c'.*read_from", self.open("r", **options).round, 1)
        self.assertRaisesRegex(NotAllowedError, "round 1.*read_files", stores.verify, self.path, ())
        sql(self.path, "DELETE FROM steps")
        self.assertRaisesRegex(CorruptDataError, "0 of 2 steps", self.store.round, 1)

    @parameterized.parameters(
        (doubled_in_python, "calls Python"), (lambda d: d.map(lambda x: tf.timestamp()), "imestamp")
    )
    def test_what_cannot_be_replayed_is_refused_at_the_pin(self, fn, message):
        self.assertRaisesRegex(SerializationError, message, self.store.preprocess(fn).pin_round, 1, ["a"])
        self.assertEqual(self.store.rounds(), [])

    def test_a_mapping_of_other_datasets_is_refused(self):
        view, stale = self.store.preprocess(noisy), self.store.cohort(1, ["b"])
        self.store["b"] = numbers(7)
        cases = {
            "made by the caller": (self.store, {"c": numbers(7)}),
            "changed after the load": (self.store, {"a": self.store["a"].take(1)}),
            "of another id": (self.store, {"a": self.store["c"]}),
            "of replaced data": (self.store, stale),
            "of another view": (self.store, view.cohort(1, ["a"])),
            "another view itself": (self.store, view.subset(["a"])),
            "of another seed": (view, view.cohort(1, ["a"], seed=5)),
            "of another round": (view, view.cohort(2, ["a"])),
            "of no seed": (view, {"a": view["a"]}),
        }
        for name, (pinner, given) in cases.items():
            with self.subTest(name), self.assertRaisesRegex(ValueError, r"list\(mapping\)"):
                pinner.pin_round(1, given)
        self.assertEqual(self.store.rounds(), [])

    def test_a_mapping_of_what_would_be_pinned_is_accepted(self):
        view, train = self.store.preprocess(noisy), self.store.split(0.2)[0]
        cases = [
            (self.store.preprocess(noisy), view.cohort(0, ["b", "a"], seed=5), {"seed": 5}),
            (self.store, {"a": self.store["a"]}, {}),
            (train, {"a": train["a"]}, {}),  # It has nothing for the pin's seed to decide.
            (train, train.subset(["b"]), {}),
        ]
        for number, (pinner, given, options) in enumerate(cases):
            pinner.pin_round(number, given, **options)
            self.assertEqual(contents(self.store.round(number)), contents(given))
        view.pin_round(9, self.store.counts())
        self.assertEqual(list(self.store.round(9)), list(CLIENTS))

    def test_a_read_only_store_pins_nothing(self):
        self.assertRaisesRegex(PermissionError, "read-only", self.open("r").subset(["a"]).pin_round, 1, ["a"])


if __name__ == "__main__":
    absltest.main()
