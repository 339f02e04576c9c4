"""Turns single elements, as nests of NumPy values, into a client. Each is checked against the spec."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from dataset_serialization._errors import CorruptDataError
from dataset_serialization._options import WriterOptions
from dataset_serialization._rows import checking, writing
from dataset_serialization._rows import leaves as leaf_kinds
from dataset_serialization._rows.form import Form
from dataset_serialization._rows.leaves import Leaf
from dataset_serialization._rows.strings import Array, Strings
from dataset_serialization._rows.table import Stacked, Table
from dataset_serialization._store.core import labels, stored_rows
from dataset_serialization._store.core.stored import Stored
from dataset_serialization._structure import containers


class ElementCoder:
    """Packs the elements of one spec, which it is given as JSON, and joins them into clients."""

    def __init__(self, element_spec: Any) -> None:
        self._form = Form(element_spec)
        leaves = self._form.leaves
        if not leaves or any(leaf.kind == leaf_kinds.DATASET for leaf in leaves):
            raise ValueError("element_spec must describe one element, as a nest of dense, ragged or sparse tensors.")
        self._shape = self._form.build(labels.slots(len(leaves)))
        self._has_parts = any(leaf.parts for leaf in leaves)

    def __reduce__(self) -> Any:
        return ElementCoder, (self._form.element_spec,)

    def pack(self, element: Any) -> bytes:
        """Returns one element as bytes, after checking it against the spec."""
        found = sorted(_leaves(self._shape, element, "element"), key=lambda item: item[0])
        pairs = zip(self._form.leaves, found, strict=True)
        table = Table(1, [Stacked(part) for leaf, (_, value, place) in pairs for part in _parts(leaf, value, place)])
        if self._has_parts:
            try:
                checking.check(self._form.leaves, table)
            except CorruptDataError:
                raise ValueError("The parts of a ragged or sparse value do not fit each other.") from None
        return self._form.packer.pack(table)

    def client(self, packed: Iterable[bytes]) -> Stored:
        """Returns the stored client that holds these packed elements, in their order."""
        writer = writing.TableWriter(self._form.leaves)
        for element in packed:
            writer.append(self._form.packer.unpack(element))
        rows_format = stored_rows.for_spec(self._form.element_spec, self._form.leaves)
        return rows_format.write(writer.finish(), WriterOptions(max_serialized_size_bytes=None))


def _leaves(shape: Any, value: Any, place: str) -> Iterator[tuple[int, Any, str]]:
    """Yields each leaf's position, value and path. Fields match by name where both have names, or else by position."""
    if isinstance(shape, labels.Slot):
        yield shape, value, place
        return
    if not labels.is_container(shape):  # None, or a constant field of an extension type.
        if value is not shape and (isinstance(value, np.ndarray) or value != shape):
            raise ValueError(f"The spec has {shape!r} at {place}, and the element has {value!r:.100}.")
        return
    names, shapes = containers.children(shape)
    own_names, values = containers.children(value) if labels.is_container(value) else (None, None)
    if names and own_names:
        values = [values[own_names.index(name)] for name in names] if set(names) == set(own_names) else None  # type: ignore[index]
    elif isinstance(shape, Mapping) != isinstance(value, Mapping):  # A dict's fields have no order to go by.
        values = None
    if values is None or len(values) != len(shapes):
        wanted = f"the fields {names}" if names else f"{len(shapes)} fields"
        raise ValueError(f"The spec has {wanted} at {place}, and the element has {own_names or value!r:.200}.")
    for label, inner_shape, inner_value in zip(names or range(len(shapes)), shapes, values, strict=True):
        yield from _leaves(inner_shape, inner_value, f"{place}[{label!r}]")


def _parts(leaf: Leaf, value: Any, place: str) -> list[Array]:
    """Returns the value's dense arrays, each with one more axis in front."""
    if leaf.kind == leaf_kinds.DENSE:
        return [_row(leaf, value, place)]
    try:
        if leaf.kind == leaf_kinds.SPARSE:
            parts = [value.indices, value.values, value.dense_shape]
        else:
            parts = [value]
            for _ in leaf.parts[1:]:
                parts = [parts[0].values, *parts[1:], parts[0].row_splits]
    except AttributeError:
        kind = "Sparse" if leaf.kind == leaf_kinds.SPARSE else f"Ragged, {len(leaf.parts) - 1} deep"
        raise TypeError(f"{place} must be a dataset_serialization.arrays.{kind}, not {value!r:.100}.") from None
    rows: list[Any] = [_row(part, held, place) for part, held in zip(leaf.parts, parts, strict=True)]
    if leaf.kind == leaf_kinds.SPARSE:
        fits = leaf.fits(rows[2][0].tolist()) and ((rows[0] >= 0) & (rows[0] < rows[2])).all()
    else:
        lengths = [np.array([rows[1].shape[1] - 1]), *(np.diff(splits[0]) for splits in rows[1:])]
        fits = all(
            size is None or (found == size).all() for size, found in zip(leaf.shape or (), lengths, strict=False)
        )
    if not fits:
        raise ValueError(f"{place} does not fit its own shape, or the spec's {leaf.shape}.")
    return rows


def _row(leaf: Leaf, value: Any, place: str) -> Array:
    """Returns a dense value as a column of one row, after checking its dtype and its shape."""
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{place} is a masked array, whose mask would be lost. Call its filled().")
    try:
        row = (
            _strings(value) if leaf.dtype == leaf_kinds.STRING else _numbers(value, leaf_kinds.numpy_dtype(leaf.dtype))
        )
    except (TypeError, ValueError, ArithmeticError) as error:
        raise ValueError(f"The spec has {leaf.dtype} at {place}, and the element does not: {error}") from None
    if not leaf.fits(row.shape[1:]):
        raise ValueError(f"The spec has the shape {leaf.shape} at {place}, and the element has {row.shape[1:]}.")
    return row


def _strings(value: Any) -> Strings:
    return Strings.of(np.array(value, dtype=object)[None])


def _numbers(value: Any, dtype: np.dtype) -> np.ndarray:
    """Returns numbers as one row. NumPy's must have the dtype, and Python's take it as in `tf.constant`."""
    if hasattr(value, "dtype"):
        array = np.asarray(value)
        if array.dtype != dtype and array.dtype.newbyteorder("=") != dtype:
            raise TypeError(f"it has {array.dtype}.")
        return array.astype(dtype, copy=False)[None]
    if isinstance(value, (list, tuple)) and any(map(_is_container_or_array, value)):
        return np.concatenate([_numbers(item, dtype) for item in value])[None]
    given = np.array(value, dtype=object)
    kinds = {"b": "b", "i": "iu", "u": "iu", "c": "iufc"}.get(dtype.kind, "iuf")
    if any(np.asarray(number).dtype.kind not in kinds for number in given.flat):
        raise TypeError(f"it has {value!r:.100}.")
    limits = np.iinfo(dtype) if dtype.kind in "iu" else None
    if limits and not all(limits.min <= number <= limits.max for number in given.flat):
        raise OverflowError(f"{value!r:.100} is out of range.")
    return (given.astype(dtype) if dtype.kind in "biu" else _rounded(given, dtype))[None]


def _is_container_or_array(value: Any) -> bool:
    return isinstance(value, (list, tuple)) or hasattr(value, "dtype")


def _rounded(given: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Returns Python's numbers in a float or complex dtype, and raises for one that overflows it."""
    with np.errstate(over="raise"):
        return given.astype(complex if dtype.kind == "c" else float).astype(dtype)
