"""Makes an iterator refuse a checkpoint that was written under another `seed`, `shard` or `skip`.

TensorFlow restores whatever state it finds under each stage's name, so the position of one shard would go on in
another. The stages that are added here change no element. They make the state depend on the options.
"""

import tensorflow as tf

from dataset_serialization._graph.loading.replay import batch_size, functions, integers, keys, stages
from dataset_serialization._graph.model import layouts
from dataset_serialization._graph.model.pipeline import Library, Node, constant, make

_BITS_IN_NAME = 16


def tied_to(options: str, root: Node, library: Library) -> Node:
    """Returns a stage with the elements of `root`, whose checkpoints restore only under the same `options`."""
    size = batch_size.read_from_stages(root)
    if size or not stages.has_synchronous_map():
        return _with_name_of(keys.salt(options), root, size, library)
    count = len(layouts.flat_layout(root))
    return stages.first_tensors(stages.zipped(root, _checking(options, library)), count, library)


def _checking(options: str, library: Library) -> Node:
    """Returns an endless stage whose state holds `options`. To restore it, `flat_map` calls its function on them."""
    written, own = functions.argument(tf.string.as_datatype_enum), constant(options)
    message = [constant("The checkpoint was written under other options. It has, and this dataset has:"), written, own]
    check = make("Assert", [make("Equal", [written, own], T=tf.string), *message], T=[tf.string] * 3)
    numbers = stages.numbers(0, integers.MAX)
    numbers.controls = [check]
    function = stages.function_attr(functions.add(library, "check_options", [written], [numbers], [check]))
    source = make("TensorDataset", [own], Toutput_types=[tf.string], output_shapes=[tf.TensorShape([])])
    checked = stages.stage("FlatMapDataset", [source], [stages.NUMBER], f=function, Targuments=[])
    return stages.after(checked, "AssertCardinalityDataset", stages.INFINITE)


def _with_name_of(digest: int, root: Node, size: int | None, library: Library) -> Node:
    """Spells bits of the digest in the name under which the state is saved, so that other options do not find it.

    That name lists the later stages. Each bit is one of two stages that change nothing, not even the batch size that
    Keras sees: a `zip` of one input, or a `concatenate` with an empty one. Each costs 0.4 µs for each element.
    """
    flat = layouts.flat_specs(root)
    nothing = stages.no_batches(flat, size, library) if size else stages.no_elements(flat, library)
    nothing = stages.after(nothing, "AssertCardinalityDataset", 0)
    for bit in range(1, _BITS_IN_NAME + 1):
        root = stages.zipped(root) if digest >> bit & 1 else stages.after(root, "ConcatenateDataset", nothing)
    return root
