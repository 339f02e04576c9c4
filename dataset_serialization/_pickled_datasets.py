"""Makes datasets picklable. The pickle of a dataset holds its blob, and names a function of `_pickling`."""

import dataclasses
import pickle
import sys
import uuid
import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from typing_extensions import Unpack

from dataset_serialization import _pickling, _reader, _writer
from dataset_serialization._errors import RecordedStageWarning, SerializationError, warn
from dataset_serialization._graph.read import prepare
from dataset_serialization._options import PicklingOptions, WriterKeywords, shows_writer_options
from dataset_serialization._structure import codec
from dataset_serialization._tensorflow import datasets

_PYTHON = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"
_own_options: PicklingOptions | None = None
_senders_options = PicklingOptions()
_last_recordings: "weakref.WeakKeyDictionary[Any, tuple[bytes, bytes]]" = weakref.WeakKeyDictionary()
_tokens: "weakref.WeakKeyDictionary[Any, str]" = weakref.WeakKeyDictionary()


@shows_writer_options(before="carry_code")
def enable_pickling(*, carry_code: bool = False, **options: Unpack[WriterKeywords]) -> None:
    """Makes every dataset in this process picklable, with the options of `serialize_dataset`.

    Unpickling a dataset does the same with the sender's options, unless this was called. A pickle is trusted, so
    its pipeline is allowed whatever it needs.

    Args:
        carry_code: whether the functions of `from_generator`, `py_function` and `numpy_function` travel as code, so
            that their stages stay lazy. One that cannot be pickled is recorded.

    Example:
        >>> import pickle
        >>> ds.enable_pickling()
        >>> copy = pickle.loads(pickle.dumps(tf.data.Dataset.range(3)))
        >>> [int(number) for number in copy]
        [0, 1, 2]
    """
    global _own_options
    _own_options = PicklingOptions(carry_code=carry_code, **options)
    _install()


def restore_with_code(
    blob: Any, options: dict[str, Any], classes: Sequence[type], code: Any, python: str
) -> tf.data.Dataset:
    """Returns the dataset of a pickle that carries Python functions, if this is the Python that pickled them."""
    if python != _PYTHON:  # Another version's bytecode can crash the process.
        raise SerializationError(
            f"The pickled dataset carries code of {python}, and this is {_PYTHON}. Use the same version of Python on "
            "both sides, or pickle it without carry_code=True."
        )
    return restore(blob, options, classes, pickle.loads(code))


def restore(
    blob: Any, options: dict[str, Any], classes: Sequence[type], functions: Sequence[Any] = ()
) -> tf.data.Dataset:
    """Returns the dataset of a pickle, and makes datasets picklable here with the sender's options."""
    global _senders_options
    known = {field.name for field in dataclasses.fields(PicklingOptions)}
    _senders_options = PicklingOptions(**{name: value for name, value in options.items() if name in known})
    _install()
    return prepare.importing_libraries(
        lambda: _reader.read_dataset(memoryview(blob), allow=None, known=classes, functions=functions)
    )


def _install() -> None:
    """Gives every dataset the methods that pickle, `copy` and Dask look for."""
    # On the base class: copyreg matches exact types, and tf.data loads its subclasses lazily.
    datasets.Dataset.__reduce_ex__ = _reduce
    datasets.Dataset.__copy__ = _copy
    datasets.Dataset.__dask_tokenize__ = _token


def _reduce(dataset: tf.data.Dataset, protocol: int) -> Any:
    """Returns the call that restores a dataset, for `__reduce_ex__`. A class keeps its own `__reduce__`."""
    if type(dataset).__reduce__ is not object.__reduce__:
        return dataset.__reduce__()
    options = _own_options or _senders_options
    encoder = codec.Encoder()
    encoder.encode(dataset.element_spec)
    blob, code = _blob_and_code(dataset, options)
    arguments = pickle.PickleBuffer(blob) if protocol >= 5 else blob, dataclasses.asdict(options), encoder.classes
    if code:
        return _pickling.unpickle_dataset_with_code, (*arguments, code, _PYTHON)
    return _pickling.unpickle_dataset, arguments


def _blob_and_code(dataset: tf.data.Dataset, options: PicklingOptions) -> tuple[bytes, bytes]:
    """Returns a dataset's blob, and its pickled functions if it carries any.

    Dask and others may pickle an argument twice and send the second pickle, when a one-shot generator is spent. So the
    last recording of each dataset is kept, and takes the place of an empty one.
    """
    blob = _writer.write_blob(dataset, options)
    if 0 in blob.recorded_counts and dataset in _last_recordings:
        warn("A recorded stage is spent, so the pickle holds this dataset's earlier recording.", RecordedStageWarning)
        return _last_recordings[dataset]
    written = b"".join(blob.chunks), blob.code
    if blob.recorded_counts and 0 not in blob.recorded_counts:
        _last_recordings[dataset] = written
    return written


def _copy(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Returns a shallow copy, as `copy.copy` would if there were no `__reduce_ex__`."""
    twin = object.__new__(type(dataset))
    vars(twin).update(vars(dataset))
    return twin


def _token(dataset: tf.data.Dataset) -> str:
    """Returns a name for Dask to call the dataset by, so that it need not pickle it only to name a task."""
    return _tokens.setdefault(dataset, uuid.uuid4().hex)
