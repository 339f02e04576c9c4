"""Recognises a value or a file that was given to the wrong call, and says which call takes it.

It imports none of the libraries whose objects it recognises. One that is not loaded cannot have made the value.
"""

import contextlib
import itertools
import os
import re
import stat
import sys
from collections.abc import Iterator
from typing import Any

from dataset_serialization._errors import CorruptDataError

PARQUET_START = b"PAR1"

_MOST_FILES_LOOKED_AT = 1000  # The folder may be a whole disk.
_PARQUET_ENDINGS = (".parquet", ".parq", ".pq")
_TEXT_TABLE_NAME = re.compile(r"\.(csv|tsv|json|jsonl)(\.(gz|bz2|xz|zip|zst))?$", re.IGNORECASE)
FOR_PARQUET = "Read it with tables.to_dataset, or make a blob of it with tables.save_table or the command convert."
# What a file is, by how it starts.
_STARTS = {
    PARQUET_START: f"is a Parquet file. {FOR_PARQUET}",
    b"SQLite format 3\0": "is an SQLite file. If it is a store, open it with ClientStore or arrays.open_store.",
    b"ARROW1": "is an Arrow IPC file. Pass pyarrow.feather.read_table(path) to tables.to_dataset or tables.save_table.",
    b"version https://git-lfs": "is only a pointer of Git LFS. Fetch the file with: git lfs pull",
}
# What a folder is, by a name in it.
_MARKS = {
    "dataset_spec.pb": "is a folder of Dataset.save. Make a blob of it with: dataset-serialization convert FOLDER BLOB",
    "store-root": "is a published store. Open it with ClientStore or arrays.open_store.",
    "state.json": "is from Hugging Face's save_to_disk. Pass datasets.load_from_disk(path) to tables.to_dataset.",
    "dataset_dict.json": "is from Hugging Face's save_to_disk. Load it with datasets.load_from_disk(path), and "
    "pass one split to tables.to_dataset.",
}


def is_a(value: Any, module: str, *class_names: str) -> bool:
    """Returns whether a value is an instance of one of a library's classes."""
    found = (getattr(sys.modules.get(module), name, None) for name in class_names)
    return any(isinstance(cls, type) and isinstance(value, cls) for cls in found)


def is_table(value: Any) -> bool:
    """Returns whether a value is a table in memory or a stream of one. A single column is not."""
    cls = type(value)
    is_column = hasattr(cls, "dtype") or hasattr(cls, "num_chunks")
    is_stream = hasattr(cls, "__arrow_c_stream__") and not is_column
    return is_stream or is_a(value, "pandas", "DataFrame") or is_a(value, "datasets", "Dataset")


def full_name(value: Any) -> str:
    """Returns the name of a value's class with its module, since many libraries have a `Dataset` or a `Table`."""
    cls = type(value)
    return cls.__qualname__ if cls.__module__ == "builtins" else f"{cls.__module__}.{cls.__qualname__}"


def wrong_type(expected: str, value: Any) -> TypeError:
    """Returns the error for an argument of the wrong type. `expected` is the start of its first sentence."""
    return TypeError(f"{expected}, not a {full_name(value)}. {_advice_for(value)}".rstrip())


