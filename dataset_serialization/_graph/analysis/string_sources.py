"""Follows a string tensor back through stages and functions to the constants that it can be."""

import collections
import dataclasses
import os
from collections.abc import Callable, Iterator

from dataset_serialization._graph.ir import layouts, ops, stage_table
from dataset_serialization._graph.ir.pipeline import (
    ARGUMENT,
    OUTPUT,
    Node,
    Pipeline,
    function_references,
    topological_order,
)
from dataset_serialization._graph.ir.program_index import ProgramIndex
from dataset_serialization._tensorflow import tensors

# A tensor, or one of the tensors in each element of a dataset. None is one that cannot be followed.
_Source = tuple[Node, int | None] | None

_FIRST, _ALL = slice(1), slice(None)
# Ops whose output only rearranges or picks from these inputs.
_REARRANGING = {
    **dict.fromkeys(("EnsureShape", "ExpandDims", "Gather", "GatherV2", "Identity", "RandomShuffle"), _FIRST),
    **dict.fromkeys(("Reshape", "Slice", "Squeeze", "StridedSlice", "Tile", "Unpack"), _FIRST),
    **dict.fromkeys(("Select", "SelectV2"), slice(1, None)),
    "ConcatV2": slice(-1),
    "Pack": _ALL,
}
_SELECTING = stage_table.PREDICATES | stage_table.SHARD | stage_table.SKIP | stage_table.TAKE
_REARRANGING_STAGES = {
    **dict.fromkeys(stage_table.UNCHANGED | stage_table.PLAIN_BATCHES | stage_table.UNBATCHING, _FIRST),
    **dict.fromkeys(stage_table.CONCATENATE, _ALL),
    **dict.fromkeys(stage_table.CHOOSE, slice(1, None)),
}
LISTINGS = ("MatchingFiles", *stage_table.MATCHING_FILES)
_JOINS = ("Add", "AddV2", "StringJoin")
_MOST_PARTS_FOLLOWED = 16
_MAPS = stage_table.MAPS | stage_table.MAP_AND_BATCH
_TAKING_ELEMENTS = _MAPS | stage_table.FLATTENING | stage_table.PREDICATES


@dataclasses.dataclass
class Strings:
    """Values that a tensor can take. Unless `complete`, it can take others too.

    Attributes:
        others_are_listed: whether all those others are names of files that a listing found.
        examples: made-up values that begin as the others do, where those are joined from parts. They are a hint.
    """

    values: list[bytes]
    complete: bool
    others_are_listed: bool = False
    examples: list[bytes] = dataclasses.field(default_factory=list)


