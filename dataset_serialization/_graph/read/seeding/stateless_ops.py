"""Replaces a stateful random op with its stateless twin.

before:  RandomUniform(shape)
after:   StatelessRandomUniform(shape, seed=[key of the element, salt of the op])
"""

import math

import tensorflow as tf

from dataset_serialization._graph.analysis import randomness
from dataset_serialization._graph.ir import build, functions, integers, ops
from dataset_serialization._graph.ir.pipeline import OUTPUT, Library, Node, constant, make, set_attr
from dataset_serialization._graph.read.seeding import keys
from dataset_serialization._tensorflow import protos

# Each op's twin, with the twin's names for inputs and attributes where they differ.
_TWINS: dict[str, tuple[str, dict[str, str]]] = {
    "Multinomial": ("StatelessMultinomial", {}),
    "ParameterizedTruncatedNormal": ("StatelessParameterizedTruncatedNormal", {"stddevs": "stdevs", "S": "T"}),
    "RandomPoisson": ("StatelessRandomPoisson", {"lam": "rate", "T": "S", "Rtype": "dtype"}),
    "RandomGamma": ("StatelessRandomGammaV2", {"dtype": "T", "T": "S"}),
    "RandomPoissonV2": ("StatelessRandomPoisson", {"lam": "rate", "T": "S", "Rtype": "R"}),
    "RandomShuffle": ("StatelessShuffle", {}),
    "RandomStandardNormal": ("StatelessRandomNormal", {}),
    "RandomUniform": ("StatelessRandomUniform", {}),
    "RandomUniformInt": ("StatelessRandomUniformInt", {"dtype": "Tout"}),
    "SampleDistortedBoundingBox": ("StatelessSampleDistortedBoundingBox", {}),
    "SampleDistortedBoundingBoxV2": ("StatelessSampleDistortedBoundingBox", {}),
    "StatefulRandomBinomial": ("StatelessRandomBinomial", {}),
    "StatefulStandardNormal": ("StatelessRandomNormal", {"T": "shape_dtype"}),
    "StatefulStandardNormalV2": ("StatelessRandomNormal", {"T": "shape_dtype"}),
    "StatefulTruncatedNormal": ("StatelessTruncatedNormal", {"T": "shape_dtype"}),
    "StatefulUniform": ("StatelessRandomUniform", {"T": "shape_dtype"}),
    "StatefulUniformFullInt": ("StatelessRandomUniformFullInt", {"T": "shape_dtype"}),
    "StatefulUniformInt": ("StatelessRandomUniformInt", {"T": "shape_dtype"}),
    "TruncatedNormal": ("StatelessTruncatedNormal", {}),
}
# Twins that take the state of the Philox generator itself, and so can repeat a seeded op bit for bit.
_EXACT_TWINS = {
    "RandomStandardNormal": "StatelessRandomNormalV2",
    "RandomUniform": "StatelessRandomUniformV2",
    "RandomUniformInt": "StatelessRandomUniformIntV2",
    "TruncatedNormal": "StatelessTruncatedNormalV2",
}
_SAMPLES_FOR_EACH_VALUE = 256  # How far TensorFlow's stateful kernels move their counter.
_STREAMS = 16
_GENERATOR_STATE_SIZE = 3


def has_twin(op: str) -> bool:
    """Whether the op has a stateless form."""
    return op in _TWINS


