"""The nodes through which stages get their tables, variables, caches and seeds."""

import secrets

from dataset_serialization._graph.model import ops, stage_table
from dataset_serialization._graph.model.pipeline import Node, in_order, make
from dataset_serialization._tensorflow import protos, runtime, stages

_ANONYMOUS_TABLES = {
    "HashTableV2": "AnonymousHashTable",
    "MutableHashTableV2": "AnonymousMutableHashTable",
    "MutableHashTableOfTensorsV2": "AnonymousMutableHashTableOfTensors",
    "MutableDenseHashTableV2": "AnonymousMutableDenseHashTable",
}
_CREATORS = frozenset({"VarHandleOp", ops.SENTENCEPIECE, *_ANONYMOUS_TABLES, *_ANONYMOUS_TABLES.values()})
_OWN_STATE = {"seed_generator": stages.NEW_SEED_GENERATOR, "cache": stages.NEW_MEMORY_CACHE}


def own_state_input(stage: Node) -> Node | None:
    """Returns the handle of a stage's own seeds or cache."""
    return stage.input("seed_generator") or stage.input("cache")


def renew_own_state(nodes: list[Node]) -> None:
    """Gives each shuffle and cache a new state. TensorFlow writes a handle, which would find the receiver's."""
    for node in nodes:
        last = node.inputs[-1] if node.inputs else None
        if last and last.op == "Const" and last.dtype == ops.RESOURCE and last is own_state_input(node):
            node.inputs[-1] = make(_OWN_STATE["cache" if node.op in stage_table.CACHE else "seed_generator"])


def created_resources(root: Node) -> list[Node]:
    """Returns the nodes through which stages get a table or a variable that the graph itself creates."""
    found: dict[Node, None] = {}
    handles: set[Node] = set()
    for node in in_order([root]):
        if node.op in _CREATORS or (node.op == "Identity" and node.inputs[0] in handles):
            handles.add(node)
        elif handles and node.is_stage:
            found.update({source: None for source in node.inputs if source in handles})
    return list(found)


def make_anonymous(node: Node) -> None:
    """Makes a table or a variable one that is freed with its dataset."""
    if node.op == "VarHandleOp":
        node.definition = _without_names(node.definition, node.op)
        node.definition.attr["shared_name"].s = runtime.ANONYMOUS_NAME
    elif node.op in _ANONYMOUS_TABLES:
        node.op = _ANONYMOUS_TABLES[node.op]
        node.definition = _without_names(node.definition, node.op)
    elif node.op == ops.SENTENCEPIECE:
        # It has no anonymous form, so it gets a name that nothing else has, and stays loaded.
        node.definition = _without_names(node.definition, node.op)
        node.definition.attr["shared_name"].s = secrets.token_hex().encode()


def _without_names(definition: protos.NodeDef, op: str) -> protos.NodeDef:
    names = ("container", "shared_name", "use_node_name_sharing", "allowed_devices")
    return protos.NodeDef(op=op, attr={key: value for key, value in definition.attr.items() if key not in names})
