"""Whether a recording gains from tf.data's tuner, which runs each plain `map` on several cores."""

from collections.abc import Iterable

import tensorflow as tf

from dataset_serialization._graph.ir import layouts
from dataset_serialization._graph.ir.pipeline import Library, Node

# A map within both limits takes less time for an element than handing that to another thread does.
_FEW_OPS = 12
_FEW_VALUES = 1024


def is_worth_it(stages: Iterable[Node], library: Library) -> bool:
    return any(stage.op == "MapDataset" and not _is_light(stage, library) for stage in stages)


def _is_light(stage: Node, library: Library) -> bool:
    taken, given = layouts.flat_specs(stage.inputs[0]), layouts.flat_specs(stage)
    # A string or a variant may hold any amount of work, such as an image to decode.
    if not taken or any(spec.dtype in (tf.string, tf.variant) for spec in taken):
        return False
    if not all(spec.shape.is_fully_defined() and spec.shape.num_elements() <= _FEW_VALUES for spec in taken + given):
        return False
    return len(list(library.inside([stage]))) <= _FEW_OPS
