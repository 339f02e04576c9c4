"""Ways to deal a pooled dataset's examples to clients, for `ClientStore.add_partitioned`.

Every example goes to exactly one client, except with `from_indices`. With `num_clients`, the clients are named by
number, padded with zeros to one width. The result depends only on the data and the seed. `label` is the name of a
field, or a function of the element.
"""

import typing as _typing
from collections.abc import Iterable as _Iterable
from collections.abc import Mapping as _Mapping

from dataset_serialization._store.partitioning import schemes as _schemes

__all__ = ["classes_per_client", "dirichlet", "from_counts", "from_indices", "iid", "shards"]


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


def shards(num_clients: int, label: _typing.Any, shards_each: int, *, seed: int = 0) -> _schemes.Partitioner:
    """Sorts the examples by label, cuts them into equal shards, and deals those out (McMahan and others, 2017).

    Each client gets `shards_each` shards. Their sizes differ by at most one example, so that none is left out.

    Example:
        >>> store = ds.ClientStore("clients.store", "w")
        >>> store.add_partitioned({"label": np.arange(12) % 4}, ds.partitioners.shards(2, "label", 2))
        >>> [list(counts.values()) for counts in store.counts(by="label").values()]
        [[3, 3], [3, 3]]
        >>> store.close()
    """
    return _schemes.Shards(num_clients, seed, label, shards_each)


def from_indices(indices: _Mapping[_typing.Any, _Iterable[int]]) -> _schemes.Partitioner:
    """Gives each client the examples at its indices, in that order, as a published partition lists them.

    Args:
        indices: from each client's id, a string or an integer, to positions that count from 0. Clients may share
            examples, and an example that no client lists is left out.

    Example:
        >>> store = ds.ClientStore("clients.store", "w")
        >>> store.add_partitioned(np.array([10, 11, 12, 13]), ds.partitioners.from_indices({"ann": [2, 0], "bo": [2]}))
        >>> {client_id: [int(x) for x in client] for client_id, client in store.items()}
        {'ann': [12, 10], 'bo': [12]}
        >>> store.close()
    """
    return _schemes.FromIndices(indices)


def from_counts(
    label: _typing.Any, counts: _Mapping[_typing.Any, _Mapping[_typing.Any, float]], *, seed: int = 0
) -> _schemes.Partitioner:
    """Deals each label's examples in the proportions of `counts`, so that a test set gets the skew of its train set.

    Args:
        counts: `{client_id: {label: count}}`, as a store's `counts(by=...)` returns it. Each label in the data must
            have a count above zero in some client. A client whose share rounds to nothing is empty.

    Example:
        >>> train_counts = {"ann": {0: 30, 1: 10}, "bo": {1: 20}}
        >>> store = ds.ClientStore("test.store", "w")
        >>> store.add_partitioned({"label": np.arange(6) % 2}, ds.partitioners.from_counts("label", train_counts))
        >>> store.counts(by="label")
        {'ann': {0: 3, 1: 1}, 'bo': {1: 2}}
        >>> store.close()
    """
    return _schemes.FromCounts(seed, label, counts)
