"""Pins a round and replays it. A round gives the same elements again, or one of the two is refused."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from dataset_serialization._errors import SerializationError
from dataset_serialization._graph.analysis import file_names
from dataset_serialization._graph.read import grants
from dataset_serialization._graph.runtime import restored
from dataset_serialization._reader import Allow
from dataset_serialization._store import opening
from dataset_serialization._store.core import arguments, pin_conditions, sampling
from dataset_serialization._store.core.pin_conditions import Conditions, Digests, NotReplayableError
from dataset_serialization._store.core.selection import Selection
from dataset_serialization._store.core.source import ClientSource, Entry, Pin
from dataset_serialization._store.datasets import decoding, instantiation, loading, preprocessing, repeatability
from dataset_serialization._store.datasets.decoding import Client, RowsClient
from dataset_serialization._store.datasets.loading import Loader
from dataset_serialization._store.sqlite.store import Writer
from dataset_serialization._tensorflow import datasets

PASS_THE_IDS = (
    "pin_round keeps the clients as the store holds them, with this view's steps and the seed that it is given. Call "
    "it on the view that gave these datasets, with the round and the seed of their cohort. To pin those ids anyway, "
    "pass list(mapping)."
)


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of `pin_round`, checked.

    Attributes:
        datasets: those that the caller passed with the ids, if it passed a mapping.
        own_clients: the keys of the clients that the caller wrote itself. Hashing their files needs no grant.
    """

    run: str
    round_number: int
    client_ids: list[str]
    seed: int | None
    check_files: bool
    datasets: Mapping[str, tf.data.Dataset]
    own_clients: Collection[Any]

    def seed_of(self, client_id: str) -> int | None:
        """Returns the seed that the client is replayed with, if the pin has one."""
        return _client_seed(self.seed, self.round_number, client_id)


def datasets_among(client_ids: Iterable[Any]) -> dict[str, tf.data.Dataset]:
    """Returns the datasets of a mapping from ids. Any other collection of ids has none."""
    pairs = client_ids.items() if isinstance(client_ids, Mapping) else ()
    return {arguments.client_id(name): value for name, value in pairs if datasets.is_dataset(value)}


def pin(clients: Selection, loader: Loader, request: Request) -> None:
    """Pins the round, unless `replay` could not give it again."""
    store, steps = opening.for_writing(clients.source), [step.to_stored() for step in loader.steps]

    def examine() -> Pin:
        entries = clients.require(request.client_ids)
        conditions = _conditions(store, entries, loader, request)
        return Pin(entries, [conditions.to_stored(), *steps] if conditions else steps, request.seed)

    examined = store.consistently(examine)  # Hashing files can take long, so other writers do not wait for it.
    if _is_pinned_already(store, request, examined):
        return

    def write(writer: Writer) -> None:
        is_current = clients.require(request.client_ids) == examined.clients
        new = examined if is_current else examine()
        if not _is_pinned_already(store, request, new):  # Another process may have pinned it meanwhile.
            writer.pin(request.run, request.round_number, new)

    store.atomically(write)


def _is_pinned_already(source: ClientSource, request: Request, new: Pin) -> bool:
    """Returns whether the store has this very round, and raises `ValueError` if it has another by that number."""
    try:
        old = source.pinned(request.run, request.round_number)
    except KeyError:
        return False
    if difference := _difference(old, new):
        raise ValueError(
            f"The store has already pinned {arguments.describe_round(request.run, request.round_number)}, with "
            f"{difference}. Unpin it first, or use another run."
        )
    return True


def _difference(old: Pin, new: Pin) -> str | None:
    """Says what the old pin has in place of the new one's content, or returns None if both give the same round."""
    if [entry.client_id for entry in old.clients] != [entry.client_id for entry in new.clients]:
        return "other clients, or another order of them"
    if changed := [was.client_id for was, now in zip(old.clients, new.clients, strict=True) if was.key != now.key]:
        return f"other data for {arguments.some_of(changed)}"
    if old.seed != new.seed:
        return "no seed" if old.seed is None else f"the seed {old.seed}"
    (old_conditions, old_steps), (conditions, steps) = map(pin_conditions.separate, (old.steps, new.steps))
    if [step.joined()[:2] for step in old_steps] != [step.joined()[:2] for step in steps]:
        return "another split or preprocessing"
    if pin_conditions.hashes_of(old_conditions) != pin_conditions.hashes_of(conditions):
        return "other outside files, or another check_files"
    if (old_conditions and old_conditions.seed_rules) != (conditions and conditions.seed_rules):
        return "the seeding rules of another release"
    return None


