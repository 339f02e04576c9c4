"""Describes the leaves of an element spec, and the columns that each is stored as."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

Shape = tuple[int | None, ...] | None

DENSE, RAGGED, SPARSE, DATASET, ENCODED = "dense", "ragged", "sparse", "dataset", "encoded"
STRING = "string"
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_NUMPY_NAMES = {
    **{name: name for name in (*_INTEGERS, "bool", "float16", "float32", "float64", "complex64", "complex128")},
    **{f"q{name}": name for name in ("int8", "int16", "int32", "uint8", "uint16")},
}
# TensorFlow's names for the dtypes that are stored raw, as the bytes that they have in memory.
RAW_DTYPES = frozenset({*_NUMPY_NAMES, "bfloat16"})


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One of the tensors that tf.data passes for each element.

    Attributes:
        kind: `DENSE`, `RAGGED`, `SPARSE`, `DATASET`, or `ENCODED` for a value that only TensorFlow can read.
        dtype: TensorFlow's name for the dtype.
        parts: the dense tensors that a ragged, sparse or encoded value is stored as; the leaves of a dataset.
    """

    kind: str
    dtype: str = ""
    shape: Shape = ()
    parts: tuple["Leaf", ...] = ()

    @functools.cached_property
    def is_fixed(self) -> bool:
        """Whether it is a dense tensor of the same shape in every element."""
        return self.kind == DENSE and self.shape is not None and None not in self.shape

    def fits(self, shape: Sequence[int]) -> bool:
        """Returns whether a tensor of this concrete shape is compatible with the leaf's shape."""
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(a in (None, b) for a, b in zip(self.shape, shape, strict=True))


def tensor(dtype: str, shape: Shape) -> Leaf:
    """Returns the leaf for a dense tensor. If its dtype has no raw form, the leaf is encoded as one string."""
    if dtype == STRING or dtype in RAW_DTYPES:
        return Leaf(DENSE, dtype, shape)
    return Leaf(ENCODED, dtype, shape, (Leaf(DENSE, STRING),))


def ragged(dtype: str, shape: Shape, ragged_rank: int | None, splits_dtype: str) -> Leaf:
    """Returns the leaf for a ragged tensor. Its parts are the flat values, then the row splits from the outermost.

    With an unknown rank, or a dtype that has no raw form, the leaf is encoded instead.
    """
    if not shape or ragged_rank is None or tensor(dtype, ()).kind != DENSE:
        return tensor("variant", None)
    values = Leaf(DENSE, dtype, (None, *shape[ragged_rank + 1 :]))
    return Leaf(RAGGED, dtype, shape, (values, *[Leaf(DENSE, splits_dtype, (None,))] * ragged_rank))


def sparse(dtype: str, shape: Shape) -> Leaf:
    """Returns the leaf for a sparse tensor. Its parts are the indices, the values and the dense shape.

    With no known dimension, or a dtype that has no raw form, the leaf is encoded instead.
    """
    if not shape or tensor(dtype, ()).kind != DENSE:
        return tensor("variant", None)
    parts = Leaf(DENSE, "int64", (None, len(shape))), Leaf(DENSE, dtype, (None,)), Leaf(DENSE, "int64", (len(shape),))
    return Leaf(SPARSE, dtype, shape, parts)


def dataset(leaves: Sequence[Leaf]) -> Leaf:
    """Returns the leaf for a nested dataset whose elements have these leaves."""
    return Leaf(DATASET, parts=tuple(leaves))


def fields(leaves: Sequence[Leaf]) -> list[Leaf]:
    """Returns what each column holds for these leaves: a dense tensor or a nested dataset."""
    return [field for leaf in leaves for field in ((leaf,) if leaf.kind in (DENSE, DATASET) else leaf.parts)]


def is_valid(leaf: Leaf) -> bool:
    """Returns whether a leaf that `from_json` read is one that `tensor`, `ragged`, `sparse` or `dataset` can make."""
    if leaf.kind == DATASET:
        return bool(leaf.parts) and all(map(is_valid, leaf.parts))
    if leaf.kind == RAGGED:
        return leaf == ragged(leaf.dtype, leaf.shape, len(leaf.parts) - 1, leaf.parts[-1].dtype)
    is_known = leaf.dtype in (STRING, "variant", *RAW_DTYPES) or leaf.dtype.startswith(("float", "int", "uint"))
    return is_known and leaf == (sparse if leaf.kind == SPARSE else tensor)(leaf.dtype, leaf.shape)


def to_json(leaves: Sequence[Leaf]) -> list[Any]:
    return [[leaf.kind, leaf.dtype, leaf.shape, to_json(leaf.parts)] for leaf in leaves]


def from_json(nodes: list[Any]) -> tuple[Leaf, ...]:
    """Undoes `to_json`. It checks nothing: see `is_valid`."""
    return tuple(
        Leaf(kind, dtype, None if shape is None else tuple(shape), from_json(parts))
        for kind, dtype, shape, parts in nodes
    )


@functools.cache
def numpy_dtype(dtype: str) -> np.dtype:
    """Returns the NumPy dtype that holds one of `RAW_DTYPES`."""
    if dtype == "bfloat16":
        import ml_dtypes  # Slow to import, and seldom needed.

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(_NUMPY_NAMES[dtype])
