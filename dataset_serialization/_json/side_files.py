"""The files `<stem>.<id>.tb` that hold a document's large payloads."""

import contextlib
import os
import pathlib
import re
import reprlib
import shutil
import uuid
from collections.abc import Iterator

import tensorflow as tf

from dataset_serialization import _files

_UUID = r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
_MENTION = re.compile(rf'"id"\s*:\s*"({_UUID})"'.encode())


def read(path: str) -> bytes:
    with _files.open_for_reading(path) as file:
        return file.read()


class SideFiles:
    """The side files of one document, during one save or one load."""

    def __init__(self, document: str) -> None:
        self._is_local = not _files.is_url(document)
        # A save goes through a link, so the side files lie beside its target.
        self._document = os.path.realpath(document) if self._is_local else document
        self._used: set[str] = set()
        # Waiting for the disk doubles the time of a save. It is worth that where a power cut could cost a document.
        self.must_sync = os.path.exists(self._document)

    def locate(self, file_id: str) -> str:
        """Returns the path of a side file that exists, in the document's folder."""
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
        """Writes a new side file, so that the document on disk stays whole, and returns its id."""
        file_id = str(uuid.uuid4())
        self._used.add(file_id)
        _files.write_atomically(self._path(file_id), [payload], sync=self.must_sync)
        if self._is_local:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(self._document, self._path(file_id))  # A private document stays private.
        return file_id

    @contextlib.contextmanager
    def replacing(self) -> Iterator[None]:
        """Surrounds a save. Afterwards the side files of whichever document lost, the old or the new, are gone."""
        with contextlib.suppress(OSError, tf.errors.OpError):
            self._used |= self._mentioned()
        try:
            yield
        finally:
            # Asking the disk who won is right even for an interrupt just after the rename.
            with contextlib.suppress(OSError, tf.errors.OpError):
                for file_id in self._used and self._used - self._mentioned():
                    with contextlib.suppress(tf.errors.NotFoundError):
                        tf.io.gfile.remove(self._path(file_id))

    def _mentioned(self) -> set[str]:
        exists = os.path.isfile if self._is_local else tf.io.gfile.exists
        text = read(self._document) if exists(self._document) else b""
        return {file_id.decode() for file_id in _MENTION.findall(text)}

    def _path(self, file_id: str) -> str:
        folder, name = os.path.split(self._document)
        return os.path.join(folder, f"{pathlib.PurePath(name).stem}.{file_id}.tb")
