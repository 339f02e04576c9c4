"""Finds the differences between two blobs or two stores for the `diff` command, without running either.

Each pipeline is first reduced to an `Outline`. In the lines that come out, `<` marks what only the first has, and `>`
what only the second has.
"""

import contextlib
import difflib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from dataset_serialization import _reader
from dataset_serialization._archive import file_members
from dataset_serialization._archive.tensor_members import ASSETS
from dataset_serialization._cli import outlines
from dataset_serialization._fingerprint import digest_of
from dataset_serialization._store import opening
from dataset_serialization._store.datasets import decoding
from dataset_serialization._store.source import ClientSource, Entry
from dataset_serialization._store.stored import Stored
from dataset_serialization._tensorflow import runtime


def between_blobs(first: Any, second: Any) -> list[str]:
    """Returns a line for each difference between two blobs, each given as a buffer or a binary file."""
    with runtime.on_host():
        return list(_between(*(_of_blob(file) for file in (first, second))))


def _of_blob(file: Any) -> outlines.Outline:
    """Returns the outline of a blob."""
    contents = _reader.read_contents(file)
    _reader.load(contents, None, unpack=False, mapped=True)
    files = {
        f"{entry.path}/{entry.inside}".rstrip("/"): digest_of(contents.archive.chunks(f"{ASSETS}/{place}"))
        for entry, place in file_members.check_present(contents.archive, contents.manifest.files)
    }
    return outlines.of(contents.pipeline, files, contents.traits())


def _of_client(client: Stored) -> outlines.Outline:
    """Returns the outline of a stored client."""
    if not client.graph:
        return _of_blob(client.data)
    return outlines.of(decoding.to_pipeline(client, None, stand_ins=True, to_run=False), {}, decoding.traits_of(client))


def _between(first: outlines.Outline, second: outlines.Outline) -> Iterator[str]:
    """Yields a line for each difference between two outlines."""
    if first.elements != second.elements:
        yield from (f"< elements {first.elements}", f"> elements {second.elements}")
    yield from _between_stages(first.stages, second.stages)
    yield from _between_named("embedded file", first.files, second.files)
    yield from _between_named("attribute", first.attributes, second.attributes)


def _between_stages(first: list[outlines.Line], second: list[outlines.Line]) -> Iterator[str]:
    """Aligns two lists of stages by name, and yields the stages that were added, removed or changed."""
    names = [[line.name for line in lines] for lines in (first, second)]
    for kind, start, end, other_start, other_end in difflib.SequenceMatcher(
        None, names[0], names[1], False
    ).get_opcodes():
        left, right = first[start:end], second[other_start:other_end]
        if kind != "equal":
            yield from (f"< {line.call}" for line in left)
            yield from (f"> {line.call}" for line in right)
            continue
        for one, other in zip(left, right, strict=True):
            differing = [words for words, digest in one.parts.items() if other.parts.get(words, digest) != digest]
            if one.call != other.call:
                yield from (f"< {one.call}", f"> {other.call}")
                differing = [words for words in differing if words == outlines.FUNCTION_DIFFERS]
            elif names[0] == names[1] and one.place != other.place:
                differing = ["it is connected differently"]
            yield from (f"{one.call}: {words}" for words in differing)


def _between_named(kind: str, first: Mapping[Any, Any], second: Mapping[Any, Any]) -> Iterator[str]:
    """Yields a line for each key that only one mapping has, or whose values differ. `kind` says what the keys name."""
    for name in sorted(first.keys() | second.keys()):
        if name not in first or name not in second:
            yield f"{'<' if name in first else '>'} {kind} {name!r}"
        elif first[name] != second[name]:
            yield f"{kind} {name!r} differs"


def between_stores(first_path: str, second_path: str) -> list[str]:
    """Returns a line for each client and pinned round that differs between two stores."""
    with (
        contextlib.closing(opening.open_source(first_path)) as first,
        contextlib.closing(opening.open_source(second_path)) as second,
        runtime.on_host(),
    ):
        return first.consistently(lambda: second.consistently(lambda: list(_between_sources(first, second))))


def _between_sources(first: ClientSource, second: ClientSource) -> Iterator[str]:
    clients = [{entry.client_id: entry for entry in source.scan()} for source in (first, second)]
    only = [dict.fromkeys(own.keys() - others.keys()) for own, others in (clients, clients[::-1])]
    yield from _between_named("client", *only)
    common = [
        [entry for entry in own.values() if entry.client_id in others] for own, others in (clients, clients[::-1])
    ]
    yield from _between_clients(first, second, *common)
    pins = [
        {
            f"{number} of the run {run!r}": source.pinned(run, number)
            for run in source.runs()
            for number in source.rounds(run)
        }
        for source in (first, second)
    ]
    for name in {**pins[0], **pins[1]}:
        if name not in pins[0] or name not in pins[1]:
            yield f"{'<' if name in pins[0] else '>'} round {name}"
            continue
        one, other = (each[name] for each in pins)
        if _settings(one) != _settings(other) or any(_between_clients(first, second, one.clients, other.clients)):
            yield f"round {name} differs"


def _settings(pin: Any) -> Any:
    """Returns what defines a pinned round besides its clients' data: their ids, the preprocessing and the seed."""
    return [entry.client_id for entry in pin.clients], [(step.graph, bytes(step.data)) for step in pin.steps], pin.seed


def _between_clients(
    first: ClientSource, second: ClientSource, entries: Iterable[Entry], others: Iterable[Entry]
) -> Iterator[str]:
    """Compares two lists of clients pair by pair, and yields a line for each difference.

    Clients with different bytes are compared by their outlines, since compression or the format's version may be all
    that differs.
    """
    for (entry, one), (_, other) in zip(first.fetch_each(entries), second.fetch_each(others), strict=True):
        if (one.graph, one.data) != (other.graph, other.data):
            yield from (f"client {entry.client_id!r}: {line}" for line in _between(_of_client(one), _of_client(other)))