class Tracer:
    """Finds the values that a string tensor can take. The audit relies on it, so what it cannot follow is unknown.

    Args:
        pipeline: the pipeline.
        run: may return the values of one tensor of a stage's elements, in place of following them further.
    """

    def __init__(self, pipeline: Pipeline, run: Callable[[Node, int], list[bytes] | None] | None = None) -> None:
        self.program, self._library, self._run = ProgramIndex(pipeline), pipeline.library, run

    def strings(self, node: Node) -> Strings:
        """Returns what is known of the values of a string tensor."""
        values, dead_ends = self._follow(node)
        budget = iter(range(_MOST_PARTS_FOLLOWED))
        examples = [start + b"x" for end in dead_ends if (start := self._beginning(end, budget)[0])]
        return Strings(values, not dead_ends, all(end.op in LISTINGS for end in dead_ends), examples)

    def _beginning(self, join: Node, budget: Iterator[int]) -> tuple[bytes, bool]:
        """Returns the text that every result of a join begins with, and whether that is all of it."""
        if join.op not in _JOINS:
            return b"", False
        parts, separator = [], join.attr("separator").s
        for source, _ in zip(join.inputs, budget, strict=False):
            values, dead_ends = self._follow(source)
            options = [*((value, True) for value in values), *(self._beginning(end, budget) for end in dead_ends)]
            parts.append(os.path.commonprefix([text for text, _ in options] or [b""]))  # noqa: RUF071
            if options != [(parts[-1], True)]:
                return separator.join(parts), False
        return separator.join(parts), len(parts) == len(join.inputs)

    def _follow(self, node: Node) -> tuple[list[bytes], list[Node]]:
        """Returns the constants that a tensor can be, and the nodes behind which it cannot be followed."""
        values: dict[bytes, None] = {}
        dead_ends = []
        pending: list[_Source] = [(node, None)]
        seen: set[_Source] = set()
        while pending:
            source = pending.pop()
            if source is None or source in seen:
                continue
            seen.add(source)
            known = self._known_values(*source)
            values.update(dict.fromkeys(known or ()))
            if known is None:
                earlier = self._sources(*source)
                pending += reversed(earlier)
                dead_ends += [source[0]] if None in earlier else []
        return list(values), dead_ends

    def leads_to_ignored_errors(self, node: Node) -> bool:
        """Whether an `ignore_errors` may swallow an error that the node raises."""
        if not any(other.op in stage_table.IGNORE_ERRORS for other in self.program.nodes):
            return False
        consumers: dict[Node, list[Node]] = collections.defaultdict(list)
        for other in topological_order(self.program.nodes):
            for source in (*other.inputs, *other.controls):
                consumers[source].append(other)
        reached, pending = {node}, [node]
        while pending:
            current = pending.pop()
            onward = [*consumers[current], *self.program.callers.get(self.program.owners.get(current, ""), ())]
            for consumer in consumers[current]:  # A dataset can be handed to a function, and be read there.
                onward += self._dataset_arguments(consumer)
            pending += set(onward) - reached
            reached.update(onward)
        return any(other.op in stage_table.IGNORE_ERRORS for other in reached)

    def _dataset_arguments(self, caller: Node) -> list[Node]:
        return [
            self.program.bodies[name].arguments[index]
            for name in self._library.called_by(caller.definition)
            for index, declared in enumerate(self._library[name].signature.input_arg)
            if declared.type == ops.VARIANT
        ]

    def _known_values(self, node: Node, component: int | None) -> list[bytes] | None:
        if node.op == "Const" and component is None and node.dtype == ops.STRING:
            if node.value is None and not node.attr("value").tensor.tensor_content:
                return list(node.attr("value").tensor.string_val) or [b""]
            return tensors.strings(node.tensor())
        if self._run and component is not None and node.op in _SELECTING and node not in self.program.owners:
            return self._run(node, component)
        return None

    def _sources(self, node: Node, component: int | None) -> list[_Source]:
        if node.op == ARGUMENT:
            callers = self.program.callers.get(self.program.owners.get(node, ""))
            return [self._argument(caller, node, component) for caller in callers] if callers else [None]
        source = node.inputs[0] if node.op == OUTPUT else node
        if source.op in _REARRANGING:
            return [(value, component) for value in source.inputs[_REARRANGING[source.op]]]
        if source.op in ops.CALLS or source.op in ops.BRANCHES or source.op in self._library:
            called = self._library.called_by(source.definition)
            return [(self.program.bodies[name].results[node.index], component) for name in called]
        return [None] if component is None else self._element_sources(node, component)

    def _argument(self, caller: Node, argument: Node, component: int | None) -> _Source:
        is_call = caller.op in ops.CALLS or caller.op in ops.BRANCHES or caller.op in self._library
        if not (is_call or caller.op in _TAKING_ELEMENTS):
            return None
        if passed := self.program.passed_as(argument, caller):
            return passed, component
        return (caller.inputs[0], argument.index) if component is None else None

    def _element_sources(self, stage: Node, component: int) -> list[_Source]:
        if stage.op in _REARRANGING_STAGES:
            return [(source, component) for source in stage.inputs[_REARRANGING_STAGES[stage.op]]]
        if stage.op in stage_table.FROM_CONSTANTS:
            return [(source, None) for source in stage.inputs[component :: len(layouts.flat_specs(stage))]]
        if stage.op in stage_table.ZIP:
            flat = [(source, index) for source in stage.inputs for index in range(len(layouts.flat_specs(source)))]
            return [flat[component] if len(flat) == len(layouts.flat_specs(stage)) else None]
        if stage.op in _MAPS or stage.op in stage_table.FLATTENING:
            [function] = function_references(stage.definition)
            results = self.program.bodies[function.name].results
            return [(results[component], None) if stage.op in _MAPS else (results[0], component)]
        return [None]
