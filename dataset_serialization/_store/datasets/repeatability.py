"""Finds what could make two loads of one stored client differ: its randomness, its timing and its outside files."""

import functools
from collections.abc import Iterator

from dataset_serialization import _reader
from dataset_serialization._errors import parsing
from dataset_serialization._graph.analysis import effects, file_names, randomness
from dataset_serialization._graph.analysis.string_sources import Tracer
from dataset_serialization._graph.ir import graph_defs, ops, stage_table
from dataset_serialization._graph.ir.pipeline import Library, Node, Pipeline
from dataset_serialization._io import file_io
from dataset_serialization._options import NETWORK, READ_FILES
from dataset_serialization._store.core import stored
from dataset_serialization._store.core.pin_conditions import NotReplayableError
from dataset_serialization._store.datasets.decoding import BlobClient, Client, GraphClient
from dataset_serialization._tensorflow import protos

# The ops that read what their path names, and nothing else: a file, a database, or the folder of `Dataset.save`.
_READING_THEIR_PATH = file_names.READING_ONE_FILE | stage_table.SQL | stage_table.LOAD
_SERVICES = frozenset(op for op in ops.BY_EFFECT[NETWORK] if (known := ops.signature(op)) and known.is_stage)


def why_a_seed_is_needed(client: Client) -> str | None:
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
    for stage in (node for node in nodes if node.is_stage):
        is_parallel = bool(ops.input_positions(stage.definition, "num_parallel_calls"))
        inner = (Node(definition.op, definition=definition) for definition in library.inside([stage]))
        keeps_state = any(op.op in ops.MUTATIONS or (randomness.is_random(op.op) and not op.is_stage) for op in inner)
        if randomness.races(stage, library, by_default) or (is_parallel and keeps_state):
            return True
    return False


def is_same_under_any_seed(pipeline: Pipeline) -> bool:
    """Returns whether the pipeline has nothing that a seed decides."""
    is_random = any(randomness.is_random(op) or op in ops.MUTATIONS for op in pipeline.op_names())
    return not is_random and not _depends_on_timing(pipeline.nodes(), pipeline.library)


def outside_paths(pipeline: Pipeline) -> list[str]:
    """Returns every local path that the pipeline reads and that is not embedded.

    Raises:
        NotReplayableError: what it reads cannot be known before it runs.
    """
    paths = list(dict.fromkeys(_paths(pipeline)))
    for url in filter(file_io.has_scheme, paths):
        raise _unknown(f"It reads the URL {url!r}")
    return paths


def _paths(pipeline: Pipeline) -> Iterator[str]:
    """Yields the path of each outside file that the pipeline reads, with repeats."""
    nodes = pipeline.nodes()
    for definition in (*(node.definition for node in nodes), *pipeline.library.inside(nodes)):
        if definition.op in _SERVICES:
            raise _unknown("It reads from a tf.data service")
        path = effects.file_in_attribute(definition)
        if path is not None and effects.FILE_ATTRS[definition.op][2] == READ_FILES:
            yield path
    for use in file_names.find(pipeline, Tracer(pipeline)):
        op, stage = use.node.op, pipeline.stage_name(use.stages[0])
        if use.embedded or op not in ops.BY_EFFECT[READ_FILES] | stage_table.STORING:
            continue
        if op in file_names.LISTINGS:
            raise _unknown(f"Its stage {stage} lists a folder as it runs")
        if op not in _READING_THEIR_PATH:
            raise _unknown(f"Its stage {stage} chooses its own files, with the op {op}")
        if not use.names.complete:
            raise _unknown(f"Its stage {stage} computes the paths of its files as it runs")
        yield from use.paths


def _unknown(cause: str) -> NotReplayableError:
    """Returns the error for a client whose outside data cannot be known before it runs."""
    return NotReplayableError(
        f"{cause}, so a pin could not tell if that data changed. Pass check_files=False to pin it by name only, or "
        'store its elements with record="all".'
    )
