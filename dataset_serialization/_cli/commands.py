"""Implements the subcommands. Each returns what to show, and prints nothing itself."""

import dataclasses
import functools
import json
import os
from collections.abc import Callable
from typing import Any

import rich.console
import tensorflow as tf

from dataset_serialization import _conversion, _inspection, _presentation, _reader, _writer
from dataset_serialization._cli import differences, stores
from dataset_serialization._container import manifest, notes
from dataset_serialization._container.zip_reader import Archive
from dataset_serialization._errors import printable
from dataset_serialization._graph.read import prepare
from dataset_serialization._io import file_io, memory, urls
from dataset_serialization._options import Policy, permissions


@dataclasses.dataclass
class Outcome:
    """What a command produced. A result is a line of plain text or something that rich draws."""

    results: list[Any] = dataclasses.field(default_factory=list)
    errors: list[str] = dataclasses.field(default_factory=list)

    def show(self) -> None:
        """Prints the results. The caller reports the errors."""
        for result in self.results:
            if isinstance(result, str):
                print(result)
            else:
                rich.console.Console().print(result)

    def attempt(self, path: str, work: Callable[[], list[Any]]) -> None:
        """Runs `work` and keeps its results. If it raises, keeps an error message about `path` instead."""
        try:
            self.results += work()
        except Exception as error:
            self.errors.append(
                urls.shown(f"{path}: {error.message if isinstance(error, tf.errors.OpError) else error}")
            )


def run(command: str, operands: list[str], options: dict[str, Any]) -> Outcome:
    """Runs a command. `verify` runs once for each file, so that one bad file does not hide the others."""
    work: Any = {"inspect": _inspect, "head": _head, "verify": _verify, "diff": _diff, "convert": _convert}[command]
    outcome = Outcome()
    for group in [[path] for path in operands] if command == "verify" else [operands]:
        subject = " and ".join(group) if command == "diff" else group[0]
        outcome.attempt(subject, functools.partial(_call, work, group, options))
    return outcome


def _call(work: Callable[..., list[Any]], operands: list[str], options: dict[str, Any]) -> list[Any]:
    """Calls a command's function with `--allow` and `--read_from` joined into one `policy`.

    If the pipeline has ops of tensorflow_text, that library is imported.
    """
    if "allow" in options:
        options = dict(options)
        options["policy"] = permissions(options.pop("allow"), options.pop("read_from"))
    return prepare.importing_libraries(lambda: work(*operands, **options))


def _inspect(path: str, *, json: bool, by: str | None, policy: Policy) -> list[Any]:
    """Describes a blob or a store, as JSON or as something for rich to draw."""
    if stores.is_store(path):
        summary = stores.summary(path, by, policy)
        return [_as_json(summary) if json else stores.render(summary)]
    if by is not None:
        raise ValueError("This is not a store, so it has no clients for --by to compare.")
    info = _inspection.inspect_dataset(path)
    if not json:
        return [info]
    spec = _presentation.describe_spec(info.element_spec)
    return [_as_json({**vars(info), "element_spec": spec, "metadata": notes.for_display(info.metadata)})]


def _as_json(value: Any) -> str:
    return json.dumps(value, default=vars, indent=2)


def _head(path: str, operand: str | None = None, *, n: int, policy: Policy, client: str | None) -> list[str]:
    """Returns the first `n` elements of a blob, or of a store's client. The id is `operand` or `--client`."""
    client = operand if client is None else client
    if stores.is_store(path):
        if client is None:
            raise ValueError("This is a store. Give a client's id after the file.")
        dataset = stores.client(path, client, policy)
    elif client is not None:
        raise ValueError("This is not a store, so it has no clients.")
    else:
        with file_io.open_for_reading(path) as file:
            source = _mapped_if_local(path, file)
            mapped = source is not file and _reader.can_be_mapped(source)
            dataset = _reader.read_dataset(source, allow=policy, stand_ins=True, mapped=mapped)
    return [printable(_presentation.describe_element(element)) for element in dataset.take(n)]


def _verify(path: str, *, policy: Policy) -> list[str]:
    """Checks the checksums of a blob or a store, and that the policy allows its pipelines."""
    if stores.is_store(path):
        stores.verify(path, policy.allow, policy.read_from)
    else:
        with file_io.open_for_reading(path) as file:
            _reader.verify(_mapped_if_local(path, file), policy)
    return [f"{printable(urls.shown(path))}: ok"]


def _diff(first: str, second: str) -> list[str]:
    """Returns a line for each difference between two blobs or two stores."""
    are_stores = stores.is_store(first), stores.is_store(second)
    if all(are_stores):
        return list(map(printable, differences.between_stores(first, second)))
    with file_io.open_for_reading(second if are_stores[0] else first) as one:
        if any(are_stores):
            raise ValueError("Only one of them is a store. Give two stores, or two blobs.")
        with file_io.open_for_reading(second) as other:
            lines = differences.between_blobs(_mapped_if_local(first, one), _mapped_if_local(second, other))
    return list(map(printable, lines))


def _convert(
    source: str, target: str, *, compression: str, saved_compression: str | None, overwrite: bool, policy: Policy
) -> list[str]:
    """Writes a store, a `Dataset.save` folder or a blob in today's format."""
    packing, is_store = None if compression == "none" else compression, stores.is_store(source)
    if not overwrite and _holds_something(target, for_store=is_store):
        raise FileExistsError(f"{target} exists. Pass --overwrite to replace it.")
    if is_store:
        stores.convert(source, target, packing, overwrite)
        return []
    if tf.io.gfile.isdir(source):
        if not tf.io.gfile.exists(tf.io.gfile.join(source, "dataset_spec.pb")):
            raise ValueError("This folder was not written by Dataset.save: it has no dataset_spec.pb.")
        dataset = tf.data.Dataset.load(source, compression=saved_compression)
        unlimited: dict[str, Any] = {"max_serialized_size_bytes": None, "max_recorded_elements": None}
        try:
            _writer.save_dataset(dataset, target, record="all", compression=packing, **unlimited)
        except (tf.errors.DataLossError, tf.errors.ResourceExhaustedError) as error:
            raise ValueError(f"{error.message}. If the folder is compressed, pass --saved_compression.") from error
        return []
    with file_io.open_for_reading(source) as file:
        if manifest.NAME in Archive(file).members:
            chunks = _conversion.converted(_mapped_if_local(source, file), packing)
            file_io.write_atomically(target, chunks, overwrite=overwrite)
        else:
            _writer.save_dataset(_reader.read_dataset(file, allow=policy), target, compression=packing)
    return []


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


def _mapped_if_local(path: str, file: Any) -> Any:
    """Maps a local file into memory, so that a blob may be larger than memory. A URL's file is returned as it is."""
    return file if urls.is_url(path) else memory.contents_of(file)
