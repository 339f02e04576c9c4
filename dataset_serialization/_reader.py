"""The way up: bytes -> archive (verify) -> audit -> replay -> bind -> coerce -> dataset. Every way in passes here."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from dataset_serialization import _misuse
from dataset_serialization._compat import tff_blobs
from dataset_serialization._container import manifest, notes
from dataset_serialization._container import tensors as stored_tensors
from dataset_serialization._container.manifest import Manifest
from dataset_serialization._container.zip_reader import Archive
from dataset_serialization._errors import CorruptDataError, SerializationError, parsing
from dataset_serialization._graph import nested_graphs
from dataset_serialization._graph.ir import graph_defs, handles, layouts, ops, passes, path_maps, row_sources
from dataset_serialization._graph.ir.pipeline import ARGUMENT, Node, Pipeline
from dataset_serialization._graph.ir.row_sources import RowSource
from dataset_serialization._graph.read import binding, prepare, remapping, replay
from dataset_serialization._graph.read.audit import Audit
from dataset_serialization._graph.read.load_options import AS_SENT, BY_POSITION, LoadOptions
from dataset_serialization._graph.runtime import restored
from dataset_serialization._io import file_io, memory, urls
from dataset_serialization._options import DEFAULT_ALLOW, READ_FILES, Policy, ReadFrom, check_flag, permissions
from dataset_serialization._saved_model import file_members, saved_model, tensor_members
from dataset_serialization._saved_model.traits import Traits
from dataset_serialization._structure import codec
from dataset_serialization._tensorflow import protos, runtime, specs, tensors

Allow = Policy | None  # None grants all that can be granted.
PathMap = Mapping[Any, file_io.Path]


def deserialize_dataset(
    serialized_bytes: file_io.Buffer,
    *,
    element_spec: Any = None,
    allow: Iterable[str] = DEFAULT_ALLOW,
    read_from: ReadFrom = (),
    seed: int | None = None,
    epochs: int | range | None = None,
    start: int = 0,
    shard: tuple[int, int] | None = None,
    even_shards: bool = False,
    shard_by: str = BY_POSITION,
    skip: int = 0,
    path_map: PathMap | None = None,
) -> tf.data.Dataset:
    """Returns the dataset in a blob from `serialize_dataset`, or from TensorFlow Federated 0.13.1.

    Args:
        serialized_bytes: the blob. The dataset keeps no reference to it.
        element_spec: containers to use in place of the recorded ones; see `coerce_dataset_elements`.
        allow: what the pipeline may do besides computing: any of "read_files", "write_files", "network", or the
            name of an op that the package does not know. By default it opens no file outside the blob.
        read_from: a folder or a file, or several, that the pipeline may read and list. "read_files" grants them all.
        seed: decides every reshuffle and random op, so that two loads give the same elements on every pass. Stages
            that draw once, and seeded ops that may decide which elements pass, keep the sender's values.
        epochs: a range of pass numbers, or `n` for `range(n)`. The dataset is those passes one after another, and
            every `iter()` gives the same. Without it, each `iter()` is the next pass.
        start: leaves out so many elements before sharding: what all the workers together have done.
        shard: `(index, count)` gives the elements of `.shard(count, index)`, without computing the others.
        even_shards: whether to leave out the last elements that would not give one to each worker.
        shard_by: "position" deals out the last elements. "source" cuts the pipeline as early as its examples allow, so
            that each worker reads, shuffles and batches only its own files or rows.
        skip: gives the elements of `.skip(skip)`, after `shard`, without computing the earlier ones.
        path_map: opens the files under each old folder in the new one, as in `{"/data": "/mnt/data"}`. The new
            folders are granted, as by `read_from`.

    Raises:
        CorruptDataError: the bytes are damaged, or are not a blob.
        NotAllowedError: the pipeline needs more than `allow` and `read_from` grant. Nothing has run, and the message
            says what to pass.
        SerializationError: the format is too new, an op or a class of the elements is not loaded, or `seed` cannot
            replay a stage.
        ValueError: an option that counts elements or epochs comes without `seed`, and the order would differ between
            loads; or several epochs of an endless pipeline are asked for.

    Example:
        >>> blob = ds.serialize_dataset(tf.data.Dataset.range(5))
        >>> [int(x) for x in ds.deserialize_dataset(blob)]
        [0, 1, 2, 3, 4]
        >>> [int(x) for x in ds.deserialize_dataset(blob, epochs=2, start=3, shard=(0, 2))]
        [3, 0, 2, 4]
    """
    if not isinstance(serialized_bytes, (bytes, bytearray, memoryview)):
        raise _misuse.wrong_type("serialized_bytes must be bytes, a bytearray or a memoryview", serialized_bytes)
    rules = path_maps.rules(path_map)
    options = LoadOptions.checked(seed, epochs, start, even_shards, shard, shard_by, skip)
    granted = _with_new_folders(permissions(allow, read_from), rules)
    return read_dataset(serialized_bytes, element_spec=element_spec, allow=granted, options=options, path_map=rules)


def load_dataset(
    path: file_io.Path,
    *,
    element_spec: Any = None,
    allow: Iterable[str] = DEFAULT_ALLOW,
    read_from: ReadFrom = (),
    seed: int | None = None,
    epochs: int | range | None = None,
    start: int = 0,
    shard: tuple[int, int] | None = None,
    even_shards: bool = False,
    shard_by: str = BY_POSITION,
    skip: int = 0,
    path_map: PathMap | None = None,
    mmap: bool = False,
    verify: bool = True,
    storage_options: urls.StorageOptions = None,
) -> tf.data.Dataset:
    """Returns the dataset in a file or at a URL, with the options of `deserialize_dataset`.

    Args:
        mmap: whether to read the data from the file as it is needed. Processes then share it, and a shuffle holds
            only row numbers. The file may be replaced or deleted meanwhile, but not changed in place. Without this,
            the dataset does not depend on the file afterwards.
        verify: whether to check the checksums of the tensors. The manifest, the graph and the audit always are.
        storage_options: for fsspec, which serves any URL that comes with them or that `tf.io.gfile` does not reach.

    Raises:
        ValueError: the blob cannot be mapped, as it is compressed, of version 1 or at a URL.

    Example:
        >>> ds.save_dataset(tf.data.Dataset.range(6).shuffle(6), "train.zip")
        >>> shards = [ds.load_dataset("train.zip", seed=7, epochs=1, shard=(index, 2)) for index in range(2)]
        >>> sorted(int(x) for shard in shards for x in shard)
        [0, 1, 2, 3, 4, 5]
    """
    rules = path_maps.rules(path_map)
    options = LoadOptions.checked(seed, epochs, start, even_shards, shard, shard_by, skip)
    granted = _with_new_folders(permissions(allow, read_from), rules)
    check_flag("mmap", mmap)
    check_flag("verify", verify)
    if mmap:
        _check_can_map(file_io.as_text(path))
    with _misuse.expecting("blob", path), file_io.open_for_reading(file_io.as_text(path), storage_options) as file:
        source = memory.contents_of(file) if mmap else file
        return read_dataset(
            source,
            element_spec=element_spec,
            allow=granted,
            options=options,
            path_map=rules,
            mapped=mmap,
            verify=verify,
        )


def _with_new_folders(policy: Policy, rules: path_maps.Rules) -> Policy:
    """Returns the policy with the folders that `path_map` leads to granted as well."""
    return permissions(policy.allow, [*policy.read_from, *(f"{new}/" for _, new in rules)])


def _check_can_map(path: str) -> None:
    if urls.is_url(path):
        raise ValueError("A URL cannot be mapped. Copy the blob to a local disk and give its path, or leave out mmap.")
    with tf.init_scope():
        if not tf.executing_eagerly():
            raise ValueError("A tf.compat.v1 graph holds copies of its tensors, so leave out mmap, or load eagerly.")


@dataclasses.dataclass
class Contents:
    """A blob's small members, parsed.

    Attributes:
        large: the nodes that stand for the tensors beside the graph.
    """

    archive: Archive
    manifest: Manifest
    pipeline: Pipeline
    large: list[Node]

    @property
    def writer(self) -> str:
        return f"TensorFlow {self.manifest.writer.get('tensorflow', 'of an unknown version')}"

    def traits(self) -> Traits:
        return Traits(self._notes(notes.ATTRIBUTES), (self.manifest.batch_size or 0) * self.manifest.ends_in_batch)

    def metadata(self) -> dict[str, Any]:
        return notes.decode(self._notes(notes.METADATA), "the blob's metadata")

    def _notes(self, name: str) -> bytes:
        return self.archive.read(name, notes.MAX_BYTES) if name in self.archive.members else b""


def read_contents(file: Any, known: Sequence[type] = (), stand_ins: bool = True) -> Contents:
    """Parses the manifest and the graph of a blob, which is a buffer or a binary file."""
    archive = Archive(file)
    described = manifest.of(archive)
    data = archive.read(saved_model.NAME, graph_defs.MAX_MESSAGE_BYTES)
    with parsing("the blob's graph"):
        if described is None:
            large: list[Node] = []
            described, pipeline = tff_blobs.decode(data)
        else:
            large = [Node(ARGUMENT) for _ in described.tensors]
            main, library = saved_model.decode(data)
            [root] = graph_defs.parse_function(main, library, large).results
            pipeline = Pipeline(root, library, embedded={name: [] for name in described.path_functions})
        pipeline.recorded = list(described.recorded)
        pipeline.element_spec = codec.decode(described.element_spec, stand_ins=stand_ins, known=known)
        handles.isolate(pipeline)
        if pipeline.embedded:
            with runtime.on_host():
                file_members.point_at("/dev/null", pipeline)
    return Contents(archive, described, pipeline, large)


def read_manifest(file: Any) -> Manifest:
    return manifest.of(Archive(file)) or read_contents(file).manifest


def can_be_mapped(file: Any) -> bool:
    archive = Archive(file)
    return (described := manifest.of(archive)) is not None and not tensor_members.why_not_mappable(archive, described)


def read_dataset(
    file: Any,
    *,
    element_spec: Any = None,
    allow: Allow,
    known: Sequence[type] = (),
    stand_ins: bool = False,
    functions: Sequence[Any] = (),
    options: LoadOptions = AS_SENT,
    path_map: path_maps.Rules = (),
    mapped: bool = False,
    verify: bool = True,
) -> tf.data.Dataset:
    """Returns the dataset in a buffer or a binary file.

    `known` and `stand_ins` go to `codec.decode`. `functions` are the Python code that a pickle brings.
    """
    contents = read_contents(file, known, stand_ins or element_spec is not None)
    if mapped and (cause := tensor_members.why_not_mappable(contents.archive, contents.manifest)):
        raise ValueError(
            f"The blob cannot be mapped: it {cause}. Load it without mmap, or rewrite it with: "
            "dataset-serialization convert OLD NEW"
        )
    traits = contents.traits()
    with runtime.on_host():
        if functions:
            prepare.connect(contents.pipeline, functions)
        guarded = load(contents, allow, unpack=True, path_map=path_map, mapped=mapped, verify=verify)
        file_members.warn_about_outside(contents.manifest.outside_files, path_map)
        pipeline = contents.pipeline
        if options != AS_SENT:
            pipeline = replay.apply(contents.pipeline, options)
            guarded = pipeline if guarded is contents.pipeline else replay.apply(guarded, options)
    dataset = bind(pipeline, guarded, contents.writer)
    if element_spec is not None:
        dataset = restored.in_containers(dataset, element_spec)
    return traits.give_to(dataset)


def verify(file: Any, allow: Allow) -> None:
    """Checks every checksum and the audit. It runs nothing and writes nothing."""
    contents = read_contents(file)
    contents.traits().decoded()
    contents.metadata()
    with runtime.on_host():
        load(contents, allow, unpack=False, mapped=True)
        file_members.warn_about_outside(contents.manifest.outside_files)


def self_contained_graph(file: Any, allow: Allow) -> bytes:
    """Returns the verified and audited graph with every tensor in it, as `DatasetFromGraph` takes it."""
    contents = read_contents(file)
    if contents.pipeline.embedded:
        raise SerializationError('One graph cannot hold embedded files. Write the dataset with record="all" instead.')
    with runtime.on_host():
        return binding.self_contained(load(contents, allow, unpack=False))


def read_graph(graph_def: bytes, element_spec: Any, *, allow: Allow) -> tf.data.Dataset:
    """Returns the dataset of a graph that `DatasetToGraphV2` wrote."""
    with runtime.on_host():
        with parsing("the graph"):
            graph = protos.GraphDef.FromString(graph_def)
            pipeline = graph_defs.parse_graph(graph)
            pipeline.element_spec = element_spec
            handles.isolate(pipeline)
        writer = f"graph version {graph.versions.producer}"
        guarded = approve(pipeline, allow, writer).guarded(allow)
    return bind(pipeline, guarded, writer)


def load(
    contents: Contents,
    allow: Allow,
    unpack: bool,
    path_map: path_maps.Rules = (),
    mapped: bool = False,
    verify: bool = True,
) -> Pipeline:
    """Checks the rest of the blob and audits it. Returns the pipeline to bind.

    With `mapped`, large constants are `Deferred`, and views of the blob where that is a buffer.
    """
    reading = _Reading(contents, allow, unpack, path_map, mapped, verify)
    return passes.run(PASSES, contents.pipeline, reading)


@dataclasses.dataclass
class _Reading:
    """What the passes share: the arguments of `load`, and what an earlier pass has found.

    Attributes:
        placed: each embedded file with its place in the archive.
        audit: what the pipeline needs.
    """

    contents: Contents
    allow: Allow
    unpack: bool
    path_map: path_maps.Rules
    mapped: bool
    verify: bool
    placed: list[tuple[manifest.FileEntry, str]] = dataclasses.field(default_factory=list)
    audit: Audit = dataclasses.field(init=False)


def _fill_tensors(pipeline: Pipeline, reading: _Reading) -> None:
    """Checks every member's checksum, and puts the large tensors in the place of the graph's arguments."""
    contents, archive = reading.contents, reading.contents.archive
    entries = enumerate(contents.manifest.tensors)
    values = [tensor_members.read(archive, index, entry, reading.mapped, reading.verify) for index, entry in entries]
    reading.placed = file_members.check_present(archive, contents.manifest.files)
    archive.check_the_rest(skipping=() if reading.verify else (stored_tensors.FOLDER,))
    with parsing("the blob's tensors"):
        for node in contents.large:
            node.become(Node("Const", value=values.pop(0)()))
        _check_rows(contents)


def _map_paths(pipeline: Pipeline, reading: _Reading) -> None:
    """Points the ops that open files at the folders of `path_map`."""
    if reading.path_map:
        audit_of(pipeline)  # Refuses a malformed graph, and brings the stages of nested graphs into view.
        remapping.apply(pipeline, reading.path_map)


def _approve(pipeline: Pipeline, reading: _Reading) -> None:
    """Applies the load policy, and fits the graph to this TensorFlow."""
    allow, contents = reading.allow, reading.contents
    reading.audit = approve(pipeline, allow, contents.writer, check_offsets=reading.verify or not reading.mapped)
    if allow is not None and READ_FILES not in allow.allow:
        file_members.check_saved_datasets(contents.archive, reading.placed)


def _leave_the_blob(pipeline: Pipeline, reading: _Reading) -> None:
    """Copies the tensors into memory, unless they are to be mapped, and the embedded files into a folder."""
    with parsing("the blob's tensors"):
        for node in () if reading.mapped else reading.contents.large:
            node.value = tensors.resolved(node.value)
    if reading.unpack and pipeline.embedded:
        file_members.unpack(reading.contents.archive, reading.placed, pipeline)


def _guard(pipeline: Pipeline, reading: _Reading) -> Pipeline:
    """Returns the pipeline with checks that stop a URL or a change to a database as it runs. They are never written."""
    return reading.audit.guarded(reading.allow)


PASSES = (_fill_tensors, _map_paths, _approve, _leave_the_blob, _guard)  # Those of `replay.PASSES` follow.


def _check_rows(contents: Contents) -> None:
    """Checks that the manifest's rows are those of the graph, since `load_arrays` believes the manifest."""
    described = contents.manifest
    if described.rows is not None:
        rows = RowSource.of_whole(contents.pipeline.root)
        if rows is None or (rows.layout_among(contents.large), rows.count) != (described.rows, described.cardinality):
            raise CorruptDataError("The blob's manifest describes other rows than its graph yields.")


