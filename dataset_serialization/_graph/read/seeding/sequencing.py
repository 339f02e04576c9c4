"""Takes timing and the number of cores out of a pipeline, and runs in sequence whatever still keeps state.

before:  rows.map(f, 4, deterministic=False).map(changes_a_variable, 4)
after:   rows.map(f, 4, deterministic=True).map(changes_a_variable)
"""

import dataclasses

import tensorflow as tf

from dataset_serialization._graph.analysis import effects, randomness
from dataset_serialization._graph.ir import build, functions, integers, ops, pseudo_stages, stage_table
from dataset_serialization._graph.ir.pipeline import Node, Pipeline, constant, function_references
from dataset_serialization._graph.ir.program_index import LOOPS, ProgramIndex
from dataset_serialization._tensorflow import protos

_AUTOTUNE = int(tf.data.AUTOTUNE)
_CYCLE_LENGTH = 8  # For an `interleave` whose writer left it to the number of cores.
_PARALLEL_INTERLEAVES = stage_table.PARALLEL_INTERLEAVE | stage_table.SLOPPY_INTERLEAVE
_CUTTING = stage_table.having(stage_table.Fact.MAY_STOP_EARLY)


def in_fixed_order(program: ProgramIndex) -> Pipeline:
    """Returns the pipeline in a fixed order. It changes the nodes of the index, and adds functions to its library."""
    stateful = {node for node in program.owners if effects.keeps_state(node)}
    running = program.with_callers(stateful)
    # Running ahead changes what a later reader of the state sees: another stage, epoch or pass.
    after = program.after(running)
    is_shared = any(node.op in ops.MUTATIONS and not _is_call_count(node, program) for node in stateful)
    is_cut = any(node.op in _CUTTING for node in after) and any(node.op in pseudo_stages.REPEATS for node in after)
    is_hidden = any(effects.hides_state(node, program.library) for node in running if node.is_stage)
    sequential = set(program.nodes) if is_shared else after if is_cut else running
    sequential |= set(program.inside(list(running)))
    changed = set()
    for node in program.nodes:
        twin = _deterministic(_in_sequence(node) if node in sequential else node)
        if twin is not node:
            node.become(twin)
            changed.add(node)
    unmarked = _free_of_state(program, running)
    _write_back(program, changed, unmarked)
    root = program.pipeline.root
    if is_shared or is_cut or is_hidden:
        root = build.with_options(root, _without_lookahead())
    if randomness.races_by_default(program.top_level) and any(_has_attr(node, "sloppy") for node in program.nodes):
        root = build.with_options(root, protos.DatasetOptions(deterministic=True))  # It overrides that attribute.
    return dataclasses.replace(program.pipeline, root=root)


def _is_call_count(node: Node, program: ProgramIndex) -> bool:
    """Whether the op changes a variable that is made for one pass, and that only this function sees."""
    return all(
        variable.op == "VarHandleOp" and variable.controls for variable in program.resources_behind(node.inputs[0])
    )


def _has_attr(node: Node, name: str) -> bool:
    known = ops.signature(node.op)
    return known is not None and name in known.attrs


def _deterministic(node: Node) -> Node:
    """Returns the stage with an order that depends neither on timing nor on the number of cores."""
    if not node.is_stage:
        return node
    if _has_attr(node, "deterministic") and node.attr("deterministic").s != b"true":
        node = build.changed(node, node.inputs, deterministic="true")
    if node.attr("sloppy").b:
        node = build.changed(node, node.inputs, sloppy=False)
    if node.input("sloppy"):
        node = build.changed(node, node.inputs)
        node.set_input("sloppy", constant(False))
    if node.scalar("cycle_length") == _AUTOTUNE:
        node = build.changed(node, node.inputs)
        node.set_input("cycle_length", integers.node_of(max(_CYCLE_LENGTH, node.scalar("num_parallel_calls") or 0)))
    return node


def _in_sequence(node: Node) -> Node:
    """Returns the node with no parallel calls and no prefetching."""
    if node.op in LOOPS:
        return build.changed(node, node.inputs, parallel_iterations=1)
    if node.op in stage_table.PREFETCH:
        return build.changed(node, [node.inputs[0], integers.node_of(0)], buffer_size_min=0)
    if node.op in stage_table.PARALLEL_MAP:
        return build.changed(node, node.inputs[:-1], stage_table.MAP.op)
    if node.op in stage_table.PARALLEL_BATCH:
        return build.changed(node, [*node.inputs[:2], node.inputs[3]], stage_table.BATCH.op)
    if node.op in _PARALLEL_INTERLEAVES:
        end = ops.input_positions(node.definition, "block_length").stop
        return build.changed(node, node.inputs[:end], stage_table.INTERLEAVE.op)
    if node.is_stage and node.input("num_parallel_calls"):
        node = build.changed(node, node.inputs)
        node.set_input("num_parallel_calls", integers.node_of(1))
    return node


def _without_lookahead() -> protos.DatasetOptions:
    settings = protos.DatasetOptions()
    # TensorFlow 2.14 has it among the optimizations.
    (settings if hasattr(settings, "warm_start") else settings.optimization_options).warm_start = False
    settings.optimization_options.inject_prefetch = False
    settings.optimization_options.map_parallelization = False
    settings.optimization_options.filter_parallelization = False
    return settings


def _free_of_state(program: ProgramIndex, running: set[Node]) -> set[str]:
    """Returns the functions that are marked as stateful for an op that only reads. A checkpoint would refuse them."""
    acting = {node for node in program.owners if effects.leaves_traces(node, program.library)}
    stateful = {program.owners.get(node) for node in running | program.with_callers(acting)}
    return {name for name in program.bodies if program.library[name].signature.is_stateful and name not in stateful}


def _write_back(program: ProgramIndex, changed: set[Node], unmarked: set[str]) -> None:
    """Adds each changed function to the library. It gets a new name, since another dataset may have the old one."""
    library = program.library
    unmarked = unmarked - program.pipeline.embedded.keys()
    starts = changed | {caller for name in unmarked for caller in program.callers[name]}
    stale = unmarked | {program.owners[node] for node in program.with_callers(starts) if node in program.owners}
    names: dict[str, str] = {}

    def rename_calls(nodes: list[Node]) -> None:
        for node in nodes:
            called = [name for name in program.called_by(node) if name in stale]
            for name in called:
                if name not in names:
                    write(name)
            if called:
                node.become(build.changed(node, node.inputs, names.get(node.op, node.op)))
                for reference in function_references(node.definition) if node.op not in library else ():
                    reference.name = names.get(reference.name, reference.name)
                    reference.ClearField("attr")

    def write(name: str) -> None:
        body = program.bodies[name]
        rename_calls(body.nodes)
        names[name] = functions.add(library, name, body.arguments, body.results, program.effects[name], library[name])
        library[names[name]].signature.is_stateful &= name not in unmarked

    rename_calls(program.top_level)
