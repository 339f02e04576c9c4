"""Assigns pooled examples to clients. Experiments depend on the results, so those never change.

Release 2's pickles of partitioners name this module, three of its classes and their attributes, so those stay.
"""

import abc
import fractions
import itertools
import json
import math
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, ClassVar, NamedTuple

import numpy as np

from dataset_serialization import _pickling
from dataset_serialization._store.core import arguments, sampling

_MOST_ATTEMPTS = 1000
_SHARES_IN_ALL_ATTEMPTS = 10**7  # About two seconds.
_SHARES_AT_ONCE = 2**18
_MOST_SHARES = 10**9
_ITEMS_SHOWN = 10


class Partition(NamedTuple):
    """Says which examples each client gets.

    Attributes:
        rows: the positions of the first client's examples, then those of the second, and so on.
        sizes: how many of them each client has.
    """

    rows: np.ndarray
    sizes: np.ndarray

    @classmethod
    def of_owners(cls, owners: np.ndarray, clients: int) -> "Partition":
        """Returns the partition in which `owners` has the number of each example's client."""
        return cls(np.argsort(owners, kind="stable"), np.bincount(owners, minlength=clients))


class Partitioner(abc.ABC):
    """A rule that deals examples to clients. It prints and pickles as the call that made it.

    Attributes:
        function: the name of the function in `partitioners` that makes it.
        parameters: those of that function, each of which is an attribute.
        label: the name of a field, a function of the element, or None if no label is needed.
    """

    function: ClassVar[str]
    parameters: ClassVar[tuple[str, ...]]
    label: Any = None

    @abc.abstractmethod
    def client_ids(self) -> list[str]:
        """Returns the ids of all its clients, in sorted order."""

    @abc.abstractmethod
    def check_count(self, examples: int) -> None:
        """Raises `ValueError` if there are too few examples, whatever their labels."""

    @abc.abstractmethod
    def partition(self, labels: Sequence[Any], classes: np.ndarray) -> Partition:
        """Deals the examples. `labels` are the distinct ones in order, and `classes` has each example's rank there."""

    def __reduce__(self) -> Any:
        return _pickling.unpickle_partitioner, (self.function, {name: getattr(self, name) for name in self.parameters})

    def __repr__(self) -> str:
        shown = []
        for name in self.parameters:
            if (value := getattr(self, name)) is not None:
                is_positional = name in ("num_clients", "label", "indices", "counts")
                shown.append(_shown(value) if is_positional else f"{name}={_shown(value)}")
        return f"partitioners.{self.function}({', '.join(shown)})"


class Numbered(Partitioner):
    """A partitioner that gives each example to one of `num_clients` clients, which are named by number."""

    def __init__(self, num_clients: int, seed: int) -> None:
        self.num_clients = _at_least(1, num_clients, "num_clients")
        self.seed = arguments.integer(seed, "seed")

    def client_ids(self) -> list[str]:
        """Returns the clients' numbers as text, padded with zeros so that they sort in order."""
        width = len(str(self.num_clients - 1))
        return [f"{number:0{width}}" for number in range(self.num_clients)]

    def partition(self, labels: Sequence[Any], classes: np.ndarray) -> Partition:
        return Partition.of_owners(self.assign(classes), self.num_clients)

    @abc.abstractmethod
    def assign(self, classes: np.ndarray) -> np.ndarray:
        """Returns the number of each example's client. `classes` has each example's rank among the labels."""

    def _need(self, examples: int, each: int, remedy: str) -> None:
        """Raises `ValueError` unless there are enough examples to give `each` to every client."""
        if examples < each * self.num_clients:
            raise ValueError(
                f"{examples:,} examples are too few to give each of {self.num_clients:,} clients at least {each:,}. "
                f"Lower {remedy}."
            )

    def _class_sizes(self, classes: np.ndarray) -> np.ndarray:
        """Returns the number of examples of each class, or refuses a partition that would take too long."""
        sizes = np.bincount(classes)
        if len(sizes) * self.num_clients > _MOST_SHARES:
            raise ValueError(
                f"{len(sizes):,} classes times {self.num_clients:,} clients passes the limit of {_MOST_SHARES:,}. "
                "Lower num_clients, or pass a label function that gives fewer classes."
            )
        return sizes


