"""The reader's `seed`, `shard` and `skip`, checked once where they come in."""

import contextlib
import operator
from typing import Any, NamedTuple

import numpy as np

_MOST_SHARDS = 2**31 - 1


class LoadOptions(NamedTuple):
    seed: int | None = None
    shard: tuple[int, int] | None = None
    skip: int = 0

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self._asdict().items())

    @classmethod
    def checked(cls, seed: Any, shard: Any, skip: Any) -> "LoadOptions":
        if shard is not None:
            if not isinstance(shard, (tuple, list)) or len(shard) != 2:
                raise TypeError(f"shard must be a pair (index, count), not {shard!r}.")
            index, count = shard = _integer(shard[0], "shard's index"), _integer(shard[1], "shard's count")
            if not 0 <= index < count <= _MOST_SHARDS:
                raise ValueError(
                    f"shard is (index, count), with 0 <= index < count <= {_MOST_SHARDS:,}, but is {shard}. "
                    "Dataset.shard takes the two in the other order."
                )
        if (skip := _integer(skip, "skip")) < 0:
            raise ValueError(f"skip cannot be negative, but is {skip}.")
        return cls(None if seed is None else _integer(seed, "seed"), shard, skip)


AS_SENT = LoadOptions()


def _integer(value: Any, name: str) -> int:
    """Takes NumPy's integers too, and a tensor or a variable, such as a step from a checkpoint."""
    number = value.numpy() if hasattr(value, "numpy") else value
    if not isinstance(number, (bool, np.bool_)):
        with contextlib.suppress(TypeError):
            return operator.index(number)
    raise TypeError(f"{name} must be an integer, not {value!r}.")