def _conditions(source: ClientSource, entries: Sequence[Entry], loader: Loader, request: Request) -> Conditions | None:
    """Checks that each client can be replayed, and returns what the pin has to note for that, if anything."""
    files: dict[str, dict[str, Digests]] = {}
    noted: set[str] = set()
    has_misstated_batches, trusting = False, dataclasses.replace(loader, allow=None)
    for entry, form in source.fetch_each(entries):
        client_id = entry.client_id
        with arguments.naming(client_id):
            client = decoding.decode(form)
            paths = _examine(client_id, client, trusting if entry.key in request.own_clients else loader, request)
            if digests := {path: _digests_of(path) for path in paths if path not in noted}:
                files[client_id] = digests
                noted.update(digests)
            has_misstated_batches |= isinstance(client, RowsClient) and client.has_misstated_batches()
    # A pin without conditions is replayed as release 2 read it, which batched rows by a header that could be wrong.
    if request.seed is None and not files and not has_misstated_batches:
        return None
    return Conditions(None if request.seed is None else instantiation.LATEST_RULES, files)


def _examine(client_id: str, client: Client, loader: Loader, request: Request) -> list[str]:
    """Refuses a client that `replay` would refuse or change, and returns the outside paths that it reads."""
    seed, opens_files = request.seed_of(client_id), client.form.facts.reads_outside_files
    if seed is not None and (loader.steps or not isinstance(client, RowsClient)):
        opens_files = file_names.opens_files(restored.pipeline_of(loader.restored(client_id, client, seed)))
    if seed is None and (reason := repeatability.why_a_seed_is_needed(client)):
        raise NotReplayableError(f'{reason}, so a replay would differ. Pass seed=, or write it with record="all".')
    given = request.datasets.get(client_id)
    if given is not None and not _is_what_is_pinned(given, client_id, client, loader, seed):
        raise NotReplayableError(f"Its dataset in client_ids is not what would be pinned. {PASS_THE_IDS}")
    if not (request.check_files and opens_files):
        return []
    return repeatability.outside_paths(loader.pipeline(client_id, client))


def _is_what_is_pinned(
    given: tf.data.Dataset, client_id: str, client: Client, loader: Loader, seed: int | None
) -> bool:
    """Returns whether `given` was loaded as the pinned client will be."""
    # Its elements are not compared, since a pass over a dataset can change its next pass.
    found, wanted = loading.origin_of(given), loader.origin(client_id, client.form, seed)
    if found is None or (found.client_id, found.checksum) != (wanted.client_id, wanted.checksum):
        return False
    if not preprocessing.are_same(found.steps, wanted.steps):
        return False
    return found.seeding == wanted.seeding or repeatability.is_same_under_any_seed(loader.pipeline(client_id, client))


def _digests_of(path: str) -> Digests:
    """Returns the digests of the files behind a path, or refuses a path that has none."""
    if digests := pin_conditions.digests_of(path):
        return digests
    raise NotReplayableError(
        f"It reads {path!r}, which is missing or is not a regular file. Restore it, or pass check_files=False to pin "
        "it by name only."
    )


def replay(source: ClientSource, loader: Loader, run: str, round_number: int) -> dict[str, tf.data.Dataset]:
    """Returns the pinned round's datasets. It needs none of the user's code."""
    pinned, clients = source.consistently(lambda: (pin := source.pinned(run, round_number), source.fetch(pin.clients)))
    described = arguments.describe_round(run, round_number)
    conditions, steps = pin_conditions.separate(pinned.steps)
    loader = dataclasses.replace(
        loader,
        steps=tuple(map(preprocessing.from_stored, steps)),
        stand_ins=loader.stand_ins or pinned.seed is not None,
        seed_rules=seed_rules_of(conditions, described),
        believes_batches=conditions is None,
    )
    check_files(conditions, loader.allow, described)
    cohort = {}
    for (client_id, _, _), client in zip(pinned.clients, clients, strict=True):
        cohort[client_id] = loader.load(client_id, client, _client_seed(pinned.seed, round_number, client_id))
    return cohort


def seed_rules_of(conditions: Conditions | None, described: str) -> int:
    """Returns the version of the seeding rules that a round was pinned under, or refuses one that is too new."""
    rules = conditions.seed_rules if conditions and conditions.seed_rules else instantiation.FIRST_RULES
    if rules > instantiation.LATEST_RULES:
        raise SerializationError(
            f"The store pinned {described} under version {rules} of the seeding rules, which is newer than version "
            f"{instantiation.LATEST_RULES}, the newest that this release has. Upgrade dataset_serialization."
        )
    return rules


def check_files(conditions: Conditions | None, allow: Allow, described: str) -> None:
    """Refuses a round whose outside files have changed.

    A path with no grant is not looked at, since a stranger's pin could name any file. The audit refuses to read it.
    """
    for client_id, paths in conditions.files.items() if conditions else ():
        with arguments.naming(client_id):
            for path in grants.readable(allow, list(paths)):
                if change := pin_conditions.first_change(path, paths[path]):
                    raise NotReplayableError(
                        f"It would not give what it gave in {described}, since the file {change}. Put back what was "
                        "there when the round was pinned."
                    )


def _client_seed(seed: int | None, round_number: int, client_id: str) -> int | None:
    return None if seed is None else sampling.client_seed(seed, round_number, client_id)
