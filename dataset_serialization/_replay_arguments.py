"""Checks the arguments that choose a worker's part of a run: `seed`, `epochs`, `start`, `shard` and `skip`.

`load_dataset` and `Rows.batches` share them, so that both take the same values and give the same errors.
"""

import contextlib
import operator
from typing import Any

import numpy as np

_MOST_SHARDS = 2**31 - 1


def integer(value: Any, name: str) -> int:
    """Returns an integer as an `int`. It may be NumPy's, or a tensor or a variable such as a checkpoint's step."""
    number = value.numpy() if hasattr(value, "numpy") else value
    if not isinstance(number, (bool, np.bool_)):
        with contextlib.suppress(TypeError):
            return operator.index(number)
    raise TypeError(f"{name} must be an integer, not {value!r:.100}.")


def count(value: Any, name: str) -> int:
    """Returns an integer that is not negative."""
    number = integer(value, name)
    if number < 0:
        raise ValueError(f"{name} cannot be negative, but is {number}.")
    return number


def shard(value: Any) -> tuple[int, int]:
    """Returns a worker's index, and the number of workers."""
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise TypeError(f"shard must be a pair (index, count), not {value!r:.100}.")
    index, workers = integer(value[0], "shard's index"), integer(value[1], "shard's count")
    if not 0 <= index < workers <= _MOST_SHARDS:
        raise ValueError(
            f"shard is (index, count), with 0 <= index < count <= {_MOST_SHARDS:,}, but is {(index, workers)}. "
            "Dataset.shard takes the two in the other order."
        )
    return index, workers


def epochs(value: Any) -> range:
    """Returns the numbers of the epochs: one or more in a row, from 0 or later. An integer `n` means `range(n)`."""
    try:
        numbers = value if isinstance(value, range) else range(integer(value, "epochs"))
    except TypeError:
        raise TypeError(f"epochs must be an integer or a range, not {value!r:.100}.") from None
    if numbers.step != 1:
        raise ValueError(f"epochs must be a range with no step, but is {value}.")
    if numbers.start < 0:
        raise ValueError(f"epochs are numbered from 0, but epochs is {value}.")
    if not numbers:
        raise ValueError(f"epochs must hold at least one epoch, but is {value}.")
    return numbers
