"""Implements the subcommand `convert`, between blobs, stores, `Dataset.save` folders and Parquet."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from dataset_serialization import _conversion, _misuse, _reader, _writer
from dataset_serialization._cli import blobs, stores
from dataset_serialization._container import manifest
from dataset_serialization._container import rows as blob_rows
from dataset_serialization._container.zip_reader import Archive
from dataset_serialization._io import file_io, urls
from dataset_serialization._options import Policy
from dataset_serialization._store import opening
from dataset_serialization._store.core.selection import Selection
from dataset_serialization._store.datasets.loading import Loader
from dataset_serialization._store.datasets.view import ClientView

_SAVED_SPEC = "dataset_spec.pb"  # Every folder of `Dataset.save` has it.
_TEXT_TABLE_ENDINGS = (".csv", ".tsv", ".json", ".jsonl")


@dataclasses.dataclass(frozen=True)
class Flags:
    """The command's flags, as `main.USAGE` describes them."""

    compression: str
    saved_compression: str | None
    overwrite: bool
    key: str | None
    columns: list[str] | None
    text: list[str] | None
    policy: Policy

    @property
    def packing(self) -> str | None:
        """The `compression` that the writer takes."""
        return None if self.compression == "none" else self.compression


def convert(source: str, target: str, flags: Flags) -> None:
    """Writes `source` to `target`. What `source` is shows in its contents, and a name in .parquet asks for Parquet."""
    is_store = stores.is_store(source)
    from_parquet, to_parquet = not is_store and _is_parquet(source), _misuse.has_parquet_name(target)
    _check_flags_apply(source, target, flags, from_parquet, to_parquet)
    makes_store = flags.key is not None or (is_store and not to_parquet)
    if not flags.overwrite and _holds_something(target, for_store=makes_store):
        raise FileExistsError(f"{target} exists. Pass --overwrite to replace it.")
    if from_parquet:
        _from_parquet(source, target, flags)
    elif to_parquet:
        _to_parquet(source, is_store, target, flags)
    elif is_store:
        stores.convert(source, target, flags.packing, flags.overwrite)
    elif tf.io.gfile.isdir(source):
        with _saved_folder(source, flags) as dataset:
            unlimited: dict[str, Any] = {"max_serialized_size_bytes": None, "max_recorded_elements": None}
            _writer.save_dataset(dataset, target, record="all", compression=flags.packing, **unlimited)
    else:
        _rewrite_blob(source, target, flags)


def _is_parquet(path: str) -> bool:
    """Returns whether a path is read as Parquet. A damaged file counts by its name, so that its error says so."""
    if urls.is_url(path):
        return _misuse.has_parquet_name(path)
    if os.path.isdir(path):
        return not os.path.exists(os.path.join(path, _SAVED_SPEC)) and _misuse.holds_parquet(path)
    start = _misuse.start_of(path)
    # An earlier release wrote a blob under such a name when it was asked for Parquet.
    return start.startswith(_misuse.PARQUET_START) or (_misuse.has_parquet_name(path) and not start.startswith(b"PK"))


def _check_flags_apply(source: str, target: str, flags: Flags, from_parquet: bool, to_parquet: bool) -> None:
    """Refuses a flag that this conversion would ignore, and a target whose name promises another format."""
    if target.lower().endswith(_TEXT_TABLE_ENDINGS):
        raise ValueError("CSV and JSON are pandas's job. Convert to a name in .parquet, and read that with pandas.")
    if from_parquet and to_parquet:
        raise ValueError("Both are Parquet. Give OUT the name of a blob, or that of a store and --key.")
    if not from_parquet and (flags.key is not None or flags.columns is not None):
        raise ValueError(f"--key and --columns are for reading Parquet. {_misuse.wrong_file(source, ValueError) or ''}")
    if flags.text is not None and not to_parquet:
        raise ValueError("--text is for writing Parquet. End OUT with .parquet.")
    if from_parquet and flags.key is None and (target.endswith((".store", "/")) or os.path.isdir(target)):
        raise ValueError("To make a store, pass --key with the column that names each row's client.")


def _from_parquet(source: str, target: str, flags: Flags) -> None:
    from dataset_serialization._tables import from_tables

    if flags.key is None:
        from_tables.save_blob(source, target, flags.columns, compression=flags.packing, overwrite=flags.overwrite)
    else:
        from_tables.save_store(source, target, flags.key, flags.columns, flags.packing, flags.overwrite)


def _to_parquet(source: str, is_store: bool, target: str, flags: Flags) -> None:
    """Streams the elements of a store, a `Dataset.save` folder or a blob into a Parquet file."""
    from dataset_serialization._arrow import exporting, parquet
    from dataset_serialization._tables import dataset_rows, to_tables

    with contextlib.ExitStack() as stack:
        if is_store:
            clients = Selection(stack.enter_context(contextlib.closing(opening.open_source(source))))
            elements = to_tables.elements_of(ClientView(clients, Loader(flags.policy, stand_ins=True), set()))
        elif tf.io.gfile.isdir(source):
            elements = dataset_rows.elements_of(stack.enter_context(_saved_folder(source, flags)))
        elif _is_local_blob_of_rows(source):
            elements = to_tables.elements_of(blob_rows.of_file(source, verify=True))
        else:
            dataset, described = blobs.load(source, flags.policy)
            elements = dataset_rows.elements_of(dataset, described.element_spec)
        chunks = parquet.chunks_of(
            exporting.reader_of(elements, flags.text or ()), "gzip" if flags.packing else "snappy"
        )
        file_io.write_atomically(target, chunks, overwrite=flags.overwrite)


def _is_local_blob_of_rows(path: str) -> bool:
    """Returns whether a blob's elements can be read straight from its file, with no pipeline to run."""
    if not os.path.isfile(path):
        return False
    with blobs.opened(path) as file:
        described = manifest.of(Archive(file))
    return described is not None and described.rows is not None


@contextlib.contextmanager
def _saved_folder(folder: str, flags: Flags) -> Iterator[tf.data.Dataset]:
    """Yields the dataset that `Dataset.save` wrote, and explains the errors of reading a compressed one."""
    if not tf.io.gfile.exists(tf.io.gfile.join(folder, _SAVED_SPEC)):
        raise _misuse.wrong_file(folder, ValueError) or ValueError(
            f"This folder was not written by Dataset.save, as it has no {_SAVED_SPEC}, and it holds no Parquet file."
        )
    try:
        yield tf.data.Dataset.load(folder, compression=flags.saved_compression)
    except (tf.errors.DataLossError, tf.errors.ResourceExhaustedError) as error:
        raise ValueError(f"{error.message}. If the folder is compressed, pass --saved_compression.") from error


def _rewrite_blob(source: str, target: str, flags: Flags) -> None:
    """Writes a blob of this package, or one of TensorFlow Federated, in today's format."""
    with blobs.opened(source) as file:
        if manifest.NAME in Archive(file).members:
            file_io.write_atomically(target, _conversion.converted(file, flags.packing), overwrite=flags.overwrite)
        else:
            _writer.save_dataset(_reader.read_dataset(file, allow=flags.policy), target, compression=flags.packing)


def _holds_something(target: str, for_store: bool) -> bool:
    """Returns whether writing to `target` would replace a file or a store. A pipe or a device is not replaced."""
    if not urls.is_url(target):
        return os.path.isfile(target) or (os.path.isdir(target) and stores.is_store(target))
    if for_store:  # Publishing itself refuses a folder that holds anything else.
        return stores.is_store(target)
    try:
        with file_io.open_for_reading(target, read_ahead=False):
            return True
    except FileNotFoundError:
        return False