def _advice_for(value: Any) -> str:
    """Returns a sentence that names the calls for such a value, or nothing if the package has none."""
    ancestors = {f"{cls.__module__.partition('.')[0]}.{cls.__name__}" for cls in type(value).__mro__}
    if ancestors & {"datasets.DatasetDict", "datasets.IterableDatasetDict"}:
        return "Choose one of its splits, such as ['train'], and pass that to tables.to_dataset or tables.save_table."
    if "datasets.IterableDataset" in ancestors:
        return "Load it without streaming=True, and pass it to tables.to_dataset or tables.save_table."
    if "polars.LazyFrame" in ancestors and not is_table(value):
        return "Call its collect(), and pass the result to tables.to_dataset or tables.save_table."
    if is_table(value) or "datasets.Dataset" in ancestors:
        return "For a table, call tables.to_dataset or tables.save_table, or add_partitioned of a store."
    if "tensorflow.DatasetV2" in ancestors:
        return "Write a dataset with serialize_dataset or save_dataset, or make a table of it with tables.to_arrow."
    if "dataset_serialization.ClientMapping" in ancestors:
        return "A store has a dataset for each client, and pooled() and tables.to_arrow give all their elements."
    if "dataset_serialization.Rows" in ancestors:
        return "For a dataset of those rows, call load_dataset(path, mmap=True). For a table, call tables.to_arrow."
    if isinstance(value, (str, os.PathLike)):
        path = os.fsdecode(value)
        found = _description_of(path)
        return f"{path!r} {found}" if found else "For a path, call load_dataset."
    if isinstance(value, (bytes, bytearray, memoryview)):
        return "For the bytes of a blob, call deserialize_dataset."
    if isinstance(value, (dict, list, tuple)) or hasattr(type(value), "__array__"):
        return "Make a dataset of arrays with tf.data.Dataset.from_tensor_slices, or a table with pyarrow.table."
    return ""


def has_parquet_name(path: str) -> bool:
    """Returns whether a path or a URL ends as the name of a Parquet file does."""
    name = path.partition("?")[0] if "://" in path else path
    return name.lower().endswith(_PARQUET_ENDINGS)


def start_of(path: str) -> bytes:
    """Returns the first bytes of a local file. It returns none for a pipe or a device, which it would drain."""
    with contextlib.suppress(OSError, ValueError):
        if stat.S_ISREG(os.stat(path).st_mode):
            with open(path, "rb") as file:
                return file.read(64)
    return b""


def _description_of(path: str) -> str | None:
    """Returns what lies at a local path and how to read it, as a sentence without its subject, or else None."""
    if os.path.isdir(path):
        for name, description in _MARKS.items():
            if os.path.exists(os.path.join(path, name)):
                return description
        return f"is a folder of Parquet files. {FOR_PARQUET}" if holds_parquet(path) else None
    start = start_of(path)
    for prefix, description in _STARTS.items():
        if start.startswith(prefix):
            return description
    if match := _TEXT_TABLE_NAME.search(path):
        kind, reader = ("JSON", "read_json") if "json" in match[1].lower() else ("CSV", "read_csv")
        return (
            f"is {kind}, which is pandas's job. Pass pandas.{reader}(path) to tables.to_dataset, tables.save_table or "
            "add_partitioned, or write it with its to_parquet for the command."
        )
    return "is a zip. If it is a blob, open it with load_dataset." if start.startswith(b"PK\3\4") else None


def holds_parquet(folder: str) -> bool:
    """Returns whether a folder has a Parquet file among its first files, at any depth."""
    paths = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
    first_paths = itertools.islice(paths, _MOST_FILES_LOOKED_AT)
    return any(has_parquet_name(path) or start_of(path).startswith(PARQUET_START) for path in first_paths)


def wrong_file(path: str, error_class: type[Exception]) -> Exception | None:
    """Returns an error that says what a local file or folder is, and which call reads it. None if that is unknown."""
    description = _description_of(path)
    return error_class(f"{path!r} {description}") if description else None


@contextlib.contextmanager
def expecting(kind: str, path: Any) -> Iterator[None]:
    """Explains a failure to read a "blob" or a "store", if the path holds something else that the package knows.

    The error keeps its class. A `path` that is not one, such as the bytes of a blob, is ignored.
    """
    try:
        yield
    except (CorruptDataError, IsADirectoryError, FileNotFoundError) as error:
        name = os.fsdecode(path) if isinstance(path, (str, os.PathLike)) else ""
        description = _description_of(name) if os.path.exists(name) else None
        # If the file starts as one of that kind does, it is damaged, and the error says how.
        is_own_kind = start_of(name).startswith(b"PK" if kind == "blob" else b"SQLite")
        if description is None or is_own_kind or (kind == "store" and description == _MARKS["store-root"]):
            raise
        raise type(error)(
            f"{name!r} is not a {'client store' if kind == 'store' else kind}: it {description}"
        ) from error
