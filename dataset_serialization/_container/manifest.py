"""Writes and parses the manifest, which has what a reader needs besides the graph. See docs/formats/blob.md."""

import dataclasses
import json
import re
from typing import Any

from dataset_serialization._container import limits
from dataset_serialization._container.zip_reader import Archive
from dataset_serialization._errors import CorruptDataError, SerializationError, parsing
from dataset_serialization._version import VERSION

NAME = "manifest.json"
FORMAT = "dataset_serialization"
FORMAT_VERSION = 2
RAW, STRINGS, PROTO = "raw", "strings", "proto"

# The names that `Dataset.save` gives its files; nothing that could lead out of a folder.
_INSIDE = re.compile(r"(\w[\w.-]*(/\w[\w.-]*){0,7})?", re.ASCII)


@dataclasses.dataclass(frozen=True)
class TensorEntry:
    """A tensor beside the graph, in `parts` members.

    Attributes:
        steps: None, or the dtype in which the first part holds the differences between successive numbers.
        longest: for `STRINGS`, the length of the longest.
    """

    dtype: str
    shape: tuple[int, ...]
    encoding: str
    parts: int
    steps: str | None = None
    longest: int | None = None


@dataclasses.dataclass(frozen=True)
class FileEntry:
    """An embedded file.

    Attributes:
        path: the name under which the pipeline opens the file, or the folder that it is in.
        inside: the file's place in the folder `path`, or "".
        group: the position in `path_functions` of the function that finds it.
    """

    path: str
    size: int
    inside: str
    group: int


@dataclasses.dataclass(frozen=True)
class Manifest:
    """All that a reader needs besides the graph.

    Attributes:
        element_spec: as `codec.encode` returns it.
        outside_files: the size of each known file that is not embedded. None for a URL, or one that the writer lacked.
        rows: the columns, as `table.describe` returns them, of a pipeline that is nothing but its elements.
        batch_size: the sender's, if its last stage was a `batch`, or if it made the batches that are the rows.
        ends_in_batch: whether its last stage was that `batch`, so that its object had `_batch_size`.
    """

    element_spec: Any
    cardinality: int
    tensors: list[TensorEntry] = dataclasses.field(default_factory=list)
    files: list[FileEntry] = dataclasses.field(default_factory=list)
    outside_files: dict[str, int | None] = dataclasses.field(default_factory=dict)
    path_functions: list[str] = dataclasses.field(default_factory=list)
    reads_outside_files: bool = False
    recorded: list[str] = dataclasses.field(default_factory=list)
    unseeded: list[str] = dataclasses.field(default_factory=list)
    rows: list[Any] | None = None
    batch_size: int | None = None
    ends_in_batch: bool = False
    writer: dict[str, str] = dataclasses.field(default_factory=dict)
    format_version: int = FORMAT_VERSION

    def to_bytes(self) -> bytes:
        return json.dumps({"format": FORMAT, **vars(self)}, default=vars, separators=(",", ":")).encode()


def is_plain_name(inside: str) -> bool:
    """Whether a relative name is short and simple, so that it cannot lead out of a folder."""
    return bool(_INSIDE.fullmatch(inside)) and len(inside) < 200


def of(archive: Archive) -> Manifest | None:
    """Returns a zip's manifest, or None if it has none, as a blob of TensorFlow Federated has not."""
    return parse(archive.read(NAME, limits.MAX_MANIFEST_BYTES)) if NAME in archive.members else None


def parse(data: bytes) -> Manifest:
    """Returns the manifest in JSON of any version so far. Every field is checked, and unknown ones are ignored."""
    with parsing("the manifest"):
        fields = json.loads(data)
        if fields["format"] != FORMAT:
            raise CorruptDataError("The zip's manifest is that of another program.")
        version = _typed(fields["format_version"], int)
        if version > FORMAT_VERSION:
            raise SerializationError(
                f"The blob has format version {version}, and dataset-serialization {VERSION} reads versions up to "
                f"{FORMAT_VERSION}. Please upgrade the package."
            )
        functions = _strings(fields["path_functions"])
        _require(version >= 1 and len(set(functions)) == len(functions), "the version or the path functions")
        files, outside = _typed(fields["files"], list), fields.get("outside_files", {})
        if version == 1:  # It has one list of both kinds.
            outside = {entry["path"]: entry["size"] for entry in files if not _typed(entry["embedded"], bool)}
            files = [entry for entry in files if entry["embedded"]]
        return Manifest(
            element_spec=fields["element_spec"],
            cardinality=_typed(fields["cardinality"], int),
            tensors=[_tensor(**entry) for entry in _typed(fields["tensors"], list)],
            files=[_file(len(functions), **entry) for entry in files],
            outside_files=sizes_of_files(outside),
            path_functions=functions,
            reads_outside_files=_typed(fields["reads_outside_files"], bool),
            recorded=_strings(fields["recorded"]),
            unseeded=_strings(fields["unseeded"]),
            rows=_optional(fields.get("rows"), list),
            batch_size=_optional(fields.get("batch_size"), int),
            ends_in_batch=_typed(fields.get("ends_in_batch", False), bool),
            writer={name: _typed(value, str) for name, value in fields["writer"].items()},
            format_version=version,
        )


def _tensor(
    dtype: Any, shape: Any, encoding: Any, parts: Any, steps: Any = None, longest: Any = None, **_: Any
) -> TensorEntry:
    """Returns the checked entry of a tensor, from its JSON's fields."""
    sizes = [_typed(size, int) for size in _typed(shape, list)]
    _require(len(sizes) < 254 and all(0 <= size < 2**63 for size in sizes), "a tensor's shape")
    _require(encoding in (RAW, STRINGS, PROTO) and _typed(parts, int) > 0, "a tensor's encoding")
    _require(encoding != STRINGS or (dtype == "string" and 0 <= _typed(longest, int) < 2**63), "a tensor of strings")
    _require(steps is None or (steps in ("uint8", "uint16") and dtype in ("int64", "string")), "a tensor's steps")
    _require(not _typed(dtype, str).startswith("resource"), "a tensor's dtype")
    return TensorEntry(dtype, tuple(sizes), encoding, parts, steps, _optional(longest, int))


def _file(groups: int, path: Any, size: Any, inside: Any, group: Any, **_: Any) -> FileEntry:
    """Returns the checked entry of an embedded file, in a blob with so many `groups`."""
    _require(_typed(size, int) >= 0, "a file's size")
    _require(is_plain_name(inside), "a file's place in its folder")
    _require(0 <= _typed(group, int) < groups, "a file's group")
    _typed(path, str).encode(errors="surrogateescape")
    return FileEntry(path, size, inside, group)


def sizes_of_files(sizes: Any) -> dict[str, int | None]:
    """Returns a stored `outside_files`, after checking it."""
    "".join(_typed(sizes, dict)).encode(errors="surrogateescape")
    _require(all(size is None or _typed(size, int) >= 0 for size in sizes.values()), "a file's size")
    return sizes


def _typed(value: Any, expected: type) -> Any:
    """Returns the value, or raises `ValueError` if it is not of exactly that type."""
    if type(value) is not expected:
        raise ValueError(f"expected a {expected.__name__}, found a {type(value).__name__}")
    return value


def _optional(value: Any, expected: type) -> Any:
    return None if value is None else _typed(value, expected)


def _strings(values: Any) -> list[str]:
    return [_typed(value, str) for value in _typed(values, list)]


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise ValueError(f"{what} is not valid")
