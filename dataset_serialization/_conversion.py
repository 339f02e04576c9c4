"""Rewrites a blob in today's format. It needs none of the elements' classes, and runs none of the user's stages."""

import functools
from collections.abc import Iterator
from typing import Any

from dataset_serialization import _reader, _writer
from dataset_serialization._compat import version_1
from dataset_serialization._container import manifest, tensors, zip_writer
from dataset_serialization._container.zip_reader import Archive
from dataset_serialization._graph.write.recording import plain_rows
from dataset_serialization._io import file_io
from dataset_serialization._options import WriterOptions
from dataset_serialization._tensorflow import runtime


def converted(file: Any, compression: str | None) -> Iterator[file_io.Buffer]:
    """Takes a blob of this package as a buffer or a binary file."""
    contents = _reader.read_contents(file)
    pipeline, described = contents.pipeline, contents.manifest
    is_current = described.format_version == manifest.FORMAT_VERSION
    with runtime.on_host():
        _reader.load(contents, None, unpack=not is_current, mapped=True)
        if is_current:
            return zip_writer.write(_members(contents.archive), deflate=compression is not None)
        version_1.upgrade(pipeline, described)
        plain_rows.store_as_columns(pipeline)
        options = WriterOptions(None, max_recorded_elements=None, compression=compression)
        return _writer.archive(pipeline, described.element_spec, described.cardinality, options).chunks


def _members(archive: Archive) -> Iterator[zip_writer.Member]:
    """Leaves out what another zip program added, and any name that could lead out of a folder."""
    for name, member in archive.members.items():
        if name and manifest.is_plain_name(name) and not name.startswith("__"):
            chunks = functools.partial(archive.chunks, name)
            yield zip_writer.Member(name, chunks, member.file_size, name.startswith(tensors.FOLDER), member.CRC)
