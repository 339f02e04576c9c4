"""Makes the files that a pipeline reads travel with it, or makes their paths mean the same in any working folder.

    before:           TextLineDataset("a.txt")
    after:            TextLineDataset(absolute_path("a.txt"))
    with embed_files: TextLineDataset(embedded_path("a.txt"))

A function is put just before each op that opens a file, so the elements still hold the names that the sender's do. A
few ops name their file in an attribute, such as `decode_proto` its descriptors. Those attributes are rewritten.
"""

import os
from collections.abc import Iterator

import tensorflow as tf

from dataset_serialization._graph.analysis import effects, file_names, randomness
from dataset_serialization._graph.analysis.string_sources import Tracer
from dataset_serialization._graph.ir import layouts, ops, path_functions, stage_table
from dataset_serialization._graph.ir.pipeline import File, Library, Node, Pipeline, topological_order
from dataset_serialization._graph.runtime import evaluation
from dataset_serialization._graph.write.recording import caches, planning
from dataset_serialization._io import file_io
from dataset_serialization._options import DEFAULT_MAX_ELEMENTS, READ_FILES, WriterOptions
from dataset_serialization._tensorflow import protos, tensors, variants


def embed_or_make_absolute(pipeline: Pipeline, options: WriterOptions) -> None:
    """Settles every file that the pipeline reads. A stage whose files cannot be settled is recorded."""
    while True:
        uses = _reads(pipeline, options.embed_files)
        reasons = {stage: why for use in uses if (why := _why_record(use, options.embed_files)) for stage in use.stages}
        if options.embed_files:
            reasons |= _unembeddable_attributes(pipeline) | _filled_snapshots(uses, pipeline)
        if not reasons:
            break
        # Once the first of them are recorded, the paths of the others may be known.
        first = {stage: why for stage, why in reasons.items() if not reasons.keys() & topological_order(stage.inputs)}
        planning.record(pipeline, first, options)
    if options.embed_files:
        _embed(pipeline, [use for use in uses if use.node.op in file_names.EMBEDDABLE])
        _embed_attributes(pipeline)
        uses = [use for use in uses if use.node.op not in file_names.EMBEDDABLE]
    _keep_paths(pipeline, uses)


def _reads(pipeline: Pipeline, exactly: bool) -> list[file_names.PathUse]:
    """Returns the places where a file is opened. With `exactly`, stages that pick among paths may be run."""
    tracer = Tracer(pipeline, (lambda stage, component: _list(pipeline, stage, component)) if exactly else None)
    reading = ops.BY_EFFECT[READ_FILES] | stage_table.STORING
    return [use for use in file_names.find(pipeline, tracer) if use.node.op in reading and not use.embedded]


def _list(pipeline: Pipeline, stage: Node, component: int) -> list[bytes] | None:
    """Returns the paths that a stage picks, so that the files of the others stay behind.

    That takes running the stage, so the result is None unless this is harmless and sure to end.
    """
    before = topological_order([stage])
    # A shuffle that draws once has its seeds by now, and picks the same paths on every pass.
    if not effects.only_computes([node for node in before if not _is_fixed_draw(node)], pipeline.library):
        return None
    built = [evaluation.variant_of(node, pipeline.library) for node in (stage, stage.inputs[0])]
    # A filter of an endless input has no known cardinality, and may never yield.
    if not any(0 <= variants.cardinality(variant) <= DEFAULT_MAX_ELEMENTS for variant in built):
        return None
    elements = variants.elements(built[0], layouts.flat_specs(stage))
    return [path for element in elements for path in tensors.strings(element[component])]


def _is_fixed_draw(node: Node) -> bool:
    """Whether this is a random stage that has its seeds, and gives the same on every pass."""
    return node.op in randomness.SEEDED_STAGES and not (randomness.draws_anew(node) or randomness.is_unseeded(node))


def _why_record(use: file_names.PathUse, embedding: bool) -> str | None:
    """Returns why the stages that open a file have to be recorded, or None if they need not be."""
    op = use.node.op
    if op in file_names.LISTINGS and (embedding or not _is_known_absolute(use)):
        return "lists a folder as it runs"
    if not embedding or op in stage_table.SNAPSHOT:
        return None
    if op in stage_table.CACHE:
        return "reads a cache file" if any(_cache_files(use)) else None
    if op not in file_names.EMBEDDABLE:
        return f"opens files with {op}, which cannot be pointed at embedded copies"
    return None if use.names.complete else "computes the paths of its files as it runs"


def _filled_snapshots(uses: list[file_names.PathUse], pipeline: Pipeline) -> dict[Node, str]:
    """Returns a reason to record each snapshot that is, or may be, on the disk already."""
    snapshots = [use.node for use in uses if use.node.op in stage_table.SNAPSHOT and use.function is None]
    return {node: "reads a snapshot" for node in snapshots if caches.is_filled(node, pipeline.library) is not False}


def _cache_files(use: file_names.PathUse) -> Iterator[str]:
    """Yields the index file of each of a cache's paths that has been filled."""
    return (index for path in use.paths if file_io.size_of(index := f"{path}.index") is not None)


