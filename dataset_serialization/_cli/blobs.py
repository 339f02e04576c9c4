"""Opens, loads and verifies a blob for the subcommands, in such a way that it may be larger than memory."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from dataset_serialization import _misuse, _reader
from dataset_serialization._container.manifest import Manifest
from dataset_serialization._io import file_io, memory, urls
from dataset_serialization._options import Policy


@contextlib.contextmanager
def opened(path: str) -> Iterator[Any]:
    """Yields a local file as a memory map, and a URL as a binary file."""
    with _misuse.expecting("blob", path), file_io.open_for_reading(path) as file:
        yield file if urls.is_url(path) else memory.contents_of(file)


def load(path: str, policy: Policy) -> tuple[tf.data.Dataset, Manifest]:
    """Returns a blob's dataset and manifest. A class of the elements that is not loaded gets a stand-in."""
    with opened(path) as source:
        mapped = isinstance(source, memoryview) and _reader.can_be_mapped(source)
        dataset = _reader.read_dataset(source, allow=policy, stand_ins=True, mapped=mapped)
        return dataset, _reader.read_manifest(source)


def verify(path: str, policy: Policy) -> None:
    """Checks a blob's checksums, and that the policy allows its pipeline."""
    with opened(path) as source:
        _reader.verify(source, policy)
