"""Checks a whole store without running any client."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from dataset_serialization import _reader
from dataset_serialization._errors import CorruptDataError, NotAllowedError, SerializationError, parsing, warn
from dataset_serialization._graph.ir.pipeline import Pipeline
from dataset_serialization._progress import progress
from dataset_serialization._reader import Allow
from dataset_serialization._store.core import arguments, pin_conditions, stored
from dataset_serialization._store.core.pin_conditions import Conditions, NotReplayableError
from dataset_serialization._store.core.source import ClientSource, Entry
from dataset_serialization._store.core.stored import Stored
from dataset_serialization._store.datasets import decoding, pinning, preprocessing
from dataset_serialization._store.datasets.preprocessing import Preprocessing
from dataset_serialization._structure import codec
from dataset_serialization._structure.coercion import check_fits
from dataset_serialization._tensorflow import runtime

_NAMES_SHOWN = 100


def verify(source: ClientSource, allow: Allow) -> None:
    """Checks every client and pinned round, and the store's own structures. The error names the clients that fail."""
    source.consistently(lambda: _verify(source, allow))


def _verify(source: ClientSource, allow: Allow) -> None:
    failures: dict[str, SerializationError] = {}
    verdicts: dict[Any, SerializationError | None] = {}
    spec = source.spec_document()
    with progress("Verifying clients", source.count()) as advance:
        for where, entries in _users(source, allow):
            for group in source.groups(entries):
                for entry, client in _fetched(source, [entry for entry in group if entry.key not in verdicts]):
                    verdicts[entry.key] = _failure(source, entry, client, spec, allow)
                for entry in group:
                    if failure := verdicts[entry.key]:
                        failures[f"{entry.client_id!r}{where}"] = failure
                advance(len(group))
    if failures:
        raise _summary(failures)
    stored.unpack_metadata(source.metadata_bytes())
    source.check_structure()


def _users(source: ClientSource, allow: Allow) -> Iterator[tuple[str, Iterable[Entry]]]:
    """Yields the clients, and the earlier versions that each round keeps. It checks the rounds' steps on the way."""
    yield "", source.scan()
    checked = set()
    for run, number, pin in source.pins():
        described = arguments.describe_round(run, number)
        with _about(f"The conditions of {described}"):
            conditions, steps = pin_conditions.separate(pin.steps)
        pinning.seed_rules_of(conditions, described)
        for step in map(Stored.joined, steps):
            if step not in checked:
                with _about(f"The preprocessing of {described}"):
                    _check_step(step, allow)
                checked.add(step)
        _warn_about_changed_files(conditions, allow, described)
        yield f" in {described}", source.earlier_versions(pin)


def _fetched(source: ClientSource, entries: list[Entry]) -> Iterable[tuple[Entry, Stored | None]]:
    """Returns each entry with its bytes. If one is damaged all get None, so that each can be fetched alone."""
    with contextlib.suppress(CorruptDataError):
        return zip(entries, source.fetch(entries), strict=True)
    return ((entry, None) for entry in entries)


@contextlib.contextmanager
def _about(subject: str) -> Iterator[None]:
    """Puts the subject in front of the message of one of the package's errors."""
    try:
        yield
    except SerializationError as error:
        raise type(error)(f"{subject}: {error}") from error


def _check_step(step: Stored, allow: Allow) -> None:
    """Audits a pinned step alone. Paths that it takes from a client's elements are judged when the round is read."""
    if isinstance(found := preprocessing.from_stored(step), Preprocessing):
        with runtime.on_host():
            graph = found.graph(allow, 0)
            if allow is not None and not allow.read_from:  # Then no client's paths can make a read acceptable.
                _reader.audit_of(Pipeline(graph.last_stage, graph.library)).check(allow, "")


def _warn_about_changed_files(conditions: Conditions | None, allow: Allow, described: str) -> None:
    """Names an outside file for which `round` would refuse the round. The store itself is sound all the same."""
    try:
        pinning.check_files(conditions, allow, described)
    except NotReplayableError as error:
        warn(str(error))


def _failure(
    source: ClientSource, entry: Entry, form: Stored | None, spec: Any, allow: Allow
) -> SerializationError | None:
    """Checks one client, and returns what is wrong with it, or None. With no `form`, it fetches the bytes."""
    try:
        client = decoding.decode(form or source.fetch([entry])[0])
        with runtime.on_host():
            client.pipeline(allow, stand_ins=True, unpack_files=False)
        client.traits().decoded()
        if client.cardinality() != entry.facts.cardinality:
            raise CorruptDataError("The store is damaged: its record of the cardinality is not the data's.")
        own_spec = client.spec_document()
        if own_spec != spec:  # A class from a script is named by `__main__` or by its file, so the JSON can differ.
            with parsing("the data with the store's element spec"):
                check_fits(*(codec.decode(document, stand_ins=True) for document in (own_spec, spec)))
    except RuntimeError:  # The store was replaced, which is no fault of this client.
        raise
    except SerializationError as error:
        # Without the traceback, which holds the data.
        return type(error)(str(error).removeprefix(f"Client {entry.client_id!r}: "))
    return None


def _summary(failures: dict[str, SerializationError]) -> SerializationError:
    """Returns one error that names the failed clients. Damage comes first, since no argument puts it right."""
    ranked = sorted(failures.items(), key=lambda item: isinstance(item[1], NotAllowedError))
    first, cause = ranked[0]
    names = [name for name, error in ranked if type(error) is type(cause)]
    shown = ", ".join(names[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else "")
    state = "damaged" if isinstance(cause, CorruptDataError) else "refused"
    return type(cause)(f"{len(names):,} {state} client{'s' * (len(names) > 1)}: {shown}. Client {first}: {cause}")