def twin(node: Node, key: Node, salt: int) -> Node:
    """Returns an op with the same distribution, whose values depend on `key` and `salt` alone."""
    op, names = _TWINS[node.op]
    given = {"alg": constant(ops.PHILOX, tf.int32)}
    shape = node.input("shape")
    seed = given["seed"] = keys.seed_of_op(key, salt, _size(shape, _shape_type(node)) if shape else 0)
    if node.op == "RandomShuffle":
        given["key"] = make("StatelessRandomGetKeyCounter", [seed], Tseed=tf.int64)
        given["counter"] = Node(OUTPUT, [given["key"]], index=1)
    elif node.op == "SampleDistortedBoundingBox":
        given["min_object_covered"] = constant(node.attr("min_object_covered").f, tf.float32)
    elif node.op.startswith(("RandomGamma", "RandomPoisson")):
        # The stateful ops draw `shape` for each parameter. Their twins take the shape of the whole result.
        shape_type, parameter_type = _shape_type(node), node.attr(names.get("Rtype") or names["dtype"])
        own = make("Shape", [node.inputs[1]], T=parameter_type, out_type=shape_type)
        inputs = [node.inputs[0], own, constant(0, tf.int32)]
        given["shape"] = make("ConcatV2", inputs, N=2, T=shape_type, Tidx=tf.int32)
    elif node.op == "ParameterizedTruncatedNormal":
        given |= _along_first_axis(node)
    return _rebuilt(node, op, names, given)


def for_xla(node: Node) -> Node:
    """Returns a stateless op in a form that XLA can compile. Any other node is returned as it is."""
    if node.op == "StatelessShuffle":
        return _shuffled_by_sorting(node.inputs[0], node.inputs[1].inputs[0], node.attr("T"))
    if node.attr("Tseed").type != tf.int64.as_datatype_enum or not (seed := node.input("seed")):
        return node
    node = build.changed(node, node.inputs, Tseed=tf.int32)
    node.set_input("seed", keys.in_32_bits(seed))
    return node


def _shuffled_by_sorting(rows: Node, seed: Node, dtype: protos.AttrValue) -> Node:
    """Returns the rows in the order of one random number each."""
    zero, indices = constant(0, tf.int32), {"Tindices": tf.int32, "Taxis": tf.int32}
    shape = make("Shape", [rows], T=dtype, out_type=tf.int32)
    count = make("GatherV2", [shape, zero, zero], Tparams=tf.int32, **indices)
    inputs = [make("Pack", [count], N=1, T=tf.int32), seed]
    numbers = make("StatelessRandomUniformFullInt", inputs, dtype=tf.int32, T=tf.int32, Tseed=tf.int32)
    order = Node(OUTPUT, [make("TopKV2", [numbers, count], T=tf.int32)], index=1)
    return make("GatherV2", [rows, order, zero], Tparams=dtype, **indices)


def _along_first_axis(node: Node) -> dict[str, Node]:
    """Returns the parameters of a `ParameterizedTruncatedNormal` for its twin.

    The stateful op takes a parameter for each row. Its twin is given one for each value.
    """
    shape, shape_type, dtype = node.inputs[0], _shape_type(node), node.attr("dtype")
    ones = make("Cast", [make("OnesLike", [shape], T=shape_type)], SrcT=shape_type, DstT=tf.int32)
    inputs = [ones, constant([[0]], tf.int32), constant([-1], tf.int32)]
    column = make("TensorScatterUpdate", inputs, T=tf.int32, Tindices=tf.int32)
    columns = (make("Reshape", [parameter, column], T=dtype, Tshape=tf.int32) for parameter in node.inputs[1:])
    spread = (make("BroadcastTo", [values, shape], T=dtype, Tidx=shape_type) for values in columns)
    return dict(zip(("means", "stddevs", "minvals", "maxvals"), spread, strict=True))


def _shape_type(node: Node) -> protos.AttrValue:
    arguments = ops.signature(node.op).definition.input_arg  # type: ignore[union-attr]
    return node.attr(next(argument.type_attr for argument in arguments if argument.name == "shape"))


def _size(shape: Node, shape_type: protos.AttrValue) -> integers.Int:
    if shape.op == "Const":
        return math.prod(shape.tensor().numpy().ravel().tolist())
    wide = make("Cast", [shape], SrcT=shape_type, DstT=tf.int64)
    return make("Prod", [wide, constant(0, tf.int32)], T=tf.int64, Tidx=tf.int32)


