"""Reads a store's clients as NumPy arrays, with no TensorFlow. `arrays.open_store` returns this mapping."""

import functools
import types
from collections.abc import ItemsView, Iterable, Iterator, Mapping, ValuesView
from typing import Any, overload

from dataset_serialization._errors import CorruptDataError, SerializationError
from dataset_serialization._rows.form import Form
from dataset_serialization._rows.rows import Rows
from dataset_serialization._rows.table import Table
from dataset_serialization._store import opening
from dataset_serialization._store.core import arguments, labels, pin_conditions, splits, stored, stored_rows
from dataset_serialization._store.core.selection import ClientMapping, Selection
from dataset_serialization._store.core.splits import Split
from dataset_serialization._store.core.stored import Stored
from dataset_serialization._store.core.stored_rows import RowsFormat


class ArrayStore(ClientMapping[Rows, "ArrayStore"]):
    """A read-only mapping from a store's ids to `Rows`. Its calls give what a `ClientStore`'s do.

    Rows outlive the store, and pickle as their data. A pickled store opens the same store again.

    Example:
        >>> with ds.ClientStore("clients.store", "w") as store:
        ...     store.add_partitioned({"user": ["ann", "ann", "bo"], "stars": [5, 3, 4]}, "user")
        >>> with ds.arrays.open_store("clients.store") as clients:
        ...     clients["ann"][:]["stars"].tolist()
        [5, 3]
    """

    __module__ = "dataset_serialization.arrays"

    def __init__(self, clients: Selection, sides: tuple[Split, ...] = ()) -> None:
        self._clients, self._splits = clients, sides

    def __getitem__(self, client_id: str) -> Rows:
        client_id = arguments.client_id(client_id)
        return self._rows(client_id, self._clients.read(client_id), self._splits)

    def items(self) -> ItemsView[str, Rows]:
        """Returns the pairs of id and `Rows`. From a published store, many clients are fetched at the same time.

        Example:
            >>> with ds.ClientStore("clients.store", "w") as store:
            ...     store.add_partitioned({"user": ["ann", "ann", "bo"], "stars": [5, 3, 4]}, "user")
            >>> with ds.arrays.open_store("clients.store") as clients:
            ...     [(client_id, len(rows)) for client_id, rows in clients.items()]
            [('ann', 2), ('bo', 1)]
        """
        return _Items(self)

    def values(self) -> ValuesView[Rows]:
        """Returns every client's `Rows`, fetched as by `items`.

        Example:
            >>> with ds.ClientStore("clients.store", "w") as store:
            ...     store.add_partitioned({"user": ["ann", "ann", "bo"], "stars": [5, 3, 4]}, "user")
            >>> with ds.arrays.open_store("clients.store") as clients:
            ...     sum(len(rows) for rows in clients.values())
            3
        """
        return _Values(self)

    def _each(self) -> Iterator[tuple[str, Rows]]:
        """Yields each client's id and rows, and lets the source fetch ahead."""
        for (client_id, _, _), client in self._clients.source.read_each(self._clients.entries()):
            yield client_id, self._rows(client_id, client, self._splits)

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The user's own notes, as `ClientStore.metadata` gives them."""
        return types.MappingProxyType(stored.unpack_metadata(self._clients.source.metadata_bytes()))

    @overload
    def counts(self, by: None = None) -> dict[str, int]: ...

    @overload
    def counts(self, by: str | int) -> dict[str, dict[Any, int]]: ...

    def counts(self, by: str | int | None = None) -> dict[str, Any]:
        """Returns each client's number of elements, without reading them, or with `by` its `{label: count}`.

        `by` names a field, as for `ClientView.counts`.

        Example:
            >>> with ds.ClientStore("clients.store", "w") as store:
            ...     store.add_partitioned({"user": ["ann", "ann", "bo"], "stars": [5, 3, 4]}, "user")
            >>> with ds.arrays.open_store("clients.store") as clients:
            ...     clients.counts(), clients.counts(by="stars")
            ({'ann': 2, 'bo': 1}, {'ann': {3: 1, 5: 1}, 'bo': {4: 1}})
        """
        if by is None:
            return splits.counts(self._clients.entries(), self._splits, lambda client_id: len(self[client_id]))
        return self._clients.source.consistently(lambda: dict(self._count_labels(by)))

    def _count_labels(self, by: str | int) -> Iterator[tuple[str, labels.Counts]]:
        """Yields each client's id with the counts of a field's values."""
        source = self._clients.source
        if (document := source.spec_document()) is None:
            return
        form = Form(document)
        position = labels.find(form.build(labels.slots(len(form.leaves))), by)
        labels.check_is_label(by, form.leaves[position : position + 1])
        for (client_id, _, _), client in source.fetch_each(self._clients.entries()):
            with arguments.naming(client_id):
                counts = labels.of_table(_decoded(client_id, client, self._splits)[1], form.leaves[:position])
            yield client_id, counts

    def round(self, round_number: int, run: str = "default") -> dict[str, Rows]:
        """Returns a pinned cohort as it was then, with the pin's own split and not this mapping's.

        Raises:
            KeyError: the round is not pinned.
            SerializationError: it was pinned with preprocessing, which only TensorFlow can run.

        Example:
            >>> with ds.ClientStore("clients.store", "w") as store:
            ...     store.add_partitioned({"user": ["ann", "ann", "bo"], "stars": [5, 3, 4]}, "user")
            ...     store.pin_round(1, ["bo"])
            >>> with ds.arrays.open_store("clients.store") as clients:
            ...     clients.round(1)["bo"][:]["stars"].tolist()
            [4]
        """
        key, source = arguments.round_key(run, round_number), self._clients.source

        def read() -> dict[str, Rows]:
            pin = source.pinned(*key)
            _, steps = pin_conditions.separate(pin.steps)  # Rows read no file, and no seed changes them.
            sides = list(filter(None, map(splits.from_stored, steps)))
            if len(sides) < len(steps):
                raise SerializationError(
                    f"The store pinned {arguments.describe_round(*key)} with preprocessing, which needs TensorFlow. "
                    "Read it with ClientStore.round."
                )
            pairs = zip(pin.clients, source.fetch(pin.clients), strict=True)
            return {entry.client_id: self._rows(entry.client_id, client, sides) for entry, client in pairs}

        return source.consistently(read)

    def close(self) -> None:
        """Closes the store, for its subsets and splits too.

        Example:
            >>> with ds.ClientStore("clients.store", "w") as store:
            ...     store.add_partitioned({"user": ["ann", "ann", "bo"], "stars": [5, 3, 4]}, "user")
            >>> clients = ds.arrays.open_store("clients.store")
            >>> rows = clients["ann"]
            >>> clients.close()
            >>> len(rows)
            2
        """
        self._clients.source.close()

    def __enter__(self) -> "ArrayStore":
        self._clients.source.check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<ArrayStore of {self._clients.source.location!r}>"

    def __getstate__(self) -> dict[str, Any]:
        sides = [side.fields() for side in self._splits]
        return {**self._clients.source.state(), "chosen": self._clients.chosen(), "sides": sides}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._clients = Selection(opening.reopen(state), state["chosen"])
        self._splits = tuple(Split(**side) for side in state["sides"])

    def _over(self, clients: Selection) -> "ArrayStore":
        return ArrayStore(clients, self._splits)

    def _then(self, step: Split) -> "ArrayStore":
        return ArrayStore(self._clients, (*self._splits, step))

    def _sides(self) -> list[Split]:
        return list(self._splits)

    def _rows(self, client_id: str, client: Stored, sides: Iterable[Split]) -> Rows:
        with arguments.naming(client_id):
            return Rows(*_decoded(client_id, client, sides))


