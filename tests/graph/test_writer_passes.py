"""Each of the writer's passes, on a pipeline that it changes and on one that it leaves alone."""

import warnings
from unittest import mock

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import dataset_serialization as ds
from dataset_serialization._graph.ir import passes
from dataset_serialization._graph.write import preparation
from dataset_serialization._graph.write.capture import from_stages
from dataset_serialization._options import PicklingOptions
from tests import support
from tests.support import D

CARRY_CODE, RECORD_ALL = {"carry_code": True}, {"record": "all"}


def nested_graph():
    graph = support.graph_of(D.range(3).take(2))
    return D.range(1).flat_map(
        lambda _: tf.data.experimental.from_variant(tf.raw_ops.DatasetFromGraph(graph_def=graph), support.INT)
    )


def scaled(scale):
    return D.range(3).map(lambda x: x * scale)


def with_handles(handles):
    def adding(handle):
        return lambda x: x + tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.int64)

    return D.range(3).map(adding(handles[0])).map(adding(handles[1]))


def two_handles_of_one_variable():
    variable = tf.Variable(2, dtype=tf.int64)
    return with_handles([variable.handle, tf.identity(variable.handle)])


def handles_of_two_variables():
    return with_handles([tf.Variable(2, dtype=tf.int64).handle for _ in range(2)])


def through_python():
    return D.range(3).map(lambda x: tf.numpy_function(np.negative, [x], tf.int64))


def fixed_shuffle(seed=None):
    return D.range(5).shuffle(5, seed, reshuffle_each_iteration=False)


def interleaved(cycle_length=None):
    """Inside a function, as the capture has the true length of a small interleave outside."""
    return D.range(1).flat_map(lambda _: D.range(3).interleave(D.range, cycle_length))


def hidden_source(seed=None):
    return D.random(seed).take(5).shuffle(2)


# For each pass: a pipeline that it changes, what shows in the printed pipeline only after that, a pipeline that it
# leaves alone, and the writer's options for both.
CASES = {
    "inline_graphs": (nested_graph, "calls .*take", lambda: D.range(3), {}),
    "find_resources": (two_handles_of_one_variable, "resources: 1", handles_of_two_variables, {}),
    "pin_seeds": (fixed_shuffle, r"seed=-?[1-9]", lambda: fixed_shuffle(seed=1), {}),
    "pin_cycle_lengths": (interleaved, "calls .*Select", lambda: interleaved(2), {}),
    "settle_hidden_seeds": (hidden_source, r"random\(seed=[1-9]", lambda: hidden_source(seed=1), {}),
    "record": (through_python, r"^%0 = from_tensor_slices", lambda: scaled(2), {}),
    "settle_files": (
        lambda: tf.data.TextLineDataset("a.txt"),
        "calls .*StringJoin",
        lambda: tf.data.TextLineDataset("/a.txt"),
        {},
    ),
    "copy_resources": (lambda: scaled(tf.Variable(2, dtype=tf.int64)), "VarHandleOp", lambda: scaled(2), {}),
    "attach_code": (through_python, "carried_0", lambda: scaled(2), CARRY_CODE),
    "store_as_columns": (
        lambda: D.from_tensor_slices(tf.ragged.constant([[1], [2, 3]])),
        r"^%0 = range",
        lambda: D.from_tensor_slices([1, 2]),
        {},
    ),
    "pin_seeds_for_rewinding": (
        lambda: fixed_shuffle().shuffle(3, seed=1),
        r"buffer_size=5, seed=-?[1-9]",
        fixed_shuffle,
        RECORD_ALL,
    ),
}


def described(pipeline):
    """Returns the printed pipeline, and then what that leaves out: the callbacks' tokens and the number of handles."""
    nodes = pipeline.nodes()
    tokens = [inner.attr["token"].s for inner in pipeline.library.inside(nodes) if "token" in inner.attr]
    handles = sum(node.op == "Const" and node.dtype == tf.resource.as_datatype_enum for node in nodes)
    return f"{pipeline}\ntokens: {tokens}\nresources: {handles}"


def around(name, dataset, options):
    """Returns the pipeline as text, just before a pass and just after it."""
    states = {"capture": described(from_stages.capture(dataset))}

    def note(name, pipeline):
        states[name] = described(pipeline)

    with mock.patch.object(passes, "observers", [*passes.observers, note]), warnings.catch_warnings():
        warnings.simplefilter("ignore", ds.RecordedStageWarning)
        preparation.prepare(dataset, PicklingOptions(**options))
    names = list(states)
    return states[names[names.index(name) - 1]], states[name]


class WriterPassesTest(support.TestCase):
    @parameterized.named_parameters((name, name) for name in CASES)
    def test_changes(self, name):
        build, mark, _, options = CASES[name]
        before, after = around(name, build(), options)
        self.assertNotRegex(before, mark)
        self.assertRegex(after, mark)

    @parameterized.named_parameters((name, name) for name in CASES)
    def test_leaves_alone(self, name):
        _, _, build, options = CASES[name]
        self.assertEqual(*around(name, build(), options))

    def test_record_all_replaces_any_pipeline(self):
        before, after = around("record_all", scaled(2), RECORD_ALL)
        self.assertIn("Mul", before)
        self.assertStartsWith(after, "%0 = from_tensor_slices(components=[0, 2, 4])\ntokens")

    def test_find_obstacles_changes_nothing_and_spares_code_that_is_carried(self):
        self.assertEqual(*around("find_obstacles", through_python(), {}))
        self.assertEqual(*around("record", through_python(), CARRY_CODE))

    def test_every_pass_is_tested(self):
        names = {each.__name__.lstrip("_") for each in (*preparation.PASSES, *preparation.PASSES_OF_RECORD_ALL)}
        self.assertEqual(names, {*CASES, "record_all", "find_obstacles"})


if __name__ == "__main__":
    absltest.main()
