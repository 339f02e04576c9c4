"""Chooses some or all of a store's clients, and gives views the calls that need only the ids."""

import abc
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from dataset_serialization._store.core import arguments, sampling, splits
from dataset_serialization._store.core.source import ClientSource, Entry
from dataset_serialization._store.core.splits import Split
from dataset_serialization._store.core.stored import Stored

Value = TypeVar("Value")
View = TypeVar("View")


class _Lookup(NamedTuple):
    """Which of a selection's ids were in the store when `ClientSource.ids_version` had that value."""

    ids_version: tuple[Any, int]
    existing_ids: list[str]

    def still_holds(self, ids_version: tuple[Any, int], chosen_count: int) -> bool:
        """Returns whether no client was deleted since, and none was added that could be among the chosen."""
        (mark_then, count_then), (mark, count) = self.ids_version, ids_version
        had_all = len(self.existing_ids) == chosen_count
        return mark == mark_then and (count >= count_then if had_all else count == count_then)


class Selection:
    """All of a store's clients, or those with the `chosen` ids, which must be in sorted order.

    It reads the store as it is now: a chosen client that was deleted is left out.
    """

    def __init__(self, source: ClientSource, chosen: Iterable[str] | None = None) -> None:
        self.source = source
        self._chosen = None if chosen is None else dict.fromkeys(chosen)
        self._last_lookup: _Lookup | None = None

    def chosen(self) -> list[str] | None:
        """Returns the chosen ids, or None if all clients are selected."""
        return None if self._chosen is None else list(self._chosen)

    def entries(self) -> Iterable[Entry]:
        """Returns the selected clients as they are now, in the order of their ids."""
        return self.source.scan() if self._chosen is None else self.source.find(list(self._chosen))

    def __iter__(self) -> Iterator[str]:
        return (entry.client_id for entry in self.entries()) if self._chosen is None else iter(self._existing_ids())

    def __len__(self) -> int:
        return self.source.count() if self._chosen is None else len(self._existing_ids())

    def _existing_ids(self) -> list[str]:
        """Returns the chosen ids that are in the store. They are looked up again only after a client came or went."""

        def look_up() -> list[str]:
            version, lookup = self.source.ids_version(), self._last_lookup
            if lookup is None or not lookup.still_holds(version, len(self._chosen or ())):
                lookup = self._last_lookup = _Lookup(version, [entry.client_id for entry in self.entries()])
            return lookup.existing_ids

        self.source.check_open()
        return self.source.consistently(look_up)

    def __contains__(self, client_id: object) -> bool:
        self.source.check_open()
        if not isinstance(client_id, str):
            return False
        name = arguments.client_id(client_id)
        return (self._chosen is None or name in self._chosen) and bool(self.source.find([name]))

    def require(self, client_ids: Sequence[str]) -> list[Entry]:
        """Returns those clients, or raises `KeyError` for one that is missing or not selected."""
        for client_id in client_ids:
            self._check_chosen(client_id)
        return self.source.require(client_ids)

    def read(self, client_id: str) -> Stored:
        """Returns one client's bytes, or raises `KeyError`."""
        self._check_chosen(client_id)
        return self.source.read(client_id)

    def read_many(self, client_ids: Sequence[str]) -> list[Stored]:
        """Returns the bytes of those clients, all from one state of the store."""
        return self.source.consistently(lambda: self.source.fetch(self.require(client_ids)))

    def _check_chosen(self, client_id: str) -> None:
        if self._chosen is not None and arguments.client_id(client_id) not in self._chosen:
            raise KeyError(client_id)

    def sample(self, size: int, round_number: int, seed: int, among: Iterable[str] | None) -> list[str]:
        """Draws a cohort. The arguments are those of `ClientStore.sample`."""
        given = {"size": size, "round_number": round_number, "seed": seed}
        draw = {name: arguments.integer(value, name) for name, value in given.items()}
        if among is None and self._chosen is None:
            return self.source.consistently(lambda: self.source.ids_at(sampling.draw(self.source.count(), **draw)))
        population = self._existing_ids() if among is None else self._present(among, "among")
        return [population[position] for position in sampling.draw(len(population), **draw)]

    def subset(self, client_ids: Iterable[str]) -> "Selection":
        """Returns a selection of those clients, or raises `KeyError` for one that is not in this one."""
        version = self.source.ids_version()  # Taken first, so that a change during the lookup is noticed later.
        return self._of_existing(self._present(client_ids, "client_ids"), version)

    def _present(self, client_ids: Iterable[str], what: str) -> list[str]:
        """Returns the ids in sorted order, after checking that each is a selected client's."""
        in_order = arguments.sorted_ids(client_ids, what)
        self.require(in_order)
        return in_order

    def split_clients(self, fraction: float, seed: int) -> tuple["Selection", "Selection"]:
        """Returns the train and the test clients. They are fixed now, so that no later change moves one across."""
        version, client_ids = self.source.consistently(lambda: (self.source.ids_version(), list(self)))
        test = sampling.held_out_clients(fraction, seed, client_ids)
        train = [client_id for client_id in client_ids if client_id not in test]
        return self._of_existing(train, version), self._of_existing(sorted(test), version)

    def _of_existing(self, client_ids: list[str], ids_version: tuple[Any, int]) -> "Selection":
        """Returns a selection of ids that were just found in the store, and so need no other lookup."""
        chosen = Selection(self.source, client_ids)
        chosen._last_lookup = _Lookup(ids_version, client_ids)
        return chosen