class _Items(ItemsView[str, Rows]):
    """The view that `ArrayStore.items` returns."""

    _mapping: ArrayStore

    def __iter__(self) -> Iterator[tuple[str, Rows]]:
        return self._mapping._each()


class _Values(ValuesView[Rows]):
    """The view that `ArrayStore.values` returns."""

    _mapping: ArrayStore

    def __iter__(self) -> Iterator[Rows]:
        return (rows for _, rows in self._mapping._each())


def _decoded(client_id: str, client: Stored, sides: Iterable[Split]) -> tuple[Form, Table]:
    """Returns the structure of a client's elements, and the rows that the splits keep."""
    rows_format = stored_rows.of_graph(client.graph)
    if rows_format is None:
        raise _not_rows(client)
    table, _ = rows_format.read(client.data)
    for side in sides:
        table = side.apply(client_id, table)
    return _form_of(rows_format), table


@functools.lru_cache(maxsize=16)
def _form_of(rows_format: RowsFormat) -> Form:
    """Returns the structure of the elements, after checking that the stored columns fit it."""
    form = Form(rows_format.element_spec)
    if tuple(form.leaves) != rows_format.leaves:
        raise CorruptDataError("The store is damaged: the columns do not fit the element spec.")
    return form


def _not_rows(client: Stored) -> SerializationError:
    """Returns the error for a client that only TensorFlow can read."""
    remedy = 'Write it with record="all".'
    if client.graph:
        return SerializationError(f"It is a pipeline, and not just its elements, so it needs TensorFlow. {remedy}")
    return SerializationError(
        "It is stored as a whole blob, which needs TensorFlow. If version 1 of the store wrote it, run "
        f"`dataset-serialization convert STORE NEW_STORE`. If it is more than its elements: {remedy}"
    )
