"""Hands out the work of `build_store`, for both backends, with a bound on the work that waits."""

import collections
import concurrent.futures
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


def run_in_order(
    executor: concurrent.futures.Executor,
    calls: Iterable[Callable[[], T]],
    collect: Callable[[T], None],
    max_pending: Callable[[], int],
) -> None:
    """Runs the calls on the executor, and gives `collect` their results in order. A failure cancels the rest."""
    pending: collections.deque[concurrent.futures.Future[T]] = collections.deque()
    try:
        for call in calls:
            pending.append(executor.submit(_Task.run, _Task(call)))
            while pending and (len(pending) >= max_pending() or pending[0].done()):
                collect(pending.popleft().result())
        while pending:
            collect(pending.popleft().result())
    finally:
        for future in pending:
            future.cancel()


class _Task(Generic[T]):
    """A call that equals no other.

    Dask takes equal calls to have equal results, and would answer with an earlier build's result or error. As one
    object, the call also hides its arguments, which Dask would search for its own keys and show in its logs.
    """

    def __init__(self, call: Callable[[], T]) -> None:
        self._call, self._token = call, uuid.uuid4().hex

    def __dask_tokenize__(self) -> str:
        return self._token

    def run(self) -> T:
        return self._call()


def not_yet_built(
    client_ids: Iterable[str], is_new: Callable[[str], bool], advance: Callable[[int], None]
) -> Iterator[str]:
    """Yields the ids that a build has neither saved nor begun, and counts the others as done."""
    for client_id in client_ids:
        if is_new(client_id):
            yield client_id
        else:
            advance(1)
