"""Finds and renames the handles through which stages get their tables, variables, caches, seeds and functions."""

import hashlib
import secrets

from dataset_serialization._graph.ir import handles, ops, stage_table
from dataset_serialization._graph.ir.pipeline import Library, Node, Pipeline, make, topological_order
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
    for node in topological_order([root]):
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


def isolate(pipeline: Pipeline) -> None:
    """Gives the functions and the resources of a foreign pipeline names that nothing else has, and no device."""
    # Digits only: the writer drops digits from names, so writing the pipeline again gives the same bytes.
    token = str(secrets.randbits(64))
    nodes = pipeline.nodes()
    library = pipeline.library
    names = {name: f"{name}_{token}" for name in library}
    handles.renew_own_state(nodes)
    tokenizers = _names_of_tokenizers(nodes, library)
    for node in nodes:
        handles.make_anonymous(node)
        if node.is_op:
            _isolate_node(node.definition, names, token)
            node.op = node.definition.op
    for node, shared_name in tokenizers.items():
        node.definition.attr["shared_name"].s = shared_name
    for name, function in library.items():
        function.signature.name = names[name]
        for definition in function.node_def:
            _isolate_node(definition, names, token)
    pipeline.library = Library({names[name]: function for name, function in library.items()})
    pipeline.embedded = {names[name]: files for name, files in pipeline.embedded.items()}


def _names_of_tokenizers(nodes: list[Node], library: Library) -> dict[Node, bytes]:
    """Returns a name for each SentencePiece model. All loads of one pipeline share it, as TensorFlow never frees one.

    Other pipelines must not: a model holds the options of its last call, such as `add_bos`.
    """
    models = [node for node in nodes if node.op == ops.SENTENCEPIECE]
    if not models:
        return {}
    digest = hashlib.sha256()
    for message in (*(library[name] for name in sorted(library)), *(node.attr("model") for node in models)):
        digest.update(hashlib.sha256(message.SerializeToString(deterministic=True)).digest())
    return {node: f"isolated_{digest.hexdigest()}_{index}".encode() for index, node in enumerate(models)}


def _isolate_node(definition: protos.NodeDef, names: dict[str, str], token: str) -> None:
    """Gives one node the new names of its functions and its resource, and no device."""
    definition.device = ""
    definition.op = names.get(definition.op, definition.op)
    attrs = definition.attr
    for key in attrs:
        value = attrs[key]
        kind = value.WhichOneof("value")
        if kind == "placeholder":
            raise ValueError(f"the attribute {key!r} is set by the caller, so it cannot be audited")
        for reference in [value.func] if kind == "func" else value.list.func if kind == "list" else ():
            # A name that the blob does not define would be looked up among the receiver's functions and ops.
            if reference.name not in names:
                raise ValueError(f"the function {reference.name!r} is missing")
            reference.name = names[reference.name]
    if definition.op in ops.CALLS:
        ops.drop_session_settings(definition)
    known = ops.signature(definition.op)
    if known and "shared_name" in known.attrs:
        name = ops.attr(definition, "shared_name").s
        if name != runtime.ANONYMOUS_NAME:
            attrs["shared_name"].s = f"isolated_{token}_".encode() + (name or definition.name.encode())
        attrs["container"].s = b""
