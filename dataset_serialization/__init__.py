"""Turns a `tf.data.Dataset` into bytes and back, exactly."""

import importlib as _importlib
import typing as _typing

from dataset_serialization._errors import (
    CorruptDataError,
    NotAllowedError,
    RecordedStageWarning,
    SerializationError,
    SizeLimitError,
)
from dataset_serialization._version import VERSION as _VERSION

if _typing.TYPE_CHECKING:
    from dataset_serialization._fingerprint import fingerprint
    from dataset_serialization._inspection import DatasetInfo, inspect_dataset
    from dataset_serialization._pickled_datasets import enable_pickling
    from dataset_serialization._reader import deserialize_dataset, load_dataset
    from dataset_serialization._store.datasets.building import build_store
    from dataset_serialization._store.datasets.client_store import ClientStore
    from dataset_serialization._store.datasets.copying import publish_store
    from dataset_serialization._store.datasets.view import ClientView
    from dataset_serialization._structure.coercion import coerce_dataset_elements
    from dataset_serialization._writer import save_dataset, serialize_dataset

__version__ = _VERSION
__all__ = [
    "ClientStore",
    "ClientView",
    "CorruptDataError",
    "DatasetInfo",
    "NotAllowedError",
    "RecordedStageWarning",
    "SerializationError",
    "SizeLimitError",
    "build_store",
    "coerce_dataset_elements",
    "deserialize_dataset",
    "enable_pickling",
    "fingerprint",
    "inspect_dataset",
    "load_dataset",
    "publish_store",
    "save_dataset",
    "serialize_dataset",
]

# Imported on first use, so that the command's --help does not wait for TensorFlow.
_HOMES = {
    "ClientStore": "_store.datasets.client_store",
    "ClientView": "_store.datasets.view",
    "DatasetInfo": "_inspection",
    "build_store": "_store.datasets.building",
    "coerce_dataset_elements": "_structure.coercion",
    "deserialize_dataset": "_reader",
    "enable_pickling": "_pickled_datasets",
    "fingerprint": "_fingerprint",
    "inspect_dataset": "_inspection",
    "load_dataset": "_reader",
    "publish_store": "_store.datasets.copying",
    "save_dataset": "_writer",
    "serialize_dataset": "_writer",
}
_SUBMODULES = ("arrays", "composite", "federated", "partitioners", "sparse", "tables", "tensor_json", "type_specs")


def __getattr__(name: str) -> _typing.Any:
    if name in _SUBMODULES or name == "beam":  # `dir` leaves that out, since importing it fails without Beam.
        return _importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(_importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_SUBMODULES})
