"""Converts nests of tensors, composite tensors, variables, specs and datasets to and from strict JSON.

Values come back bit for bit, in the containers that they were in. Dense tensors, sparse tensors and variables
use turbo-broccoli's format. docs/formats/json.md describes every node.
"""

import json as _json
import typing as _typing
from collections import abc as _abc

from dataset_serialization import _errors, _options
from dataset_serialization._io import file_io
from dataset_serialization._json import payloads as _payloads
from dataset_serialization._json import reader as _reader
from dataset_serialization._json import writer as _writer

__all__ = ["from_json", "load_json", "save_json", "to_json"]


def to_json(value: _typing.Any, **dataset_options: _typing.Any) -> _typing.Any:
    """Converts a value to a document for `json.dumps`. The document has no bare NaN, and needs no side file.

    Args:
        value: a nest of tensors, composite tensors, variables, specs, datasets and plain values.
        **dataset_options: the options of `serialize_dataset`, for each dataset in `value`.

    Raises:
        SerializationError: something could not be read back. It is also a `TypeError` if its type is the cause.
        SizeLimitError: `value` is nested more than 100 levels deep, or passes another limit.

    Example:
        >>> ds.tensor_json.to_json({"round": 3, "shape": (2, 2)})
        {'round': 3, 'shape': {'__type__': 'collections.tuple', '__version__': 1, 'data': [2, 2]}}
    """
    return _writer.write(value, _options.WriterOptions(**dataset_options))


def from_json(
    document: _typing.Any, *, allow: _abc.Iterable[str] = _options.DEFAULT_ALLOW, read_from: _options.ReadFrom = ()
) -> _typing.Any:
    """Converts a document back to its value. It never imports a module that the document names.

    Args:
        document: what `to_json` or `json.loads` returned.
        allow: what the datasets in it may do, as for `deserialize_dataset`.
        read_from: the folders and files that those datasets may read.

    Raises:
        CorruptDataError: a node is damaged or of an unknown type. Every error names its place in the document.
        SerializationError: a node needs a newer package, or a class that is not loaded. It is also a `ValueError`.
        SizeLimitError: the document is nested more than 100 levels deep.
        NotAllowedError: a dataset would do something outside `allow` and `read_from`.

    Example:
        >>> document = ds.tensor_json.to_json({"weights": tf.ones([2])})
        >>> ds.tensor_json.from_json(document)["weights"].numpy().tolist()
        [1.0, 1.0]
    """
    return _reader.read(document, _options.permissions(allow, read_from))


def save_json(
    value: _typing.Any, path: file_io.Path, *, max_inline_bytes: int | None = 2**20, **dataset_options: _typing.Any
) -> None:
    """Writes `value` to a file, atomically, and then removes the side files of the document that it replaced.

    Args:
        value: as for `to_json`.
        path: a local path or a `tf.io.gfile` URL, in a folder that exists.
        max_inline_bytes: a larger payload goes to a side file, `<stem>.<id>.tb`. `None` keeps all in the one file.
        **dataset_options: as for `to_json`.

    Example:
        >>> ds.tensor_json.save_json({"round": 3, "weights": tf.ones([2])}, "state.json")
    """
    options = _options.WriterOptions(**dataset_options)
    _options.check_limit("max_inline_bytes", max_inline_bytes)
    files = _payloads.SideFiles(file_io.as_text(path))
    with files.replacing():
        document = _writer.write(value, options, None if max_inline_bytes is None else files, max_inline_bytes or 0)
        text = _json.dumps(document, allow_nan=False)
        file_io.write_atomically(path, [text.encode("ascii"), b"\n"], sync=files.must_sync)


def load_json(
    path: file_io.Path, *, allow: _abc.Iterable[str] = _options.DEFAULT_ALLOW, read_from: _options.ReadFrom = ()
) -> _typing.Any:
    """Returns the value in a file that `save_json` or turbo-broccoli wrote.

    `allow`, `read_from` and the errors are those of `from_json`. A side file that is missing is a `CorruptDataError`.

    Example:
        >>> ds.tensor_json.save_json({"round": 3, "weights": tf.ones([2])}, "state.json")
        >>> state = ds.tensor_json.load_json("state.json")
        >>> state["round"], state["weights"].numpy().tolist()
        (3, [1.0, 1.0])
    """
    path, policy = file_io.as_text(path), _options.permissions(allow, read_from)
    text = _payloads.read(path)
    while True:
        try:
            return _reader.read(_reader.parse(text, path), policy, _payloads.SideFiles(path), path)
        except (_errors.CorruptDataError, FileNotFoundError):
            # Another process may have replaced the document, and removed its side files, since it was read.
            previous, text = text, _payloads.read(path)
            if text == previous:
                raise
