"""Makes an iterator refuse a checkpoint that was written under other options of the reader.

TensorFlow restores whatever state it finds under each stage's name, so the position of one shard would go on in
another. The stages that are added here change no element. They make the state depend on the options.
"""

import tensorflow as tf

from dataset_serialization._graph.ir import build, functions, integers, layouts, stage_table
from dataset_serialization._graph.ir.pipeline import Library, Node, constant, make
from dataset_serialization._graph.read import batch_size
from dataset_serialization._graph.read.seeding import keys

_BITS_IN_NAME = 16


def tied_to(options: str, root: Node, library: Library) -> Node:
    """Returns a stage with the elements of `root`, whose checkpoints restore only under the same `options`."""
    size = batch_size.read_from_stages(root)
    if size or not build.has_synchronous_map():
        return _with_name_of(keys.salt(options), root, size, library)
    count = len(layouts.flat_layout(root))
    return build.first_tensors(build.zipped(root, _checking(options, library)), count, library)


def _checking(options: str, library: Library) -> Node:
    """Returns an endless stage whose state holds `options`. To restore it, `flat_map` calls its function on them."""
    written, own = functions.argument(tf.string.as_datatype_enum), constant(options)
    message = [constant("The checkpoint was written under other options. It has, and this dataset has:"), written, own]
    check = make("Assert", [make("Equal", [written, own], T=tf.string), *message], T=[tf.string] * 3)
    numbers = build.numbers(0, integers.MAX)
    numbers.controls = [check]
    function = build.function_attr(functions.add(library, "check_options", [written], [numbers], [check]))
    source = build.one_element([own], [tf.TensorSpec([], tf.string)])
    checked = build.stage(stage_table.FLAT_MAP.op, [source], [build.NUMBER], f=function, Targuments=[])
    return build.after(checked, stage_table.ASSERT_CARDINALITY.op, build.INFINITE)


def _with_name_of(digest: int, root: Node, size: int | None, library: Library) -> Node:
    """Spells bits of the digest in the name under which the state is saved, so that other options do not find it.

    That name lists the later stages. Each bit is one of two stages that change nothing, not even the batch size that
    Keras sees: a `zip` of one input, or a `concatenate` with an empty one. Each costs 0.4 µs for each element.
    """
    flat = layouts.flat_specs(root)
    nothing = build.no_batches(flat, size, library) if size else build.no_elements(flat, library)
    nothing = build.after(nothing, stage_table.ASSERT_CARDINALITY.op, 0)
    for bit in range(1, _BITS_IN_NAME + 1):
        root = build.zipped(root) if digest >> bit & 1 else build.after(root, stage_table.CONCATENATE.op, nothing)
    return root
