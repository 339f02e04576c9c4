"""Reads the elements of a table as NumPy arrays, in their containers."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from dataset_serialization import _pickling
from dataset_serialization._rows import leaves as leaf_kinds
from dataset_serialization._rows import strings
from dataset_serialization._rows.batching import Schedule
from dataset_serialization._rows.form import Form
from dataset_serialization._rows.leaves import Leaf
from dataset_serialization._rows.strings import Strings
from dataset_serialization._rows.table import Column, Selection, Stacked, Table

_PUBLIC = "dataset_serialization.arrays"


class Ragged(NamedTuple):
    """A ragged tensor: row `i` is `values[row_splits[i] : row_splits[i + 1]]`. `values` may be ragged in turn."""

    values: Any
    row_splits: np.ndarray


class Sparse(NamedTuple):
    """A sparse tensor: `values[i]` lies at `indices[i]` in an array of zeros with the shape `dense_shape`."""

    indices: np.ndarray
    values: np.ndarray
    dense_shape: np.ndarray


class Origin(Protocol):
    """Says where rows came from, so that a pickle can hold it instead of them.

    Its `str` must be the same in every process.
    """

    def reopen(self) -> "Rows":
        """Returns the rows again."""

    def reduction(self) -> tuple[Any, ...]:
        """Returns the function of `_pickling` that reopens the rows, and its arguments."""


class Rows:
    """The elements of a dataset, by number, as read-only NumPy arrays.

    `rows[3]` is one element. `rows[10:20]` and `rows[[5, 1]]` are batches, in the same containers. In a batch, a leaf
    whose shape differs between the elements of the dataset is an array of objects.
    """

    __slots__ = ("_form", "_origin", "_read_attributes", "_table")

    def __init__(
        self,
        form: Form,
        table: Table,
        origin: Origin | None = None,
        read_attributes: Callable[[], Mapping[str, Any]] | None = None,
    ) -> None:
        self._form, self._table, self._origin, self._read_attributes = form, table, origin, read_attributes

    def __len__(self) -> int:
        return self._table.count

    def __iter__(self) -> Iterator[Any]:
        return map(self._element, range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        count = self._table.count
        if isinstance(key, slice):
            start, stop, step = key.indices(count)
            return self._batch(slice(start, max(start, stop)) if step == 1 else np.arange(start, stop, step))
        if type(key) is not int and np.ndim(key):
            return self._batch(_row_numbers(key, count))
        try:
            index = operator.index(key)
        except TypeError:
            raise TypeError(f"Rows take an integer, a slice or a list of integers, not {key!r:.100}.") from None
        if not -count <= index < count:
            raise IndexError(f"There is no row {index} among {count} rows.")
        return self._element(index % count)

    def batches(
        self,
        batch_size: int,
        *,
        seed: int | None = None,
        epochs: int | range = 1,
        start: int = 0,
        shard: tuple[int, int] | None = None,
        even_shards: bool = False,
        drop_remainder: bool = False,
    ) -> "Batches":
        """Returns the batches of a training run, as an iterable that has a `len`. Every `iter()` gives the same.

        Each batch is what `rows[[...]]` gives, and none spans two epochs.

        Args:
            batch_size: the number of rows in a batch.
            seed: makes each epoch a full shuffle, which depends only on the seed, the epoch's number and `len(rows)`.
                With none, the rows come in order.
            epochs: a `range` of epoch numbers, or `n` for `range(n)`.
            start: leaves out the first batches, before sharding: as many as all the workers together have done.
            shard: `(index, count)` gives every `count`-th of the remaining batches, from the one at `index`.
            even_shards: whether to leave out the last batches if there is not one for each worker.
            drop_remainder: whether to leave out each epoch's short batch.

        Example:
            >>> rows = ds.arrays.load_arrays(ds.serialize_dataset(tf.data.Dataset.from_tensor_slices(np.arange(5))))
            >>> [batch.tolist() for batch in rows.batches(2)]
            [[0, 1], [2, 3], [4]]
            >>> len(rows.batches(2, seed=7, epochs=10, start=12, shard=(0, 2)))
            9
        """
        return Batches(self, Schedule.checked(batch_size, seed, epochs, start, shard, even_shards, drop_remainder))

    def __repr__(self) -> str:
        return f"<Rows: {len(self)} elements{f' of {self._origin}' if self._origin else ''}>"

    def __reduce__(self) -> Any:
        if self._origin is not None:
            return self._origin.reduction()
        return _pickling.unpickle_packed_rows, (self._form, self._form.packer.pack(self._table))

    def _contents(self) -> tuple[Any, Table, Mapping[str, Any]]:
        """Returns the JSON of the element spec, the columns, and the attributes of the dataset that was written."""
        return self._form.element_spec, self._table, self._read_attributes() if self._read_attributes else {}

    def _element(self, index: int) -> Any:
        columns = iter(self._table.columns)
        leaves = enumerate(self._form.leaves)
        return self._form.build([self._value(position, leaf, columns, index) for position, leaf in leaves])

    def _value(self, position: int, leaf: Leaf, columns: Iterator[Column], index: int) -> Any:
        """Returns one leaf of the row `index`. It advances `columns` past the columns of that leaf."""
        if leaf.kind == leaf_kinds.DENSE:
            return _tensor(leaf, next(columns), index)
        if leaf.kind == leaf_kinds.DATASET:
            return Rows(self._form.inner[position], next(columns).row(index))
        parts = [_tensor(part, next(columns), index) for part in leaf.parts]
        return _sparse(*parts) if leaf.kind == leaf_kinds.SPARSE else _ragged(parts[0], parts[1:])

    def _batch(self, rows: Selection) -> Any:
        values, columns = [], iter(self._table.columns)
        for position, leaf in enumerate(self._form.leaves):
            own = [next(columns) for _ in range(1 if leaf.kind == leaf_kinds.DATASET else len(leaf.parts) or 1)]
            if len(own) == 1 and type(own[0]) is Stacked:
                batch = own[0][rows].values
                batch = batch.to_numpy() if isinstance(batch, Strings) else batch
            else:
                numbers = range(rows.start, rows.stop) if isinstance(rows, slice) else rows.tolist()
                batch = np.fromiter((self._value(position, leaf, iter(own), i) for i in numbers), object, len(numbers))
            batch.setflags(write=False)
            values.append(batch)
        return self._form.build(values)


class Batches:
    """The batches that `Rows.batches` returns."""

    def __init__(self, rows: Rows, schedule: Schedule) -> None:
        self._rows, self._schedule = rows, schedule

    def __len__(self) -> int:
        return len(self._schedule.steps(len(self._rows)))

    def __iter__(self) -> Iterator[Any]:
        return map(self._rows._batch, self._schedule.selections(len(self._rows)))

    def __repr__(self) -> str:
        return f"<Batches of {self._schedule.batch_size} from {self._rows!r}>"

    def __reduce__(self) -> Any:
        """Pickles as the public call that made it, so that a pickle holds no private name."""
        return operator.methodcaller("batches", **vars(self._schedule)), (self._rows,)


for _class in (Ragged, Sparse, Rows):
    _class.__module__ = _PUBLIC


def from_packed(form: Form, data: bytes) -> Rows:
    """Returns the rows in a packed table. The pickles of release 2 name this function, so it must not move."""
    return Rows(form, form.packer.unpack(data))


def _reopen(origin: Origin) -> Rows:
    """Restores rows that were pickled as their origin. Only the pickles of release 2 call this."""
    return origin.reopen()


def _row_numbers(key: Any, count: int) -> np.ndarray:
    """Turns a list of indices, which may be negative, or a boolean mask into checked row numbers."""
    numbers = np.asarray(key)
    if numbers.dtype == bool and numbers.shape == (count,):
        return np.flatnonzero(numbers)
    if isinstance(key, tuple) or numbers.ndim != 1 or (numbers.size and numbers.dtype.kind not in "iu"):
        raise TypeError(f"A batch takes a list of integers, or one boolean for each row, not {key!r:.100}.")
    for index in (int(numbers.min()), int(numbers.max())) if numbers.size else ():
        if not -count <= index < count:
            raise IndexError(f"There is no row {index} among {count} rows.")
    return numbers.astype(np.int64) % max(count, 1)


def _tensor(leaf: Leaf, column: Column, index: int) -> Any:
    """Returns one row of a column, read-only, after checking that its shape fits the leaf."""
    value = column.row(index)
    if type(column) is not Stacked and not leaf.fits(getattr(value, "shape", ())):
        raise strings.bad_offsets()
    if type(value) is np.ndarray:
        value.setflags(write=False)
    return value


def _ragged(values: Any, nested_splits: Sequence[np.ndarray]) -> Any:
    """Builds a `Ragged` from flat values and row splits, the outermost first, after checking the splits."""
    rows = len(values)
    for splits in reversed(nested_splits):
        if not len(splits) or splits[0] != 0 or splits[-1] != rows:
            raise strings.bad_offsets()
        strings.check_offsets(splits, rows)
        values, rows = Ragged(values, splits), len(splits) - 1
    return values


def _sparse(indices: np.ndarray, values: np.ndarray, dense_shape: np.ndarray) -> Sparse:
    if len(indices) != len(values):
        raise strings.bad_offsets()
    return Sparse(indices, values, dense_shape)