def _rebuilt(node: Node, op: str, names: dict[str, str], given: dict[str, Node]) -> Node:
    own, definition = ops.signature(node.op), ops.signature(op).definition  # type: ignore[union-attr]
    inputs = [given.get(one.name) or node.input(names.get(one.name, one.name)) for one in definition.input_arg]
    result = make(op, inputs)  # type: ignore[arg-type]
    for attr in definition.attr:
        name = names.get(attr.name, attr.name)
        if attr.name == "Tseed" or name in own.attrs:  # type: ignore[union-attr]
            set_attr(result.definition.attr[attr.name], tf.int64 if attr.name == "Tseed" else node.attr(name))
    return result


def can_repeat_exactly(node: Node) -> bool:
    """Whether `exact_twin` can give the op's own values."""
    return node.op in _EXACT_TWINS and node.inputs[0].op == "Const"


def exact_twin(node: Node, calls: Node) -> Node:
    """Returns what a seeded op gives after so many earlier calls, with no state that a checkpoint would lack."""
    seed, seed2 = randomness.seeds(node)
    step = integers.multiply(_size(node.inputs[0], _shape_type(node)), _SAMPLES_FOR_EACH_VALUE)
    given = philox_state(seed or 0, seed2 or 0, integers.multiply(calls, step))
    names = {"Tshape": "T"} | ({"dtype": "Tout"} if node.op == "RandomUniformInt" else {})
    return _rebuilt(node, _EXACT_TWINS[node.op], names, given)


def philox_state(seed: integers.Int, seed2: integers.Int, steps: integers.Int) -> dict[str, Node]:
    """Returns the inputs with which a stateless op goes on where a seeded generator is after so many steps."""
    state = {"key": make("Pack", [integers.node_of(seed)], N=1, T=tf.int64), "counter": keys.pair(steps, seed2)}
    unsigned = {name: make("Bitcast", [value], T=tf.int64, type=tf.uint64) for name, value in state.items()}
    return unsigned | {"alg": constant(ops.PHILOX, tf.int32)}


def among_streams(node: Node, key: Node, salt: int, library: Library) -> Node:
    """Replaces an op that has no twin with several seeded copies, which run in sequence. `key` picks among them.

    One copy would start again with each iterator, and so give the same values on every pass.
    """
    definition = ops.signature(node.op).definition  # type: ignore[union-attr]
    count = sum(len(span) for _, span in ops.argument_spans(definition.output_arg, node.definition))
    types = [functions.output_type(source, library) for source in node.inputs]
    branches = protos.AttrValue()
    fixed = {"deterministic": True} if node.op.startswith("Fractional") else {}
    for stream in range(_STREAMS):
        arguments = list(map(functions.argument, types))
        copy = build.changed(node, arguments, seed=keys.salt(stream), seed2=salt, **fixed)
        results = [copy, *(Node(OUTPUT, [copy], index=index) for index in range(1, count))]
        branches.list.func.add(name=functions.add(library, "random_stream", arguments, results))
        library[branches.list.func[-1].name].signature.is_stateful = True
    index = integers.node_of(integers.remainder(keys.mix(key, salt), _STREAMS))
    return make(
        "Case",
        [make("Cast", [index], SrcT=tf.int64, DstT=tf.int32), *node.inputs],
        Tin=list(map(tf.as_dtype, types)),
        Tout=[tf.as_dtype(functions.output_type(result, library)) for result in results],
        branches=branches,
    )


def in_place_of_state(node: Node, key: Node, salt: int) -> Node:
    """Returns an op that needs no variable, for one on that of a `tf.random.Generator` or of a Keras layer."""
    if has_twin(node.op):
        return twin(node, key, salt)
    seed = keys.seed_of_op(key, salt)
    if node.op == "RngReadAndSkip":
        return keys.random_bits(seed, [_GENERATOR_STATE_SIZE])
    if node.op == "ReadVariableOp":
        return keys.random_bits(seed, [2], tf.as_dtype(node.attr("dtype").type))
    return make("NoOp")