class Iid(Numbered):
    """The partitioner of `partitioners.iid`."""

    function, parameters = "iid", ("num_clients", "weights", "seed")

    def __init__(self, num_clients: int, seed: int, weights: Iterable[float] | None) -> None:
        super().__init__(num_clients, seed)
        arguments.check_is_collection([] if weights is None else weights, "weights", "numbers")
        self.weights = None if weights is None else [_positive(weight, "Each of weights") for weight in weights]
        if self.weights is not None and len(self.weights) != self.num_clients:
            raise ValueError(f"weights has {len(self.weights)} numbers. Give one for each of {num_clients} clients.")

    def check_count(self, examples: int) -> None:
        self._need(examples, 1, "num_clients")
        self._sizes(examples)

    def assign(self, classes: np.ndarray) -> np.ndarray:
        return _deal(self.seed, classes, [np.repeat(np.arange(self.num_clients), self._sizes(len(classes)))])

    def _sizes(self, examples: int) -> np.ndarray:
        """Returns each client's number of examples. With weights, the largest remainders are rounded up."""
        if self.weights is None:
            return _equal_sizes(examples, self.num_clients)
        exact = list(map(fractions.Fraction, self.weights))
        total = sum(exact)
        wholes, remainders = zip(*(divmod(weight * examples, total) for weight in exact), strict=True)
        sizes = np.array(wholes, np.int64)
        largest_first = sorted(range(len(sizes)), key=lambda client: -remainders[client])
        sizes[largest_first[: examples - sizes.sum()]] += 1
        if not sizes.all():
            raise ValueError(f"Client {sizes.argmin()} would get none of the {examples:,} examples. Raise its weight.")
        return sizes


