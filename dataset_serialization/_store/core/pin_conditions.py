"""Notes and checks what a pinned round needs, besides its data, to give the same elements again.

That is the version of the seeding rules, and the digests of the outside files that the round reads. A pin holds its
conditions as its first step, so whatever copies a pin's steps copies them too. See docs/formats/store.md.
"""

import dataclasses
import functools
import hashlib
import os
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dataset_serialization._errors import SerializationError, parsing
from dataset_serialization._io import file_io
from dataset_serialization._store.core import stored
from dataset_serialization._store.core.stored import Facts, Stored

_SECOND = 10**9
_CLOCK_TICK = _SECOND // 50  # More than the step of the clock with which Linux stamps a write.
_COARSE_CLOCK_TICK = 2 * _SECOND  # For a file system that keeps whole seconds. FAT keeps only even ones.


class Digest(NamedTuple):
    """What a file held. While its size and time are these, it is taken to be unchanged."""

    size: int
    modified_ns: int
    sha256: str


# The files behind one path that a pipeline opens, each by what has to be added to that path: "" for the file itself.
Digests = dict[str, Digest]


class NotReplayableError(SerializationError, ValueError):
    """A round would not give, or would no longer give, the elements that it was pinned with."""


@dataclasses.dataclass(frozen=True)
class Conditions:
    """The conditions of one round.

    Attributes:
        seed_rules: the version of the rules by which the pin's seed decides values, or None if it has no seed.
        files: for each client, the digests behind each outside path that no earlier client of the round opens.
    """

    seed_rules: int | None
    files: dict[str, dict[str, Digests]]

    def to_stored(self) -> Stored:
        """Returns the conditions as the step that a pin holds."""
        graph = stored.make_graph({"kind": stored.CONDITIONS})
        return Stored(graph, stored.pack(graph, [], vars(self)), Facts(0)).joined()


def separate(steps: Sequence[Stored]) -> tuple[Conditions | None, Sequence[Stored]]:
    """Returns a pin's conditions, if it has any, and the steps that its clients pass through."""
    if not steps or stored.open_graph(steps[0].graph)[0]["kind"] != stored.CONDITIONS:
        return None, steps
    fields, _ = stored.unpack(steps[0].graph, steps[0].data)
    with parsing("the conditions of a pinned round"):
        rules = fields["seed_rules"]
        if rules is not None and (type(rules) is not int or rules < 1):
            raise ValueError(f"{rules!r:.50} is not a version of the seeding rules")
        files = {
            client_id: {path: {end: Digest(*noted[end]) for end in noted} for path, noted in paths.items()}
            for client_id, paths in fields["files"].items()
        }
    return Conditions(rules, files), steps[1:]


def hashes_of(conditions: Conditions | None) -> dict[str, str]:
    """Returns the SHA-256 of each noted file, by its path. Unlike a file's time, that stays when it is copied."""
    paths = (item for by_path in conditions.files.values() for item in by_path.items()) if conditions else ()
    return {path + ending: digest.sha256 for path, digests in paths for ending, digest in digests.items()}


def digests_of(path: str) -> Digests:
    """Returns the digests of a file, or of all the files in a folder. A pipe, a device or a missing path has none."""
    return {ending: _digest_once_settled(path + ending) for ending in _endings(path)}


def first_change(path: str, noted: Digests) -> str | None:
    """Says how the files behind `path` differ from what `digests_of` returned, or returns None if they do not."""
    endings = set(_endings(path))
    for ending in sorted(endings | noted.keys()):
        if ending not in endings:
            return f"{path + ending!r} is missing"
        if ending not in noted:
            return f"{path + ending!r} is new"
        if not _is_unchanged(path + ending, noted[ending]):
            return f"{path + ending!r} has changed"
    return None


def _endings(path: str) -> Iterator[str]:
    """Yields what to add to `path` to name each regular file that a reader of that path may open."""
    if os.path.isdir(path):
        for folder, _, names in os.walk(path, followlinks=True):
            inside = (os.path.join(folder, name) for name in names)
            yield from (file.removeprefix(path) for file in inside if os.path.isfile(file))
    elif os.path.isfile(path):
        yield ""
        if os.path.isfile(log := f"{path}-wal") and os.path.getsize(log):  # SQLite keeps the latest writes there.
            yield "-wal"


def _is_unchanged(path: str, noted: Digest) -> bool:
    """Returns whether the file is as it was noted. It is hashed only if its time alone has changed."""
    found = os.stat(path)
    if found.st_size != noted.size:
        return False
    return found.st_mtime_ns == noted.modified_ns or _digest_once_settled(path).sha256 == noted.sha256


def _digest_once_settled(path: str) -> Digest:
    """Hashes a file, unless this process has hashed it as it is now.

    A write in the same tick of the clock as the last one would leave the file's time as it is, and so go unnoticed. A
    file that was written just now is therefore read only when that tick is over.
    """
    found = os.stat(path)
    tick = _CLOCK_TICK if found.st_mtime_ns % _SECOND else _COARSE_CLOCK_TICK
    if 0 <= (age := time.time_ns() - found.st_mtime_ns) < tick:
        time.sleep((tick - age) / _SECOND)
    identity = found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
    return Digest(found.st_size, found.st_mtime_ns, _sha256(path, identity))


@functools.lru_cache(maxsize=2**18)
def _sha256(path: str, identity: tuple[int, ...]) -> str:
    """Returns the file's SHA-256 in hex. `identity` only tells the cache one state of the file from another."""
    digest = hashlib.sha256()
    for chunk in file_io.read_chunks(path):
        digest.update(chunk)
    return digest.hexdigest()
