"""Clocks, memory and the report, shared by the benchmarks."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping

import psutil


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def medians(works: Mapping[str, Callable[[], object]], rounds: int, calls: int = 1) -> dict[str, float]:
    """Returns the median seconds of each. They take turns, so a busy moment slows all. One round warms up."""
    times: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(rounds + 1):
        for name, work in works.items():
            times[name] += [seconds(work) for _ in range(calls)]
    return {name: statistics.median(found[calls:]) for name, found in times.items()}


def resident_megabytes() -> float:
    gc.collect()
    return psutil.Process().memory_info().rss / 1e6


def report(what: str, figure: str, target: str = "") -> None:
    print(f"{what:<50}{figure:<40}{target}".rstrip(), flush=True)
