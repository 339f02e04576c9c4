"""Captures a dataset by reading the Python object of each of its stages.

That copies no data, and keeps shared inputs shared. A stage whose object cannot be read or trusted (see `checking`) is
taken from the graph that TensorFlow writes for it (see `whole_graph`).
"""

import functools
from typing import Any

import tensorflow as tf

from dataset_serialization._graph.ir import ops
from dataset_serialization._graph.ir.pipeline import OPAQUE, Library, Node, Pipeline, constant, make, set_attr
from dataset_serialization._graph.runtime import restored
from dataset_serialization._graph.write.capture import checking, whole_graph
from dataset_serialization._tensorflow import datasets, protos, runtime, specs, stages, variants


def capture(dataset: tf.data.Dataset) -> Pipeline:
    """Returns the graph of `dataset`. Tensors, tables and variables are shared with it, not copied.

    It starts again whenever the check doubts another stage, which is then taken from TensorFlow's graph.
    """
    doubted: set[int] = set()
    while True:
        attempt = _Capture(doubted)
        pipeline = attempt.run(dataset)
        found = checking.doubtful(pipeline, attempt.calls, attempt.passes_probe)
        if doubted.issuperset(id(node.built) for node in found):
            return pipeline
        doubted.update(id(node.built) for node in found)


@functools.cache
def _passes_probe(cls: type, constructor: object) -> bool:
    """Whether a small example of a stage class is read just as TensorFlow writes it.

    `constructor` is only a part of the cache's key, since a library can replace it.
    """
    attempt = _Capture(doubted=set())
    try:
        with datasets.without_debug_mode():
            pipeline = attempt.run(stages.EXAMPLES[cls.__name__]())
    except (AttributeError, TypeError, ValueError, tf.errors.OpError):
        return False
    probed = [node for node in pipeline.nodes() if attempt.classes.get(node) is cls]
    differing = [checking.differing_stages(node, attempt.calls) for node in probed]
    return bool(probed) and all(
        found is not None and node not in found for node, found in zip(probed, differing, strict=True)
    )


