"""From a dataset object to a `Pipeline`."""

import math
from typing import Any

import tensorflow as tf

from dataset_serialization._graph import ops, running, tensors, whole_graph
from dataset_serialization._graph.binding import RestoredDataset
from dataset_serialization._graph.pipeline import (
    OPAQUE,
    Library,
    Node,
    Pipeline,
    function_references,
    make,
    set_attr,
)
from dataset_serialization._tensorflow import datasets, protos, runtime, specs, stages

# Up to this size, a stage's whole graph is cheap enough to be written for one attribute.
_LIGHT_BYTES = 2**18
_STAGE_BYTES = 2**10


def capture(dataset: tf.data.Dataset) -> Pipeline:
    """Returns the graph of `dataset`. Tensors, tables and variables are shared with it, not copied."""
    return _Capture().run(dataset)


def add_functions(library: Library, names: list[str]) -> None:
    """Adds functions that were traced in this process, with those that they call."""
    while names:
        name = names.pop()
        if name not in library and (function := runtime.function_def(name)) is not None:
            library[name] = function
            for definition in function.node_def:
                names += [reference.name for reference in function_references(definition)]
                if definition.op not in ops.CLASSIFIED:
                    names.append(definition.op)


class _Capture:
    def __init__(self) -> None:
        self._pipeline = Pipeline(Node(OPAQUE), Library())
        # Both are keyed by the id of a tensor, which the node keeps alive.
        self._stages: dict[int, Node] = {}
        self._constants: dict[int, Node] = {}
        self._weights: dict[Node, float] = {}
        self._graphs = whole_graph.Merger(self._pipeline)

    def run(self, dataset: tf.data.Dataset) -> Pipeline:
        calls: dict[int, Any] = {}
        pending = [dataset]
        while pending:
            stage = pending[-1]
            key = id(datasets.variant_of(stage))
            if key in self._stages:
                pending.pop()
                continue
            if id(stage) not in calls:
                calls[id(stage)] = stage, self._describe(stage)
            description = calls[id(stage)][1]
            if missing := [source for source in _sources(description) if self._node(source) is None]:
                pending += reversed(missing)
            else:
                self._stages[key] = self._add(stage, description)
        self._pipeline.root = self._stages[id(datasets.variant_of(dataset))]
        self._pipeline.element_spec = dataset.element_spec
        return self._pipeline

    def _node(self, dataset: tf.data.Dataset) -> Any:
        return self._stages.get(id(datasets.variant_of(dataset)))

    def _describe(self, stage: tf.data.Dataset) -> Any:
        """Returns the stage's op call, or the dataset that it wraps, or None."""
        call = stages.call_of(stage) if runtime.is_eager(datasets.variant_of(stage)) else None
        if call is None:
            return stages.wrapped_by(stage)
        lists = [value for value in call.inputs if isinstance(value, list)]
        captured = [tensor for value in lists for tensor in value if _is_variant(tensor)]
        if captured and any(map(_holds_datasets, captured)):
            functions = [value for value in call.attrs.values() if hasattr(value, "function")]
            near = {id(datasets.variant_of(d)): d for function in functions for d in stages.datasets_near(function)}
            call.inputs = [
                [near.get(id(item), item) for item in value] if isinstance(value, list) else value
                for value in call.inputs
            ]
        return call

    def _add(self, stage: tf.data.Dataset, description: Any) -> Node:
        if isinstance(description, datasets.Dataset):
            return self._node(description)
        variant = datasets.variant_of(stage)
        if isinstance(stage, RestoredDataset):
            node = self._add_restored(stage.pipeline.clone())
        elif description is None:
            node = self._graphs.add(variant, type(stage).__name__.lstrip("_"))
        else:
            node = self._add_call(stage, description)
        node.spec = stage.element_spec
        node.value = variant if runtime.is_eager(variant) else None
        return node

    def _add_restored(self, restored: Pipeline) -> Node:
        pipeline = self._pipeline
        pipeline.library.update(restored.library)
        pipeline.embedded.update(restored.embedded)
        pipeline.keep_alive += restored.keep_alive
        pipeline.recorded += restored.recorded
        return restored.root

    def _add_call(self, stage: tf.data.Dataset, call: stages.Call) -> Node:
        signature: Any = ops.signature(call.op)
        node = Node(call.op, definition=protos.NodeDef(op=call.op))
        attrs = node.definition.attr
        for argument, value in zip(signature.definition.input_arg, call.inputs, strict=True):
            items = value if isinstance(value, list) else [value]
            node.inputs += map(self._input, items)
            if argument.number_attr:
                attrs[argument.number_attr].i = len(items)
            if argument.type_list_attr:
                set_attr(attrs[argument.type_list_attr], [getattr(item, "dtype", tf.variant) for item in items])
            elif argument.type_attr:
                set_attr(attrs[argument.type_attr], value.dtype)
        for name, value in running.structure(specs.flat_tensor_specs(stage.element_spec)).items():
            if name in signature.attrs:
                set_attr(attrs[name], value)
        for name, value in call.attrs.items():
            if hasattr(value, "function"):
                attrs[name].func.name = function = tf.compat.as_str(value.function.name)
                add_functions(self._pipeline.library, [function])
            elif value is not None:
                set_attr(attrs[name], bool(value) if name in _bool_attrs(signature) else value)
        self._weights[node] = _STAGE_BYTES
        if call.forgotten:
            self._recall(node, datasets.variant_of(stage), call.forgotten)
        return node

    def _recall(self, node: Node, variant: tf.Tensor, forgotten: dict[str, Any]) -> None:
        last = whole_graph.last_node(variant) if self._is_light(node) else None
        for name, safe_value in forgotten.items():
            set_attr(node.definition.attr[name], safe_value if last is None else ops.attr(last, name))

    def _is_light(self, node: Node) -> bool:
        """Counts a shared input once for each use, as `DatasetToGraphV2` writes it."""
        total, pending = 0.0, [node]
        while pending and total < _LIGHT_BYTES:
            node = pending.pop()
            is_live_constant = node.op == "Const" and node.value is not None
            total += tensors.byte_size(node.value) if is_live_constant else self._weights.get(node, math.inf)
            pending += node.inputs
        return total < _LIGHT_BYTES

    def _input(self, value: Any) -> Node:
        if isinstance(value, str):
            node = make(value)
            self._weights[node] = 0
            return node
        if isinstance(value, datasets.Dataset):
            return self._node(value)
        if id(value) not in self._constants:
            holds_datasets = _is_variant(value) and _holds_datasets(value)
            self._constants[id(value)] = self._datasets_in(value) if holds_datasets else Node("Const", value=value)
        return self._constants[id(value)]

    def _datasets_in(self, tensor: tf.Tensor) -> Node:
        if tensor.shape.rank:
            node = make("Pack", list(map(self._datasets_in, tf.unstack(tensor))), N=len(tensor), T=tf.variant)
        else:
            node = self._stages.get(id(tensor)) or self._graphs.add(tensor, "nested dataset")
        node.value = tensor
        return node


def _bool_attrs(signature: ops.Signature) -> list[str]:
    return [name for name, default in signature.defaults.items() if default.HasField("b")]


def _sources(description: Any) -> list[tf.data.Dataset]:
    if not isinstance(description, stages.Call):
        return [] if description is None else [description]
    items = (item for value in description.inputs for item in (value if isinstance(value, list) else [value]))
    return [item for item in items if isinstance(item, datasets.Dataset)]


def _is_variant(value: Any) -> bool:
    return getattr(value, "dtype", None) is tf.variant


def _holds_datasets(variant: tf.Tensor) -> bool:
    if not variant.shape.num_elements():
        return False
    try:
        running.cardinality(tf.gather(tf.reshape(variant, [-1]), 0))
    except tf.errors.InvalidArgumentError:
        return False
    return True
