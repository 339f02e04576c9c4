"""Ways to deal a pooled dataset's examples to clients, for `ClientStore.add_partitioned`.

Every example goes to exactly one client. The clients are named by number, padded with zeros to one width. The result
depends only on the data and the seed. `label` is the name of a field, or a function of the element.
"""

import typing as _typing
from collections.abc import Iterable as _Iterable

from dataset_serialization._store.partitioning import schemes as _schemes

__all__ = ["classes_per_client", "dirichlet", "iid"]


def iid(num_clients: int, *, weights: _Iterable[float] | None = None, seed: int = 0) -> _schemes.Partitioner:
    """Shuffles the examples and deals them out (McMahan and others, 2017).

    Args:
        weights: a positive number for each client, to which its size is proportional. By default sizes are equal,
            to within one example.

    Example:
        >>> store = ds.ClientStore("clients.store", "w")
        >>> store.add_partitioned({"label": np.arange(12) % 3}, ds.partitioners.iid(2, weights=[1, 3]))
        >>> store.counts()
        {'0': 3, '1': 9}
        >>> store.close()
    """
    return _schemes.Iid(num_clients, seed, weights)


def dirichlet(
    num_clients: int, label: _typing.Any, alpha: float, *, min_size: int = 1, seed: int = 0
) -> _schemes.Partitioner:
    """Shares out each class by its own Dirichlet draw over the clients (Yurochkin and others, 2019).

    Args:
        alpha: the concentration. At 0.1 a client has mostly one or two classes; at 100 the clients are nearly alike.
        min_size: the fewest examples that a client may have. All classes are drawn again until that holds.

    Example:
        >>> store = ds.ClientStore("clients.store", "w")
        >>> store.add_partitioned({"label": np.arange(12) % 3}, ds.partitioners.dirichlet(2, "label", alpha=0.5))
        >>> list(store), sum(store.counts().values())
        (['0', '1'], 12)
        >>> store.close()
    """
    return _schemes.Dirichlet(num_clients, seed, label, alpha, min_size)


def classes_per_client(
    num_clients: int, label: _typing.Any, classes_each: int, *, seed: int = 0
) -> _schemes.Partitioner:
    """Gives each client exactly `classes_each` classes (Li and others, 2022).

    Each class goes to about the same number of clients, which share its examples equally.

    Example:
        >>> store = ds.ClientStore("clients.store", "w")
        >>> store.add_partitioned({"label": np.arange(12) % 3}, ds.partitioners.classes_per_client(3, "label", 1))
        >>> [len({int(example["label"]) for example in client}) for client in store.values()]
        [1, 1, 1]
        >>> store.close()
    """
    return _schemes.ClassesPerClient(num_clients, seed, label, classes_each)
