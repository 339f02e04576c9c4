"""Collects Arrow batches into a `Table`, in bounded memory, and finds the spec of its elements.

The spec depends on the data: lists that all have one length are a tensor of that size, and lists of lists are ragged
only if some row is not rectangular. So each column is collected in a form that serves every outcome, and the spec is
chosen at the end. A table that this package wrote says what its spec was. That *hint* is followed where the data
still fits it, since other programs keep a table's metadata when they change its columns.
"""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dataset_serialization._arrow import layout, refusals, values
from dataset_serialization._arrow.layout import FieldPath, Node, Notes
from dataset_serialization._arrow.sources import Source
from dataset_serialization._arrow.values import Level
from dataset_serialization._errors import CorruptDataError
from dataset_serialization._progress import progress
from dataset_serialization._rows import checking, strings
from dataset_serialization._rows import leaves as leaf_kinds
from dataset_serialization._rows.leaves import Leaf
from dataset_serialization._rows.spooling import OpenFile, Spooler
from dataset_serialization._rows.strings import Array, Strings
from dataset_serialization._rows.table import SHAPE, Column, Stacked, Table, Varying
from dataset_serialization._rows.writing import TableWriter
from dataset_serialization._structure import codec

_EXTENSION_NAME = b"ARROW:extension:name"  # In a field's metadata, for an extension type that is not registered.


@dataclasses.dataclass(frozen=True)
class Part:
    """A field of the elements, with all its rows.

    Attributes:
        document: the JSON of its spec.
        columns: its columns, in the order of a `Table`.
        follows_hint: whether its spec is the one that the table's metadata gave.
    """

    document: Any
    columns: Sequence[Any]
    follows_hint: bool = False


@dataclasses.dataclass(frozen=True)
class Imported:
    """A whole table that has been read.

    Attributes:
        count: the number of rows.
        parts: the fields of the elements, by the name of their column.
        source: where they came from.
        value_types: the Arrow type of each tensor's values.
    """

    count: int
    parts: Mapping[str, Part]
    source: Source
    value_types: Mapping[FieldPath, pa.DataType]

    def elements(self) -> tuple[Any, Table]:
        """Returns the JSON of the element spec, and the rows."""
        whole = _joined(self.parts, self.source.notes.spec, self.source.labels)
        return whole.document, Table(self.count, whole.columns)

    def without(self, name: str) -> "Imported":
        """Returns the table without one of its columns."""
        parts = {other: part for other, part in self.parts.items() if other != name}
        value_types = {path: kind for path, kind in self.value_types.items() if path[0] != name}
        return Imported(self.count, parts, self.source, value_types)

    def text_fields(self) -> list[FieldPath]:
        """Returns the string fields that came from text, as opposed to bytes."""
        return [path for path, kind in self.value_types.items() if values.is_text(kind)]

    def class_names(self) -> dict[str, list[str]]:
        """Returns the names of each label's classes, by the label's dotted name."""
        labels = {layout.dotted(path) for path, kind in self.value_types.items() if pa.types.is_integer(kind)}
        return {label: list(names) for label, names in self.source.notes.class_names.items() if label in labels}

    def as_keys(self, name: str, found: list[Any]) -> list[Any]:
        """Returns values of a column as keys. Those of a column of dates become text, such as `b"2024-02-29"`."""
        kind = self.value_types.get((name,), pa.null())
        if not (pa.types.is_timestamp(kind) or pa.types.is_date(kind)):
            return found
        return np.char.encode(_names_of_moments(np.array(found, "M8[ns]"), getattr(kind, "tz", None))).tolist()


def _names_of_moments(moments: np.ndarray, zone: str | None) -> np.ndarray:
    """Returns ISO text for each moment: the date for the start of a day in the time zone, and otherwise UTC."""
    names = np.datetime_as_string(moments, "auto")
    if zone is None:
        return names

    def local_days(moments: np.ndarray) -> np.ndarray:
        return pc.local_timestamp(pa.array(moments, pa.timestamp("ns", zone))).to_numpy().astype("M8[D]")

    # Not a test for 00:00, since a day on which summer time begins may start at 01:00.
    days = local_days(moments)
    starts_a_day = days != local_days(moments - np.timedelta64(1, "ns"))
    looks_like_a_day = moments == moments.astype("M8[D]")
    names = np.where(looks_like_a_day, np.datetime_as_string(moments, "m"), names)
    return np.where(starts_a_day, np.datetime_as_string(days), names)


