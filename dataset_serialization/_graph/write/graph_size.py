"""How much `DatasetToGraphV2` would have to copy to write a stage."""

import math

from dataset_serialization._graph.ir.pipeline import OPAQUE, Node, topological_order
from dataset_serialization._tensorflow import tensors

_STAGE_BYTES = 2**10


def by_node(nodes: list[Node], unknown: float = math.inf) -> dict[Node, float]:
    """Takes nodes that come after their inputs. A table, a variable or a variant counts as `unknown` bytes.

    A shared input counts once for each use, as TensorFlow writes it.
    """
    sizes: dict[Node, float] = {}
    for node in nodes:
        if node.op != "Const":
            sizes[node] = math.inf if node.op == OPAQUE else _STAGE_BYTES + sum(map(sizes.__getitem__, node.inputs))
        elif node.value is None:
            sizes[node] = node.definition.ByteSize()
        else:
            size = tensors.byte_size(node.value)
            sizes[node] = unknown if size == math.inf else size
    return sizes


def of_known_data(stage: Node) -> float:
    return by_node(topological_order([stage]), unknown=0)[stage]
