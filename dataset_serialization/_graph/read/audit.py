"""The load policy: what a graph would do, judged against what the caller allows."""

import dataclasses
import os
import re
from collections.abc import Collection, Iterator

import tensorflow as tf

from dataset_serialization._errors import NotAllowedError
from dataset_serialization._graph.analysis import effects, file_names
from dataset_serialization._graph.analysis.string_sources import Tracer
from dataset_serialization._graph.ir import ops, path_functions, stage_table
from dataset_serialization._graph.ir.pipeline import Node, Pipeline
from dataset_serialization._graph.read import grants
from dataset_serialization._io import file_io
from dataset_serialization._options import NETWORK, READ_FILES, WRITE_FILES, Policy
from dataset_serialization._tensorflow import protos

_HARMLESS = ops.COMPUTE - effects.FILE_ATTRS.keys()
_VERBS = {READ_FILES: "reads files", WRITE_FILES: "writes files", NETWORK: "uses the network"}


@dataclasses.dataclass(frozen=True)
class Need:
    """A permission, and the first op that needs it."""

    permission: str
    op: str
    stage: str


def _definitions(pipeline: Pipeline, trusted: Collection[Node]) -> Iterator[tuple[Node, protos.NodeDef]]:
    """Yields every node that can run outside the trusted stages, with the first stage that runs it."""
    library, seen = pipeline.library, set()
    for stage in pipeline.nodes():
        pending = [stage.definition] if stage.is_op and stage not in trusted else []
        for definition in pending:
            yield stage, definition
            for name in library.called_by(definition):
                if name not in seen:
                    seen.add(name)
                    pending += library[name].node_def


class Audit:
    """Everything that a pipeline needs. It runs no part of the pipeline.

    Args:
        trusted: the nodes of the pipeline itself that are the caller's own code. They need nothing.

    Attributes:
        definitions: every node that can run.
        needs: by permission.
        never_allowed: a message for each op that no permission covers.
        reads: where it reads files outside the blob. `read_from` can grant these in place of "read_files".
    """

    def __init__(self, pipeline: Pipeline, trusted: Collection[Node] = frozenset()) -> None:
        self._pipeline, self._trusted = pipeline, trusted
        self.needs: dict[str, Need] = {}
        self.never_allowed: dict[str, str] = {}
        self.definitions: list[protos.NodeDef] = []
        self.reads: list[grants.Read] = []
        self._reading_uses: list[file_names.PathUse] = []
        self._reads_by_attribute = False
        self._opens_files = False
        names_files = bool(trusted)
        for stage, definition in _definitions(pipeline, trusted):
            self.definitions.append(definition)
            op = definition.op
            if op in ops.PYTHON and ops.attr(definition, "token").s.decode() in pipeline.callbacks:
                continue
            if reason := effects.why_never(definition, pipeline.library):
                self.never_allowed.setdefault(
                    op,
                    f"The op {op} in the stage {self._name(stage)} {reason}, and no value of allow permits that. "
                    "Ask the sender to write the dataset with serialize_dataset, which records such stages.",
                )
            elif op in ops.PATH_INPUTS:
                names_files = True
            elif op not in _HARMLESS and op not in pipeline.library:
                self._add(_effects_of(definition), op, stage)
                if (path := _file_read_by_attribute(definition)) is not None:
                    self._reads_by_attribute = True
                    self.reads.append(grants.Read(op, self._name(stage), grants.Kind.FILE, [os.fsencode(path)]))
        if names_files:
            self._add_uses(Tracer(pipeline))

    def _name(self, stage: Node) -> str:
        return self._pipeline.stage_name(stage)

    def _add(self, permissions: list[str], op: str, stage: Node) -> None:
        for permission in permissions:
            self.needs.setdefault(permission, Need(permission, op, self._name(stage)))

    def _is_trusted(self, stages: list[Node]) -> bool:
        return bool(self._trusted) and all(stage in self._trusted for stage in stages)

    def _add_uses(self, tracer: Tracer) -> None:
        for use in file_names.find(self._pipeline, tracer):
            self._opens_files = True
            if self._is_trusted(use.stages):
                continue
            op, names, needed = use.node.op, use.names, _effects_of_use(use)
            self._add(needed, op, use.stages[0])
            if READ_FILES in needed:
                is_computed = use.embedded or not (names.complete or names.others_are_listed)
                hides_errors = is_computed and tracer.leads_to_ignored_errors(use.node)
                stage, kind = self._name(use.stages[0]), grants.kind_of(op)
                self.reads.append(grants.Read(op, stage, kind, names.values, names.examples, is_computed, hides_errors))
                self._reading_uses.append(use)

    def check(self, policy: Policy | None, writer: str) -> None:
        """Raises `NotAllowedError` unless the policy covers the pipeline. None covers all that can be allowed."""
        for message in self.never_allowed.values():
            raise NotAllowedError(message)
        if policy is None:
            return
        missing = [need for name, need in self.needs.items() if name not in policy.allow and name != READ_FILES]
        enough = tuple(sorted(policy.allow | {need.permission for need in missing}))
        arguments = [f"allow={enough!r}"] if missing else []
        problems = [_describe_need(missing[0], writer)] if missing else []
        alternative = ""
        if READ_FILES not in policy.allow and (refusal := self._refuse_reads(policy.read_from)):
            problem, remedy = refusal
            any_file = f"allow={tuple(sorted({*enough, READ_FILES}))!r}"
            problems.append(problem)
            arguments = [*arguments, remedy] if remedy else [any_file]
            alternative = f" With {any_file} it could read any file." if remedy else ""
        if problems:
            advice = f"If you trust the sender, pass {' and '.join(arguments)}.{alternative}"
            raise NotAllowedError(" ".join([*problems, advice]))

    def _refuse_reads(self, read_from: tuple[str, ...]) -> tuple[str, str] | None:
        """Returns what `read_from` does not cover, and what to pass in its place, or "" if no folder would do."""
        for read in self.reads:
            if read.hides_errors:
                return (
                    f"The op {read.op} in the stage {read.stage} computes the paths of its files as it runs, before "
                    "an ignore_errors. That would hide a path that read_from refuses, and leave the dataset shorter.",
                    "",
                )
        for read in self.reads:
            if refused := read.refused(read_from):
                does = f"reads {os.fsdecode(refused[0])!r:.500}, which is outside the blob and was not granted"
            elif read.is_computed and not read_from:
                does = "reads files whose paths it computes as it runs, and no folder was granted"
            else:
                continue
            problem = f"The op {read.op} in the stage {read.stage} {does}."
            wanted = grants.wanted_folders(self.reads, read_from)
            enough = (*read_from, *wanted)
            if any(other.refused(enough) for other in self.reads):
                causes = "a relative pattern, or a path with a NUL byte or a '..' that cannot be resolved"
                return f"{problem} No folder grants {causes}.", ""
            return problem, f"read_from={list(enough)!r}" if wanted else "the folders that it may read as read_from"
        return None

    def confine(self, policy: Policy | None) -> None:
        """Makes the pipeline itself open only what `read_from` grants. Call it once, after `check`.

        These checks stay in a restored dataset's pipeline, so that writing it again cannot get around them.
        """
        if policy is None or READ_FILES in policy.allow or not self.reads:
            return
        pipeline = self._pipeline
        pipeline.library = pipeline.library.clone()  # A store's clients share the functions of their preprocessing.
        tracer = Tracer(pipeline)
        reading = {_place_of(use): use for use in self._reading_uses}
        for use in file_names.find(pipeline, tracer, with_names=False):
            if audited := reading.get(_place_of(use)):
                grants.confine_use(pipeline, dataclasses.replace(use, names=audited.names), policy.read_from)
        for node in tracer.program.nodes if self._reads_by_attribute else ():
            path = _file_read_by_attribute(node.definition)
            if path is not None and not self._is_trusted(tracer.program.stages_running(node)):
                grants.confine_attribute(node, path, policy.read_from, tracer.program.owners.get(node) is not None)

    def guarded(self, policy: Policy | None) -> Pipeline:
        """Returns a copy that opens no URL and changes no database, unless the policy allows it; or the pipeline.

        A seed's values depend on the number of nodes in these checks, so trusted stages get them too, switched off.
        """
        if policy is None or not self._opens_files:
            return self._pipeline
        pipeline = self._pipeline.clone()
        originals = dict(zip(pipeline.nodes(), self._pipeline.nodes(), strict=True))
        uses = [use for use in file_names.find(pipeline, Tracer(pipeline), with_names=False) if not use.embedded]
        databases = [use for use in uses if use.node.op in stage_table.SQL]
        for needed, stem, build, guarded_uses in (
            (NETWORK, "without_urls", path_functions.without_urls, uses),
            (WRITE_FILES, "read_only_database", path_functions.read_only_database, databases),
        ):
            if needed not in policy.allow and guarded_uses:
                is_trusted = self._is_trusted([originals[stage] for use in guarded_uses for stage in use.stages])
                name = pipeline.library.add(stem, path_functions.switched_off(build()) if is_trusted else build())
                for use in guarded_uses:
                    path_functions.insert(pipeline.library, name, use.node, use.position, use.function)
        return pipeline


