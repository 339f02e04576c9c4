"""Real processes that start fast: each is forked from one that has imported TensorFlow but never run it."""

import concurrent.futures
import functools
import multiprocessing
import os
import pickle
import signal
import tempfile
import traceback


@functools.cache
def _parent():
    return concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _fork(function, arguments, outcome_path):
    if pid := os.fork():
        return pid
    try:
        signal.alarm(120)  # Never outlive a test that failed.
        with open(outcome_path, "wb") as file:  # Opened first, since the function may give up root.
            try:
                outcome = True, function(*arguments)
            except BaseException:
                outcome = False, traceback.format_exc()
            pickle.dump(outcome, file)
    finally:
        os._exit(0)


class Child:
    """Calls a function in another process."""

    def __init__(self, function, *arguments, **keywords):
        function = functools.partial(function, **keywords)
        self._outcome = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self._pid = _parent().submit(_fork, function, arguments, self._outcome.name).result()

    def result(self):
        with self._outcome:
            status = self._wait()
            if status:
                raise AssertionError(f"The child ended with status {status}.")
            succeeded, value = pickle.load(self._outcome)
        if not succeeded:
            raise AssertionError(f"The child failed:\n{value}")
        return value

    def kill(self):
        """Sends SIGKILL, and fails if the child had ended already."""
        os.kill(self._pid, signal.SIGKILL)
        with self._outcome:
            if self._wait() != -signal.SIGKILL:
                raise AssertionError(f"The child ended by itself: {pickle.load(self._outcome)[1]}")

    def _wait(self):
        return os.waitstatus_to_exitcode(_parent().submit(os.waitpid, self._pid, 0).result()[1])
