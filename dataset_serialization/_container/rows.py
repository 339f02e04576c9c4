"""Opens the rows of a blob through its manifest alone, with no TensorFlow."""

import dataclasses
import functools
import hashlib
import os
from collections.abc import Sequence
from typing import Any

from dataset_serialization import _pickling
from dataset_serialization._container import manifest, notes, tensors
from dataset_serialization._container.zip_reader import Archive
from dataset_serialization._errors import CorruptDataError, SerializationError, parsing
from dataset_serialization._io import memory, urls
from dataset_serialization._rows import checking
from dataset_serialization._rows import table as tables
from dataset_serialization._rows.form import Form
from dataset_serialization._rows.rows import Rows


@dataclasses.dataclass(frozen=True)
class _File:
    """The file that rows are mapped from. Stored pickles name this class, so it must not move."""

    path: str
    digest: str

    def __str__(self) -> str:
        return f"{self.path!r} ({self.digest[:16]})"

    def reduction(self) -> tuple[Any, ...]:
        return _pickling.unpickle_rows_of_file, (self.path, self.digest)

    def reopen(self) -> Rows:
        archive = _mapped(self.path)
        if _digest(archive) != self.digest:
            raise SerializationError(
                f"{self.path!r} has changed since these rows were opened. Open it again with load_arrays."
            )
        return _rows(archive, self, verify=False)


@dataclasses.dataclass(frozen=True)
class _Bytes:
    """The blob that rows are views of. Stored pickles name this class, so it must not move."""

    blob: bytes = dataclasses.field(repr=False)
    digest: str

    def __str__(self) -> str:
        return f"a blob ({self.digest[:16]})"

    def reduction(self) -> tuple[Any, ...]:
        return _pickling.unpickle_rows_of_blob, (self.blob, self.digest)

    def reopen(self) -> Rows:
        return _rows(Archive(self.blob), self, verify=False)


def of_file(path: str, verify: bool) -> Rows:
    """Returns the rows of the blob in a local file, which it maps."""
    if urls.is_url(path):
        raise ValueError(
            f"load_arrays maps a local file, and {urls.shown(path)!r} is a URL. Download it, or pass its bytes."
        )
    archive = _mapped(path)
    return _rows(archive, _File(os.path.join(os.getcwd(), path), _digest(archive)), verify)


def of_bytes(blob: bytes, verify: bool) -> Rows:
    """Returns the rows of a blob, as views of its bytes."""
    archive = Archive(blob)
    return _rows(archive, _Bytes(blob, _digest(archive)), verify)


def _mapped(path: str) -> Archive:
    with open(path, "rb") as file:
        return Archive(memory.contents_of(file))


def _digest(archive: Archive) -> str:
    """Returns a digest of a zip's directory. That has every member's checksum, so it is quick at any size."""
    listing = sorted((name, member.file_size, member.CRC) for name, member in archive.members.items())
    return hashlib.sha256(ascii(listing).encode()).hexdigest()


def _is_plain_saved_model(archive: Archive) -> bool:
    """Whether a zip with no manifest looks like a blob of TensorFlow Federated."""
    others = (name for name in archive.members if not name.startswith("variables/"))
    return "saved_model.pb" in archive.members and all(name.endswith((".pb", "/")) for name in others)


def _rows(archive: Archive, origin: Any, verify: bool) -> Rows:
    """Returns the rows of a blob, or raises an error that says how to get a blob that has them."""
    described = manifest.of(archive)
    if described is None and not _is_plain_saved_model(archive):
        raise CorruptDataError(f"The blob lacks its member {manifest.NAME!r}: it is damaged, or is not a dataset.")
    if described is None or described.format_version < 2:
        written = "by TensorFlow Federated" if described is None else "in version 1 of the format"
        raise SerializationError(
            f"The blob was written {written}, in which only TensorFlow finds the rows. "
            "Upgrade it with: dataset-serialization convert OLD NEW"
        )
    if described.rows is None:
        raise SerializationError(
            "The blob holds a pipeline that TensorFlow has to run, and not only its elements. "
            'Write the dataset with record="all".'
        )
    form = Form(described.element_spec)
    with parsing("the manifest's rows"):
        arrays: Sequence[Any] = [
            tensors.read(archive, index, entry, share=True, verify=verify)
            for index, entry in enumerate(described.tensors)
        ]
        for buffer in (buffer for array in arrays for buffer in tensors.buffers_of(array)):
            buffer.setflags(write=False)
        table = tables.assemble(form.leaves, described.cardinality, described.rows, arrays)
        if verify:
            archive.check_the_rest()
            checking.check(form.leaves, table)
    return Rows(form, table, origin, functools.partial(_attributes, archive))


def _attributes(archive: Archive) -> dict[str, Any]:
    """Returns the attributes of the dataset that the blob was written from."""
    encoded = archive.read(notes.ATTRIBUTES, notes.MAX_BYTES) if notes.ATTRIBUTES in archive.members else b""
    return notes.decode(encoded, "the dataset's attributes")
