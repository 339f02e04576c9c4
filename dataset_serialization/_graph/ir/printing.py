"""Shows a pipeline as text, with one line for each node, for people who work on the passes."""

from typing import Any

import numpy as np

from dataset_serialization._graph.ir import ops, stage_table

_MOST_VALUES_SHOWN = 4


def as_text(nodes: list[Any], library: Any) -> str:
    """Returns lines such as `%2 = take(%1, count=3)` for nodes that come after their inputs.

    Small constants stand in the place where they are used. A stage's function is shown as the ops that it runs.
    """
    numbers: dict[Any, str] = {}
    lines: list[str] = []
    for node in nodes:
        if node.op == "Const" or (node.is_op and not node.inputs and node.op.startswith("Dummy")):
            numbers[node] = _constant(node) if node.op == "Const" else ""
            continue
        numbers[node] = f"%{len(lines)}"
        name = stage_table.name_of(node.op) if node.is_stage else node.op
        inputs = [_input(node, position, numbers[source]) for position, source in enumerate(node.inputs)]
        lines.append(f"{numbers[node]} = {name}({', '.join(filter(None, inputs))}){_function(node, library)}")
    return "\n".join(lines)


def _constant(node: Any) -> str:
    if node.dtype in (ops.RESOURCE, ops.VARIANT):
        return "<handle>"
    value = node.constant_value()
    if value.shape.num_elements() > _MOST_VALUES_SHOWN:
        return f"<{value.dtype.name}{value.shape.as_list()}>"
    return repr(np.asarray(node.tensor()).tolist())


def _input(node: Any, position: int, text: str) -> str:
    """Puts the argument's name before a stage's setting, as in `count=3`."""
    known = ops.signature(node.op)
    if not (text and known and known.is_stage) or node.inputs[position].is_stage:
        return text
    spans = ops.argument_spans(known.definition.input_arg, node.definition)
    name, span = next((name, span) for name, span in spans if position in span)
    return f"{name}={text}" if len(span) == 1 and not name.startswith(("input_dataset", "another")) else text


def _function(node: Any, library: Any) -> str:
    if node.op in library or not library.called_by(node.definition):
        return ""
    inner = (definition.op for definition in library.inside([node]))
    names = {stage_table.name_of(op) if op in stage_table.KINDS else op for op in inner if op not in library}
    return f" calls {{{' '.join(sorted(names - {'Const', 'Identity', 'NoOp'}))}}}"