class Dirichlet(Numbered):
    """The partitioner of `partitioners.dirichlet`."""

    function, parameters = "dirichlet", ("num_clients", "label", "alpha", "min_size", "seed")

    def __init__(self, num_clients: int, seed: int, label: Any, alpha: float, min_size: int) -> None:
        super().__init__(num_clients, seed)
        self.label = _checked_label(label)
        self.alpha = _positive(alpha, "alpha")
        self.min_size = _at_least(0, min_size, "min_size")

    def check_count(self, examples: int) -> None:
        self._need(examples, self.min_size, "num_clients or min_size")

    def assign(self, classes: np.ndarray) -> np.ndarray:
        sizes = self._class_sizes(classes)
        attempts = min(max(_SHARES_IN_ALL_ATTEMPTS // max(len(sizes) * self.num_clients, 1), 1), _MOST_ATTEMPTS)
        best = 0
        for attempt in range(attempts):
            owners = np.concatenate([classes[:0], *self._owners(sizes, attempt)])
            best = max(best, np.bincount(owners, minlength=self.num_clients).min())
            if best >= self.min_size:
                return _deal(self.seed, classes, [owners])
        raise ValueError(
            f"In {attempts} Dirichlet draws with alpha={self.alpha}, the smallest of {self.num_clients:,} clients "
            f"never had more than {best} examples, and min_size is {self.min_size}. Raise alpha, or lower min_size or "
            "num_clients."
        )

    def _owners(self, sizes: np.ndarray, attempt: int) -> Iterator[np.ndarray]:
        """Yields a client for each example, class by class, from one attempt's draws."""
        step = max(_SHARES_AT_ONCE // self.num_clients, 1)
        for first in range(0, len(sizes), step):
            name, some = f"dirichlet {self.seed} {attempt} {first}", sizes[first : first + step, None]
            shares = sampling.dirichlet(name, self.alpha, len(some), self.num_clients)
            # Cuts that are always rounded down would give the last client an example of every class.
            offsets = sampling.uniform(f"{name} rounding", len(some))[:, None]
            cuts = np.minimum(np.floor(shares.cumsum(axis=1) * some + offsets).astype(np.int64), some)
            cuts[:, -1:] = some
            counts = np.diff(cuts, axis=1, prepend=0).ravel()
            yield np.repeat(np.arange(len(counts)) % self.num_clients, counts)


class ClassesPerClient(Numbered):
    """The partitioner of `partitioners.classes_per_client`."""

    function, parameters = "classes_per_client", ("num_clients", "label", "classes_each", "seed")

    def __init__(self, num_clients: int, seed: int, label: Any, classes_each: int) -> None:
        super().__init__(num_clients, seed)
        self.label = _checked_label(label)
        self.classes_each = _at_least(1, classes_each, "classes_each")

    def check_count(self, examples: int) -> None:
        self._need(examples, self.classes_each, "num_clients or classes_each")

    def assign(self, classes: np.ndarray) -> np.ndarray:
        sizes = self._class_sizes(classes)
        wanted = self._holders_wanted(sizes)
        chosen = np.concatenate(list(self._choices(wanted.copy())))
        holders = np.split(np.argsort(chosen, kind="stable") // self.classes_each, wanted.cumsum()[:-1])
        owners = []
        for rank, (clients, size) in enumerate(zip(holders, sizes, strict=True)):
            order = sampling.permutation(f"remainders {self.seed} {rank}", len(clients))
            owners.append(np.repeat(clients[order], _equal_sizes(size, len(clients))))
        return _deal(self.seed, classes, owners)

    def _holders_wanted(self, sizes: np.ndarray) -> np.ndarray:
        """Returns how many clients get each class: the same number, as far as its examples allow."""
        places, most = self.num_clients * self.classes_each, np.minimum(sizes, self.num_clients)
        if self.classes_each > len(sizes):
            raise ValueError(f"classes_each is {self.classes_each}, but there are only {len(sizes)} classes. Lower it.")
        if places < len(sizes):
            raise ValueError(
                f"{self.num_clients} clients with {self.classes_each} classes each cannot hold all {len(sizes):,} "
                "classes. Raise num_clients or classes_each."
            )
        if most.sum() < places:
            raise ValueError(
                f"Some classes have too few examples to give each of {self.num_clients:,} clients "
                f"{self.classes_each} classes. Lower num_clients or classes_each."
            )
        order = sampling.permutation(f"classes {self.seed}", len(sizes))
        wanted = np.zeros(len(sizes), np.int64)
        for done, rank in enumerate(order[np.argsort(most[order], kind="stable")]):
            wanted[rank] = min(most[rank], places // (len(sizes) - done))
            places -= wanted[rank]
        return wanted

    def _choices(self, left: np.ndarray) -> Iterator[np.ndarray]:
        """Yields each client's classes. Those that still need more holders are more likely."""
        for client in range(self.num_clients):
            words = sampling.random_words(f"choice {self.seed} {client}", len(left))
            keys = (words >> np.uint64(2)).astype(np.int64) // np.maximum(left, 1)
            keys[left == 0] = np.iinfo(np.int64).max
            keys[left == self.num_clients - client] = -1  # Every client from here on must take it.
            chosen = np.argsort(keys, kind="stable")[: self.classes_each]
            left[chosen] -= 1
            yield chosen


class Shards(Numbered):
    """The partitioner of `partitioners.shards`."""

    function, parameters = "shards", ("num_clients", "label", "shards_each", "seed")

    def __init__(self, num_clients: int, seed: int, label: Any, shards_each: int) -> None:
        super().__init__(num_clients, seed)
        self.label = _checked_label(label)
        self.shards_each = _at_least(1, shards_each, "shards_each")

    def check_count(self, examples: int) -> None:
        self._need(examples, self.shards_each, "num_clients or shards_each")

    def assign(self, classes: np.ndarray) -> np.ndarray:
        shards = self.num_clients * self.shards_each
        owner_of_shard = sampling.permutation(f"shards {self.seed}", shards) // self.shards_each
        owners = np.empty(len(classes), np.int64)
        owners[np.argsort(classes, kind="stable")] = np.repeat(owner_of_shard, _equal_sizes(len(classes), shards))
        return owners


class FromIndices(Partitioner):
    """The partitioner of `partitioners.from_indices`."""

    function, parameters = "from_indices", ("indices",)

    def __init__(self, indices: Mapping[Any, Iterable[int]]) -> None:
        self.indices = {}
        for client_id, given in _by_client(indices, "indices", "positions").items():
            with arguments.naming(client_id):
                self.indices[client_id] = _positions(given)

    def client_ids(self) -> list[str]:
        return list(self.indices)

    def check_count(self, examples: int) -> None:
        for client_id, positions in self.indices.items():
            if (last := positions.max(initial=-1)) >= examples:
                raise ValueError(
                    f"Client {client_id!r} has the index {last:,}, but there are only {examples:,} examples, which "
                    "count from 0. Pass the data that the partition was made for."
                )

    def partition(self, labels: Sequence[Any], classes: np.ndarray) -> Partition:
        each = list(self.indices.values())
        return Partition(np.concatenate(each), np.array(list(map(len, each)), np.int64))


class FromCounts(Partitioner):
    """The partitioner of `partitioners.from_counts`."""

    function, parameters = "from_counts", ("label", "counts", "seed")

    def __init__(self, seed: int, label: Any, counts: Mapping[Any, Mapping[Any, float]]) -> None:
        self.seed, self.label = arguments.integer(seed, "seed"), _checked_label(label)
        self.counts = {}
        for client_id, given in _by_client(counts, "counts", "{label: count}").items():
            with arguments.naming(client_id):
                self.counts[client_id] = _checked_counts(given)

    def client_ids(self) -> list[str]:
        return list(self.counts)

    def check_count(self, examples: int) -> None:
        """Any number of examples will do, since a client may be empty."""

    def partition(self, labels: Sequence[Any], classes: np.ndarray) -> Partition:
        holders = self._holders()
        owners = []
        for rank, (label, size) in enumerate(zip(labels, np.bincount(classes).tolist(), strict=True)):
            shares = next((holders[name] for name in _spellings(label) if name in holders), None)
            if shares is None:
                raise ValueError(
                    f"No client in counts has the label {label!r:.100}, so its {size:,} examples would be lost. Give "
                    "it to a client, or filter those examples out."
                )
            offset = sampling.stable_number(f"counts {self.seed} {rank}")
            owners.append(np.repeat(list(shares), _in_proportion(size, list(shares.values()), offset)))
        return Partition.of_owners(_deal(self.seed, classes, owners), len(self.counts))

    def _holders(self) -> dict[Any, dict[int, Any]]:
        """Returns, for each label, the count of each client that has it, by the client's number. Text is `bytes`."""
        holders: dict[Any, dict[int, Any]] = {}
        for number, counts in enumerate(self.counts.values()):
            for label, count in counts.items():
                if count:
                    name = arguments.encode(label) if isinstance(label, str) else label
                    shares = holders.setdefault(name, {})
                    shares[number] = shares.get(number, 0) + count
        return holders


def _spellings(label: Any) -> list[Any]:
    """Returns the keys under which counts may list a label. Those that were saved as JSON have its text."""
    return [label] if isinstance(label, bytes) else [label, str(label).encode(), json.dumps(label).encode()]


def _in_proportion(total: int, shares: Sequence[float], offset: int) -> list[int]:
    """Returns sizes that add up to `total`, each its exact share rounded up or down.

    The cuts between the shares are all moved by `offset / 2**63` and then rounded down, which favours no one.
    """
    ends = list(itertools.accumulate(share if type(share) is int else fractions.Fraction(share) for share in shares))
    cuts = [(end * total * 2**63 + offset * ends[-1]) // (ends[-1] * 2**63) for end in ends]
    return [stop - start for start, stop in itertools.pairwise([0, *cuts])]


def _deal(seed: int, classes: np.ndarray, owners: Iterable[np.ndarray]) -> np.ndarray:
    """Returns each example's client. `owners` lists, class by class, a client for each example of it.

    Which example of a class goes to which of those clients is random.
    """
    shuffled = sampling.permutation(f"deal {seed}", len(classes))
    clients = np.empty(len(classes), np.int64)
    clients[shuffled[np.argsort(classes[shuffled], kind="stable")]] = np.concatenate([clients[:0], *owners])
    return clients


def _equal_sizes(total: int, parts: int) -> np.ndarray:
    """Returns `parts` sizes that add up to `total` and differ by at most one."""
    return total // parts + (np.arange(parts) < total % parts)


def _checked_label(label: Any) -> Any:
    if not (callable(label) or isinstance(label, (str, bytes, numbers.Integral))):
        raise TypeError(f"label must be the name of a field or a function of the element, not {label!r:.100}.")
    return label


def _by_client(given: Mapping[Any, Any], what: str, values: str) -> dict[str, Any]:
    """Returns a mapping by client id, in sorted order. An integer stands for its digits, as a key does."""
    if not isinstance(given, Mapping):
        raise TypeError(f"{what} must be a dict from each client's id to its {values}, not {type(given).__name__}.")
    if not given:
        raise ValueError(f"{what} has no clients.")
    keys = (str(int(key)) if isinstance(key, (int, np.integer)) and type(key) is not bool else key for key in given)
    by_id = dict(zip(arguments.distinct_ids(keys, what), given.values(), strict=True))
    return {client_id: by_id[client_id] for client_id in sorted(by_id)}


def _positions(given: Any) -> np.ndarray:
    """Returns a copy of one client's indices. Published ones are often sets, or whole numbers in a float array."""
    arguments.check_is_collection(given, "Its indices", "integers")
    if not hasattr(given, "__array__"):
        given = sorted(given) if isinstance(given, Set) else list(given)
    array = np.asarray(given)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iuf"):
        raise TypeError(f"Its indices must be a flat list of integers, not {given!r:.100}.")
    # A float beyond its precision may have been rounded to another example's index.
    limit = 2 ** (np.finfo(array.dtype).nmant + 1) if array.dtype.kind == "f" else 2**63
    for wrong in array[~((array >= 0) & (array < float(limit)) & (array == np.round(array)))] if array.size else ():
        raise ValueError(f"An index must be a whole number from 0, and exact in its dtype, but one is {wrong}.")
    return array.astype(np.int64)


def _checked_counts(given: Any) -> dict[Any, float]:
    """Returns a copy of one client's counts, in Python's own types."""
    if not isinstance(given, Mapping):
        raise TypeError(f"Its counts must be {{label: count}}, as counts(by=...) gives them, not {given!r:.100}.")
    counts = {}
    for label, count in given.items():
        if not isinstance(label, (str, bytes, numbers.Real, np.bool_)):
            raise TypeError(f"A label must be a whole number, a boolean or a string, not {label!r:.100}.")
        counts[label.item() if isinstance(label, np.generic) else label] = arguments.amount(count, "Each count")
    return counts


def _shown(value: Any) -> str:
    """Returns an argument as it would be typed. A long collection is cut short."""
    if callable(value):
        return getattr(value, "__name__", repr(value))
    if not isinstance(value, (dict, list, np.ndarray)):
        return repr(value.item() if isinstance(value, np.generic) else value)
    first, more = itertools.islice(value, _ITEMS_SHOWN), ", ..." * (len(value) > _ITEMS_SHOWN)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_shown(value[key])}" for key in first) + more + "}"
    return "[" + ", ".join(map(_shown, first)) + more + "]"


def _at_least(lowest: int, value: int, what: str) -> int:
    if arguments.integer(value, what) < lowest:
        raise ValueError(f"{what} must be at least {lowest}, not {value}.")
    return int(value)


def _positive(value: Any, what: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{what} must be a number, not {value!r:.100}.")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{what} must be above zero and finite, not {value}.")
    return float(value)
