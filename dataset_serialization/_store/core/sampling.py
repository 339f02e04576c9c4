"""Draws the random numbers behind cohorts, splits and partitions. Experiments depend on them, so they never change.

All come from hashes, since NumPy does not promise the same draws in its next version.
"""

import hashlib
import itertools
import math
from collections.abc import Sequence

import numpy as np


def draw(population: int, size: int, round_number: int, seed: int) -> list[int]:
    """Returns the first `size` positions of a Fisher-Yates shuffle whose random numbers are SHA-256 digests."""
    if not 0 <= size <= population:
        raise ValueError(f"Cannot sample {size} of {population} clients without replacement.")
    swapped: dict[int, int] = {}
    positions = []
    for step in range(size):
        digest = hashlib.sha256(f"{seed} {round_number} {step}".encode("ascii")).digest()
        pick = step + int.from_bytes(digest, "big") % (population - step)
        positions.append(swapped.get(pick, pick))
        swapped[pick] = swapped.get(step, step)
    return positions


def id_numbers(client_ids: Sequence[str]) -> np.ndarray:
    """Returns a number for each client that depends only on its id. It serves every round."""
    return np.fromiter((stable_number(f"id {client_id}") for client_id in client_ids), np.uint64, len(client_ids))


def draw_poisson(numbers: np.ndarray, rate: float, round_number: int, seed: int) -> list[int]:
    """Returns the positions of the clients that join a round, given their `id_numbers`. Each has the chance `rate`."""
    return np.flatnonzero(_lots(numbers, f"poisson {seed} {round_number}") < rate).tolist()


def draw_weighted(numbers: np.ndarray, weights: np.ndarray, size: int, round_number: int, seed: int) -> list[int]:
    """Returns `size` positions, each drawn from those that remain with a chance in proportion to its weight.

    Each client waits for an exponential time whose rate is its weight, and the first to arrive are the cohort
    (Efraimidis and Spirakis, 2006). The times are compared as logarithms, which no weight can overflow.
    """
    eligible = np.flatnonzero(weights)
    if not 0 <= size <= len(eligible):
        raise ValueError(f"Cannot sample {size} of the {len(eligible)} clients whose weight is above zero.")
    lots = _lots(numbers[eligible], f"weighted {seed} {round_number}")
    times = np.log(-np.log(lots)) - np.log(weights[eligible])
    return eligible[np.argsort(times, kind="stable")[:size]].tolist()


def _lots(numbers: np.ndarray, name: str) -> np.ndarray:
    """Returns each client's number between 0 and 1 for one round. The mixing is that of SplitMix64."""
    # A digest for each client and round would take half a second at 300,000 clients.
    words = numbers ^ np.uint64(stable_number(name))
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return _as_fractions(words ^ (words >> np.uint64(31)))


def _as_fractions(words: np.ndarray) -> np.ndarray:
    """Returns numbers of 64 bits as floats between 0 and 1, and never either."""
    return ((words >> np.uint64(12)).astype(np.float64) + 0.5) / 2.0**52


def client_seed(seed: int, round_number: int, client_id: str) -> int:
    """Returns the seed that `cohort` loads a client with."""
    return stable_number(f"cohort {seed} {round_number} {client_id}")


def stable_number(text: str) -> int:
    """Returns a number below 2**63 that depends only on the text."""
    return int.from_bytes(hashlib.sha256(text.encode("utf-8", "surrogatepass")).digest()[:8], "big") >> 1


def random_words(text: str, count: int) -> np.ndarray:
    """Returns `count` numbers of 64 bits that depend only on the text."""
    return np.frombuffer(hashlib.shake_256(text.encode("utf-8", "surrogatepass")).digest(8 * count), "<u8")


def permutation(text: str, count: int) -> np.ndarray:
    """Returns the numbers below `count` in an order that depends only on the text."""
    return np.argsort(random_words(text, count), kind="stable")


def held_out(fraction: float, count: int) -> int:
    """Returns how many of `count` items are on the test side of a split."""
    return math.floor(fraction * count + 0.5)


def held_out_clients(fraction: float, seed: int, client_ids: Sequence[str]) -> set[str]:
    """Returns the clients on the test side of a split by clients."""
    # Each client is ranked by its own id, so that one more client moves at most one other.
    ranked = sorted(client_ids, key=lambda client_id: (stable_number(f"clients {seed} {client_id}"), client_id))
    return set(ranked[: held_out(fraction, len(ranked))])


def uniform(name: str, count: int) -> np.ndarray:
    """Returns numbers between 0 and 1, and never either."""
    return _as_fractions(random_words(name, count))


def dirichlet(name: str, alpha: float, draws: int, size: int) -> np.ndarray:
    """Returns `draws` rows of `size` shares that add up to 1, from a symmetric Dirichlet distribution."""
    # Gamma(a) is Gamma(a + 1) * U ** (1 / a). In logarithms, since with a small `alpha` it rounds to zero.
    count = draws * size
    scaled = alpha * _log_gamma(name, alpha + 1, count) + np.log(uniform(f"{name} power", count))
    scaled = scaled.reshape(draws, size)
    with np.errstate(over="ignore", under="ignore"):
        weights = np.exp((scaled - scaled.max(axis=1, keepdims=True)) / alpha)
        return weights / weights.sum(axis=1, keepdims=True)


def _log_gamma(name: str, shape: float, count: int) -> np.ndarray:
    """Returns the logarithms of gamma variates, all without one constant term, for a shape of 1 or more.

    The method is that of Marsaglia and Tsang (2000).
    """
    d = shape - 1 / 3
    logs, pending = np.empty(count), np.arange(count)
    for attempt in itertools.count():
        radius, angle, threshold = uniform(f"{name} {attempt}", 3 * len(pending)).reshape(3, -1)
        normal = np.sqrt(-2 * np.log(radius)) * np.cos(2 * np.pi * angle)
        root = 1 + normal / (3 * np.sqrt(d))
        log_cube = 3 * np.log(np.where(root > 0, root, 1))
        accepted = (root > 0) & (np.log(threshold) < normal**2 / 2 + d * (log_cube - np.expm1(log_cube)))
        logs[pending[accepted]] = log_cube[accepted]
        pending = pending[~accepted]
        if not len(pending):
            break
    return logs
