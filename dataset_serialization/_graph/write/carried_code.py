"""Pickles the Python functions that stages call, so that those stages stay lazy in a pickle.

before: PyFunc(token="pyfunc_17"), where the token means something only in this process
after:  PyFunc(token="carried_0"), and `pipeline.code` is the pickled list of the functions
"""

import contextvars
import io
import pickle
import sys
import types
from typing import Any

import cloudpickle
import tensorflow as tf

from dataset_serialization._graph.ir import ops
from dataset_serialization._graph.ir.pipeline import Library, Node, Pipeline, copy_function, topological_order
from dataset_serialization._graph.write.capture.resources import Resources
from dataset_serialization._tensorflow import callbacks, datasets, tensors

# The variants of the datasets whose functions are being pickled. A function can refer to its own dataset.
_under_way: contextvars.ContextVar[tuple[int, ...]] = contextvars.ContextVar("under_way", default=())


class Code:
    """The pickled functions of a pipeline. They are pickled before any recording, which could change their state.

    Attributes:
        failures: for each stage with a function that cannot be pickled, the reason.
    """

    def __init__(self, pipeline: Pipeline, resources: Resources) -> None:
        self._pipeline = pipeline
        self._handles = {tensors.message_in(node.tensor()) for node in resources}
        self.failures: dict[Node, str] = {}
        self._tokens = _tokens_in(pipeline.nodes(), pipeline.library)
        try:
            self._pickled = self._pickle(self._tokens)
        except Exception:
            for stage in pipeline.nodes():
                try:
                    self._pickle(_tokens_in([stage], pipeline.library))
                except Exception as error:  # A class's own `__reduce__` can raise anything.
                    self.failures[stage] = f"{type(error).__name__}: {error}"
            lazy = [
                node
                for node in topological_order([pipeline.root], self.failures.__contains__)
                if node not in self.failures
            ]
            self._tokens = _tokens_in(lazy, pipeline.library)
            self._pickled = self._pickle(self._tokens)

    def _pickle(self, tokens: list[str]) -> bytes:
        """Returns one pickle of the functions behind all the tokens, so that what they share stays shared."""
        functions = list(map(callbacks.behind, tokens))
        if any(function is None for function in functions):
            raise pickle.PicklingError("TensorFlow no longer holds the function")
        file = io.BytesIO()
        reset = _under_way.set((*_under_way.get(), id(self._pipeline.root.built)))
        try:
            _Pickler(file, self._handles).dump(functions)
        finally:
            _under_way.reset(reset)
        return file.getvalue()

    def attach(self) -> None:
        """Gives each stage that is still lazy the position of its function in the pickle, in place of the token."""
        pipeline, positions = self._pipeline, {token: position for position, token in enumerate(self._tokens)}
        for name in pipeline.library.reachable(pipeline.nodes()):
            if any(definition.op in ops.PYTHON for definition in pipeline.library[name].node_def):
                function = pipeline.library[name] = copy_function(pipeline.library[name])
                for definition in function.node_def:
                    if definition.op in ops.PYTHON:
                        token = definition.attr["token"]
                        token.s = f"{ops.CARRIED_TOKEN}{positions[token.s.decode()]}".encode()
                pipeline.code = self._pickled


def _tokens_in(stages: list[Node], library: Library) -> list[str]:
    """Returns the token of each Python function that the stages call, once each and in order."""
    calls = (definition for definition in library.inside(stages) if definition.op in ops.PYTHON)
    return list(dict.fromkeys(ops.attr(definition, "token").s.decode() for definition in calls))


class _Pickler(cloudpickle.Pickler):
    """A pickler that refuses what would arrive broken. `handles` are the resources of the TensorFlow stages."""

    def __init__(self, file: io.BytesIO, handles: set[bytes]) -> None:
        super().__init__(file)
        self._handles = handles

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, tf.Variable) and tensors.message_in(value.handle) in self._handles:
            raise pickle.PicklingError("it uses a variable of a TensorFlow stage, which would become two")
        if isinstance(value, datasets.Dataset) and id(datasets.variant_of(value)) in _under_way.get():
            raise pickle.PicklingError("it refers to the dataset that it is part of")
        reduction = callbacks.reduction(value)
        if reduction is not NotImplemented:
            return reduction
        if type(value) is types.ModuleType and sys.modules.get(value.__name__, value) is not value:
            raise pickle.PicklingError(f"it uses a module that is named {value.__name__}, but is not that module")
        return super().reducer_override(value)
