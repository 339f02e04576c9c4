"""`build_store(published=True)`. tests/cluster has it with worker processes and a real server."""

import collections
import concurrent.futures
import os
import pickle
import random

import numpy as np
import tensorflow as tf
from absl.testing import absltest

import dataset_serialization as ds
from tests.published import support
from tests.store.support import contents, noise, numbers

IDS = [str(n) for n in range(40)]
EXPECTED = {name: [int(name)] for name in IDS}
Pair = collections.namedtuple("Pair", "x y")


def own_number(client_id):
    return numbers(int(client_id))


class Twice(concurrent.futures.ThreadPoolExecutor):
    """Runs each task twice, and keeps the tasks and the sizes of their results."""

    def __init__(self):
        super().__init__(2)
        self.tasks, self.returned = [], []

    def submit(self, function, *arguments):
        def twice():
            result, _ = function(*arguments), function(*arguments)
            self.returned.append(len(pickle.dumps(result)))
            return result

        self.tasks.append(lambda: function(*arguments))
        return super().submit(twice)


class BuildingTest(support.PublishedTestCase):
    def build(self, ids=IDS, dataset_fn=own_number, **options):
        built = []
        ds.build_store(self.url, ids, lambda name: built.append(name) or dataset_fn(name), published=True, **options)
        return built

    def test_each_id_is_built_once(self):
        self.assertEqual(self.build(iter(IDS + IDS[::-1])), IDS)
        self.assertEqual(support.rows_of(self.url), EXPECTED)
        self.assertEqual(support.kinds_in(self.place), {"store", "index", "shard"})
        self.assertRaisesRegex(FileExistsError, "resume=True", self.build)

    def test_no_ids(self):
        self.build([])
        self.assertEqual(support.rows_of(self.url), {})

    def test_data_does_not_pass_through_the_driver(self):
        with Twice() as executor:
            self.build(IDS[:10], lambda name: noise(int(name), 2**13), executor=executor)
        self.assertLess(sum(executor.returned), 10 * 1000)
        self.assertEqual(contents(ds.ClientStore(self.url).subset(["7"])), contents({"7": noise(7, 2**13)}))

    def test_task_that_runs_twice_or_after_the_commit_does_no_harm(self):
        with Twice() as executor:
            self.build(IDS, lambda name: numbers(int(name), random.getrandbits(60)), executor=executor)
        self.assertLen(os.listdir(self.place), len(executor.tasks) + 2)
        first = support.rows_of(self.url)
        self.assertEqual({name: rows[:1] for name, rows in first.items()}, EXPECTED)
        for task in executor.tasks:
            task()
        self.assertEqual(self.build(resume=True), [])
        self.assertEqual((support.rows_of(self.url), len(os.listdir(self.place))), (first, len(executor.tasks) + 2))

    def test_resume_after_a_failure(self):
        with self.assertRaises(ZeroDivisionError) as caught:
            self.build(dataset_fn=lambda name: 1 / (name != "30") and own_number(name))
        self.assertIn("'30'", caught.exception.__notes__[0])
        self.assertRaises(FileNotFoundError, ds.ClientStore, self.url)
        self.assertRaisesRegex(FileExistsError, "unfinished.*resume=True", self.build)
        self.assertEqual(self.build(resume=True), IDS[30:])
        self.assertEqual(support.rows_of(self.url), EXPECTED)

    def test_resume_builds_again_what_was_lost(self):
        self.assertRaises(ValueError, self.build, [*IDS[:4], "no number"])
        next(self.place.glob("receipt-*")).write_bytes(b"damaged")
        next(self.place.glob("shard-*")).write_bytes(b"short")
        self.assertBetween(len(self.build(IDS[:4], resume=True)), 1, 2)
        self.assertEqual(support.rows_of(self.url), {name: EXPECTED[name] for name in IDS[:4]})

    def test_resume_extends_a_finished_store_under_its_readers(self):
        local = self.open()
        local["0"], local.metadata = numbers(5), {"a": 1}
        local.pin_round(3, ["0"])
        local["0"] = numbers(0)
        ds.publish_store(local, self.url)
        self.assertEqual(self.build(resume=True), IDS[1:])
        store = ds.ClientStore(self.url)
        self.assertEqual((contents(store), contents(store.round(3)), store.metadata), (EXPECTED, {"0": [5]}, {"a": 1}))

    def test_resume_with_nothing_to_add_leaves_the_readers_their_version(self):
        self.build(IDS[:2])
        store = ds.ClientStore(self.url)
        self.assertEqual(self.build(IDS[:2], resume=True), [])
        self.assertEqual(contents(store), {"0": [0], "1": [1]})

    def test_publishing_discards_an_unfinished_build(self):
        self.assertRaises(ValueError, self.build, ["1", "no number"])
        self.fill({"0": numbers(0)})
        self.assertRaises(FileExistsError, ds.publish_store, self.path, self.url)
        ds.publish_store(self.path, self.url, overwrite=True)
        self.assertEqual(self.build(["1"], resume=True), ["1"])

    def test_first_client_sets_the_spec(self):
        elements = {"a": Pair(1, 2.0), "b": {"y": 4.0, "x": 3}, "c": Pair(1, "text")}
        build = lambda ids: self.build(ids, lambda name: tf.data.Dataset.from_tensors(elements[name]), resume=True)  # noqa: E731
        build(["a", "b"])
        self.assertRaisesRegex(ValueError, "Client 'c'.*y", build, ["c"])
        self.assertEqual(contents(ds.ClientStore(self.url)), {"a": [Pair(1, 2)], "b": [Pair(3, 4)]})

    def test_writer_options_apply(self):
        zeros = lambda name: tf.data.Dataset.from_tensor_slices(np.zeros(10**5))  # noqa: E731
        self.assertRaisesRegex(ds.SizeLimitError, "'0'", self.build, ["0"], zeros, max_serialized_size_bytes=10**4)
        self.build(["0"], zeros, compression="deflate")
        self.assertLess(next(self.place.glob("shard-*")).stat().st_size, 10**4)

    def test_arguments(self):
        self.assertRaisesRegex(ValueError, "published=True", ds.build_store, self.url, IDS, own_number)
        self.assertRaisesRegex(TypeError, "must be a str", self.build, [1])
        self.assertRaisesRegex(ds.SizeLimitError, "An id", self.build, ["1" * 2**21])


if __name__ == "__main__":
    absltest.main()
