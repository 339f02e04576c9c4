"""The one file of a published store that is ever replaced. Whoever has read it knows one whole version."""

import dataclasses
import hashlib
import json

from dataset_serialization._errors import SerializationError, parsing
from dataset_serialization._store.published import records
from dataset_serialization._store.published.records import Extent

FORMAT_VERSION = 2
MAX_BYTES = 2**16
_EXTENTS = ("top", "element_spec", "metadata", "rounds", "shards")
_NUMBERS = ("size", "clients", "height")


@dataclasses.dataclass(frozen=True)
class Root:
    """Its extents lie in the index file.

    Attributes:
        index: that file's digest.
        size: of that file and the shards.
        height: how many levels of pages lie below the page `top`.
    """

    index: bytes
    size: int
    clients: int
    height: int
    top: Extent
    element_spec: Extent
    metadata: Extent
    rounds: Extent
    shards: Extent
    format_version: int = FORMAT_VERSION

    def encode(self) -> bytes:
        fields = {"format_version": self.format_version, "index": self.index.hex()}
        fields |= {name: getattr(self, name) for name in _NUMBERS}
        fields |= {name: getattr(self, name).packed().hex() for name in _EXTENTS}
        return signed(json.dumps(fields).encode())


def signed(line: bytes) -> bytes:
    return b"%s\n%s\n" % (line, hashlib.sha256(line).hexdigest().encode())


def is_signed(data: bytes) -> bool:
    return signed(data.partition(b"\n")[0]) == data


def parse(data: bytes) -> Root:
    if not is_signed(data):
        raise records.damaged("its root does not match its SHA-256")
    with parsing("the published store's root"):
        fields = json.loads(data.partition(b"\n")[0])
        if (version := records.whole_number(fields["format_version"])) > FORMAT_VERSION:
            raise SerializationError(
                f"The published store has format version {version}, which is newer than version {FORMAT_VERSION}, "
                "the newest that this release reads. Upgrade dataset_serialization."
            )
        numbers = (records.whole_number(fields[name]) for name in _NUMBERS)
        extents = (Extent.from_hex(fields[name]) for name in _EXTENTS)
        index = records.from_hex(fields["index"], records.DIGEST_BYTES)
        return dataclasses.replace(Root(index, *numbers, *extents), format_version=version)  # type: ignore[arg-type]
