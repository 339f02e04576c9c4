"""Indexes of a pipeline, for the analyses that follow data forward, or in and out of functions."""

import collections
import functools
from collections.abc import Callable, Iterable

from dataset_serialization._graph.ir import build, functions, layouts, ops, stage_table
from dataset_serialization._graph.ir.pipeline import ARGUMENT, OUTPUT, Node, Pipeline, topological_order
from dataset_serialization._tensorflow import protos

LOOPS = frozenset({"While", "StatelessWhile"})
_LIGHT_OPS = ops.ELEMENTWISE | {"RandomStandardNormal", "RandomUniform", "RandomUniformInt", "TruncatedNormal"}
_MOST_LIGHT_OPS, _MOST_LIGHT_VALUES = 32, 2**14


class ProgramIndex:
    """A pipeline with the insides of its functions as nodes too, and the ways between them.

    The nodes of the functions are parsed for this index. Changing them changes no function of the library.

    Attributes:
        top_level: the nodes of the pipeline itself, inputs first.
        bodies: each function that can run, as nodes.
        nodes: those of the pipeline, and then those of every function.
        owners: for each node and argument of a function, the name of that function.
        effects: for each function, the nodes that run although no result needs them. Only `for_rewriting` fills it.
        compiled: the functions that XLA compiles. Only `for_rewriting` fills it.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline, self.library = pipeline, pipeline.library
        self.top_level = pipeline.nodes()
        names = self.library.reachable(self.top_level)
        self.bodies = {name: functions.parse(self.library[name], self.library) for name in names}
        self.nodes = self.top_level + [node for body in self.bodies.values() for node in body.nodes]
        self.owners = {node: name for name, body in self.bodies.items() for node in (*body.arguments, *body.nodes)}
        self.effects: dict[str, list[Node]] = {}
        self.compiled: set[str] = set()

    @classmethod
    def for_rewriting(cls, pipeline: Pipeline) -> "ProgramIndex":
        """Returns an index whose functions lack what has no effect when they run.

        Those are the control edges that order nothing, and the seeds of random ops in compiled functions, which XLA
        ignores.
        """
        index = cls(pipeline)
        library, bodies = index.library, index.bodies
        index.effects = {name: functions.effects_of(library[name], body) for name, body in bodies.items()}
        marked = [name for name in bodies if _is_compiled(library[name])]
        index.compiled = {*marked, *library.reachable(node for name in marked for node in bodies[name].nodes)}
        for node in (node for name in index.compiled for node in bodies[name].nodes if _has_seeds(node)):
            node.become(build.changed(node, node.inputs, seed=0, seed2=0))
        return index

    @functools.cached_property
    def callers(self) -> dict[str, list[Node]]:
        """For each function, the nodes that call it."""
        callers: dict[str, list[Node]] = {name: [] for name in self.bodies}
        for node in self.nodes:
            for name in self.called_by(node):
                callers[name].append(node)
        return callers

    @functools.cached_property
    def uses(self) -> collections.Counter[Node]:
        """How often each node is an input. A stage that is only asked for its cardinality is not used."""
        running = topological_order([self.pipeline.root], lambda node: node.op == "DatasetCardinality")
        users = [node for node in running if node.op != "DatasetCardinality"] + self.nodes[len(self.top_level) :]
        return collections.Counter(source for node in users for source in node.inputs)

    def called_by(self, node: Node) -> list[str]:
        """Returns the names of the functions that a node calls directly."""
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
        return any(inner.op != "Identity" for inner in self.inside([stage])) or stage.op in stage_table.PARSE_EXAMPLE

    def works_hard(self, stage: Node) -> bool:
        """Whether the stage does more than a little arithmetic on small tensors, which costs less than its call."""
        inside = [node for node in self.inside([stage]) if node.op not in ("Const", "Identity")]
        sizes = [spec.shape.num_elements() for spec in layouts.flat_specs(stage)]
        is_small = None not in sizes and sum(sizes) <= _MOST_LIGHT_VALUES and 0 < len(inside) <= _MOST_LIGHT_OPS
        return self.computes(stage) and not (is_small and all(node.op in _LIGHT_OPS for node in inside))

    def stages_running(self, node: Node) -> list[Node]:
        """Returns the nodes of the pipeline itself that are `node` or run it, in the pipeline's order."""
        running = self.with_callers({node})
        return sorted((stage for stage in running if stage not in self.owners), key=self._positions.__getitem__)

    @functools.cached_property
    def _positions(self) -> dict[Node, int]:
        return {node: position for position, node in enumerate(self.top_level)}

    def stage_running(self, node: Node) -> Node:
        """Returns the first of `stages_running`."""
        return self.stages_running(node)[0]

    def describe(self, node: Node) -> str:
        """Returns words for a node in a message, such as "the op RandomUniform in the stage map"."""
        stage = self.stage_running(node)
        what = f"the stage {stage_table.name_of(node.op)}" if node.is_stage else f"the op {node.op}"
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
    prefix = "other_arguments" if caller.op in stage_table.PER_ELEMENT else f"{function_attr}_other_arg"
    return next(((one.name, one.type_list_attr) for one in lists if one.name.startswith(prefix)), None)


class Consumers:
    """A pipeline seen from its sources: which stages each node leads to.

    Attributes:
        order: every node, after its inputs.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self.order = pipeline.nodes()
        self._direct: dict[Node, list[Node]] = {node: [] for node in self.order}
        for node in self.order:
            for source in node.inputs:
                self._direct[source].append(node)

    def of(self, node: Node) -> list[Node]:
        """Lists a consumer once for each time that it takes the node."""
        return self._direct[node]

    def after(self, nodes: Iterable[Node], through: Callable[[Node], bool] = lambda _: True) -> set[Node]:
        """Returns all that the nodes lead to, going on only from those for which `through` holds."""
        found: set[Node] = set()
        pending = list(nodes)
        while pending:
            new = set(self._direct[pending.pop()]) - found
            found |= new
            pending += filter(through, new)
        return found

    def meeting_point(self, one: Node, other: Node) -> Node:
        """Returns the first stage that both lead to, which may be one of them."""
        common = {one, *self.after([one])} & {other, *self.after([other])}
        return next((node for node in self.order if node in common and node.is_stage), self.order[-1])

    def where_branches_join(self, start: Node) -> Node:
        """Returns the first stage from `start` on that the last stage reaches in only one way."""
        ways = {self.order[-1]: 1}
        for node in reversed(self.order[:-1]):
            ways[node] = min(2, sum(ways[consumer] for consumer in self._direct[node]))
        routes = {start: 1}
        for node in self.order:
            routes.setdefault(node, sum(routes[source] for source in node.inputs))
        total = routes[self.order[-1]]
        return next(node for node in self.order if routes[node] == total and ways[node] == 1 and node.is_stage)