class _Capture:
    """One walk over the stages. Those whose variants' ids are `doubted` come from TensorFlow's graph.

    Attributes:
        calls: what each of the other stages says about itself.
        classes: their classes.
    """

    def __init__(self, doubted: set[int]) -> None:
        self._doubted = doubted
        self.calls: dict[Node, stages.Call] = {}
        self.classes: dict[Node, type] = {}
        self._pipeline = Pipeline(Node(OPAQUE), Library())
        # Both are keyed by the id of a tensor, which its stage or its call keeps alive.
        self._stages: dict[int, Node] = {}
        self._constants: dict[int, Node] = {}
        self._specs: dict[int, Any] = {}  # By the id of a stage.
        self._graphs = whole_graph.Merger(self._pipeline)

    def run(self, dataset: tf.data.Dataset) -> Pipeline:
        """Returns the pipeline. It uses a stack and no recursion, since there may be thousands of stages."""
        descriptions: dict[int, Any] = {}
        pending = [dataset]
        while pending:
            stage = pending.pop()
            key = id(datasets.variant_of(stage))
            if key in self._stages:
                continue
            if id(stage) in descriptions:
                self._stages[key] = self._add(stage, descriptions[id(stage)])
            else:
                description = descriptions[id(stage)] = self._describe(stage)
                pending += [stage, *reversed(_sources(description))]
        self._pipeline.root = self._stages[id(datasets.variant_of(dataset))]
        self._pipeline.element_spec = dataset.element_spec
        return self._pipeline

    def passes_probe(self, node: Node) -> bool:
        cls: Any = self.classes[node]
        return _passes_probe(cls, cls.__init__)

    def _node(self, dataset: tf.data.Dataset) -> Any:
        """Returns the node of a stage that has been added, or None."""
        return self._stages.get(id(datasets.variant_of(dataset)))

    def _describe(self, stage: tf.data.Dataset) -> Any:
        """Returns the stage's op call, or the dataset that it wraps, or None."""
        if id(datasets.variant_of(stage)) in self._doubted:
            return None
        if type(stage) is restored.MappedStage:
            over_rows, cls = restored.call_over_rows(stage)
            return over_rows if _passes_probe(cls, cls.__init__) else None  # type: ignore[misc]
        call = stages.call_of(stage) if runtime.is_eager(datasets.variant_of(stage)) else None
        if call is None:
            return stages.wrapped_by(stage)
        lists = [value for value in call.inputs if isinstance(value, list)]
        captured = [tensor for value in lists for tensor in value if _is_variant(tensor)]
        if captured and any(map(_holds_datasets, captured)):
            functions = [value for value in call.attrs.values() if stages.is_function(value)]
            near = {id(datasets.variant_of(d)): d for function in functions for d in stages.datasets_near(function)}
            call.inputs = [
                [near.get(id(item), item) for item in value] if isinstance(value, list) else value
                for value in call.inputs
            ]
        return call

    def _add(self, stage: tf.data.Dataset, description: Any) -> Node:
        """Returns the node of a stage whose inputs have been added, given what `_describe` returned for it."""
        if datasets.is_dataset(description):
            return self._node(description)
        variant = datasets.variant_of(stage)
        # `element_spec` recurses through a stage's inputs, which is quadratic in a long chain.
        source = description.inputs[0] if description and datasets.keeps_spec(stage) else None
        known = self._specs.get(id(source))
        spec = self._specs[id(stage)] = stage.element_spec if known is None else known
        if type(stage) in (restored.RestoredDataset, restored.MappedDataset) and id(variant) not in self._doubted:
            node = self._add_restored(restored.pipeline_of(stage).clone())
        elif description is None:
            node = self._graphs.add(variant, type(stage).__name__.lstrip("_"))
        else:
            node = self._add_call(spec, description)
            if type(stage) is not restored.MappedStage:  # TensorFlow's graph has that one over row numbers.
                self.calls[node], self.classes[node] = description, type(stage)
        node.spec = spec
        node.built = variant if runtime.is_eager(variant) else None
        return node

    def _add_restored(self, loaded: Pipeline) -> Node:
        """Takes over the functions and files of a dataset that the reader made, and returns its last stage."""
        pipeline = self._pipeline
        pipeline.library.update(loaded.library)
        pipeline.embedded.update(loaded.embedded)
        pipeline.keep_alive += loaded.keep_alive
        pipeline.recorded += loaded.recorded
        return loaded.root

    def _add_call(self, spec: Any, call: stages.Call) -> Node:
        """Returns the node of an op call whose elements have `spec`, and adds the functions that it calls."""
        arguments = [value if isinstance(value, list) else [value] for value in call.inputs]
        input_types = tuple([tuple([_type_number(item) for item in items]) for items in arguments])
        definition = protos.NodeDef.FromString(_typed_node(call.op, input_types, specs.flat_layout(spec)))
        node = Node(call.op, [self._input(item) for items in arguments for item in items], definition)
        attrs = definition.attr
        for name, value in (call.attrs | call.forgotten).items():
            if stages.is_function(value):
                attrs[name].func.name = function = tf.compat.as_str(value.function.name)
                self._pipeline.library.add_traced([function])
            elif value is not None:
                is_flag = ops.attr(node.definition, name).HasField("b")
                set_attr(attrs[name], bool(value) if is_flag else value)
        return node

    def _input(self, value: Any) -> Node:
        """Returns the node for one input of a `Call`."""
        if isinstance(value, str):
            return make(value)
        if datasets.is_dataset(value):
            return self._node(value)
        if id(value) not in self._constants:
            holds_datasets = _is_variant(value) and _holds_datasets(value)
            self._constants[id(value)] = self._datasets_in(value) if holds_datasets else constant(value)
        return self._constants[id(value)]

    def _datasets_in(self, tensor: tf.Tensor) -> Node:
        """Returns the nodes that build a variant tensor of datasets, as `from_tensor_slices` may hold."""
        if tensor.shape.rank:
            node = make("Pack", list(map(self._datasets_in, tf.unstack(tensor))), N=len(tensor), T=tf.variant)
        else:
            node = self._stages.get(id(tensor)) or self._graphs.add(tensor, "nested dataset")
        node.built = tensor
        return node


@functools.lru_cache(maxsize=1024)
def _typed_node(op: str, input_types: tuple[tuple[int, ...], ...], layout: specs.Layout) -> bytes:
    """Returns a node with the attributes that follow from the types of its inputs and of its elements."""
    signature: Any = ops.signature(op)
    definition = protos.NodeDef(op=op)
    for argument, types in zip(signature.definition.input_arg, input_types, strict=True):
        if argument.number_attr:
            definition.attr[argument.number_attr].i = len(types)
        if argument.type_list_attr:
            set_attr(definition.attr[argument.type_list_attr], list(map(tf.as_dtype, types)))
        elif argument.type_attr:
            definition.attr[argument.type_attr].type = types[0]
    for name, value in variants.structure([tf.TensorSpec(shape, dtype) for dtype, shape in layout]).items():
        if name in signature.attrs:
            set_attr(definition.attr[name], value)
    return definition.SerializeToString()


def _type_number(value: Any) -> int:
    return value.dtype.as_datatype_enum if runtime.is_eager(value) else ops.VARIANT


def _sources(description: Any) -> list[tf.data.Dataset]:
    """Returns the datasets that have to be added before a stage with this description."""
    if not isinstance(description, stages.Call):
        return [] if description is None else [description]
    items = (item for value in description.inputs for item in (value if isinstance(value, list) else [value]))
    return [item for item in items if datasets.is_dataset(item)]


def _is_variant(value: Any) -> bool:
    return getattr(value, "dtype", None) is tf.variant


def _holds_datasets(variant: tf.Tensor) -> bool:
    """Whether a variant tensor holds datasets, and not ragged tensors or the like."""
    if not variant.shape.num_elements():
        return False
    try:
        variants.cardinality(tf.gather(tf.reshape(variant, [-1]), 0))
    except tf.errors.InvalidArgumentError:
        return False
    return True