def read(source: Source, open_file: OpenFile | None) -> Imported:
    """Reads a whole table. Large columns go to the files that `open_file` returns, or with None stay in memory."""
    count = 0
    with (
        contextlib.closing(source.batches) as batches,
        contextlib.closing(Spooler(open_file)) as spooler,
        progress("Reading rows", source.count) as advance,
    ):
        planner = _Planner(spooler, source.notes)
        collectors: dict[str, _Collector] = {}
        for batch in batches:
            collectors = collectors or planner.columns(batch)
            for collector, array in zip(collectors.values(), batch.columns, strict=True):
                collector.append(array, [], count)
            count += len(batch)
            advance(len(batch))
        if not planner.value_types:
            raise ValueError("The table has no columns that hold values.")
        parts = {name: collector.finish() for name, collector in collectors.items()}
    return Imported(count, parts, source, planner.value_types)


def _joined(parts: Mapping[str, Part], hint: Node | None, labels: Mapping[str, Any]) -> Part:
    """Returns fields in the hint's container if they are just what it had, and otherwise in a dict.

    `labels` has the dict's key for a name, where that is not the name itself.
    """
    if hint and hint.children.keys() == parts.keys() and all(part.follows_hint for part in parts.values()):
        positions = {name: child.position for name, child in hint.children.items()}
        document, flat_order, follows_hint = hint.document, sorted(parts, key=positions.__getitem__), True
    else:
        keys = {name: labels.get(name, name) for name in parts}
        items = [part.document for part in parts.values()]
        document = {"type": "dict", "keys": list(map(codec.encode, keys.values())), "items": items}
        flat_order, follows_hint = sorted(parts, key=keys.__getitem__), False
    return Part(document, [column for name in flat_order for column in parts[name].columns], follows_hint)


class _Planner:
    """Makes a collector for each field, from an empty array of the field's type.

    Attributes:
        value_types: the Arrow type of the values of each tensor that it has met.
    """

    def __init__(self, spooler: Spooler, notes: Notes) -> None:
        self._spooler, self._notes = spooler, notes
        self.value_types: dict[FieldPath, pa.DataType] = {}

    def columns(self, batch: pa.RecordBatch) -> dict[str, "_Collector"]:
        """Returns the collectors of a batch's columns."""
        return self._fields(list(batch.schema), batch[:0].columns, (), [], self._notes.spec)

    def _fields(
        self, fields: list[pa.Field], arrays: list[pa.Array], path: FieldPath, outer: list[Level], hint: Node | None
    ) -> dict[str, "_Collector"]:
        collectors: dict[str, _Collector] = {}
        for field, array in zip(fields, arrays, strict=True):
            own_path = (*path, field.name)
            if field.name in collectors:
                raise ValueError(
                    f"The table has two fields named {layout.dotted(own_path)!r}. Rename one, or {refusals.LEAVE_OUT}."
                )
            try:
                collectors[field.name] = self._field(
                    field, array, own_path, outer, hint and hint.children.get(field.name)
                )
            except refusals.Unfit as unfit:
                raise unfit.in_row(layout.dotted(own_path), 0) from None
        return collectors

    def _field(self, field: pa.Field, array: pa.Array, path: FieldPath, outer: list[Level], hint: Any) -> "_Collector":
        extension = getattr(field.type, "extension_name", None)
        if extension is None and _EXTENSION_NAME in (field.metadata or {}):
            extension = field.metadata[_EXTENSION_NAME].decode(errors="replace")
            values.check_extension(extension)
        levels, inner = values.without_lists(array)
        levels = outer + levels
        is_struct = pa.types.is_struct(inner.type)
        is_media = is_struct and path in self._notes.media and inner.type.get_field_index("bytes") >= 0
        if is_media or not is_struct:
            inner = inner.field("bytes") if is_media else inner
            self.value_types[path] = inner.type
            return _Tensor(path, values.to_vector(inner), levels, is_media, hint, self._spooler)
        fields = list(inner.type)
        is_tensor = extension == values.VARIABLE_SHAPE_TENSOR or (hint and hint.leaf and not hint.children)
        if is_tensor and not levels and tuple(field.name for field in fields) == layout.SHAPED_PARTS:
            if "permutation" in f"{field.type} {field.metadata}":
                raise refusals.unknown_type("a variable-shape tensor with permuted axes")
            children = self._fields(fields, inner.flatten(), path, [], None)
            self.value_types[path] = self.value_types.pop((*path, "data"))
            return _ShapedTensor(path, children, hint)
        return _Struct(path, self._fields(fields, inner.flatten(), path, levels, hint), hint)


