"""The reader's options that choose which elements a load gives, checked once where they come in."""

from typing import Any, NamedTuple

from dataset_serialization import _options, _replay_arguments

BY_POSITION, BY_SOURCE = "position", "source"
_MOST_EPOCHS = 2**48


class LoadOptions(NamedTuple):
    """The arguments of `deserialize_dataset` with these names, in the order in which they apply."""

    seed: int | None = None
    epochs: range | None = None
    start: int = 0
    even_shards: bool = False
    shard: tuple[int, int] | None = None
    shard_by: str = BY_POSITION
    skip: int = 0

    def __str__(self) -> str:
        given = (name for name, default in self._field_defaults.items() if getattr(self, name) != default)
        return ", ".join(f"{name}={getattr(self, name)}" for name in given)

    @classmethod
    def checked(
        cls, seed: Any, epochs: Any, start: Any, even_shards: Any, shard: Any, shard_by: Any, skip: Any
    ) -> "LoadOptions":
        """Returns the options as plain values, or raises an error that names the argument."""
        _options.check_flag("even_shards", even_shards)
        if not isinstance(shard_by, str) or shard_by not in (BY_POSITION, BY_SOURCE):
            raise ValueError(f'shard_by must be "{BY_POSITION}" or "{BY_SOURCE}", not {shard_by!r:.100}.')
        options = cls(
            None if seed is None else _replay_arguments.integer(seed, "seed"),
            None if epochs is None else _replay_arguments.epochs(epochs),
            _replay_arguments.count(start, "start"),
            bool(even_shards),
            None if shard is None else _replay_arguments.shard(shard),
            shard_by,
            _replay_arguments.count(skip, "skip"),
        )
        if options.epochs is not None and options.epochs.stop > _MOST_EPOCHS:
            raise ValueError(f"epochs must end at {_MOST_EPOCHS:,} or before, but is {options.epochs}.")
        if shard_by == BY_SOURCE and (options.start or even_shards):
            raise ValueError(
                f'{"start" if options.start else "even_shards"} does not go with shard_by="{BY_SOURCE}", since such '
                f'workers have no position in common. Resume each with skip, or pass shard_by="{BY_POSITION}".'
            )
        return options if options.shard else options._replace(even_shards=False, shard_by=BY_POSITION)


AS_SENT = LoadOptions()
