"""Decides which rows are in each batch of `Rows.batches`."""

import dataclasses
import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from dataset_serialization import _options, _replay_arguments
from dataset_serialization._rows.table import Selection

_WORDS_IN_BLOCK = 2**16  # Part of the method, like the text that is hashed.


def shuffled_order(count: int, seed: int, epoch: int) -> np.ndarray:
    """Returns the numbers below `count` in the order of one epoch. Runs depend on it, so it never changes.

    Each row gets a random 64-bit word from SHAKE-256, whose lowest bits are replaced by the row's number. Sorting the
    words then sorts the numbers with them. That is several times faster than `argsort`, and needs no second array.
    """
    number_mask = np.uint64(2 ** max(count - 1, 0).bit_length() - 1)
    words = np.empty(count, np.uint64)
    for block, start in enumerate(range(0, count, _WORDS_IN_BLOCK)):
        stop = min(count, start + _WORDS_IN_BLOCK)
        digest = hashlib.shake_256(f"rows {seed} {epoch} {block}".encode("ascii")).digest(8 * (stop - start))
        words[start:stop] = (np.frombuffer(digest, "<u8") & ~number_mask) | np.arange(start, stop, dtype=np.uint64)
    words.sort()  # No two words are equal, so every algorithm gives the same result.
    words &= number_mask
    return words.view(np.int64)


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The checked arguments of `Rows.batches`, under their names there."""

    batch_size: int
    seed: int | None
    epochs: range
    start: int
    shard: tuple[int, int]
    even_shards: bool
    drop_remainder: bool

    @classmethod
    def checked(
        cls, batch_size: Any, seed: Any, epochs: Any, start: Any, shard: Any, even_shards: Any, drop_remainder: Any
    ) -> "Schedule":
        """Returns the schedule for a caller's arguments, or raises an error that names the wrong one."""
        batch_size = _replay_arguments.integer(batch_size, "batch_size")
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, but is {batch_size}.")
        _options.check_flag("even_shards", even_shards)
        _options.check_flag("drop_remainder", drop_remainder)
        return cls(
            batch_size=batch_size,
            seed=None if seed is None else _replay_arguments.integer(seed, "seed"),
            epochs=_replay_arguments.epochs(epochs),
            start=_replay_arguments.count(start, "start"),
            shard=(0, 1) if shard is None else _replay_arguments.shard(shard),
            even_shards=even_shards,
            drop_remainder=drop_remainder,
        )

    def steps(self, count: int) -> range:
        """Returns the positions of this worker's batches among those of all the epochs, for `count` rows."""
        index, workers = self.shard
        stop = self._batches_in_epoch(count) * (self.epochs.stop - self.epochs.start)
        if self.even_shards:
            stop -= max(0, stop - self.start) % workers
        return range(self.start + index, stop, workers)

    def selections(self, count: int) -> Iterator[Selection]:
        """Yields the rows of each of this worker's batches. Only an epoch that has one of them is shuffled."""
        batches_in_epoch = self._batches_in_epoch(count)
        shuffled_epoch, order = None, np.empty(0, np.int64)
        for step in self.steps(count):
            epochs_before, batch = divmod(step, batches_in_epoch)
            positions = slice(batch * self.batch_size, min(count, (batch + 1) * self.batch_size))
            if self.seed is None:
                yield positions
                continue
            epoch = self.epochs.start + epochs_before
            if epoch != shuffled_epoch:
                del order  # Frees the last epoch's order before the next is made.
                shuffled_epoch, order = epoch, shuffled_order(count, self.seed, epoch)
            yield order[positions].copy()  # A view would keep the whole order alive.

    def _batches_in_epoch(self, count: int) -> int:
        full_batches, left_over = divmod(count, self.batch_size)
        return full_batches + (1 if left_over and not self.drop_remainder else 0)