def _place_of(use: file_names.PathUse) -> tuple[object, ...]:
    """Identifies a use in a way that outlasts a copy of the library."""
    return use.function, use.node if use.function is None else use.node.definition.name, use.position


def _describe_need(need: Need, writer: str) -> str:
    does = _VERBS.get(need.permission, "is not known to this package")
    if need.permission not in _VERBS and ops.signature(need.op) is None:
        does += f", nor to this TensorFlow {tf.__version__} (the writer had {writer})"
    return f"The op {need.op} in the stage {need.stage} {does}."


def _file_read_by_attribute(definition: protos.NodeDef) -> str | None:
    is_read = definition.op in effects.FILE_ATTRS and effects.FILE_ATTRS[definition.op][2] == READ_FILES
    return effects.file_in_attribute(definition) if is_read else None


def is_remote(path: str) -> bool:
    """Whether opening the path needs "network"."""
    return file_io.has_scheme(path) and not path.startswith("file://")


def _effects_of(definition: protos.NodeDef) -> list[str]:
    op = definition.op
    if op not in ops.CLASSIFIED:
        return [op]
    if op not in effects.FILE_ATTRS:
        return [effect for effect in _VERBS if op in ops.BY_EFFECT[effect]]
    path, effect = effects.file_in_attribute(definition), effects.FILE_ATTRS[op][2]
    if path is None:
        return []
    return [effect, NETWORK] if is_remote(path) else [effect]


def _effects_of_use(use: file_names.PathUse) -> list[str]:
    needed = _effects_of(use.node.definition)
    # A saved dataset's metadata could name a folder outside its own, so the reader checks that as well.
    if use.embedded and use.node.op in file_names.EMBEDDABLE:
        return []
    if use.node.op in stage_table.SQL and re.match(rb"\s*select\b", use.node.scalar("query") or b"", re.IGNORECASE):
        needed = [READ_FILES]
    return [*needed, NETWORK] if any(map(is_remote, use.paths)) else needed