def _files_behind(use: file_names.PathUse, path: str) -> Iterator[File]:
    """Yields the file that a path names, or every file of a folder that `Dataset.save` wrote."""
    source = path if file_io.is_absolute(path) else os.path.join(os.getcwd(), path)
    if use.node.op != file_names.FOLDER_READER or not tf.io.gfile.isdir(source):
        yield File(path, file_io.size_of(source), source=source)
        return
    for folder, _, names in sorted(tf.io.gfile.walk(source)):
        for name in sorted(names):
            file = os.path.join(folder, name)
            yield File(path, file_io.size_of(file), os.path.relpath(file, source).replace(os.sep, "/"), file)


def _embed(pipeline: Pipeline, uses: list[file_names.PathUse]) -> None:
    """Lists the files to embed, and points the ops that open them at the copies."""
    if not uses:
        return
    files = {}
    for use in uses:
        # The graph looks a copy up by the name that reaches the op.
        for path in use.paths:
            for file in _files_behind(use, path):
                if file.size is None or os.path.isdir(file.source):
                    raise file_names.missing_file(f"The stage {pipeline.stage_name(use.stages[0])}", file.source)
                files[file.path, file.inside] = file
    function = pipeline.library.add(path_functions.EMBEDDED_PATH, path_functions.in_folder(""))
    pipeline.embedded[function] = list(files.values())
    _reroute(pipeline, uses, function)


def _keep_paths(pipeline: Pipeline, uses: list[file_names.PathUse]) -> None:
    """Lists the files that stay outside the blob with their sizes, and makes their paths absolute."""
    paths, folder = _make_attributes_absolute(pipeline), os.path.join(os.getcwd(), "")
    pipeline.reads_outside_files = bool(uses or paths)
    for use in uses:
        if use.node.op == file_names.FOLDER_READER:
            paths += [file.source for path in use.paths for file in _files_behind(use, path)]
        elif use.node.op in file_names.EMBEDDABLE | stage_table.SQL:
            paths += use.paths
        elif use.node.op in stage_table.CACHE:
            paths += _cache_files(use)
    pipeline.outside_files = file_io.local_sizes(path if file_io.is_absolute(path) else folder + path for path in paths)
    databases = [use for use in uses if use.node.op in stage_table.SQL]
    unsure = [use for use in uses if use.node.op not in stage_table.SQL and not _is_known_absolute(use)]
    for made_absolute, rerouted in (
        (path_functions.database_made_absolute, databases),
        (path_functions.made_absolute, unsure),
    ):
        if rerouted := [use for use in rerouted if not use.is_made_absolute]:
            _reroute(pipeline, rerouted, pipeline.library.add(path_functions.ABSOLUTE_PATH, made_absolute(folder)))


def _is_known_absolute(use: file_names.PathUse) -> bool:
    return use.names.complete and all(map(file_io.is_absolute, use.paths))


def _reroute(pipeline: Pipeline, uses: list[file_names.PathUse], function: str) -> None:
    """Sends the path of each use through `function` just before the file is opened."""
    for use in uses:
        path_functions.insert(pipeline.library, function, use.node, use.position, use.function)


_DESCRIPTORS = "descriptor_source"


def _paths_in_attributes(stages: list[Node], library: Library) -> Iterator[tuple[protos.NodeDef, str, str]]:
    """Yields each op that names a file to read in an attribute, with that attribute and the absolute path."""
    for definition in library.inside(stages):
        if (path := effects.file_in_attribute(definition)) is not None:
            name, _, effect = effects.FILE_ATTRS[definition.op]
            if effect == READ_FILES:
                yield definition, name, path if file_io.is_absolute(path) else os.path.join(os.getcwd(), path)


def _unembeddable_attributes(pipeline: Pipeline) -> dict[Node, str]:
    """Returns a reason to record each stage that names a file in an attribute which cannot hold the file itself."""
    return {
        stage: f"opens files with {definition.op}, which cannot be pointed at embedded copies"
        for stage in pipeline.nodes()
        for definition, name, _ in _paths_in_attributes([stage], pipeline.library)
        if name != _DESCRIPTORS
    }


def _embed_attributes(pipeline: Pipeline) -> None:
    """Puts the descriptors of each `decode_proto` or `encode_proto` into its attribute, in place of their path."""
    for definition, name, path in _paths_in_attributes(pipeline.nodes(), pipeline.library):
        if file_io.size_of(path) is None:
            raise file_names.missing_file(f"The op {definition.op}", path)
        definition.attr[name].s = b"bytes://" + b"".join(file_io.read_chunks(path))


def _make_attributes_absolute(pipeline: Pipeline) -> list[str]:
    """Makes the paths in attributes absolute, and returns them."""
    paths = []
    for definition, name, path in _paths_in_attributes(pipeline.nodes(), pipeline.library):
        definition.attr[name].s = os.fsencode(path)
        paths.append(path)
    return paths
