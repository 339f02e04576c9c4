"""File systems in memory that each write, rename and refuse as one kind of real server does."""

import errno
import io
from typing import ClassVar

import fsspec


class Server(fsspec.AbstractFileSystem):
    """Shows a file once it is closed, and has no rename and no conditions.

    Attributes:
        files: of all the kinds.
        before: is called before each request.
    """

    protocol = "plain-bucket", "az"  # The second name is the real one that it stands in for.
    cachable = False
    files: ClassVar[dict[str, bytes]] = {}
    before = staticmethod(lambda: None)

    def _held(self, path):
        if path not in self.files:
            raise FileNotFoundError(path)
        return self.files[path]

    def _describe(self, path):
        data = self._held(path)
        return {"name": path, "size": len(data), "type": "file", "ETag": str(hash(data))}

    def info(self, path, **options):
        self.before()
        return self._describe(path)

    def ls(self, path, detail=True, **options):
        self.before()
        return [self._describe(name) for name in list(self.files) if name.startswith(f"{path}/")]

    def cat_file(self, path, start=None, end=None, **options):
        self.before()
        return self._held(path)[start:end]

    def pipe_file(self, path, value, **ignored):
        self.before()
        self.files[path] = value

    def rm_file(self, path):
        self.before()
        self._held(path)
        del self.files[path]

    def _open(self, path, mode="rb", **options):
        return _Upload(self, path) if mode == "wb" else io.BytesIO(self.cat_file(path))

    def _rename(self, source, target):
        self.before()
        self.files[target] = self._held(source)
        del self.files[source]


class _Upload:
    def __init__(self, server, path):
        self._server, self._path, self._data = server, path, b""

    def write(self, data):
        self._data += bytes(data)

    def close(self):
        self._server.pipe_file(self._path, self._data)

    def discard(self):
        pass


class ConditionalBucket(Server):
    protocol = "conditional-bucket", "s3"

    def pipe_file(self, path, value, mode="overwrite", IfMatch=None):
        self.before()
        if (mode == "create" and path in self.files) or (IfMatch and IfMatch != self._describe(path)["ETag"]):
            raise OSError(errno.EINVAL, "At least one of the pre-conditions you specified did not hold")
        self.files[path] = value


class BucketThatRefusesConditions(Server):
    protocol = "old-bucket", "s3"

    def pipe_file(self, path, value, **condition):
        if condition:
            raise OSError(errno.ENOSYS, "A header you provided implies functionality that is not implemented")
        super().pipe_file(path, value)


class ZonalBucket(Server):
    """As in a zonal bucket of GCS, opening a file empties it for all to see."""

    protocol = "zonal-bucket", "gcs"
    mv_file = Server._rename

    def _open(self, path, mode="rb", **options):
        if mode == "wb":
            self.pipe_file(path, b"")
        return super()._open(path, mode)


class Disk(Server):
    protocol = "disk"

    def mv(self, source, target):
        self._rename(source, target)


class WebHdfs(Server):
    """A rename that cannot be made does nothing, and reports no error."""

    protocol = "hdfs-like"

    def mv(self, source, target):
        self.before()
        if source in self.files and target not in self.files:
            self.files[target] = self.files.pop(source)


for _kind in Server, ConditionalBucket, BucketThatRefusesConditions, ZonalBucket, Disk, WebHdfs:
    fsspec.register_implementation(_kind.protocol if isinstance(_kind.protocol, str) else _kind.protocol[0], _kind)