class _Collector:
    """Collects one field of the elements."""

    def __init__(self, path: FieldPath, hint: Node | None) -> None:
        self._name, self._hint = layout.dotted(path), hint

    def append(self, array: pa.Array, outer: list[Level], first_row: int) -> None:
        """Appends the field's values from a batch that starts at `first_row`. `outer` are the lists around them."""
        raise NotImplementedError

    def finish(self) -> Part:
        """Returns the field. Call it once every field has all its rows."""
        raise NotImplementedError

    def _in_rows(self, convert: Any, array: pa.Array, outer: list[Level], first_row: int) -> Any:
        """Returns `convert(array)`, or raises an error that names the first row that it refuses."""

        def convert_first(rows: int) -> Any:
            for level in outer:
                rows = int(level.sizes[:rows].sum())
            return convert(array[:rows])

        return refusals.converted(convert_first, len(outer[0].sizes) if outer else len(array), self._name, first_row)


class _Struct(_Collector):
    """Collects a struct as a dict. A list of structs becomes a dict of lists, as tensors cannot hold dicts."""

    def __init__(self, path: FieldPath, children: dict[str, _Collector], hint: Node | None) -> None:
        super().__init__(path, hint)
        self._children = children

    def append(self, array: pa.Array, outer: list[Level], first_row: int) -> None:
        levels, structs = self._in_rows(values.without_lists, array, outer, first_row)
        for name, child in self._children.items():
            child.append(structs.field(name), outer + levels, first_row)

    def finish(self) -> Part:
        part = _joined({name: child.finish() for name, child in self._children.items()}, self._hint, {})
        if part.follows_hint and self._hint and self._hint.leaf:  # The three parts of a sparse tensor.
            self._check(self._hint.leaf, part.columns, "indices")
        return part

    def _check(self, leaf: Leaf, columns: Sequence[Column], what: str) -> None:
        """Refuses parts that do not make a tensor together."""
        try:
            checking.check([leaf], Table(_row_count(columns[0]), columns))
        except CorruptDataError:
            raise ValueError(f"The column {self._name!r} has a tensor whose {what} do not fit its values.") from None


class _ShapedTensor(_Struct):
    """Collects tensors that each come as their flat values and their shape."""

    def finish(self) -> Part:
        parts = {name: child.finish() for name, child in self._children.items()}
        data, shape = parts.values()
        are_vectors = all(len(part.document.get("shape", ())) == 1 for part in (data, shape))
        if not are_vectors or "int" not in shape.document["dtype"]:
            return _joined(parts, None, {})
        flat, offsets = checking.as_vectors(data.columns[0])
        [shapes], dtype = shape.columns, data.document["dtype"]
        column = Varying(flat, offsets, dataclasses.replace(shapes, values=shapes.values.astype(np.int64, copy=False)))
        self._check(leaf_kinds.tensor(dtype, None), [column], "sizes")
        known: Any = None  # The size of each axis that has only one. It stays None if the ranks differ.
        if isinstance(shapes, Stacked):
            known = tuple(_only_size(set(np.unique(sizes)[:2].tolist())) for sizes in np.asarray(shapes.values).T)
        if self._hint and self._fits(self._hint.leaf, dtype, known):
            return Part(self._hint.document, [column], follows_hint=True)
        leaf = leaf_kinds.tensor(dtype, known)
        return Part(
            _document_of(leaf), [Stacked(flat.reshape((len(offsets) - 1, *known))) if leaf.is_fixed else column]
        )

    @staticmethod
    def _fits(hinted: Leaf | None, dtype: str, known: Any) -> bool:
        """Returns whether tensors of that dtype and those known sizes are values of a leaf whose shape may vary."""
        if hinted is None or (hinted.kind, hinted.dtype) != (leaf_kinds.DENSE, dtype) or hinted.is_fixed:
            return False
        return hinted.shape is None or (known is not None and hinted.fits(known))


