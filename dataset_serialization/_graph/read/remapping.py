"""Points the ops that open files at the folders of the reader's `path_map`. The elements keep their paths.

before:  ReadFile(path)
after:   ReadFile(mapped_path(path))
"""

import os

from dataset_serialization._errors import SerializationError
from dataset_serialization._graph.analysis import effects, file_names
from dataset_serialization._graph.analysis.string_sources import Tracer
from dataset_serialization._graph.ir import ops, path_functions, path_grants, path_maps
from dataset_serialization._graph.ir.path_grants import WILDCARD
from dataset_serialization._graph.ir.pipeline import Pipeline, make


def apply(pipeline: Pipeline, rules: path_maps.Rules) -> None:
    """Applies the rules to every op that opens or lists files, in place."""
    library = pipeline.library
    uses = [use for use in file_names.find(pipeline, Tracer(pipeline)) if not use.embedded]
    opening = [use for use in uses if use.node.op not in file_names.LISTINGS]
    if opening:
        function = library.add(path_maps.MAPPED_PATH, path_maps.function(rules))
        for use in opening:
            path_functions.insert(library, function, use.node, use.position, use.function)
    for use in uses:
        if use.node.op in file_names.LISTINGS:
            _list_elsewhere(pipeline, use, rules)
    for definition in library.inside(pipeline.nodes()):
        if (path := effects.file_in_attribute(definition)) is not None:
            attribute = definition.attr[effects.FILE_ATTRS[definition.op][0]]
            scheme = attribute.s.removesuffix(os.fsencode(path))
            attribute.s = scheme + path_maps.apply(rules, [os.fsencode(path)])[0]


def _list_elsewhere(pipeline: Pipeline, use: file_names.PathUse, rules: path_maps.Rules) -> None:
    """Lists the new folder, and gives the files that it finds their old names."""
    library, node, rule = pipeline.library, use.node, _rule_of_listing(pipeline, use, rules)
    if rule is None:
        return
    old, new = rule
    escaped = path_grants.escaped(new)
    forth, back = (path_maps.function(((start, end),)) for start, end in ((old, escaped), (new, old)))
    path_functions.insert(library, library.add(path_maps.MAPPED_PATH, forth), node, use.position, use.function)
    [output] = back.signature.output_arg
    back.ret["filenames"] = back.ret.pop(output.name)  # The name by which the listing's consumers know its output.
    output.name = "filenames"
    function = library.add(path_maps.MAPPED_PATH, back)
    if use.function is None:
        node.become(make(function, [node.copy()]))
    else:
        call = node.definition
        listing = library[use.function].node_def.add(name=f"{call.name}/listing", op=call.op, input=call.input)
        call.op, call.input[:] = function, [f"{listing.name}:filenames:0"]
        call.ClearField("attr")


def _rule_of_listing(pipeline: Pipeline, use: file_names.PathUse, rules: path_maps.Rules) -> tuple[str, str] | None:
    """Returns the one rule for all that the listing can find, or None if no rule concerns it."""
    chosen, is_ambiguous = set(), not use.names.complete
    for pattern in use.paths:
        fixed = WILDCARD.split(os.path.normpath(pattern) if os.path.isabs(pattern) else pattern)[0]
        is_open = bool(WILDCARD.search(pattern))
        rule = next((rule for rule in rules if (fixed if is_open else f"{fixed}/").startswith(f"{rule[0]}/")), None)
        chosen.add(rule)
        is_ambiguous |= is_open and any(old.startswith(fixed) for old, _ in rules)
    if not is_ambiguous and chosen <= {None}:
        return None
    if is_ambiguous or len(chosen) > 1 or ops.signature(use.node.op).is_stage:  # type: ignore[union-attr]
        raise SerializationError(
            f"The stage {pipeline.stage_name(use.stages[0])} lists files as it runs, and path_map cannot send that "
            "listing to one folder. Map one folder above all of its patterns, or ask the sender to use list_files."
        )
    return chosen.pop()
