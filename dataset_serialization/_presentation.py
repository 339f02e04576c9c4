"""Formats specs, elements and summaries for people to read.

Text from a blob is escaped, so that it never acts as rich's markup or as a terminal command.
"""

import io
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import rich.console
import rich.filesize
import rich.table
import rich.text
import rich.tree
import tensorflow as tf

from dataset_serialization._errors import printable
from dataset_serialization._graph.ir import stage_table
from dataset_serialization._structure import containers
from dataset_serialization._tensorflow import specs

_FILES_SHOWN = 10
_VALUES_SHOWN, _BYTES_SHOWN, _CHARACTERS_SHOWN = 100, 200, 2000  # For each leaf of an element.
_DEEPEST_INDENT = 16
_NESTED_ELEMENTS_SHOWN = 3
# The arguments that are shown without their names.
_POSITIONAL = frozenset(
    {"batch_size", "buffer_size", "count", "filename", "filenames", "index", "num_shards", "path", "size"}
    | {"start", "step", "stop"}
)
# The arguments in which -1 means AUTOTUNE, by op. The key "" stands for every other op.
_TUNED = {"": ("num_parallel_calls",), stage_table.PREFETCH.op: ("buffer_size",)}
_CARDINALITIES = {-1: "infinite", -2: "unknown"}


def _text(value: object) -> rich.text.Text:
    """Returns a value as escaped text that rich does not parse as markup."""
    return rich.text.Text(printable(str(value)), overflow="fold")


def as_text(renderable: Any) -> str:
    """Renders something of rich's as plain text, 100 columns wide."""
    output = io.StringIO()
    rich.console.Console(file=output, width=100, color_system=None, force_jupyter=False).print(renderable)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def summary(info: Any) -> rich.table.Table:
    """Draws a `DatasetInfo`."""
    parts = ", ".join(f"{part} {rich.filesize.decimal(size)}" for part, size in info.sizes.items() if size)
    calls = [describe_call(stage) for stage in info.stages if stage.arguments and not stage.repeated]
    rows: dict[str, rich.console.RenderableType] = {
        "format": _text(info.format_version or "TensorFlow Federated"),
        "writer": _text(", ".join(f"{name} {version}" for name, version in info.writer.items())),
        "elements": _text(describe_spec(info.element_spec)),
        "cardinality": _text(_CARDINALITIES.get(info.cardinality, info.cardinality)),
        "size": _text(f"{rich.filesize.decimal(sum(info.sizes.values()))} ({parts})"),
        "stages": _tree(info.stages),
        "arguments": rich.console.Group(*map(_text, calls or ["none"])),
        "recorded": _text(", ".join(info.recorded) or "nothing"),
        "files": rich.console.Group(*map(_text, _file_lines(info.files))),
        "needs": _text(", ".join(info.needs) or "nothing"),
    }
    if info.read_from:
        rows["read_from"] = rich.console.Group(*map(_text, info.read_from))
    if info.metadata:
        rows["metadata"] = rich.console.Group(*(_text(f"{key}: {_brief(note)}") for key, note in info.metadata.items()))
    table = rich.table.Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    for row in rows.items():
        table.add_row(*row)
    return table


def _tree(stages: Iterable[Any]) -> rich.tree.Tree:
    """Draws the stages as a tree. Past `_DEEPEST_INDENT`, a stage shows its level instead of being indented further."""
    path = [rich.tree.Tree("", hide_root=True)]
    for stage in stages:
        label = stage.name + (f" of {', '.join(stage.inner)}" if stage.inner else "")
        depth = min(stage.depth, _DEEPEST_INDENT)
        label += " (as above)" * stage.repeated + f" (level {stage.depth})" * (stage.depth > depth)
        path[depth + 1 :] = [path[depth].add(_text(label))]
    return path[0]


def describe_call(stage: Any) -> str:
    """Returns a `Stage` as it would be written, such as `shuffle(1000, seed=1)`."""
    shown = []
    for name, value in stage.arguments.items():
        text = "AUTOTUNE" if value == tf.data.AUTOTUNE and name in _TUNED.get(stage.op, _TUNED[""]) else _brief(value)
        shown.append(text if name in _POSITIONAL else f"{name}={text}")
    return f"{stage.name}({', '.join(shown)})" if shown else stage.name


