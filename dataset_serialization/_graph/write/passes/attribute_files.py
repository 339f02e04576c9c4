"""Files that an op names in an attribute: a `decode_proto`'s descriptors, or a sampler's vocabulary."""

import os
from collections.abc import Iterator

from dataset_serialization._graph.analysis import effects, file_names
from dataset_serialization._graph.ir.pipeline import Library, Node, Pipeline
from dataset_serialization._io import file_io
from dataset_serialization._options import READ_FILES
from dataset_serialization._tensorflow import protos

_DESCRIPTORS = "descriptor_source"


def _reading(stages: list[Node], library: Library) -> Iterator[tuple[protos.NodeDef, str, str]]:
    """Yields each such op, with the name of the attribute and the absolute path."""
    for definition in library.inside(stages):
        if (path := effects.file_in_attribute(definition)) is not None:
            name, _, effect = effects.FILE_ATTRS[definition.op]
            if effect == READ_FILES:
                yield definition, name, path if file_io.is_absolute(path) else os.path.join(os.getcwd(), path)


def not_embeddable(pipeline: Pipeline) -> dict[Node, str]:
    """Returns why, for each stage that has to be recorded for its files to travel."""
    return {
        stage: f"opens files with {definition.op}, which cannot be pointed at embedded copies"
        for stage in pipeline.nodes()
        for definition, name, _ in _reading([stage], pipeline.library)
        if name != _DESCRIPTORS
    }


def embed(pipeline: Pipeline) -> None:
    """The attribute can hold the descriptors themselves."""
    for definition, name, path in _reading(pipeline.nodes(), pipeline.library):
        if file_io.size_of(path) is None:
            raise file_names.missing_file(f"The op {definition.op}", path)
        definition.attr[name].s = b"bytes://" + b"".join(file_io.read_chunks(path))


def make_absolute(pipeline: Pipeline) -> list[str]:
    """Returns the paths."""
    paths = []
    for definition, name, path in _reading(pipeline.nodes(), pipeline.library):
        definition.attr[name].s = os.fsencode(path)
        paths.append(path)
    return paths
