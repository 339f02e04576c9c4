"""Draws the distribution of the clients' labels as a heat map in the terminal."""

import collections
import math

import rich.cells
import rich.console
from rich.text import Text

from dataset_serialization._text import printable

_MOST_CLIENTS = 50
_MOST_CLASSES = 20
_LONGEST_ID = 20
_CELL = 2
# A mark and a colour for each fifth of a client's examples. The marks carry the picture where there is no colour.
_SHADES = ((".", "#443983"), (":", "#31688e"), ("+", "#21918c"), ("#", "#5ec962"), ("@", "#fde725"))


def draw(field: str, classes: list[str], clients: dict[str, dict[str, int]]) -> rich.console.RenderableType:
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
