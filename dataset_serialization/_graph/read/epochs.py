"""Turns the passes of a pipeline, which `iter()` counts, into epochs that follow one another in a single pass.

    before:  rows.shuffle(n, seed, reshuffle_each_iteration=True)         each iterator takes the next order
    after:   range(3, 5).flat_map(lambda k: rows.shuffle(n, seeds_of_pass(k), reshuffle_each_iteration=False))

A stage that draws anew takes its seeds for each iterator from a Philox generator, which can jump to any pass at once.
Where a pass depends on the earlier ones in another way, each `iter()` builds the pipeline afresh and runs those first.
"""

import tensorflow as tf

from dataset_serialization._graph.analysis import effects, randomness
from dataset_serialization._graph.analysis.sizes import cardinality_of, is_endless
from dataset_serialization._graph.ir import build, functions, integers, layouts, ops, pseudo_stages, stage_table
from dataset_serialization._graph.ir.integers import Int
from dataset_serialization._graph.ir.pipeline import OUTPUT, Library, Node, constant, make
from dataset_serialization._graph.ir.program_index import ProgramIndex
from dataset_serialization._graph.ir.pseudo_stages import COUNTED, PASS
from dataset_serialization._graph.read.seeding import keys, stateless_ops
from dataset_serialization._tensorflow import variants

# Each takes one pair of seeds when it is opened, and gives with those what it would give if they were its own.
_CAN_JUMP = stage_table.SHUFFLE | stage_table.RANDOM | {PASS}
_OPENING_ONCE = stage_table.OPENING_ONCE | {PASS, COUNTED}


def one_after_another(program: ProgramIndex, passes: range) -> Node:
    """Returns a stage that gives these passes of the pipeline, and the same on every `iter()`. Works in place."""
    root = program.pipeline.root
    scoped = pseudo_stages.in_scope(program.top_level)
    counting = [node for node in program.top_level if node not in scoped and _counts_passes(node)]
    changed = _changed_resources(program) - scoped
    opened_once = _opened_once(program)
    dependent = [node for node in counting if node.op not in _CAN_JUMP or node not in opened_once]
    if is_endless(root, program):
        _check_endless(program, passes, dependent or list(changed))

    repeated = build.after(root, stage_table.REPEAT.op, len(passes))
    # The state of a seeded op belongs to the outermost iterator, so it would go on from one epoch to the next.
    has_seeded_ops = any(_is_seeded_op(node) for node in program.owners)
    if dependent or changed:
        joined = _from_the_start(program, passes, [*counting, *changed])
    elif len(passes) == 1:
        _fix_at_pass(counting, passes.start)
        return root
    elif counting or has_seeded_ops:
        epoch = pseudo_stages.variable()
        _fix_at_pass(counting, integers.add(epoch, passes.start))
        body = _with_own_iterator(root, epoch, program.library) if has_seeded_ops else root
        joined = pseudo_stages.each_epoch(body, len(passes), epoch)
    else:
        return repeated
    return pseudo_stages.counted(joined, cardinality_of(repeated), reads_to_end=True)


def _check_endless(program: ProgramIndex, passes: range, dependent: list[Node]) -> None:
    """Raises `ValueError` unless one pass of the endless pipeline is wanted, and can be reached."""
    remedy = "Write it without its endless repeat, or leave out epochs and resume with start."
    if len(passes) > 1:
        raise ValueError(f"epochs is {passes}, but the pipeline is endless, so its first epoch would be too. {remedy}")
    if dependent and passes.start:
        raise ValueError(
            f"epochs is {passes}, but the pipeline is endless, and {program.describe(_stage_of(dependent[0], program))}"
            f" depends on how far the earlier passes were read. {remedy}"
        )


def _stage_of(node: Node, program: ProgramIndex) -> Node:
    """Returns the first stage that is `node` or uses it."""
    after = program.after({node})
    return next(stage for stage in program.top_level if stage in after and stage.is_stage)


def _counts_passes(node: Node) -> bool:
    return node.op == PASS or (node.is_stage and randomness.has_epochs(node))


def _is_seeded_op(node: Node) -> bool:
    return effects.keeps_state(node) and node.op not in ops.MUTATIONS and not randomness.is_unseeded(node)


def _changed_resources(program: ProgramIndex) -> set[Node]:
    """Returns the nodes that make the variables and tables which a function changes."""
    changes = (node for node in program.owners if node.op in ops.MUTATIONS)
    return {made for node in changes for made in program.resources_behind(node.inputs[0]) if made not in program.owners}


