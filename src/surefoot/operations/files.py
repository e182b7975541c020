"""Files that an operation makes. They wait in a temporary file, and commit with its result.

Writing a file therefore takes no lock, a failed run leaves nothing behind, and any worker can serve
the download.
"""

import tempfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

from surefoot.operations.sealing import Seal
from surefoot.operations.stops import is_in_step

_CHUNK_SIZE = 256 * 1024


class Spool:
    """A temporary file with the encrypted chunks of all of one run's files, numbered in order."""

    def __init__(self, seal: Seal) -> None:
        self._seal = seal
        self._disk: IO[bytes] | None = None
        self._sizes: list[int] = []

    def add(self, chunk: bytes) -> int:
        number = len(self._sizes)
        self._disk = self._disk or tempfile.TemporaryFile()  # noqa: SIM115 - see close()
        self._sizes.append(self._disk.write(self._seal.encrypt(number, zlib.compress(chunk, 1))))
        return number

    def __iter__(self) -> Iterator[bytes]:
        if self._disk is not None:
            self._disk.seek(0)
            yield from map(self._disk.read, self._sizes)

    def close(self) -> None:
        if self._disk is not None:
            self._disk.close()


def open_chunk(seal: Seal, number: int, sealed: bytes) -> bytes:
    return zlib.decompress(seal.decrypt(number, sealed))


def refuse_in_step() -> None:
    if is_in_step.get():
        raise TypeError(
            "A file is made anew by each run, which skips finished steps. Return the data from "
            "the step, and write it between steps."
        )


class OperationFile:
    """A file that an operation writes for its caller to download. It needs no closing.

    Attributes:
        url (str): The path from which the file is served once the operation has succeeded.
    """

    def __init__(self, spool: Spool, url: str, media_type: str) -> None:
        self.url = url
        self._spool, self._media_type = spool, media_type
        self._buffer = bytearray()
        self._chunks: list[int] = []
        self._size = 0

    def write(self, content: str | bytes) -> int:
        """Add to the end of the file, and return the length of `content`.

        Args:
            content: Bytes, or text, which is written as UTF-8.
        """
        refuse_in_step()
        self._buffer += content.encode() if isinstance(content, str) else content
        while len(self._buffer) >= _CHUNK_SIZE:
            self._spill()
        return len(content)

    def finish(self) -> dict[str, Any]:
        """Write out the last chunk, and return what a download needs to know of the file."""
        if self._buffer:
            self._spill()
        return {"media_type": self._media_type, "size": self._size, "chunks": self._chunks}

    def _spill(self) -> None:
        chunk = bytes(self._buffer[:_CHUNK_SIZE])
        del self._buffer[:_CHUNK_SIZE]
        self._chunks.append(self._spool.add(chunk))
        self._size += len(chunk)
