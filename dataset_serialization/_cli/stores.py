"""Implements the subcommands for stores, and draws a store's summary with its charts.

What needs TensorFlow is imported only when it is called, so that `inspect` answers at once.
"""

import collections
import contextlib
import math
from collections.abc import Iterable
from typing import Any

import rich.cells
import rich.console
import rich.filesize
import rich.table
from rich.text import Text

from dataset_serialization import _options
from dataset_serialization._container import notes
from dataset_serialization._errors import CorruptDataError, SerializationError, printable
from dataset_serialization._io import file_io
from dataset_serialization._options import Policy
from dataset_serialization._progress import progress
from dataset_serialization._rows.form import Form
from dataset_serialization._store import opening
from dataset_serialization._store.array_store import ArrayStore
from dataset_serialization._store.core import labels, stored
from dataset_serialization._store.core.selection import Selection
from dataset_serialization._store.core.source import ClientSource
from dataset_serialization._structure import plain_codec

_DEFAULT_POLICY = Policy()
_MOST_LABELS = 100_000
_BINS = 10
_BAR_WIDTH = 40
_SPANS_SHOWN = 8
_UNCOUNTED = {-1: "infinite", -2: "unknown"}

# For the heat map of labels.
_MOST_CLIENTS = 50
_MOST_CLASSES = 20
_LONGEST_ID = 20
_CELL = 2
# A mark and a colour for each fifth of a client's examples. The marks carry the picture where there is no colour.
_SHADES = ((".", "#443983"), (":", "#31688e"), ("+", "#21918c"), ("#", "#5ec962"), ("@", "#fde725"))

is_store = opening.is_store


def summary(path: file_io.Path, by: str | None = None, policy: Policy = _DEFAULT_POLICY) -> dict[str, Any]:
    """Describes the store, as JSON. It reads the clients' data only to count the values of the field `by`."""
    with contextlib.closing(opening.open_source(path)) as source:
        return source.consistently(lambda: _summary(source, by, policy))


def _summary(source: ClientSource, by: str | None, policy: Policy) -> dict[str, Any]:
    spec = source.spec_document()
    counts = collections.Counter(entry.facts.cardinality for entry in source.scan())
    return {
        **source.storage_facts(),
        "element_spec": None if spec is None else _describe_spec(spec),
        "clients": counts.total(),
        "rounds": {run: source.rounds(run) for run in source.runs()},
        "metadata": notes.for_display(stored.unpack_metadata(source.metadata_bytes())),
        "examples": {
            "total": sum(size * count for size, count in counts.items() if size >= 0),
            "histogram": _histogram({size: count for size, count in counts.items() if size >= 0}),
            **{label: counts[size] for size, label in _UNCOUNTED.items()},
        },
        **({} if by is None else {"labels": {"field": by, **_labels(source, by, policy)}}),
    }


def _labels(source: ClientSource, field: str, policy: Policy) -> dict[str, Any]:
    """Returns the `classes` of a label, and how many examples of each all the `clients` have."""
    if source.spec_document() is None:
        raise ValueError("The store has no clients, so it has no fields.")
    try:
        return _distribution(ArrayStore(Selection(source))._count_labels(field), field, source.count())
    except CorruptDataError:
        raise
    except SerializationError:  # A client is more than its rows, and has to be run.
        from dataset_serialization._store.datasets import labels as labels_of_datasets
        from dataset_serialization._store.datasets.loading import Loader
        from dataset_serialization._structure import codec

    spec, loader = codec.decode(source.spec_document(), stand_ins=True), Loader(policy, stand_ins=True)
    return _distribution(labels_of_datasets.count(Selection(source), loader, spec, field), field, source.count())


def _distribution(clients: Iterable[tuple[str, labels.Counts]], field: str, total: int) -> dict[str, Any]:
    """Collects the counts of `total` clients as JSON, with each label as text."""
    found: dict[str, dict[str, int]] = {}
    classes: set[Any] = set()
    with progress("Counting labels", total) as advance:
        for client_id, counts in clients:
            classes.update(counts)
            if len(classes) > _MOST_LABELS:
                raise ValueError(f"{field!r} has more than {_MOST_LABELS:,} values, so it is no label.")
            found[client_id] = {_label_text(label): size for label, size in counts.items()}
            advance(1)
    return {"classes": list(map(_label_text, sorted(classes, key=labels.sort_key))), "clients": found}


