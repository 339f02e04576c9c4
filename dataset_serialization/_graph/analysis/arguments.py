"""The arguments that each stage was called with, as far as its node shows them."""

import math
import os
from typing import Any

from google.protobuf import json_format

from dataset_serialization._graph.ir import ops, path_functions, path_maps, stage_table
from dataset_serialization._graph.ir.pipeline import Node
from dataset_serialization._tensorflow import protos

_MOST_VALUES = 16
_DEFAULT_GLOBAL_SEED = 87654321  # What TensorFlow puts beside a stage's seed where `set_seed` was not called.
_PATH_FUNCTIONS = (path_functions.ABSOLUTE_PATH, path_functions.EMBEDDED_PATH, path_maps.MAPPED_PATH)
# Arguments with these values are left out. Each stage's own come before those of all stages.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "": {
        "block_length": 1,
        "buffer_output_elements": -1,
        "compression": "",
        "compression_type": "",
        "deterministic": True,
        "drop_remainder": False,
        "filename": "",
        "footer_bytes": 0,
        "header_bytes": 0,
        "prefetch_input_elements": -1,
        "rerandomize_each_iteration": False,
        "reshuffle_each_iteration": True,
        "step": 1,
        "stop_on_empty_dataset": False,
        "stride": 1,
    },
    "repeat": {"count": -1},
}
_FLAGS = ("reshuffle_each_iteration", "rerandomize_each_iteration", "stop_on_empty_dataset")


def of(stage: Node) -> dict[str, Any]:
    """Returns plain values by TensorFlow's names. Functions, data and arguments at their defaults are left out."""
    known = ops.signature(stage.op)
    if known is None:
        return {}
    single = [given.name for given in known.definition.input_arg if not (given.type_list_attr or given.number_attr)]
    found = {name: value for name in single if (value := _value(stage.input(name))) is not None}
    found |= _seeds(found.pop("seed", 0), found.pop("seed2", 0)) | _from_attributes(stage, known.attrs)
    if stage.op in ops.PATH_INPUTS:
        found.pop("buffer_size", None)  # Of reading: it changes no element, and its default varies.
    if found.get("start") == 0 and found.get("step") == 1:
        del found["start"]
    defaults = _DEFAULTS[""] | _DEFAULTS.get(stage_table.name_of(stage.op), {})
    return {name: value for name, value in found.items() if name not in defaults or value != defaults[name]}


def _value(source: Node | None) -> Any:
    while source is not None and source.op.startswith(_PATH_FUNCTIONS) and source.inputs:
        source = source.inputs[0]
    if source is None or source.op != "Const" or source.dtype in (ops.RESOURCE, ops.VARIANT):
        return None
    written = source.attr("value").tensor.tensor_shape.dim
    if math.prod([size.size for size in written] if source.value is None else source.value.shape) > _MOST_VALUES:
        return None
    value = source.tensor().numpy()
    return _as_text(value if isinstance(value, bytes) else value.tolist())


def _as_text(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_as_text, value))
    return os.fsdecode(value) if isinstance(value, bytes) else value


def _seeds(global_seed: int, own: int) -> dict[str, int]:
    if (global_seed, own) == (0, 0):
        return {}
    return {"seed": own} if global_seed == _DEFAULT_GLOBAL_SEED else {"seed": own, "global_seed": global_seed}


def _from_attributes(stage: Node, names: frozenset[str]) -> dict[str, Any]:
    found: dict[str, Any] = {name: stage.attr(name).b for name in _FLAGS if name in names}
    if "deterministic" in names:
        found["deterministic"] = stage.attr("deterministic").s != b"false"
    if "compression" in names:
        found["compression"] = _as_text(stage.attr("compression").s)
    if stage.op in stage_table.OPTIONS:
        options = protos.DatasetOptions.FromString(stage.attr("serialized_options").s)
        given = json_format.MessageToDict(options, preserving_proto_field_name=True)
        found |= {name: value for name, value in given.items() if value != {}}
    return found
