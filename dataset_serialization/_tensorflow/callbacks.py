"""Finds, watches and pickles the Python functions of `from_generator`, `py_function` and `numpy_function`.

A graph names such a function by a token, which TensorFlow looks up in a registry of this process.
"""

import contextlib
import operator
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.impl import api as autograph_api
from tensorflow.python.ops import script_ops


class _Watch:
    """Stands in for one Python callback while any thread records it, and tells each of them what it raises."""

    def __init__(self, token: str, registered: Any) -> None:
        self.listeners: dict[int, list[BaseException]] = {}
        self._token, self._registered = token, registered
        self._callback = registered._func if isinstance(registered, script_ops.EagerFunc) else registered
        self._install(self)

    def __call__(self, *arguments: Any) -> Any:
        try:
            return self._callback(*arguments)
        except BaseException as error:
            if not isinstance(error, StopIteration):
                for errors in list(self.listeners.values()):
                    errors.append(error)
            raise

    def remove(self) -> None:
        self._install(self._callback)

    def _install(self, callback: Callable[..., Any]) -> None:
        if isinstance(self._registered, script_ops.EagerFunc):
            self._registered._func = callback
        else:
            script_ops._py_funcs._funcs[self._token] = callback


_watches: dict[str, _Watch] = {}
_watches_lock = threading.RLock()


@contextlib.contextmanager
def collected_errors(tokens: Iterable[str]) -> Iterator[list[BaseException]]:
    """Collects what the Python callbacks behind `tokens` raise. TensorFlow passes on only the text."""
    errors: list[BaseException] = []
    distinct = set(tokens)
    try:
        with _watches_lock:
            for token in distinct:
                if (registered := script_ops._py_funcs._funcs.get(token)) is not None:
                    if token not in _watches:
                        _watches[token] = _Watch(token, registered)
                    _watches[token].listeners[id(errors)] = errors
        yield errors
    finally:
        with _watches_lock:
            for token in distinct.intersection(_watches):
                _watches[token].listeners.pop(id(errors), None)
                if not _watches[token].listeners:
                    _watches.pop(token).remove()


def behind(token: str) -> Any:
    """Returns the callback that a token names, or None if it has been freed."""
    return script_ops._py_funcs._funcs.get(token)


def register(callback: Any) -> str:
    """Registers what `behind` gave, and returns its new token. TensorFlow does not keep the callback alive."""
    return script_ops._py_funcs.insert(callback)


def reduction(value: Any) -> Any:
    """Returns how to pickle the parts of a callback that belong to this process, or `NotImplemented`."""
    if isinstance(value, _Watch):
        return operator.getitem, ([value._callback], 0)
    if isinstance(value, tf.data.Dataset._GeneratorState):  # It holds a lock, and the passes that are under way.
        return type(value), (value._generator,)
    if value is autograph_api._TRANSPILER.get_extra_locals()["ag__"]:
        # AutoGraph has rewritten any function that is defined inside a mapped one, to call this module. No import
        # gives the module, and pickle would take it for another, whose name it bears.
        return operator.getitem, (_Call(operator.methodcaller("get_extra_locals"), _Call(autograph_api.PyToTF)), "ag__")
    return NotImplemented


class _Call:
    """An object that is unpickled as the result of a call, so that the pickle names nothing of this package."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduction = function, arguments

    def __reduce__(self) -> Any:
        return self._reduction
