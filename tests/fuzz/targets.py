"""The package's own parsers as functions of bytes, with inputs to start from. Each may only refuse."""

import contextlib
import dataclasses
import io
import json
import struct
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Callable

import tensorflow as tf

import dataset_serialization as ds
from dataset_serialization import _reader, tensor_json
from dataset_serialization._options import permissions
from dataset_serialization._structure import codec
from testdata import make_blobs, make_json  # noqa: F401  They load the classes that the inputs name.
from tests import support
from tests.fuzz import published
from tests.support import TESTDATA

MOST_BYTES = 40_000
_VALUES = [None, True, 0, -1, 1, 255, 2**31, 2**63, 10**30, 0.5, "", "a", "\ud800", "../x", "int64", "resource", [], {}]


def _small(pattern):
    return [data for path in sorted(TESTDATA.glob(pattern)) if len(data := path.read_bytes()) <= MOST_BYTES]


BLOBS = _small("blob-*/tensorflow-2.14.1/*.zip")
ROWS = [blob for blob in BLOBS if json.loads(support.members_of(blob)["manifest.json"]).get("rows")]
MEMBERS = [support.members_of(blob) for blob in BLOBS]


def with_checksums_repaired(data):
    repaired = bytearray(data)
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        archive = zipfile.ZipFile(io.BytesIO(data))
        entry = archive.start_dir
        for member in archive.infolist():
            entry = data.index(b"PK\x01\x02", entry) + 4
            start = member.header_offset + 30 + sum(struct.unpack_from("<2H", data, member.header_offset + 26))
            contents = data[start : start + member.compress_size]
            if member.compress_type:
                contents = zlib.decompressobj(-zlib.MAX_WBITS).decompress(contents, 2**24)
            struct.pack_into("<L", repaired, entry + 12, zlib.crc32(contents))
    return bytes(repaired)


def _check_blob(blob):
    """All that the reader does before TensorFlow builds the graph."""
    with contextlib.suppress(ds.SerializationError), warnings.catch_warnings(), support.without_validation():
        warnings.filterwarnings("ignore", "The dataset reads files that are not as the writer had them")
        _reader.verify(blob, permissions(["read_files"]))
    with contextlib.suppress(ds.SerializationError):
        str(ds.inspect_dataset(blob))
    for verify in (True, False):
        with contextlib.suppress(ds.SerializationError):
            _read_rows(ds.arrays.load_arrays(blob, verify=verify))


def _read_rows(rows):
    first = range(min(len(rows), 4))
    for value in tf.nest.flatten([rows[: len(first)], rows[list(first)], *map(rows.__getitem__, first)]):
        if isinstance(value, ds.arrays.Rows):
            _read_rows(value)


def archive(data):
    _check_blob(with_checksums_repaired(data))


def manifest(data):
    """The first line is the number of the blob that the manifest goes into."""
    number, _, text = data.partition(b"\n")
    members = MEMBERS[int(number) % len(MEMBERS) if number[:3].isdigit() and len(number) < 4 else 0]
    _check_blob(support.zip_of({**members, "manifest.json": text}))


def notes(data):
    _check_blob(support.zip_of({**_NOTES, "attributes.json": data, "metadata.json": data}))


def spec(data):
    try:
        node = json.loads(data)
    except (ValueError, RecursionError):
        return
    for stand_ins in (False, True):
        with contextlib.suppress(ds.SerializationError):
            codec.decode(node, stand_ins=stand_ins)


def document(data):
    with tempfile.NamedTemporaryFile(suffix=".json") as file, contextlib.suppress(ds.SerializationError):
        file.write(data)
        file.flush()
        tensor_json.load_json(file.name)


@dataclasses.dataclass
class Target:
    parse: Callable[[bytes], None]
    seeds: list[bytes]
    is_json: bool = True

    def mutate(self, data, draw, mutate_bytes):
        """Most changes to the bytes of JSON only break its syntax, so most changes here are to its tree."""
        prefix, text = _split(data)
        with contextlib.suppress(ValueError, RecursionError):
            if self.is_json and draw.random() < 0.8:
                tree, donor = [json.loads(text)], [json.loads(_split(draw.choice(self.seeds))[1])]
                holder, key = draw.choice(list(_places(tree)))
                source, other = draw.choice(list(_places(donor)))
                holder[key] = draw.choice([draw.choice(_VALUES), source[other], [holder[key]] * 2])
                if holder is not tree and draw.random() < 0.1:
                    del holder[key]
                return prefix + json.dumps(tree[0]).encode()
        return mutate_bytes(data)


def _split(data):
    number, newline, text = data.partition(b"\n")
    return (number + newline, text) if number.isdigit() else (b"", data)


def _places(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], (dict, list)):
            yield from _places(holder[key])


_NOTES = next(members for members in MEMBERS if "metadata.json" in members)
_MANIFESTS = [members["manifest.json"] for members in MEMBERS]
TARGETS = {
    "archive": Target(archive, BLOBS + _small("tff-0.13.1/*.zip"), is_json=False),
    "rows": Target(archive, ROWS, is_json=False),
    "notes": Target(notes, [_NOTES["metadata.json"]]),
    "manifest": Target(manifest, [b"%d\n%s" % numbered for numbered in enumerate(_MANIFESTS)]),
    "spec": Target(spec, [json.dumps(json.loads(text)["element_spec"]).encode() for text in _MANIFESTS]),
    "index": Target(published.index, published.INDEX_SEEDS),
    "root": Target(published.root_or_receipt, published.ROOT_SEEDS),
    "json": Target(document, _small("json-1/*.json") + _small("turbo-broccoli-4.12.2/*.json")),
}
