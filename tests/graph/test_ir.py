"""The stage table, and the pipeline that prints and validates itself."""

import ast
import re

import tensorflow as tf
from absl.testing import absltest, parameterized

from dataset_serialization._graph.ir import build, ops, passes, stage_table
from dataset_serialization._graph.write.capture import from_stages
from tests import support
from tests.support import D

# Stages that the passes know nothing about, and so never move past: tf.data's own tools, and deprecated ones.
WITHOUT_A_ROW = """
    AssertNext AssertPrev AutoShard BytesProducedStats ChooseFastest ChooseFastestBranch Finalize IndexFlatMap LMDB
    LatencyStats ListSnapshotChunks NonSerializable Optimize Rewrite Save SetStatsAggregator Sleep SlidingWindow
    SnapshotChunk ThreadPool WeightedFlatMap
"""
MAY_NAME_STAGES = ("_graph/ir/stage_table.py", "_graph/read/seeding/keys.py", "_tensorflow/", "_compat/")


def captured():
    return from_stages.capture(D.range(9).map(lambda x: x * 2).batch(4))


class StageTableTest(support.TestCase):
    def test_ops_without_a_row_are_listed(self):
        stages = {op for op in dir(tf.raw_ops) if (known := ops.signature(op)) and known.is_stage}
        missing = {re.sub(r"^Experimental|Dataset(V\d)?$", "", op) for op in stages - stage_table.KINDS.keys()}
        self.assertContainsSubset(missing, WITHOUT_A_ROW.split())
        self.assertContainsSubset(
            [kind.op for kind in stage_table.KINDS.values() if kind.name != "global_shuffle"], stages
        )

    def test_other_files_take_their_stages_from_it(self):
        package = support.ROOT / "dataset_serialization"
        named = [
            f"{path.name}: {node.value}"
            for path in package.rglob("*.py")
            if not path.relative_to(package).as_posix().startswith(MAY_NAME_STAGES)
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.Constant) and node.value in stage_table.KINDS
        ]
        self.assertEmpty(named)


class PipelineTest(support.TestCase):
    def test_prints_itself(self):
        self.assertEqual(
            str(captured()).splitlines(),
            [
                "%0 = range(start=0, stop=9, step=1)",
                "%1 = map(%0) calls {Mul}",
                "%2 = batch(%1, batch_size=4, drop_remainder=False)",
            ],
        )

    @parameterized.parameters(
        (lambda pipeline: pipeline.library.clear(), "which the library lacks"),
        (lambda pipeline: pipeline.root.inputs.pop(), "has 2 inputs, and its op takes 3"),
        (lambda p: p.root.inputs[0].set_input("input_dataset", build.zipped(*[build.numbers(0, 1)] * 2)), "passes 2"),
        (lambda p: p.root.become(build.stage(stage_table.TAKE.op, [p.root.copy(), 1], [build.FLAG])), "other types"),
    )
    def test_validate_finds_a_fault(self, damage, message):
        passes.validate(pipeline := captured())
        damage(pipeline)
        self.assertRaisesRegex(ValueError, message, passes.validate, pipeline)


if __name__ == "__main__":
    absltest.main()