class ClientMapping(Mapping[str, Value], Generic[Value, View]):
    """What `ClientView` and `ArrayStore` have in common: the ids, sampling, subsets and splits.

    `Value` is what a client is read as, and `View` is the class of the subsets and splits.
    """

    _clients: Selection

    def __contains__(self, client_id: object) -> bool:
        return client_id in self._clients

    def __iter__(self) -> Iterator[str]:
        return iter(self._clients)

    def __len__(self) -> int:
        return len(self._clients)

    # A Mapping's own comparison would read every client.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def sample(self, size: int, round_number: int, seed: int = 0, among: Iterable[str] | None = None) -> list[str]:
        """Returns `size` distinct ids, which depend only on the set of ids, `round_number` and `seed`.

        Args:
            size: the number of clients in the cohort.
            round_number: gives each round its own cohort.
            seed: gives each experiment its own cohorts.
            among: the ids to draw from, in place of all. Their order and any repeats make no difference.

        Raises:
            ValueError: there are fewer than `size` clients to draw from.
            KeyError: an id in `among` is not a client's.

        Example:
            >>> store = ds.ClientStore("clients.store", "w")
            >>> store.update(ann=tf.data.Dataset.range(4), bo=tf.data.Dataset.range(2))
            >>> store.sample(1, round_number=7) == store.sample(1, round_number=7)
            True
            >>> sorted(store.sample(2, round_number=8))
            ['ann', 'bo']
            >>> store.close()
        """
        return self._clients.sample(size, round_number, seed, among)

    def subset(self, client_ids: Iterable[str]) -> View:
        """Returns a view of those clients, in sorted order. Raises `KeyError` for an id that is not a client's.

        Example:
            >>> store = ds.ClientStore("clients.store", "w")
            >>> store.update(ann=tf.data.Dataset.range(4), bo=tf.data.Dataset.range(2))
            >>> list(store.subset(["bo"]))
            ['bo']
            >>> store.close()
        """
        return self._over(self._clients.subset(client_ids))

    def split(self, test_fraction: float, *, seed: int = 0, by: str = "examples") -> tuple[View, View]:
        """Returns a train view and a test view, which are the same on every pass and on every machine.

        Args:
            test_fraction: of `n` examples or clients, `floor(test_fraction * n + 0.5)` are on the test side.
            seed: chooses them.
            by: "examples" splits each client, and keeps the order on each side. Reading a client that is endless or
                reshuffles is then a `ValueError`. "clients" deals out the present clients, whole.

        Example:
            >>> store = ds.ClientStore("clients.store", "w")
            >>> store.update(ann=tf.data.Dataset.range(4), bo=tf.data.Dataset.range(2))
            >>> train, test = store.split(0.25)
            >>> train.counts(), test.counts()
            ({'ann': 3, 'bo': 1}, {'ann': 1, 'bo': 1})
            >>> store.close()
        """
        fraction, seed = splits.checked_arguments(test_fraction, seed, by)
        if by == "clients":
            train, test = self._clients.split_clients(fraction, seed)
            return self._over(train), self._over(test)
        kept, held_out = splits.sides(fraction, seed, len(self._sides()))
        return self._then(kept), self._then(held_out)

    @abc.abstractmethod
    def _over(self, clients: Selection) -> View:
        """Returns a view with the same steps, of other clients."""

    @abc.abstractmethod
    def _then(self, step: Split) -> View:
        """Returns a view of the same clients, with one more step."""

    @abc.abstractmethod
    def _sides(self) -> list[Split]:
        """Returns the splits among this view's steps."""
