"""Defines `ClientView`, which reads a store's clients as datasets: chosen, split and preprocessed."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, overload

import tensorflow as tf

from dataset_serialization import _options
from dataset_serialization._store import opening
from dataset_serialization._store.core import arguments, sampling, splits
from dataset_serialization._store.core.pin_conditions import NotReplayableError
from dataset_serialization._store.core.selection import ClientMapping, Selection
from dataset_serialization._store.core.source import Entry
from dataset_serialization._store.core.splits import Split
from dataset_serialization._store.datasets import labels, pinning, preprocessing, streaming
from dataset_serialization._store.datasets.loading import Loader
from dataset_serialization._store.datasets.preprocessing import Step
from dataset_serialization._structure import codec, coercion


class ClientView(ClientMapping[tf.data.Dataset, "ClientView"]):
    """A read-only mapping from ids to datasets, which `preprocess`, `subset` and `split` of a `ClientStore` return.

    It copies no data, and reads the store as it is at each call, until the store is closed. A pickled view opens the
    store again. A dataset outlives the view and the store.

    Example:
        >>> store = ds.ClientStore("clients.store", "w")
        >>> store.update(ann=tf.data.Dataset.range(4), bo=tf.data.Dataset.range(2))
        >>> view = store.subset(["bo"]).preprocess(lambda client: client.map(lambda x: x + 10))
        >>> [int(x) for x in view["bo"]]
        [10, 11]
        >>> store.close()
    """

    __module__ = "dataset_serialization"

    def __init__(self, clients: Selection, loader: Loader, own_clients: set[Any]) -> None:
        self._clients, self._loader = clients, loader
        self._own_clients = own_clients  # The keys of the clients that read files and were written by this store.
        self._pooler = streaming.Pooler()

    @property
    def element_spec(self) -> Any:
        """The spec of every client's elements, or None while the store holds no data and was given no spec."""
        if last := self._loader.last_preprocessing:
            return last.element_spec
        own, document = self._loader.own_spec, self._clients.source.spec_document()
        stored = None if document is None else codec.decode(document, stand_ins=own is not None)
        return stored if own is None else coercion.as_element_spec(own, stored)

    def __getitem__(self, client_id: str) -> tf.data.Dataset:
        client_id = arguments.client_id(client_id)
        return self._loader.load(client_id, self._clients.read(client_id))

    def cardinality(self, client_id: str) -> int:
        """Returns what the client's `Dataset.cardinality` would: -1 is infinite, -2 unknown.

        Only after `preprocess`, or a split of a client of unknown size, does it load the client.

        Example:
            >>> store = ds.ClientStore("clients.store", "w")
            >>> store.update(ann=tf.data.Dataset.range(4), bo=tf.data.Dataset.range(2))
            >>> store.cardinality("ann")
            4
            >>> store.close()
        """
        client_id = arguments.client_id(client_id)
        return self._counts(self._clients.require([client_id]))[client_id]

    @overload
    def counts(self, by: None = None) -> dict[str, int]: ...

    @overload
    def counts(self, by: str | int) -> dict[str, dict[Any, int]]: ...

    def counts(self, by: str | int | None = None) -> dict[str, Any]:
        """Returns each client's `cardinality`, in the order of the ids, or with `by` its `{label: count}`.

        Args:
            by: a field that holds one number or string, or a batch of them: its name, its position in a tuple, or a
                path such as "outer.inner". The clients are then read. `partitioners.from_counts` takes the result.

        Example:
            >>> store = ds.ClientStore("clients.store", "w")
            >>> store.add_partitioned({"user": ["ann", "ann", "bo"], "stars": [5, 3, 4]}, "user")
            >>> store.counts()
            {'ann': 2, 'bo': 1}
            >>> store.counts(by="stars")
            {'ann': {3: 1, 5: 1}, 'bo': {4: 1}}
            >>> store.close()
        """
        source = self._clients.source
        if by is None:
            return source.consistently(lambda: self._counts(self._clients.entries()))
        if (spec := self.element_spec) is None:
            return {}
        return source.consistently(lambda: dict(labels.count(self._clients, self._loader, spec, by)))

    def preprocess(self, fn: Callable[[tf.data.Dataset], tf.data.Dataset]) -> "ClientView":
        """Returns a view of `fn(client)` for each client.

        `fn` is traced once, now, as a `tf.function` is. The variables and tables that it captures are copied. It is
        the caller's own code, so it needs no grant from `allow` or `read_from` until it is replayed from a pin.

        Raises:
            TypeError: `fn` needs a client's data in Python, as `len` does, or returns no dataset.

        Example:
            >>> store = ds.ClientStore("clients.store", "w")
            >>> store.update(ann=tf.data.Dataset.range(4), bo=tf.data.Dataset.range(2))
            >>> batched = store.preprocess(lambda client: client.batch(3))
            >>> [batch.numpy().tolist() for batch in batched["ann"]]
            [[0, 1, 2], [3]]
            >>> store.close()
        """
        last = self._loader.last_preprocessing
        if last is not None:
            return self._then(preprocessing.trace(fn, last.element_spec, last.spec_document))
        document, spec = self._clients.source.spec_document(), self.element_spec
        if spec is None:
            raise ValueError("The store has no clients yet, so fn cannot be traced. Add one, or pass element_spec=.")
        return self._then(preprocessing.trace(fn, spec, document or codec.encode(spec)))

    def cohort(self, round_number: int, client_ids: Iterable[str], *, seed: int = 0) -> dict[str, tf.data.Dataset]:
        """Loads each client under a seed that depends only on `seed`, the round and its id.

        So each round shuffles and augments anew, and any round can be had again.

        Raises:
            KeyError: an id is not a client's.
            ValueError: an id is repeated.

        Example:
            >>> store = ds.ClientStore("clients.store", "w")
            >>> store.update(ann=tf.data.Dataset.range(4), bo=tf.data.Dataset.range(2))
            >>> shuffled = store.preprocess(lambda client: client.shuffle(10))
            >>> first, again = (shuffled.cohort(7, ["ann"], seed=1)["ann"] for _ in range(2))
            >>> [int(x) for x in first] == [int(x) for x in again]
            True
            >>> store.close()
        """
        seeds = _seeds(round_number, client_ids, seed)
        pairs = zip(seeds, self._clients.read_many(list(seeds)), strict=True)
        return {client_id: self._loader.load(client_id, client, seeds[client_id]) for client_id, client in pairs}

    def stream(self, round_number: int, client_ids: Iterable[str], *, seed: int = 0) -> tf.data.Dataset:
        """Returns the first pass over each client of `cohort`, as one dataset of (int64 position, element).

        The position is the client's in `client_ids`. Every pass is the same. Clients are read as the pass reaches
        them, and one that has changed since this call is read as it was, or is an error.

        Example:
            >>> store = ds.ClientStore("clients.store", "w")
            >>> store.update(ann=tf.data.Dataset.range(4), bo=tf.data.Dataset.range(2))
            >>> [(int(position), int(x)) for position, x in store.stream(7, ["bo", "ann"])]
            [(0, 0), (0, 1), (1, 0), (1, 1), (1, 2), (1, 3)]
            >>> store.close()
        """
        seeds = _seeds(round_number, client_ids, seed)
        entries = self._clients.require(list(seeds))
        return streaming.numbered(self._clients.source, entries, self._loader, self._known_spec(), seeds)

    def pooled(self) -> tf.data.Dataset:
        """Returns every client's elements as one dataset, in the order of the ids.

        Plain rows of up to 128 MiB are read now, and the view keeps them for its next call. Anything else is read as
        a pass reaches it, as in `stream`.

        Example:
            >>> store = ds.ClientStore("clients.store", "w")
            >>> store.update(ann=tf.data.Dataset.range(4), bo=tf.data.Dataset.range(2))
            >>> [int(x) for x in store.pooled()]
            [0, 1, 2, 3, 0, 1]
            >>> store.close()
        """
        return self._pooler.pooled(self._clients, self._loader, self._known_spec())

    def pin_round(
        self,
        round_number: int,
        client_ids: Iterable[str],
        run: str = "default",
        *,
        seed: int = 0,
        check_files: bool = True,
    ) -> None:
        """Keeps the clients' data, the view's graph and the seed, so that `ClientStore.round` gives this `cohort`.

        No data is copied. A round that could not be had again is refused. Pinning a round again with the same content
        does nothing, so a loop that was restarted goes on.

        Args:
            round_number: the round, as for `cohort`.
            client_ids: the ids, or the mapping that `cohort` returned for this round and seed.
            run: the name of the experiment.
            seed: as for `cohort`.
            check_files: whether to note the digests of the files that the round reads outside the store, so that
                `round` refuses it once they have changed. False pins them by name only.

        Raises:
            ValueError: the run has pinned this round with other content, an id is repeated, the datasets of a mapping
                are not what would be pinned, or `check_files` is true and the outside files cannot be known.
            KeyError: an id is not a client's.
            SerializationError: the preprocessing has a Python stage, or a seed cannot replay a client.

        Example:
            >>> store = ds.ClientStore("clients.store", "w")
            >>> store.update(ann=tf.data.Dataset.range(4), bo=tf.data.Dataset.range(2))
            >>> train = store.preprocess(lambda client: client.shuffle(10))
            >>> cohort = train.cohort(7, ["ann", "bo"], seed=1)
            >>> train.pin_round(7, cohort, seed=1)
            >>> [int(x) for x in store.round(7)["ann"]] == [int(x) for x in cohort["ann"]]
            True
            >>> store.close()
        """
        self._pin(round_number, client_ids, run, arguments.integer(seed, "seed"), check_files)

    def __repr__(self) -> str:
        calls = ["subset"] * (self._clients.chosen() is not None)
        calls += ["split" if isinstance(step, Split) else "preprocess" for step in self._loader.steps]
        return f"<ClientView of {self._clients.source.location!r}: {', '.join(calls)}>"

    def __getstate__(self) -> dict[str, Any]:
        policy = self._loader.allow
        assert policy is not None
        return {
            **self._clients.source.state(),
            "allow": sorted(policy.allow),
            "read_from": list(policy.read_from),
            "element_spec": self._loader.own_spec,
            "chosen": self._clients.chosen(),
            "steps": list(map(preprocessing.to_state, self._loader.steps)),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        steps = tuple(map(preprocessing.from_state, state.get("steps", ())))
        policy = _options.permissions(state["allow"], state.get("read_from", ()))
        self._loader, self._own_clients = Loader(policy, state["element_spec"], steps), set()
        self._clients = Selection(opening.reopen(state), state.get("chosen"))
        self._pooler = streaming.Pooler()

    def _reopened(self) -> "ClientView":
        """Returns a view that does not close with this one's store."""
        self._clients.source.check_open()
        return self._over(Selection(opening.reopen(self._clients.source.state()), self._clients.chosen()))

    def _over(self, clients: Selection) -> "ClientView":
        """Returns a view with the same steps, of other clients."""
        return ClientView(clients, self._loader, self._own_clients)

    def _then(self, step: Step) -> "ClientView":
        self._clients.source.check_open()
        loader = dataclasses.replace(self._loader, steps=(*self._loader.steps, step))
        return ClientView(self._clients, loader, self._own_clients)

    def _sides(self) -> list[Split]:
        return [step for step in self._loader.steps if isinstance(step, Split)]

    def _known_spec(self) -> Any:
        """Returns the element spec, or raises `ValueError` if the store has none yet."""
        spec = self.element_spec
        if spec is None:
            raise ValueError("The store has no clients yet, so its elements have no spec. Pass element_spec=.")
        return spec

    def _counts(self, entries: Iterable[Entry]) -> dict[str, int]:
        """Returns the cardinalities of those clients, from the store's records where they tell."""

        def by_loading(client_id: str) -> int:
            return int(self[client_id].cardinality())

        if self._loader.last_preprocessing:
            return {entry.client_id: by_loading(entry.client_id) for entry in entries}
        return splits.counts(entries, self._sides(), by_loading)

    def _pin(self, round_number: int, client_ids: Iterable[str], run: str, seed: int | None, check_files: bool) -> None:
        """Checks the arguments of `pin_round`, and pins."""
        key, cohort = arguments.round_key(run, round_number), arguments.distinct_ids(client_ids, "client_ids")
        _options.check_flag("check_files", check_files)
        given = {}
        if not isinstance(client_ids, ClientView):
            given = pinning.datasets_among(client_ids)
        elif not self._gives_the_same_as(client_ids):
            raise NotReplayableError(f"client_ids is a view of other datasets than these. {pinning.PASS_THE_IDS}")
        request = pinning.Request(*key, cohort, seed, check_files, given, self._own_clients)
        pinning.pin(self._clients, self._loader, request)

    def _gives_the_same_as(self, other: "ClientView") -> bool:
        """Returns whether both views give the same dataset for any id that they share."""
        is_same_store = other._clients.source.location == self._clients.source.location
        return is_same_store and preprocessing.are_same(other._loader.steps, self._loader.steps)


def _seeds(round_number: int, client_ids: Iterable[str], seed: int) -> dict[str, int]:
    """Checks the arguments of `cohort`, and returns each client's seed, in the given order."""
    numbers = arguments.integer(seed, "seed"), arguments.integer(round_number, "round_number")
    cohort = arguments.distinct_ids(client_ids, "client_ids")
    return {client_id: sampling.client_seed(*numbers, client_id) for client_id in cohort}