def audit_of(pipeline: Pipeline, trusted: Collection[Node] = frozenset()) -> Audit:
    """Returns what the pipeline needs, after turning any constant graph inside it into ordinary nodes."""
    with parsing("the graph"):
        audit = Audit(pipeline, trusted)
        if ops.FROM_GRAPH in audit.never_allowed:
            nested_graphs.inline(pipeline)
            audit = Audit(pipeline, trusted)
        return audit


def approve(pipeline: Pipeline, allow: Allow, writer: str, check_offsets: bool = True) -> Audit:
    """Refuses a pipeline that the policy does not cover, and confines any other to the files that it grants."""
    audit = audit_of(pipeline)
    audit.check(allow, writer)
    prepare.adapt(audit.definitions, pipeline.library, writer)
    with parsing("the element spec"):
        _check_spec(pipeline)
    with parsing("the rows"):
        row_sources.check_described(pipeline.nodes(), check_offsets)
    audit.confine(allow)
    return audit


def approve_joined(pipeline: Pipeline, allow: Allow, trusted: Collection[Node]) -> Pipeline:
    """Judges and confines a pipeline whose parts were approved one by one, and returns the pipeline to bind.

    Only the whole shows which names reach the ops that open files. The `trusted` nodes are the caller's own code.
    """
    audit = audit_of(pipeline, trusted)
    audit.check(allow, "")
    audit.confine(allow)
    return audit.guarded(allow)


