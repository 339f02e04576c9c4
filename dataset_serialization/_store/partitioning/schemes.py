"""Assigns pooled examples to clients. Experiments depend on the results, so those never change.

Pickled partitioners name this module and its classes, so they keep their names.
"""

import abc
import fractions
import math
import numbers
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from dataset_serialization._store.core import arguments, sampling

_MOST_ATTEMPTS = 1000
_SHARES_IN_ALL_ATTEMPTS = 10**7  # About two seconds.
_SHARES_AT_ONCE = 2**18
_MOST_SHARES = 10**9


class Partitioner(abc.ABC):
    """A rule that gives each example to one of `num_clients` clients.

    Attributes:
        label: the name of a field, a function of the element, or None if no label is needed.
    """

    label: Any = None

    def __init__(self, num_clients: int, seed: int) -> None:
        self.num_clients = _at_least(1, num_clients, "num_clients")
        self.seed = arguments.integer(seed, "seed")

    def client_ids(self) -> list[str]:
        """Returns the clients' numbers as text, padded with zeros so that they sort in order."""
        width = len(str(self.num_clients - 1))
        return [f"{number:0{width}}" for number in range(self.num_clients)]

    @abc.abstractmethod
    def check_count(self, examples: int) -> None:
        """Raises `ValueError` if there are too few examples, whatever their labels."""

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

    def _deal(self, classes: np.ndarray, owners: Iterable[np.ndarray]) -> np.ndarray:
        """Returns each example's client. `owners` lists, class by class, a client for each example of it.

        Which example of a class goes to which of those clients is random.
        """
        shuffled = sampling.permutation(f"deal {self.seed}", len(classes))
        clients = np.empty(len(classes), np.int64)
        clients[shuffled[np.argsort(classes[shuffled], kind="stable")]] = np.concatenate([clients[:0], *owners])
        return clients

    def _set_label(self, label: Any) -> None:
        if not (callable(label) or isinstance(label, (str, bytes, numbers.Integral))):
            raise TypeError(f"label must be the name of a field or a function of the element, not {label!r:.100}.")
        self.label = label

    def _class_sizes(self, classes: np.ndarray) -> np.ndarray:
        """Returns the number of examples of each class, or refuses a partition that would take too long."""
        sizes = np.bincount(classes)
        if len(sizes) * self.num_clients > _MOST_SHARES:
            raise ValueError(
                f"{len(sizes):,} classes times {self.num_clients:,} clients passes the limit of {_MOST_SHARES:,}. "
                "Lower num_clients, or pass a label function that gives fewer classes."
            )
        return sizes


class Iid(Partitioner):
    """The partitioner of `partitioners.iid`."""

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
        return self._deal(classes, [np.repeat(np.arange(self.num_clients), self._sizes(len(classes)))])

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


class Dirichlet(Partitioner):
    """The partitioner of `partitioners.dirichlet`."""

    def __init__(self, num_clients: int, seed: int, label: Any, alpha: float, min_size: int) -> None:
        super().__init__(num_clients, seed)
        self._set_label(label)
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
                return self._deal(classes, [owners])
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


class ClassesPerClient(Partitioner):
    """The partitioner of `partitioners.classes_per_client`."""

    def __init__(self, num_clients: int, seed: int, label: Any, classes_each: int) -> None:
        super().__init__(num_clients, seed)
        self._set_label(label)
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
        return self._deal(classes, owners)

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


def _equal_sizes(total: int, parts: int) -> np.ndarray:
    """Returns `parts` sizes that add up to `total` and differ by at most one."""
    return total // parts + (np.arange(parts) < total % parts)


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
