"""What a stage's Python object says is checked against the graph that TensorFlow itself writes."""

import math
from unittest import mock

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import dataset_serialization as ds
from dataset_serialization._graph.write.capture import checking, from_stages
from dataset_serialization._tensorflow import stages
from tests import pipelines, support
from tests.support import D, round_trip, values

# TensorFlow 2.14 has no global_shuffle.
CLASSES = [name for name in stages.EXAMPLES if name != "_GlobalShuffleDataset" or hasattr(D, "global_shuffle")]
LARGE = 100_000


def numbers(size=12, start=0):
    return D.from_tensor_slices(np.arange(start, start + size))


def spread(x):
    return D.range(x)


class StagesTest(support.TestCase):
    def test_every_class_has_a_probe(self):
        self.assertCountEqual(stages.EXAMPLES, stages.READERS)

    @parameterized.parameters(*CLASSES)
    def test_passes_its_probe(self, name):
        attempt = from_stages._Capture(doubted=set())
        attempt.run(stages.EXAMPLES[name]())
        probed = [node for node, cls in attempt.classes.items() if cls.__name__ == name]
        self.assertNotEmpty(probed, "this TensorFlow keeps other attributes for the stage")
        self.assertTrue(attempt.passes_probe(probed[0]))

    @parameterized.parameters(*(name for name in CLASSES if name != "_SnapshotDataset"))
    def test_both_ways_give_the_same_elements(self, name):
        dataset = stages.EXAMPLES[name]()
        direct, whole = round_trip(dataset), round_trip(support.opaque(dataset))
        sent = support.exact_pass(dataset)
        self.assertEqual(support.exact_pass(direct), sent)
        self.assertEqual(support.exact_pass(whole), sent)

    def test_sound_pipelines_are_not_doubted(self):
        for name, build in pipelines.LAZY.items():
            if name.startswith("keras"):  # They are slow to build, and have no stage of their own.
                continue
            attempt = from_stages._Capture(doubted=set())
            pipeline = attempt.run(build(None))
            self.assertEmpty(checking.doubtful(pipeline, attempt.calls, attempt.passes_probe), name)

    @parameterized.parameters((None, b"default"), (True, b"true"), (False, b"false"))
    def test_interleave_after_large_data_keeps_whether_it_is_deterministic(self, given, written):
        rows = D.from_tensor_slices(np.arange(100_000))
        dataset = rows.interleave(spread, 2, num_parallel_calls=2, deterministic=given)
        self.assertEqual(from_stages.capture(dataset).root.attr("deterministic").s, written)

    def test_zip_of_a_dict_that_did_not_change_keeps_its_variables_apart(self):
        def counting():
            count = tf.Variable(0, dtype=tf.int64)
            return numbers().map(lambda _: count.assign_add(1))

        self.assert_arrives(D.zip({"b": counting(), "a": counting()}).batch(100))

    def test_names_no_device(self):
        def pinned(x):
            with tf.device("/CPU:0"):
                return tf.function(lambda x: x + 1)(x)

        self.assertNotIn(b"CPU", ds.serialize_dataset(numbers().map(pinned)))


class ChangedTest(support.TestCase):
    @parameterized.product(size=[3, LARGE], change=["replace", "swap", "add", "remove", "spoil"])
    def test_dict_that_changed_after_zip(self, size, change):
        parts = {"a": numbers(size), "b": numbers(size, 10)}
        dataset = D.zip((D.range(3), parts))
        if change == "remove":
            del parts["b"]
        else:
            other = {"replace": {"b": numbers(size, 20)}, "swap": {"a": parts["b"], "b": parts["a"]}}
            parts.update({**other, "add": {"c": numbers()}, "spoil": {"b": "text"}}[change])
        self.assertEqual(values(round_trip(dataset)), [(n, {"a": n, "b": n + 10}) for n in range(3)])

    def test_input_replaced_by_one_that_was_built_alike(self):
        older, used = (D.range(30).shuffle(30, reshuffle_each_iteration=False) for _ in range(2))
        dataset = D.zip(parts := {"x": used})
        parts["x"] = older
        self.assert_arrives(dataset)

    def test_list_that_changed_after_sparse_batch(self):
        dataset = numbers(LARGE).batch(2).sparse_batch(2, shape := [3]).take(1)
        shape[0] = 9
        self.assert_arrives(dataset)

    @parameterized.parameters("newer", "other length", "other values")
    def test_change_is_refused_where_the_graph_is_too_large(self, change):
        older = {"other length": numbers(2), "other values": numbers(3, 5)}
        dataset = D.zip(parts := {"a": numbers(3)})
        with mock.patch.object(checking.whole_graph, "known_graph_size", return_value=math.inf):
            self.assert_arrives(dataset)
            parts["a"] = older[change] if change in older else numbers(3)
            with self.assertRaisesRegex(ds.SerializationError, "zip.*was changed"):
                ds.serialize_dataset(dataset)

    @parameterized.parameters(9, LARGE)
    def test_class_that_keeps_something_else(self, size):
        cls = type(numbers().skip(1))
        round_trip(numbers(size).skip(1))
        construct = cls.__init__

        def construct_and_count_from_one(stage, *arguments, **keywords):
            construct(stage, *arguments, **keywords)
            stage._count += 1

        with mock.patch.object(cls, "__init__", construct_and_count_from_one):
            self.assertEqual(values(round_trip(numbers(size).skip(2).take(2))), [2, 3])

    def test_small_branch_beside_large_data_is_compared(self):
        small = D.range(9).skip(2)
        small._count += 1
        self.assertEqual(values(round_trip(D.zip((numbers(LARGE), small)).take(1))), [(0, 2)])


if __name__ == "__main__":
    absltest.main()
