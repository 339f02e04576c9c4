"""Chooses some or all of a store's clients, and gives views the calls that need only the ids."""

import abc
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from dataset_serialization._store.core import arguments, sampling, splits
from dataset_serialization._store.core.source import ClientSource, Entry
from dataset_serialization._store.core.splits import Split
from dataset_serialization._store.core.stored import Stored

Value = TypeVar("Value")
View = TypeVar("View")


@dataclasses.dataclass(frozen=True)
class _Lookup:
    """Which of a selection's ids were in the store when `ClientSource.ids_version` had that value."""

    ids_version: tuple[Any, int]
    existing_ids: list[str]

    @functools.cached_property
    def id_numbers(self) -> np.ndarray:
        return sampling.id_numbers(self.existing_ids)

    def still_holds(self, ids_version: tuple[Any, int], chosen_count: int | None) -> bool:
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
        return self._lookup().existing_ids

    def _lookup(self) -> _Lookup:
        """Returns the selected ids that are in the store. They are looked up again only after a client came or went."""

        def look_up() -> _Lookup:
            version, lookup = self.source.ids_version(), self._last_lookup
            if lookup is None or not lookup.still_holds(version, None if self._chosen is None else len(self._chosen)):
                lookup = self._last_lookup = _Lookup(version, [entry.client_id for entry in self.entries()])
            return lookup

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

    def sample(
        self, size: int, round_number: int, seed: int, among: Iterable[str] | None, weights: Mapping[str, float] | None
    ) -> list[str]:
        """Draws a cohort. The arguments are those of `ClientStore.sample`."""
        given = {"size": size, "round_number": round_number, "seed": seed}
        draw = {name: arguments.integer(value, name) for name, value in given.items()}
        is_whole_store = among is None and self._chosen is None
        if is_whole_store and weights is None:
            return self.source.consistently(lambda: self.source.ids_at(sampling.draw(self.source.count(), **draw)))
        lookup = self._lookup() if among is None else _Lookup((None, 0), self._present(among, "among"))
        population = lookup.existing_ids
        if weights is None:
            positions = sampling.draw(len(population), **draw)
        else:
            in_order = _weights_of(population, weights, may_have_others=not is_whole_store)
            positions = sampling.draw_weighted(lookup.id_numbers, in_order, **draw)
        return [population[position] for position in positions]

    def sample_poisson(self, rate: float, round_number: int, seed: int) -> list[str]:
        """Draws a cohort. The arguments are those of `ClientStore.sample_poisson`."""
        rate, round_number = arguments.share(rate, "rate"), arguments.integer(round_number, "round_number")
        seed, lookup = arguments.integer(seed, "seed"), self._lookup()
        return [lookup.existing_ids[at] for at in sampling.draw_poisson(lookup.id_numbers, rate, round_number, seed)]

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


def _weights_of(client_ids: list[str], weights: Mapping[str, float], may_have_others: bool) -> np.ndarray:
    """Returns the clients' weights in their order, after checking that each has one that can be used."""
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must be a dict from each client's id to a number, not {type(weights).__name__}.")
    if missing := [client_id for client_id in client_ids if client_id not in weights]:
        raise KeyError(f"weights lacks {arguments.some_of(missing)}. Give 0 to leave a client out, or pass among=.")
    if len(weights) > len(client_ids) and not may_have_others:
        known = set(client_ids)
        raise KeyError(f"weights has ids of no client: {arguments.some_of([x for x in weights if x not in known])}.")
    given = [weights[client_id] for client_id in client_ids]
    if set(map(type, given)) <= {int, float}:  # The usual case, in which NumPy can check them all at once.
        array = np.array(given, np.float64)
        if ((array >= 0) & (array < np.inf)).all():
            return array
    return np.array([arguments.amount(weights[name], f"The weight of {name!r}") for name in client_ids], np.float64)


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

    def sample(
        self,
        size: int,
        round_number: int,
        seed: int = 0,
        among: Iterable[str] | None = None,
        weights: Mapping[str, float] | None = None,
    ) -> list[str]:
        """Returns `size` distinct ids, which depend only on the set of ids and the arguments.

        Args:
            size: the number of clients in the cohort.
            round_number: gives each round its own cohort.
            seed: gives each experiment its own cohorts.
            among: the ids to draw from, in place of all. Their order and any repeats make no difference.
            weights: a number for each id that is drawn from, such as its `counts()`. Each next client is drawn from
                those that remain, with a chance in proportion to its weight. One of weight 0 is never drawn.

        Raises:
            ValueError: there are fewer than `size` clients to draw from.
            KeyError: an id in `among` is not a client's, or `weights` lacks a client.

        Example:
            >>> store = ds.ClientStore("clients.store", "w")
            >>> store.update(ann=tf.data.Dataset.range(4), bo=tf.data.Dataset.range(2))
            >>> store.sample(1, round_number=7) == store.sample(1, round_number=7)
            True
            >>> sorted(store.sample(2, round_number=8))
            ['ann', 'bo']
            >>> store.sample(1, round_number=9, weights={"ann": 0, "bo": 2.5})
            ['bo']
            >>> store.close()
        """
        return self._clients.sample(size, round_number, seed, among, weights)

    def sample_poisson(self, rate: float, round_number: int, *, seed: int = 0) -> list[str]:
        """Returns a cohort that each client joins independently, with the probability `rate`. The ids are sorted.

        That is the sampling which the accounting of differential privacy assumes. The cohort's size varies, and may be
        zero. Whether a client joins depends only on its id and the arguments.

        Example:
            >>> store = ds.ClientStore("clients.store", "w")
            >>> store.add_partitioned(np.arange(1000), ds.partitioners.iid(1000))
            >>> [len(store.sample_poisson(0.05, round_number)) for round_number in range(3)]
            [49, 56, 52]
            >>> store.close()
        """
        return self._clients.sample_poisson(rate, round_number, seed)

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
                reshuffles is then a `ValueError`. "order" does the same, but holds out each client's last examples, and
                ignores the seed. "clients" deals out the present clients, whole.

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
        kept, held_out = splits.sides(fraction, seed, len(self._sides()), by_order=by == "order")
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