def _brief(value: Any) -> str:
    """Returns the `repr` of a value, cut short if it is long."""
    text = " ".join(repr(value).split()) if isinstance(value, np.ndarray) else repr(value)
    return text if len(text) <= _BYTES_SHOWN else f"{text[:_BYTES_SHOWN]}..."


def _file_lines(files: tuple[Any, ...]) -> list[str]:
    lines = []
    for file in files[:_FILES_SHOWN]:
        size = "size unknown" if file.size is None else rich.filesize.decimal(file.size)
        lines.append(f"{file.path} ({size}{', embedded' * file.embedded})")
    if len(files) > _FILES_SHOWN:
        lines.append(f"and {len(files) - _FILES_SHOWN} more")
    return lines or ["none known"]


def describe_spec(element_spec: Any) -> str:
    """Returns an element spec in a short form, such as `{'x': float32[?, 784], 'y': int64[?]}`."""
    return _describe(element_spec, _spec_leaf)


def describe_element(element: Any) -> str:
    """Returns an element's values on one line, with long ones cut short."""
    return _describe(element, _element_leaf)


def _describe(value: Any, leaf: Callable[[Any], str]) -> str:
    """Writes out the containers of a nest, and calls `leaf` for the text of each leaf."""
    if not specs.is_nested(value):
        return leaf(value)
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {_describe(child, leaf)}" for key, child in value.items()) + "}"
    names, children = containers.children(value)
    labels = [f"{name}=" for name in names] if names else [""] * len(children)
    inside = ", ".join(label + _describe(child, leaf) for label, child in zip(labels, children, strict=True))
    if type(value) is tuple:
        return f"({inside}{',' * (len(value) == 1)})"
    return f"{value.class_name if isinstance(value, containers.Unresolved) else type(value).__name__}({inside})"


def _spec_leaf(spec: Any) -> str:
    kind = {tf.TensorSpec: "", tf.RaggedTensorSpec: "ragged ", tf.SparseTensorSpec: "sparse "}.get(type(spec))
    if kind is not None:
        sizes = ["..."] if spec.shape.rank is None else ["?" if size is None else str(size) for size in spec.shape]
        return f"{kind}{spec.dtype.name}[{', '.join(sizes)}]"
    if isinstance(spec, tf.data.DatasetSpec):
        return f"Dataset({describe_spec(spec.element_spec)})"
    return "None" if isinstance(spec, specs.NoneTensorSpec) else repr(spec)


def _element_leaf(value: Any) -> str:
    if isinstance(value, tf.data.Dataset):
        first = [describe_element(element) for element in value.take(_NESTED_ELEMENTS_SHOWN + 1)]
        first[_NESTED_ELEMENTS_SHOWN:] = ["..."] * len(first[_NESTED_ELEMENTS_SHOWN:])
        return f"Dataset({', '.join(first)})"
    if isinstance(value, tf.experimental.Optional):
        return f"Optional({describe_element(value.get_value()) if value.has_value() else ''})"
    if not isinstance(value, tf.Tensor) or value.dtype == tf.variant:
        return _shortened(" ".join(repr(value).split()))
    array = value.numpy()
    if isinstance(array, bytes):
        return _bytes(array)
    with np.printoptions(
        threshold=_VALUES_SHOWN, edgeitems=2 if np.ndim(array) > 2 else 3, formatter={"object": _bytes}
    ):
        return _shortened(" ".join(line.strip() for line in str(array).splitlines()))


def _bytes(value: Any) -> str:
    return repr(value) if len(value) <= _BYTES_SHOWN else f"{value[:_BYTES_SHOWN]!r}... ({len(value):,} bytes)"


def _shortened(text: str) -> str:
    return text if len(text) <= _CHARACTERS_SHOWN else f"{text[:_CHARACTERS_SHOWN]}..."