def _opened_once(program: ProgramIndex) -> set[Node]:
    """Returns the stages that each pass opens exactly once."""
    # A shuffle opens its input only when it is asked for an element, and a `zip` may end before it asks.
    is_always_asked = not any(node.op in stage_table.ZIP for node in program.top_level)
    found = {program.pipeline.root}
    for node in reversed(program.top_level):
        if node in found and (node.op in _OPENING_ONCE or (node.op in stage_table.SHUFFLE and is_always_asked)):
            found.update(source for source in build.dataset_inputs(node) if program.uses[source] == 1)
    return found


def _fix_at_pass(counting: list[Node], number: Int) -> None:
    """Makes each of the stages give, whenever it is opened, what it gave for the pass with this number."""
    for stage in counting:
        if stage.op == PASS:
            body, draw, seed = stage.inputs
            first_number, _ = _drawn_pair(*_drawn_pair(seed, keys.PASS_SALT, number), 0)
            draw.become(first_number)
            stage.become(body)
        else:
            seed, seed2 = _drawn_pair(stage.input("seed"), stage.input("seed2"), number)  # type: ignore[arg-type]
            stage.become(build.changed(stage, stage.inputs, **{str(randomness.SEEDED_STAGES[stage.op]): False}))
            stage.set_input("seed", seed)
            stage.set_input("seed2", seed2)


def _drawn_pair(seed: Int, seed2: Int, index: Int) -> tuple[Node, Node]:
    """Returns the pair number `index` among the 32-bit numbers that TensorFlow's generator draws from two seeds."""
    state = stateless_ops.philox_state(seed, seed2, integers.divide(index, 2))  # Each step gives two pairs.
    inputs = [constant([2, 2], tf.int32), state["key"], state["counter"], state["alg"]]
    bits = make("StatelessRandomUniformFullIntV2", inputs, dtype=tf.uint32, Tshape=tf.int32)
    pairs, which = make("Cast", [bits], SrcT=tf.uint32, DstT=tf.int64), integers.node_of(integers.remainder(index, 2))
    pair = make("GatherV2", [pairs, which, integers.node_of(0)], Tparams=tf.int64, Tindices=tf.int64, Taxis=tf.int64)
    first = make("Unpack", [pair], num=2, T=tf.int64)
    return first, Node(OUTPUT, [first], index=1)


def _from_the_start(program: ProgramIndex, passes: range, with_state: list[Node]) -> Node:
    """Returns a stage that makes the nodes `with_state` anew for each iterator, and runs every pass from the first."""
    root, library, run = program.pipeline.root, program.library, pseudo_stages.variable()
    for node in with_state:
        if node.op == PASS:  # Its count lies in the stage that it becomes, which is built from the seed.
            node.inputs[2] = make("Identity", [node.inputs[2]], T=tf.int64)
            node = node.inputs[2]
        node.controls = [*node.controls, run]

    def real_passes(count: int) -> Node:
        epoch = pseudo_stages.variable()
        return pseudo_stages.each_epoch(_with_own_iterator(root, epoch, library), count, epoch)

    stage = real_passes(len(passes))
    if passes.start:
        earlier = real_passes(passes.start)
        never = build.function_attr(functions.add(library, "never", build.arguments_for(earlier), [constant(False)]))
        nothing = build.after(earlier, stage_table.FILTER.op, predicate=never, Targuments=[])
        stage = build.after(nothing, stage_table.CONCATENATE.op, stage)
    return pseudo_stages.each_epoch(stage, 1, run)


def _with_own_iterator(source: Node, epoch: Node, library: Library) -> Node:
    """Returns a stage that reads `source` as `iter()` does, through a new iterator for each `epoch`."""
    flat = layouts.flat_specs(source)
    declared = variants.structure(flat)
    iterator = make("AnonymousIteratorV3", **declared)
    iterator.controls = [epoch]
    opened = make("Identity", [iterator], T=tf.resource)
    opened.controls = [make("MakeIterator", [source, iterator])]

    number, handle = functions.argument(tf.int64.as_datatype_enum), functions.argument(ops.RESOURCE)
    element = make("IteratorGetNextSync", [handle], **declared)
    results = [element, *(Node(OUTPUT, [element], index=index) for index in range(1, len(flat)))]
    name = functions.add(library, "next_element", [number, handle], results)
    library[name].signature.is_stateful = True
    # Without `preserve_cardinality`, the iterator's end is that of the stage.
    attrs = {"f": build.function_attr(name), "Targuments": [tf.resource], "use_inter_op_parallelism": False}
    return build.stage(stage_table.MAP.op, [build.numbers(0, integers.MAX - 1), opened], flat, **attrs)
