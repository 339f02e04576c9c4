"""Uses what TensorFlow keeps private about its eager runtime: looking up ops, and tracing and running functions."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.client import pywrap_tf_session
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import op_def_registry
from tensorflow.python.ops import resource_variable_ops

from dataset_serialization._tensorflow import protos

# As a `shared_name`, this gives a resource that no name reaches and that is freed with its last handle.
ANONYMOUS_NAME = context.anonymous_name().encode()


_Item = TypeVar("_Item")
_CPU = "/device:CPU:0"
_IN_THIS_THREAD = ("executor_type", "SINGLE_THREADED_EXECUTOR", "config_proto", b"")


def on_host() -> contextlib.AbstractContextManager[Any]:
    """Runs ops eagerly on the CPU, whatever graph or device the caller is in."""
    return context.device(_CPU) if context.executing_eagerly() else _out_of_graph()


@contextlib.contextmanager
def _out_of_graph() -> Iterator[None]:
    with tf.init_scope(), context.eager_mode(), context.device(_CPU):
        yield


def each_on_host(items: Iterator[_Item]) -> Iterator[_Item]:
    """Runs each step of an iterator `on_host`, and leaves its consumer where it is."""
    while True:
        with on_host():
            item = next(items, None)
        if item is None:
            return
        yield item


def call(function: Any, *arguments: tf.Tensor) -> tf.Tensor:
    """Calls a concrete function that has one result, without its argument matching or a thread pool."""
    return execute.execute(function.name, 1, list(arguments), _IN_THIS_THREAD, context.context())[0]


def is_eager(tensor: tf.Tensor) -> bool:
    return isinstance(tensor, tf.__internal__.EagerTensor)


def tf2_enabled() -> bool:
    return tf.__internal__.tf2.enabled()


def op_def(op: str) -> protos.OpDef | None:
    """Returns the definition of an op, or None if this TensorFlow has no such op."""
    return op_def_registry.get(op)


def registered_ops() -> list[str]:
    """Returns the name of every op that this process knows."""
    listing = pywrap_tf_session.TF_GetAllOpList()
    try:
        return [op.name for op in protos.OpList.FromString(pywrap_tf_session.TF_GetBuffer(listing)).op]
    finally:
        pywrap_tf_session.TF_DeleteBuffer(listing)


def function_def(name: str) -> protos.FunctionDef | None:
    """Returns a copy of a function that was traced in this process."""
    return context.get_function_def(name) if context.context().has_function(name) else None


def _without_optimizer() -> bytes:
    """Returns a serialized session configuration that turns the graph optimizer off."""
    config = tf.compat.v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    return config.SerializeToString()


_SETTINGS = ("executor_type", "", "config_proto", _without_optimizer())


class Registered:
    """A function with one result, which TensorFlow knows for as long as this object lives.

    Args:
        functions: those that it calls, and then the function itself. No other function may have their names.
    """

    def __init__(self, functions: Sequence[protos.FunctionDef]) -> None:
        names: list[str] = []
        self._context = context.context()
        self._context.ensure_initialized()
        weakref.finalize(self, _remove, self._context, names).atexit = False
        for function in functions:
            self._context.add_function_def(function)
            names.append(function.signature.name)
        self._name = names[-1]

    def __call__(self, arguments: list[tf.Tensor]) -> tf.Tensor:
        return execute.execute(self._name, 1, arguments, _SETTINGS, self._context)[0]


def _remove(owner: context.Context, names: list[str]) -> None:
    for name in reversed(names):
        owner.remove_function(name)


def skip_optimizer(function: protos.FunctionDef) -> None:
    """Marks a function so that tf.data runs it as it is. It optimizes any other anew for each iterator."""
    function.attr["experimental_ints_on_device"].b = True


class _UnnoticedSeed(int):
    """A seed that counts as false. A stage warns of a true global seed inside a function, but not in eager code."""

    def __bool__(self) -> bool:
        return False


@contextlib.contextmanager
def as_if_eager(refusal: Callable[[], Exception]) -> Iterator[list[tf.Variable]]:
    """Lets code build a dataset inside a `tf.function` without AutoGraph as it would eagerly.

    The functions that it gives to stages are still converted. Iterating over a dataset raises the `refusal`, since a
    Python loop over a symbolic iterator never ends. A new variable is an eager one, which the yielded list keeps.
    """
    graph = tf.compat.v1.get_default_graph()
    create = graph._create_op_internal

    def create_unless_iterator(op_type: str, *arguments: Any, **keywords: Any) -> Any:
        if op_type == "MakeIterator":
            raise refusal()
        return create(op_type, *arguments, **keywords)

    variables: list[tf.Variable] = []

    def create_eagerly(next_creator: Any, initial_value: Any = None, **keywords: Any) -> tf.Variable:
        if tf.is_symbolic_tensor(initial_value) and (initial_value := tf.get_static_value(initial_value)) is None:
            raise TypeError("A variable's first value is computed inside the function. Create the variable outside it.")
        with tf.init_scope():
            variables.append(resource_variable_ops.default_variable_creator_v2(initial_value=initial_value, **keywords))
        return variables[-1]

    graph.seed = None if graph.seed is None else _UnnoticedSeed(graph.seed)
    graph._create_op_internal = create_unless_iterator
    try:
        with ag_ctx.ControlStatusCtx(ag_ctx.Status.UNSPECIFIED), tf.variable_creator_scope(create_eagerly):
            yield variables
    finally:
        del graph._create_op_internal
