"""Computes a blob's fingerprint: a digest of its graph, its tensors and its embedded files."""

import hashlib
import json
from collections.abc import Iterable, Iterator

from dataset_serialization import _inspection
from dataset_serialization._container import manifest, tensors
from dataset_serialization._container.zip_reader import Archive
from dataset_serialization._errors import parsing
from dataset_serialization._graph.ir import graph_defs
from dataset_serialization._io import file_io, urls
from dataset_serialization._saved_model import file_members, saved_model
from dataset_serialization._saved_model.tensor_members import ASSETS
from dataset_serialization._tensorflow import protos, runtime


def fingerprint(bytes_or_path: file_io.Buffer | file_io.Path, *, storage_options: urls.StorageOptions = None) -> str:
    """Returns a SHA-256 digest, as 64 hexadecimal digits, of a blob's graph, tensors and embedded files.

    The compression, the metadata, the attributes and the process that wrote the blob do not count. Files outside
    the blob count only by name. One pipeline may get another fingerprint from another version of TensorFlow.

    Args:
        storage_options: for a URL, as for `load_dataset`.

    Raises:
        CorruptDataError: the bytes are damaged, or are not a blob.

    Example:
        >>> dataset = tf.data.Dataset.range(3)
        >>> plain, deflated = ds.serialize_dataset(dataset), ds.serialize_dataset(dataset, compression="deflate")
        >>> ds.fingerprint(plain) == ds.fingerprint(deflated)
        True
    """
    with _inspection.opened(bytes_or_path, "fingerprint", storage_options, read_ahead=True) as file:
        return digest_of(map(digest_of, _parts(Archive(file)))).hex()


def digest_of(pieces: Iterable[file_io.Buffer]) -> bytes:
    """Returns the SHA-256 digest of the pieces, joined end to end."""
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.digest()


def _parts(archive: Archive) -> Iterator[Iterable[file_io.Buffer]]:
    """Yields each part of the blob that counts for the fingerprint, as a series of chunks."""
    data = archive.read(saved_model.NAME, graph_defs.MAX_MESSAGE_BYTES)
    with parsing("the blob's graph"):
        [graph] = protos.SavedModel.FromString(data).meta_graphs
    described = manifest.of(archive)
    if described is None:  # TensorFlow Federated wrote it, and the graph is all there is.
        yield [data]
        return
    yield [graph.graph_def.library.SerializeToString(deterministic=True)]
    with runtime.on_host():
        embedded = file_members.check_present(archive, described.files)
    facts = [described.element_spec, described.tensors, embedded, described.batch_size]
    # A script's module is `__mp_main__` in the processes that it spawns.
    yield [json.dumps(facts, default=vars).replace('"module": "__mp_main__"', '"module": "__main__"').encode()]
    for index, entry in enumerate(described.tensors):
        yield from (archive.chunks(tensors.member_name(index, part)) for part in range(entry.parts))
    yield from (archive.chunks(f"{ASSETS}/{place}") for _, place in embedded)
