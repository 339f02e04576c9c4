"""What `inspect`, `head` and `verify` do with a store."""

import collections
import contextlib
import os
import pathlib
from collections.abc import Iterable
from typing import Any

import rich.console
import rich.filesize
import rich.table
import tensorflow as tf
from rich.text import Text

from dataset_serialization import _files, _options, _presentation, _reader
from dataset_serialization._errors import CorruptDataError
from dataset_serialization._store import arguments, clients, contents, rounds, verification
from dataset_serialization._store.connection import NOT_SQLITE, Connection
from dataset_serialization._store.database import Database
from dataset_serialization._structure import codec
from dataset_serialization._text import printable

_BINS = 10
_BAR_WIDTH = 40
_SPANS_SHOWN = 8
_UNCOUNTED = {-1: "infinite", -2: "unknown"}


def is_store(path: _files.Path) -> bool:
    """Whether the file is SQLite's, even a damaged one, so that an error about it comes from the store."""
    name = os.path.realpath(path)
    if not os.path.isfile(name) or os.path.getsize(name) <= 1:
        return False
    # Through SQLite: reading the header with open() would drop this process's locks on the file.
    try:
        with contextlib.closing(Connection(f"{pathlib.Path(name).as_uri()}?immutable=1", name, 0)) as connection:
            connection.run("PRAGMA schema_version")
    except CorruptDataError as error:
        return NOT_SQLITE not in str(error)
    return True


def summary(path: _files.Path) -> dict[str, Any]:
    """Describes the store, as JSON, without reading any client's data."""
    with contextlib.closing(Database(path)) as database, database.reading() as connection:
        spec = clients.spec_document(connection)
        counts = clients.count_by_cardinality(connection)
        return {
            "format_version": connection.value("PRAGMA user_version"),
            "element_spec": None if spec is None else _presentation.describe_spec(codec.decode(spec, stand_ins=True)),
            "clients": clients.count(connection),
            "rounds": {run: rounds.numbers(connection, arguments.encode(run)) for run in rounds.runs(connection)},
            "size": connection.value("PRAGMA page_count") * connection.value("PRAGMA page_size"),
            "unused": connection.value("PRAGMA freelist_count") * connection.value("PRAGMA page_size"),
            "examples": {
                "total": sum(size * count for size, count in counts.items() if size >= 0),
                "histogram": _histogram({size: count for size, count in counts.items() if size >= 0}),
                **{label: counts.get(size, 0) for size, label in _UNCOUNTED.items()},
            },
        }


def render(summary: dict[str, Any]) -> rich.console.RenderableType:
    """Draws what `summary` returns."""
    examples = summary["examples"]
    uncounted = [(label, examples[label]) for label in _UNCOUNTED.values() if examples[label]]
    size = rich.filesize.decimal(summary["size"])
    if summary["unused"]:
        size += f", of which compact() gives back {rich.filesize.decimal(summary['unused'])}"
    facts = [
        ("format", f"client store, version {summary['format_version']}"),
        ("element spec", summary["element_spec"] or "none yet"),
        ("clients", f"{summary['clients']:,}"),
        ("examples", f"{'at least ' * bool(uncounted)}{examples['total']:,}"),
        ("size", size),
    ]
    facts += [("rounds", f"{run!r}: {_spans(numbers)}") for run, numbers in summary["rounds"].items()]
    table = rich.table.Table.grid(rich.table.Column(style="bold"), rich.table.Column(overflow="fold"), padding=(0, 2))
    for label, value in facts if summary["rounds"] else [*facts, ("rounds", "none pinned")]:
        table.add_row(Text(label), Text(printable(value)))
    bars = [(_span(bar["from"], bar["to"]), bar["clients"]) for bar in examples["histogram"]] + uncounted
    return rich.console.Group(table, Text(), _chart(bars)) if bars else table


def verify(path: _files.Path, allow: Iterable[str] | None) -> None:
    """Checks every checksum and the audit, for clients and pinned rounds. The error names those that fail."""
    with contextlib.closing(Database(path)) as database:
        verification.verify(database, None if allow is None else _options.permissions(allow))


def client(path: _files.Path, client_id: str, allow: Iterable[str]) -> tf.data.Dataset:
    """Returns a client's dataset, with a stand-in for each class of its elements that is not loaded."""
    with contextlib.closing(Database(path)) as database, database.reading() as connection:
        content = clients.find(connection, arguments.encode(client_id))
        if content is None:
            raise ValueError(f"The store has no client {client_id!r}.")
        blob = contents.open_blob(connection, content)
        return _reader.read_dataset(blob, allow=_options.permissions(allow), stand_ins=True)


def _histogram(counts: dict[int, int]) -> list[dict[str, int]]:
    if not counts:
        return []
    lowest, highest = min(counts), max(counts)
    width = (highest - lowest) // _BINS + 1
    totals: collections.Counter[int] = collections.Counter()
    for size, count in counts.items():
        totals[size - (size - lowest) % width] += count
    starts = range(lowest, highest + 1, width)
    return [{"from": start, "to": min(start + width - 1, highest), "clients": totals[start]} for start in starts]


def _chart(bars: list[tuple[str, int]]) -> rich.table.Table:
    numbers = (rich.table.Column(header, justify="right") for header in ("examples", "clients"))
    chart = rich.table.Table(*numbers, "", box=None, pad_edge=False)
    tallest = max(count for _, count in bars)
    for label, count in bars:
        chart.add_row(label, f"{count:,}", Text("#" * -(-count * _BAR_WIDTH // tallest), style="cyan"))
    return chart


def _spans(numbers: list[int]) -> str:
    present = set(numbers)
    firsts = [number for number in numbers if number - 1 not in present]
    lasts = [number for number in numbers if number + 1 not in present]
    shown = ", ".join(map(_span, firsts[:_SPANS_SHOWN], lasts)) + (", ..." if len(firsts) > _SPANS_SHOWN else "")
    return f"{shown} ({len(numbers):,} pinned)"


def _span(first: int, last: int) -> str:
    return str(first) if first == last else f"{first} to {last}"
