"""Manages side files, `<stem>.<id>.tb`, which lie beside a document and hold its large payloads."""

import contextlib
import os
import pathlib
import re
import reprlib
import shutil
import uuid
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from dataset_serialization._io import file_io
from dataset_serialization._json import payloads

_UUID = r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
_MENTION = re.compile(rf'"id"\s*:\s*"({_UUID})"'.encode())


def read(path: str) -> bytes:
    """Returns all the bytes of a local file or a URL."""
    with file_io.open_for_reading(path) as file:
        return file.read()


class SideFiles:
    """The side files of one document, during one save or one load."""

    def __init__(self, document: str) -> None:
        self._is_local = not file_io.has_scheme(document)
        # A save follows a symbolic link, so the side files lie beside the link's target.
        self._document = os.path.realpath(document) if self._is_local else document
        self._used: set[str] = set()
        # Syncing doubles the time of a save, so it is done only where a power cut could destroy an existing document.
        self.must_sync = os.path.exists(self._document)

    def locate(self, file_id: str) -> str:
        """Returns the path of the side file with this id.

        Raises `ValueError` if the file is missing, was located before, or is a link out of the document's folder.
        """
        if not re.fullmatch(_UUID, file_id):
            raise ValueError(f"the side file's id {reprlib.repr(file_id)} is not a UUID")
        path = self._path(file_id)
        if file_id in self._used:  # A small document could otherwise fill the memory with one file.
            raise ValueError(f"the side file {path} is used twice")
        self._used.add(file_id)
        if self._is_local and os.path.dirname(os.path.realpath(path)) != os.path.dirname(path):
            raise ValueError(f"the side file {path} is a link that leads out of the document's folder")
        if not (os.path.isfile(path) if self._is_local else tf.io.gfile.exists(path)):
            raise ValueError(f"the side file {path} is missing. Side files are moved and renamed with their document")
        return path

    def add(self, payload: bytes) -> str:
        """Writes a side file and returns its id. The id is always new, so the document on disk stays whole."""
        file_id = self._create(payload)
        if self._is_local:
            self._copy_mode(file_id)
        return file_id

    def add_array(self, array: np.ndarray) -> str:
        """Writes an array as a new side file in the safetensors format, and returns its id."""
        if not self._is_local:
            return self.add(payloads.to_safetensors(array))
        file_id = self._create(b"")
        path = self._path(file_id)
        usual_mode = os.stat(path).st_mode
        payloads.save_safetensors(array, path)
        if os.stat(path).st_mode != usual_mode:  # The library may put a private file of its own in its place.
            os.chmod(path, usual_mode)
        if self.must_sync:
            with open(path, "r+b") as file:
                os.fsync(file.fileno())
        self._copy_mode(file_id)
        return file_id

    def _create(self, payload: bytes) -> str:
        file_id = str(uuid.uuid4())
        self._used.add(file_id)
        file_io.write_atomically(self._path(file_id), [payload], sync=self.must_sync and bool(payload))
        return file_id

    def _copy_mode(self, file_id: str) -> None:
        """Gives a side file the permissions of the document that is being replaced, if there is one."""
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(self._document, self._path(file_id))  # A private document stays private.

    @contextlib.contextmanager
    def replacing(self) -> Iterator[None]:
        """Wraps a save, and then deletes the side files that the document on disk no longer needs.

        Those are the old document's if the save succeeded, and the new document's if it failed.
        """
        with contextlib.suppress(OSError, tf.errors.OpError):
            self._used |= self._mentioned()
        try:
            yield
        finally:
            # Read the document back, because an interrupt can come just after the rename that completed the save.
            with contextlib.suppress(OSError, tf.errors.OpError):
                for file_id in self._used and self._used - self._mentioned():
                    with contextlib.suppress(tf.errors.NotFoundError):
                        tf.io.gfile.remove(self._path(file_id))

    def _mentioned(self) -> set[str]:
        """Returns the ids of the side files that the document on disk names."""
        exists = os.path.isfile if self._is_local else tf.io.gfile.exists
        text = read(self._document) if exists(self._document) else b""
        return {file_id.decode() for file_id in _MENTION.findall(text)}

    def _path(self, file_id: str) -> str:
        folder, name = os.path.split(self._document)
        return os.path.join(folder, f"{pathlib.PurePath(name).stem}.{file_id}.tb")
