"""Checks random pipelines by their numbers, and lists every difference at the end.

python -m tests.differential.run 0 1500     the pipelines from 0 to 1499
python -m tests.differential.run 217        that one; prints it, and the shortest part of it that still differs
"""

import argparse
import multiprocessing
import sys
import time

from tests.differential import checking, recipes

_SECONDS_FOR_ONE = 180


def _work(numbers, pipe):
    for number in numbers:
        pipe.send(checking.check(recipes.case(number)))


def _results(numbers):
    """Yields each number with its result. The work is done in another process, replaced if it dies or hangs."""
    spawn = multiprocessing.get_context("spawn")
    while numbers:
        inbox, pipe = spawn.Pipe(duplex=False)
        worker = spawn.Process(target=_work, args=(numbers, pipe), daemon=True)
        worker.start()
        pipe.close()
        is_working = True
        while numbers and is_working:
            try:
                result = inbox.recv() if inbox.poll(_SECONDS_FOR_ONE) else "it hangs"
            except EOFError:
                result = "the process crashed"
            is_working = isinstance(result, checking.Result)
            yield numbers[0], result if is_working else checking.Result("different", difference=result)
            numbers = numbers[1:]
        worker.join(10 if is_working else 0)
        worker.kill()


def _show_one(number):
    case = recipes.case(number)
    print(case, flush=True)
    result = checking.check(case)
    print(checking.report({number: result}), flush=True)
    if result.difference:
        case = checking.shrunk(case)
        print(f"Shrunk to {case}\n{checking.check(case).difference}")
    return bool(result.difference)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("start", type=int)
    parser.add_argument("stop", type=int, nargs="?")
    arguments = parser.parse_args()
    if arguments.stop is None:
        return _show_one(arguments.start)
    results, started = {}, time.monotonic()
    for number, result in _results(range(arguments.start, arguments.stop)):
        results[number] = result
        if result.difference or len(results) % 100 == 0:
            print(f"{number}, after {time.monotonic() - started:.0f} s: {result.difference or 'the same'}", flush=True)
    print(checking.report(results))
    return any(result.difference for result in results.values())


if __name__ == "__main__":
    sys.exit(main())