def _label_text(label: Any) -> str:
    return label.decode(errors="backslashreplace") if isinstance(label, bytes) else str(label)


def _describe_spec(document: Any) -> str:
    """Returns what `_presentation.describe_spec` does. Only a spec that plain rows cannot have needs TensorFlow."""
    try:
        Form(document)  # Checks the JSON.
        return _describe_node(document)
    except SerializationError:
        from dataset_serialization import _presentation
        from dataset_serialization._structure import codec

        return _presentation.describe_spec(codec.decode(document, stand_ins=True))


def _describe_node(node: Any) -> str:
    """Returns a node of an element spec's JSON in a short form, such as `{'x': float32[?, 784]}`."""
    kind = node["type"]
    if kind == "none":
        return "None"
    if kind == "dataset":
        return f"Dataset({_describe_node(node['state'][0])})"
    if kind in ("tensor", "ragged", "sparse"):
        [leaf] = Form(node).leaves
        sizes = ["..."] if leaf.shape is None else ["?" if size is None else str(size) for size in leaf.shape]
        return f"{'' if kind == 'tensor' else f'{kind} '}{leaf.dtype}[{', '.join(sizes)}]"
    items = list(map(_describe_node, node["items"]))
    if kind in plain_codec.MAPPING_KINDS:
        keys = [plain_codec.Decoder(stand_ins=True).decode(key, 0) for key in node["keys"]]
        return "{" + ", ".join(f"{key!r}: {item}" for key, item in zip(keys, items, strict=True)) + "}"
    if kind == "tuple":
        return f"({', '.join(items)}{',' * (len(items) == 1)})"
    if node.get("fields"):
        items = [f"{name}={item}" for name, item in zip(node["fields"], items, strict=True)]
    return f"{node['class']['name']}({', '.join(items)})"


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
    facts += [("metadata", f"{name}: {value!r:.200}") for name, value in summary["metadata"].items()]
    facts += [("rounds", f"{run!r}: {_spans(numbers)}") for run, numbers in summary["rounds"].items()]
    table = rich.table.Table.grid(rich.table.Column(style="bold"), rich.table.Column(overflow="fold"), padding=(0, 2))
    for label, value in facts if summary["rounds"] else [*facts, ("rounds", "none pinned")]:
        table.add_row(Text(label), Text(printable(value)))
    if "labels" in summary:
        return rich.console.Group(table, Text(), _heat_map(**summary["labels"]))
    bars = [(_span(bar["from"], bar["to"]), bar["clients"]) for bar in examples["histogram"]] + uncounted
    return rich.console.Group(table, Text(), _chart(bars)) if bars else table


def verify(path: file_io.Path, allow: Iterable[str], read_from: _options.ReadFrom = ()) -> None:
    """Checks every checksum and the audit, for clients and pinned rounds. The error names those that fail."""
    from dataset_serialization._store.datasets import verification

    with contextlib.closing(opening.open_source(path)) as source:
        verification.verify(source, _options.permissions(allow, read_from))


def client(path: file_io.Path, client_id: str, policy: Policy) -> Any:
    """Returns a client's dataset, with a placeholder for each class of its elements that is not loaded."""
    from dataset_serialization._store.datasets.loading import Loader

    with contextlib.closing(opening.open_source(path)) as source:
        if not source.find([client_id]):
            raise ValueError(f"The store has no client {client_id!r}.")
        return Loader(policy, stand_ins=True).load(client_id, source.read(client_id))


def convert(path: file_io.Path, target: file_io.Path, compression: str | None, overwrite: bool = True) -> None:
    """Writes the store's clients and pinned rounds in today's format. With `overwrite`, `target` may be itself."""
    from dataset_serialization._store.datasets import copying

    with contextlib.closing(opening.open_source(path)) as source:
        copying.convert(source, target, _options.WriterOptions(None, compression=compression), overwrite)