def _check_spec(pipeline: Pipeline) -> None:
    """Checks that the element spec fits the graph. TensorFlow would notice a wrong one only on iteration."""
    if not pipeline.root.is_stage and pipeline.root.op in ("Const", ARGUMENT):
        raise CorruptDataError("The graph does not end in a dataset.")
    if not all(isinstance(leaf, tf.TypeSpec) for leaf in specs.flatten(pipeline.element_spec)):
        raise CorruptDataError("The element spec holds something that is not a spec.")
    if layouts.flat_layout(pipeline.root) == specs.flat_layout(pipeline.element_spec):
        return
    declared, expected = layouts.flat_specs(pipeline.root), specs.flat_tensor_specs(pipeline.element_spec)
    if declared and (len(declared) != len(expected) or not all(map(_agree, declared, expected))):
        raise CorruptDataError(f"The graph yields {declared}, which does not fit the element spec's {expected}.")


def _agree(one: tf.TensorSpec, other: tf.TensorSpec) -> bool:
    return one.dtype == other.dtype and (one.dtype == tf.variant or one.shape.is_compatible_with(other.shape))


def bind(pipeline: Pipeline, guarded: Pipeline, writer: str) -> tf.data.Dataset:
    """Builds the dataset, and reports a graph that TensorFlow refuses as damaged."""
    try:
        return binding.bind(pipeline, guarded)
    except tf.errors.OpError as error:
        raise CorruptDataError(
            f"TensorFlow {tf.__version__} cannot build the graph (the writer had {writer}): {error.message}"
        ) from error
