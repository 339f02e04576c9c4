"""Looks up what is known about each op: its effects, and the shape of its signature."""

import dataclasses
import importlib.resources
import re
from collections.abc import Iterator

import tensorflow as tf

from dataset_serialization._tensorflow import protos, runtime

RESOURCE = tf.resource.as_datatype_enum
VARIANT = tf.variant.as_datatype_enum
STRING = tf.string.as_datatype_enum
PHILOX = 1  # The generator of TensorFlow's seeded ops, as the input `alg` of a stateless one.


def _read_effects() -> tuple[dict[str, frozenset[str]], dict[str, list[str]]]:
    sections: dict[str, set[str]] = {}
    path_inputs = {}
    text = importlib.resources.files(__package__).joinpath("op_effects.txt").read_text()
    for word in re.sub(r"#.*", "", text).split():
        if word.startswith("["):
            section = sections[word.strip("[]")] = set()
            continue
        op, _, inputs = word.partition(":")
        section.add(op)
        if inputs:
            path_inputs[op] = inputs.split(",")
    return {name: frozenset(ops) for name, ops in sections.items()}, path_inputs


BY_EFFECT, PATH_INPUTS = _read_effects()
CLASSIFIED = frozenset().union(*BY_EFFECT.values())
TEXT_LIBRARY = "tensorflow_text"
TEXT = BY_EFFECT[TEXT_LIBRARY]
COMPUTE, PYTHON, NEVER = BY_EFFECT["compute"] | TEXT, BY_EFFECT["python"], BY_EFFECT["never"]
SENTENCEPIECE = "SentencepieceOp"  # Loads the model in its attribute, and returns a handle to it.

CARRIED_TOKEN = "carried_"  # Followed by the position of a Python function among those of a pickle.
FROM_GRAPH = "DatasetFromGraph"
CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
STATELESS_CASE = "StatelessCase"
BRANCHES = frozenset({"If", "StatelessIf", "Case", STATELESS_CASE})

# Each value of their output comes from the values at the same place in their inputs.
ELEMENTWISE = frozenset(
    """Abs Add AddV2 Cast ClipByValue Div DivNoNan EnsureShape Equal FloorDiv FloorMod Greater GreaterEqual Less
    LessEqual LogicalAnd LogicalNot LogicalOr Maximum Minimum Mul Neg NotEqual RealDiv Select SelectV2 Square Sub
    AsString StringJoin StringToNumber""".split()  # noqa: SIM905
)
_MUTATION = re.compile(
    r"Assign.*VariableOp|Resource(Scatter|Apply|SparseApply|StridedSliceAssign|CountUpTo).*"
    r"|LookupTable(Insert|Remove|Import)V2|Rng.*|Stateful(?!PartitionedCall).*"
)
MUTATIONS = frozenset(filter(_MUTATION.fullmatch, COMPUTE))


@dataclasses.dataclass(frozen=True)
class Signature:
    """The parts of an `OpDef` that the passes look up for every node."""

    definition: protos.OpDef
    attrs: frozenset[str]
    defaults: dict[str, protos.AttrValue]
    function_attrs: tuple[str, ...]
    output_type_attrs: frozenset[str]  # For a stage, those of its elements.
    first_output: str | None  # Unless that is a list.
    is_stage: bool


class _Signatures(dict[str, Signature | None]):
    """The signatures by op, read from TensorFlow on first use."""

    def __missing__(self, op: str) -> Signature | None:
        definition = runtime.op_def(op)
        if definition is None:
            return None  # Not kept: a library may register the op later.
        outputs = definition.output_arg
        is_stage = bool(re.search(r"Dataset(V\d+)?$", op)) and [output.type for output in outputs] == [VARIANT]
        type_attrs = (
            ["output_types", "Toutput_types"] if is_stage else [o.type_attr or o.type_list_attr for o in outputs]
        )
        attrs = frozenset(attr.name for attr in definition.attr)
        first = outputs[0] if outputs and not (outputs[0].number_attr or outputs[0].type_list_attr) else None
        self[op] = Signature(
            definition,
            attrs,
            {attr.name: attr.default_value for attr in definition.attr if attr.HasField("default_value")},
            tuple(attr.name for attr in definition.attr if "func" in attr.type),
            attrs.intersection(type_attrs),
            first.name if first else None,
            is_stage,
        )
        return self[op]


# Returns None for the name of a function, or for an op that this TensorFlow lacks.
signature = _Signatures().__getitem__


def argument_spans(arguments: list[protos.OpDef.ArgDef], node: protos.NodeDef) -> Iterator[tuple[str, range]]:
    """Yields the name of each input or output of an op, with its positions among the node's."""
    start = 0
    for argument in arguments:
        size = 1
        if argument.number_attr:
            size = attr(node, argument.number_attr).i
        elif argument.type_list_attr:
            size = len(attr(node, argument.type_list_attr).list.type)
        yield argument.name, range(start, start + size)
        start += size


def input_positions(node: protos.NodeDef, name: str) -> range:
    """Returns where the input `name` is among the node's inputs; nowhere if its op has none."""
    known = signature(node.op)
    spans = argument_spans(known.definition.input_arg, node) if known else ()
    return next((span for found, span in spans if found == name), range(0))


def attr(node: protos.NodeDef, name: str) -> protos.AttrValue:
    """Returns an attribute or its default. Indexing `node.attr` would add a missing one."""
    attrs = node.attr
    if name in attrs:
        return attrs[name]
    known = signature(node.op)
    return known.defaults.get(name, _NO_VALUE) if known else _NO_VALUE


_NO_VALUE = protos.AttrValue()


def drop_session_settings(call: protos.NodeDef) -> None:
    """Removes the writer's session configuration, with its devices, from a call."""
    for key in ("config", "config_proto"):
        if key in call.attr:
            del call.attr[key]
