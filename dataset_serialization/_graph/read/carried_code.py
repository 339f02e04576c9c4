"""Connects the stages of a pickle to the Python functions that came with it."""

import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from dataset_serialization._graph.ir import ops
from dataset_serialization._graph.ir.pipeline import Pipeline
from dataset_serialization._tensorflow import callbacks, tensors


def connect(pipeline: Pipeline, functions: Sequence[Any]) -> None:
    """The functions live for as long as the dataset, or any dataset or iterator that is made from it."""
    tokens = list(map(callbacks.register, functions))
    for definition in pipeline.library.inside(pipeline.nodes()):
        if definition.op in ops.PYTHON:
            token = definition.attr["token"]
            token.s = tokens[int(token.s.decode().removeprefix(ops.CARRIED_TOKEN))].encode()
    pipeline.callbacks = frozenset(tokens)
    owner = tensors.aligned_buffer(1)
    weakref.finalize(owner.base, list.clear, list(functions)).atexit = False
    pipeline.keep_alive.append(tensors.adopt(owner, tf.uint8, [1]))