def _histogram(counts: dict[int, int]) -> list[dict[str, int]]:
    """Groups clients into at most `_BINS` bins. `counts` maps a number of examples to the clients that have so many."""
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
    """Draws (label, number of clients) pairs as a bar chart."""
    numbers = (rich.table.Column(header, justify="right") for header in ("examples", "clients"))
    chart = rich.table.Table(*numbers, "", box=None, pad_edge=False)
    tallest = max(count for _, count in bars)
    for label, count in bars:
        chart.add_row(label, f"{count:,}", Text("#" * -(-count * _BAR_WIDTH // tallest), style="cyan"))
    return chart


def _spans(numbers: list[int]) -> str:
    """Writes sorted round numbers as ranges, such as `1 to 3, 7 (4 pinned)`."""
    present = set(numbers)
    firsts = [number for number in numbers if number - 1 not in present]
    lasts = [number for number in numbers if number + 1 not in present]
    shown = ", ".join(map(_span, firsts[:_SPANS_SHOWN], lasts)) + (", ..." if len(firsts) > _SPANS_SHOWN else "")
    return f"{shown} ({len(numbers):,} pinned)"


def _span(first: int, last: int) -> str:
    return str(first) if first == last else f"{first} to {last}"


def _heat_map(field: str, classes: list[str], clients: dict[str, dict[str, int]]) -> rich.console.RenderableType:
    """Draws a row for each client and a column for each class of the label `field`.

    `clients` maps a client's id to its number of examples of each class that it has.
    """
    shown = dict(list(clients.items())[:_MOST_CLIENTS])
    columns = _columns(classes, clients)
    # A long name does not fit above its column, so then all are lettered, with a key below.
    is_lettered = any(len(name) > _CELL or not name.isalnum() or not name.isascii() for name in columns)
    heads = [chr(ord("a") + index) if is_lettered else name for index, name in enumerate(columns)]
    names = {client_id: _shortened(printable(client_id)) for client_id in shown}
    width = max(map(rich.cells.cell_len, ["client", *names.values()]))
    lines = [
        Text(f"Each client's share of examples by {printable(field)}", "bold"),
        Text(f"{'client':<{width}} " + "".join(f" {head:>{_CELL}}" for head in heads) + "  examples", "bold"),
    ]
    for client_id, counts in shown.items():
        line, total = Text(rich.cells.set_cell_size(names[client_id], width) + " "), sum(counts.values())
        for members in columns.values():
            line += Text(" ") + _cell(sum(counts.get(name, 0) for name in members), total)
        lines.append(line + Text(f"  {total:>8,}"))
    if len(clients) > len(shown):
        lines.append(Text(f"and {len(clients) - len(shown):,} more clients, which --json lists"))
    steps = range(1, len(_SHADES) + 1)
    lines.append(Text("  ").join(_cell(n, len(_SHADES)) + Text(f" up to {n / len(_SHADES):.0%}") for n in steps))
    if is_lettered:
        lines.append(
            Text(", ".join(f"{head}: {printable(name):.60}" for head, name in zip(heads, columns, strict=True)))
        )
    return rich.console.Group(*lines)


def _columns(classes: list[str], clients: dict[str, dict[str, int]]) -> dict[str, list[str]]:
    """Maps the name of each column to its classes. If there are too many classes, the rarest share one column."""
    if len(classes) <= _MOST_CLASSES:
        return {name: [name] for name in classes}
    totals: collections.Counter[str] = collections.Counter()
    for counts in clients.values():
        totals.update(counts)
    common = dict(totals.most_common(_MOST_CLASSES - 1))
    others = [name for name in classes if name not in common]
    return {**{name: [name] for name in classes if name in common}, f"the other {len(others):,} classes": others}


def _cell(count: int, total: int) -> Text:
    """Draws one cell, shaded by the share `count / total`."""
    if not count:
        return Text(" " * _CELL)
    mark, colour = _SHADES[math.ceil(len(_SHADES) * count / total) - 1]
    return Text.assemble((mark * _CELL, f"{colour} on {colour}"))


def _shortened(name: str) -> str:
    return name if rich.cells.cell_len(name) <= _LONGEST_ID else rich.cells.set_cell_size(name, _LONGEST_ID - 3) + "..."
