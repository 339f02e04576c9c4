"""Pins a round and replays it. A round gives the same elements again, or one of the two is refused.

Three things could make two loads of a stored client differ: its randomness, its timing and its outside files.
"""

import dataclasses
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from dataset_serialization import _reader
from dataset_serialization._errors import SerializationError, parsing
from dataset_serialization._graph.analysis import effects, file_names, randomness
from dataset_serialization._graph.analysis.string_sources import Tracer
from dataset_serialization._graph.ir import graph_defs, ops, stage_table
from dataset_serialization._graph.ir.pipeline import Library, Node, Pipeline
from dataset_serialization._graph.read import grants
from dataset_serialization._graph.runtime import restored
from dataset_serialization._io import file_io
from dataset_serialization._options import NETWORK, READ_FILES
from dataset_serialization._reader import Allow
from dataset_serialization._store import opening
from dataset_serialization._store.core import arguments, pin_conditions, sampling, stored
from dataset_serialization._store.core.pin_conditions import Conditions, Digests, NotReplayableError
from dataset_serialization._store.core.selection import Selection
from dataset_serialization._store.core.source import ClientSource, Entry, Pin
from dataset_serialization._store.datasets import decoding, instantiation, loading, preprocessing
from dataset_serialization._store.datasets.decoding import BlobClient, Client, GraphClient, RowsClient
from dataset_serialization._store.datasets.loading import Loader
from dataset_serialization._store.sqlite.store import Writer
from dataset_serialization._tensorflow import datasets, protos

PASS_THE_IDS = (
    "pin_round keeps the clients as the store holds them, with this view's steps and the seed that it is given. Call "
    "it on the view that gave these datasets, with the round and the seed of their cohort. To pin those ids anyway, "
    "pass list(mapping)."
)


# The ops that read what their path names, and nothing else: a file, a database, or the folder of `Dataset.save`.
_READING_THEIR_PATH = file_names.READING_ONE_FILE | stage_table.SQL | stage_table.LOAD
_SERVICES = frozenset(op for op in ops.BY_EFFECT[NETWORK] if (known := ops.signature(op)) and known.is_stage)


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
    if seed is None and (reason := _why_a_seed_is_needed(client)):
        raise NotReplayableError(f'{reason}, so a replay would differ. Pass seed=, or write it with record="all".')
    given = request.datasets.get(client_id)
    if given is not None and not _is_what_is_pinned(given, client_id, client, loader, seed):
        raise NotReplayableError(f"Its dataset in client_ids is not what would be pinned. {PASS_THE_IDS}")
    if not (request.check_files and opens_files):
        return []
    return _outside_paths(loader.pipeline(client_id, client))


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
    return found.seeding == wanted.seeding or _is_same_under_any_seed(loader.pipeline(client_id, client))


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


def _why_a_seed_is_needed(client: Client) -> str | None:
    """Says why two loads of the client with no seed could differ, or returns None. It runs no op."""
    if client.form.facts.draws_unseeded:
        return "It draws unseeded random numbers"
    if isinstance(client, BlobClient):
        pipeline = _reader.read_contents(client.form.data).pipeline
        races = _depends_on_timing(pipeline.nodes(), pipeline.library)
    else:
        races = isinstance(client, GraphClient) and _graph_depends_on_timing(client.form.graph)
    return "Its elements depend on the timing of a parallel stage" if races else None


@functools.lru_cache(maxsize=16)
def _graph_depends_on_timing(graph: bytes) -> bool:
    """Answers `_depends_on_timing` once for all the clients that share a graph."""
    with parsing("the stored graph"):
        library = graph_defs.library_of(protos.GraphDef.FromString(bytes(stored.open_graph(graph)[1][0])))
        definitions = (definition for function in library.values() for definition in function.node_def)
        return _depends_on_timing([Node(definition.op, definition=definition) for definition in definitions], library)


def _depends_on_timing(nodes: list[Node], library: Library) -> bool:
    """Returns whether a stage yields in any order, or its parallel calls share a random op or a variable."""
    by_default = randomness.races_by_default(nodes)
    return any(
        randomness.races(node, library, by_default) or effects.shares_state_in_parallel(node, library)
        for node in nodes
        if node.is_stage
    )


def _is_same_under_any_seed(pipeline: Pipeline) -> bool:
    """Returns whether the pipeline has nothing that a seed decides."""
    is_random = any(randomness.is_random(op) or op in ops.MUTATIONS for op in pipeline.op_names())
    return not is_random and not _depends_on_timing(pipeline.nodes(), pipeline.library)


def _outside_paths(pipeline: Pipeline) -> list[str]:
    """Returns every local path that the pipeline reads and that is not embedded.

    Raises:
        NotReplayableError: what it reads cannot be known before it runs.
    """
    paths = list(dict.fromkeys(_each_outside_path(pipeline)))
    for url in filter(file_io.has_scheme, paths):
        raise _files_unknown(f"It reads the URL {url!r}")
    return paths


def _each_outside_path(pipeline: Pipeline) -> Iterator[str]:
    """Yields the path of each outside file that the pipeline reads, with repeats."""
    nodes = pipeline.nodes()
    for definition in (*(node.definition for node in nodes), *pipeline.library.inside(nodes)):
        if definition.op in _SERVICES:
            raise _files_unknown("It reads from a tf.data service")
        path = effects.file_in_attribute(definition)
        if path is not None and effects.FILE_ATTRS[definition.op][2] == READ_FILES:
            yield path
    for use in file_names.find(pipeline, Tracer(pipeline)):
        op, stage = use.node.op, pipeline.stage_name(use.stages[0])
        if use.embedded or op not in ops.BY_EFFECT[READ_FILES] | stage_table.STORING:
            continue
        if op in file_names.LISTINGS:
            raise _files_unknown(f"Its stage {stage} lists a folder as it runs")
        if op not in _READING_THEIR_PATH:
            raise _files_unknown(f"Its stage {stage} chooses its own files, with the op {op}")
        if not use.names.complete:
            raise _files_unknown(f"Its stage {stage} computes the paths of its files as it runs")
        yield from use.paths


def _files_unknown(cause: str) -> NotReplayableError:
    """Returns the error for a client whose outside data cannot be known before it runs."""
    return NotReplayableError(
        f"{cause}, so a pin could not tell if that data changed. Pass check_files=False to pin it by name only, or "
        'store its elements with record="all".'
    )