class _Tensor(_Collector):
    """Collects single values, or nested lists of them, as a dense or a ragged tensor for each row."""

    def __init__(
        self, path: FieldPath, empty: Array, levels: list[Level], is_media: bool, hint: Node | None, spooler: Spooler
    ) -> None:
        """`empty` has the dtype of the values, and `levels` the types of the lists around them."""
        self._dtype = leaf_kinds.STRING if isinstance(empty, Strings) else empty.dtype.name
        hinted = hint.leaf if hint and not hint.children else None
        if not (
            hinted and hinted.dtype == self._dtype and hinted.shape is not None and len(hinted.shape) == len(levels)
        ):
            hint = hinted = None
        super().__init__(path, hint)
        self._is_media = is_media
        # The sizes that each level's lists have had. Two are enough to know that they differ.
        self._sizes = [set() if level.fixed_size is None else {level.fixed_size} for level in levels]
        self._values = TableWriter([leaf_kinds.tensor(self._dtype, (None,))], spooler)
        # The tensors are dense if they can be, and otherwise ragged down to the last level of lists that may differ.
        last_varying = max((axis for axis, level in enumerate(levels) if level.fixed_size is None), default=0)
        kinds = [(0, "int64"), (last_varying, "int64"), *([_ragged_axes_of(hinted)] if hinted else [])]
        self._forms = {kind: _Form(len(levels), *kind, spooler) for kind in dict.fromkeys(kinds)}
        self._fallback = self._forms[last_varying, "int64"]

    def append(self, array: pa.Array, outer: list[Level], first_row: int) -> None:
        levels, flat = self._in_rows(self._taken_apart, array, outer, first_row)
        levels = outer + levels
        count = len(levels[0].sizes) if levels else len(flat)
        if not count:
            return
        for seen, level in zip(self._sizes, levels, strict=True):
            if level.fixed_size is None and len(level.sizes) and len(seen) < 2:
                seen.update((int(level.sizes.min()), int(level.sizes.max())))
        if len(levels) <= 1 and all(len(seen) == 1 for seen in self._sizes):  # The usual case, which needs no offsets.
            self._values.append(Table(count, [Stacked(flat.reshape((count, len(flat) // count)))]))
            return
        bounds = _row_bounds(levels, count)
        self._values.append(Table(count, [Varying(flat, bounds[-1])]))
        for form in self._forms.values():
            form.append(levels, bounds)

    def _taken_apart(self, array: pa.Array) -> tuple[list[Level], Array]:
        levels, inner = values.without_lists(array)
        if self._is_media:
            inner = inner.field("bytes")
            if inner.null_count:
                # A table that names a file is no reason to open it.
                remedy = f"Read the table with Hugging Face's datasets and pass that, or {refusals.LEAVE_OUT}."
                raise refusals.Unfit("a file's name in place of its bytes", remedy)
        return levels, values.to_vector(inner)

    def finish(self) -> Part:
        if self._hint and self._hint.leaf and self._fits(self._hint.leaf):
            return Part(self._hint.document, self._columns(self._hint.leaf), follows_hint=True)
        shape = [_only_size(seen) for seen in self._sizes]
        if self._forms[0, "int64"].is_possible:
            leaf = leaf_kinds.tensor(self._dtype, tuple(shape))
        else:
            ragged_rank = self._fallback.ragged_rank
            shape[1 : ragged_rank + 1] = [None] * ragged_rank
            leaf = leaf_kinds.ragged(self._dtype, tuple(shape), ragged_rank, "int64")
        return Part(_document_of(leaf), self._columns(leaf))

    def _fits(self, leaf: Leaf) -> bool:
        """Returns whether every row is a value of this leaf."""
        sizes_fit = all(
            size is None or seen <= {size} for size, seen in zip(leaf.shape or (), self._sizes, strict=True)
        )
        return sizes_fit and self._forms[_ragged_axes_of(leaf)].is_possible

    def _columns(self, leaf: Leaf) -> list[Column]:
        """Returns the rows as the columns of a leaf that they fit."""
        rows: Any = self._values.finish()
        [vectors], field = rows.columns, leaf_kinds.fields([leaf])[0]
        shapes, splits = self._forms[_ragged_axes_of(leaf)].finish(field)
        if field.is_fixed:
            return [Stacked(vectors.values.reshape((rows.count, *field.shape))), *splits]  # type: ignore[misc]
        if shapes is None:
            return [vectors, *splits]
        flat, offsets = checking.as_vectors(vectors)
        return [Varying(flat, offsets, shapes), *splits]


class _Form:
    """Collects the shapes and row splits with which nested lists are tensors of one ragged rank, or dense for 0.

    Attributes:
        is_possible: false once a row's lists were not rectangular below the ragged axes.
    """

    def __init__(self, rank: int, ragged_rank: int, splits_dtype: str, spooler: Spooler) -> None:
        self.ragged_rank, self.is_possible = ragged_rank, True
        self._dense_rank = rank - ragged_rank  # That of the flat values. A vector needs no column of shapes.
        self._splits_dtype = splits_dtype
        splits = [leaf_kinds.tensor(splits_dtype, (None,))] * ragged_rank
        self._writer = TableWriter([SHAPE] * (self._dense_rank > 1) + splits, spooler)

    def append(self, levels: list[Level], bounds: list[np.ndarray]) -> None:
        """Appends some rows. `bounds` is what `_row_bounds` returns for them."""
        if not self.is_possible:
            return
        columns: list[Column] = []
        if self._dense_rank > 1:
            inner = [_size_in_each_row(levels[axis], bounds[axis]) for axis in range(self.ragged_rank + 1, len(levels))]
            if any(sizes is None for sizes in inner):
                self.is_possible = False
                return
            columns.append(Stacked(np.column_stack([np.diff(bounds[self.ragged_rank + 1]), *inner])))  # type: ignore[list-item]
        for axis in range(1, self.ragged_rank + 1):
            # Each row has splits of its own, which start at 0.
            offsets, starts, stops = strings.offsets_of(levels[axis].sizes), bounds[axis][:-1], bounds[axis][1:] + 1
            splits = offsets[strings.positions_in(starts, stops)] - np.repeat(offsets[starts], stops - starts)
            columns.append(Varying(splits.astype(self._splits_dtype, copy=False), strings.offsets_of(stops - starts)))
        self._writer.append(Table(len(bounds[0]) - 1, columns))

    def finish(self, field: Leaf) -> tuple[Stacked | None, list[Column]]:
        """Returns the column of the flat values' shapes, if they need one, and the columns of row splits."""
        columns: list[Any] = list(self._writer.finish().columns)
        if self._dense_rank <= 1:
            return None, columns
        stored = columns.pop(0).values
        shapes = stored.reshape(len(stored), self._dense_rank)
        for axis, size in enumerate(field.shape or ()):
            if size is not None and not shapes[:, axis].all():  # An empty row could not show the size that others have.
                shapes = shapes if shapes.flags.owndata else shapes.copy()
                shapes[:, axis] = size
        return Stacked(shapes), columns


def _row_bounds(levels: list[Level], count: int) -> list[np.ndarray]:
    """Returns, for each level and lastly for the values, the offsets that divide its items among `count` rows."""
    bounds = [np.arange(count + 1)]
    for sizes, fixed_size in levels:
        bounds.append(strings.offsets_of(sizes)[bounds[-1]] if fixed_size is None else bounds[-1] * fixed_size)
    return bounds


def _size_in_each_row(level: Level, bounds: np.ndarray) -> np.ndarray | None:
    """Returns the one size that a level's lists have in each row, or None if a row has two. A row with none gets 0."""
    if level.fixed_size is not None:
        return np.full(len(bounds) - 1, level.fixed_size)
    list_counts = np.diff(bounds)
    sizes = np.zeros(len(list_counts), np.int64)
    sizes[list_counts > 0] = level.sizes[bounds[:-1][list_counts > 0]]
    return sizes if np.array_equal(np.repeat(sizes, list_counts), level.sizes) else None


def _only_size(sizes: set[int]) -> int | None:
    return next(iter(sizes)) if len(sizes) == 1 else None


def _ragged_axes_of(leaf: Leaf) -> tuple[int, str]:
    """Returns a leaf's ragged rank, which is 0 for a dense one, and the dtype of its row splits."""
    splits = leaf.parts[1:]
    return len(splits), splits[0].dtype if splits else "int64"


def _row_count(column: Any) -> int:
    return len(column.offsets) - 1 if isinstance(column, Varying) else len(column.values)


def _document_of(leaf: Leaf) -> Any:
    """Returns the JSON of the spec of a dense leaf, or of a ragged one with int64 row splits."""
    shape = None if leaf.shape is None else list(leaf.shape)
    if leaf.kind == leaf_kinds.DENSE:
        return {"type": "tensor", "dtype": leaf.dtype, "shape": shape}
    dtypes = [{"type": "dtype", "value": name} for name in (leaf.dtype, "int64")]
    return {"type": "ragged", "state": [{"type": "shape", "value": shape}, dtypes[0], len(leaf.parts) - 1, dtypes[1]]}
