"""URLs that `tf.io.gfile` reaches. Its errors become `OSError`. TensorFlow is imported only when one is used."""

import contextlib
import errno
import importlib
import os
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

_ERRNOS = {
    "DeadlineExceededError": errno.ETIMEDOUT,
    "NotFoundError": errno.ENOENT,
    "PermissionDeniedError": errno.EACCES,
    "UnauthenticatedError": errno.EACCES,
}


@contextlib.contextmanager
def _using(url: str) -> Iterator[Any]:
    """Yields `tf.io.gfile`."""
    tf = importlib.import_module("tensorflow")
    try:
        yield tf.io.gfile
    except tf.errors.OpError as error:
        raise OSError(_ERRNOS.get(type(error).__name__, errno.EIO), error.message, url) from error


def reaches(url: str) -> bool:
    with _using(url) as gfile:
        return url.partition("://")[0] in gfile.get_registered_schemes()


def size_of(url: str) -> int:
    with _using(url) as gfile:
        return gfile.stat(url).length


class Reader:
    """A binary file that can seek."""

    def __init__(self, url: str) -> None:
        self._url = url
        with _using(url) as gfile:
            if not gfile.exists(url):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)
            self._file = gfile.GFile(url, "rb")

    def _call(self, method: str, *arguments: int) -> Any:
        with _using(self._url):
            return getattr(self._file, method)(*arguments)

    def read(self, size: int = -1) -> bytes:
        return self._call("read", size)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> None:
        self._call("seek", offset, whence)

    def tell(self) -> int:
        return self._call("tell")

    def close(self) -> None:
        self._call("close")


def replace(url: str, pieces: Iterable[memoryview]) -> None:
    temporary = f"{url}.{uuid.uuid4().hex}.tmp"
    with _using(url) as gfile:
        file = gfile.GFile(temporary, "wb")
    try:
        for piece in pieces:  # Their own errors pass as they are.
            with _using(url):
                file.write(bytes(piece))  # GFile takes only bytes, which is a copy.
        with _using(url):
            file.write(b"")  # The file exists only once it has been written to.
            file.close()
            gfile.rename(temporary, url, overwrite=True)
    except BaseException:
        with contextlib.suppress(OSError), _using(url):
            file.close()
        with contextlib.suppress(OSError), _using(url):
            gfile.remove(temporary)
        raise
