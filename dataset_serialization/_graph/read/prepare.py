"""Fits a pipeline to this process: to its TensorFlow, its libraries, and the Python functions of a pickle."""

import importlib
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from dataset_serialization._errors import LibraryNotImportedError, SerializationError
from dataset_serialization._graph.ir import ops
from dataset_serialization._graph.ir.pipeline import Library, Pipeline
from dataset_serialization._tensorflow import callbacks, protos, tensors

_Result = TypeVar("_Result")
# Attributes that older versions lack, and that change nothing but speed.
_HINTS = frozenset(
    {"debug_name", "force_synchronous", "grad_a", "grad_b", "grad_x", "grad_y", "use_unbounded_threadpool"}
)


def adapt(definitions: list[protos.NodeDef], library: Library, writer: str) -> None:
    """Drops the hints that this TensorFlow does not know, and refuses anything else that it lacks."""
    for definition in definitions:
        known = ops.signature(definition.op)
        if known is None:
            if definition.op in ops.TEXT:
                raise _lacking_text(definition.op)
            if definition.op not in library:
                raise _lacking(f"the op {definition.op}", writer)
            continue
        for name in set(definition.attr) - known.attrs:
            if name in _HINTS:
                del definition.attr[name]
            elif not name.startswith("_"):
                raise _lacking(f"the attribute {name!r} of the op {definition.op}", writer)


def _lacking(what: str, writer: str) -> SerializationError:
    return SerializationError(
        f"The pipeline uses {what}, which this TensorFlow {tf.__version__} lacks; the writer had {writer}. Upgrade "
        'TensorFlow, import the library that defines the op, or ask the sender to pass record="all".'
    )


def _lacking_text(op: str) -> SerializationError:
    if ops.TEXT_LIBRARY in sys.modules:
        return SerializationError(f"The pipeline uses the op {op}, which this tensorflow_text lacks. Upgrade it.")
    return LibraryNotImportedError(
        f"The pipeline uses the op {op} of tensorflow_text, which this process has not imported. Run "
        "`import tensorflow_text` before loading the dataset; `pip install tensorflow-text` installs it."
    )


def importing_libraries(load: Callable[[], _Result]) -> _Result:
    """Calls `load`, for a pickle or the command, where no code of the user's can import tensorflow_text first."""
    try:
        return load()
    except LibraryNotImportedError as error:
        try:
            importlib.import_module(ops.TEXT_LIBRARY)
        except ImportError as cause:
            raise error from cause
    return load()


def connect(pipeline: Pipeline, functions: Sequence[Any]) -> None:
    """Points the stages at the Python functions that came with a pickle.

    The functions live for as long as the dataset, or any dataset or iterator that is made from it.
    """
    tokens = list(map(callbacks.register, functions))
    for definition in pipeline.library.inside(pipeline.nodes()):
        if definition.op in ops.PYTHON:
            token = definition.attr["token"]
            token.s = tokens[int(token.s.decode().removeprefix(ops.CARRIED_TOKEN))].encode()
    pipeline.callbacks = frozenset(tokens)
    owner = tensors.aligned_buffer(1)
    weakref.finalize(owner.base, list.clear, list(functions)).atexit = False
    pipeline.keep_alive.append(tensors.adopt(owner, tf.uint8, [1]))
