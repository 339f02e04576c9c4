"""A pipeline with the insides of its functions as nodes too."""

import functools

from dataset_serialization._graph.loading.replay import functions, stages
from dataset_serialization._graph.model import ops
from dataset_serialization._graph.model.pipeline import ARGUMENT, OUTPUT, Node, Pipeline
from dataset_serialization._tensorflow import protos

LOOPS = frozenset({"While", "StatelessWhile"})


class View:
    """Attributes:
    effects: for each function, the nodes that run although no result needs them.
    top_level: the nodes of the pipeline itself, inputs first.
    nodes: those, and the nodes of every function.
    compiled: the functions that XLA compiles. It ignores the seeds of their random ops, so here those have none.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline, self.library = pipeline, pipeline.library
        self.top_level = pipeline.nodes()
        names = self.library.reachable(self.top_level)
        self.bodies = {name: functions.parse(self.library[name], self.library) for name in names}
        self.effects = {name: functions.effects_of(self.library[name], body) for name, body in self.bodies.items()}
        self.nodes = self.top_level + [node for body in self.bodies.values() for node in body.nodes]
        self.owners = {node: name for name, body in self.bodies.items() for node in (*body.arguments, *body.nodes)}
        marked = [name for name in names if _is_compiled(self.library[name])]
        self.compiled = {*marked, *self.library.reachable(node for name in marked for node in self.bodies[name].nodes)}
        for node in (node for name in self.compiled for node in self.bodies[name].nodes if _has_seeds(node)):
            node.become(stages.changed(node, node.inputs, seed=0, seed2=0))

    @functools.cached_property
    def callers(self) -> dict[str, list[Node]]:
        callers: dict[str, list[Node]] = {name: [] for name in self.bodies}
        for node in self.nodes:
            for name in self.called_by(node):
                callers[name].append(node)
        return callers

    def called_by(self, node: Node) -> list[str]:
        return self.library.called_by(node.definition)

    def inside(self, callers: list[Node]) -> list[Node]:
        """Returns every node in the functions that `callers` call, however indirectly."""
        return [node for name in self.library.reachable(callers) for node in self.bodies[name].nodes]

    def with_callers(self, nodes: set[Node]) -> set[Node]:
        """Returns `nodes`, and each node that calls a function with one of them, however indirectly."""
        found, pending = set(nodes), list(nodes)
        while pending:
            for caller in self.callers.get(self.owners.get(pending.pop(), ""), ()):
                if caller not in found:
                    found.add(caller)
                    pending.append(caller)
        return found

    def after(self, nodes: set[Node]) -> set[Node]:
        """Returns `nodes`, and each node of the pipeline itself that they lead to."""
        found = set(nodes)
        for node in self.top_level:
            if not found.isdisjoint(node.inputs):
                found.add(node)
        return found

    def computes(self, stage: Node) -> bool:
        """Whether the stage does more with an element than to pass on its tensors."""
        return any(inner.op != "Identity" for inner in self.inside([stage])) or "ParseExample" in stage.op

    def stage_running(self, node: Node) -> Node:
        """Returns the first node of the pipeline itself that is `node` or runs it."""
        running = self.with_callers({node})
        return next(stage for stage in self.top_level if stage in running)

    def describe(self, node: Node) -> str:
        stage = self.stage_running(node)
        what = f"the stage {ops.stage_name(node.op)}" if node.is_stage else f"the op {node.op}"
        where = f"the stage {self.pipeline.stage_name(stage)}"
        return where if stage is node else f"{what} in {where}"

    def passed_as(self, argument: Node, caller: Node) -> Node | None:
        """Returns the tensor that a caller passes as an argument, or None if that is part of an element or a state."""
        if caller.op in ops.CALLS or caller.op in LOOPS or caller.op in self.library:
            return caller.inputs[argument.index]
        if caller.op in ops.BRANCHES:
            return caller.inputs[1 + argument.index]
        function = self.owners[argument]
        attrs = ops.signature(caller.op).function_attrs  # type: ignore[union-attr]
        attr = next((name for name in attrs if caller.attr(name).func.name == function), "")
        captured = captured_input(caller, attr)
        positions = ops.input_positions(caller.definition, captured[0]) if captured else range(0)
        from_end = len(self.bodies[function].arguments) - argument.index
        return caller.inputs[positions[-from_end]] if from_end <= len(positions) else None

    def resources_behind(self, handle: Node) -> set[Node]:
        """Returns the nodes that make or hold the variable or the table."""
        found: set[Node] = set()
        seen, pending = set(), [handle]
        while pending:
            node = pending.pop()
            if node in seen:
                continue
            seen.add(node)
            source = node.inputs[0] if node.op == OUTPUT else node
            if node.op == ARGUMENT and node in self.owners:
                pending += [self.passed_as(node, caller) or caller for caller in self.callers[self.owners[node]]]
            elif source.op in ("Identity", "IdentityN") or source.op in LOOPS:
                pending.append(source.inputs[node.index])
            else:
                found.add(node)
        return found


def _has_seeds(node: Node) -> bool:
    return bool(node.attr("seed").i or node.attr("seed2").i)


def _is_compiled(function: protos.FunctionDef) -> bool:
    return "_XlaMustCompile" in function.attr and function.attr["_XlaMustCompile"].b


def captured_input(caller: Node, function_attr: str) -> tuple[str, str] | None:
    """Returns the input that holds what a stage's function captures, and the attribute with their types."""
    known = ops.signature(caller.op)
    lists = [argument for argument in known.definition.input_arg if argument.type_list_attr] if known else []
    prefix = "other_arguments" if caller.op in stages.PER_ELEMENT else f"{function_attr}_other_arg"
    return next(((one.name, one.type_list_attr) for one in lists if one.name.startswith(prefix)), None)
