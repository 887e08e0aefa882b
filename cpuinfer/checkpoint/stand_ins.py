"""Makes stand-ins for remote weight files, so that a model is checked before it is downloaded.

A stand-in is a sparse file of the real one's size. It holds the header, fetched by range requests,
and zeros in place of the weights. So the code that opens a checkpoint can open it too.
"""

import io
import os
import re
from pathlib import Path
from typing import Any, BinaryIO

from huggingface_hub.utils import build_hf_headers, get_session

from cpuinfer.checkpoint.files import safetensors
from cpuinfer.checkpoint.files.versions import FileVersion
from cpuinfer.checkpoint.gguf import header

_REQUEST_BYTES = 1 << 21
_ANSWER_SECONDS = 10


class RangeUnavailable(Exception):
    """The server gave no range of a file. If that is an error, the download reports it."""


def write_stand_in(url: str, path: Path) -> None:
    with path.open("wb", buffering=0) as local:
        remote = io.BufferedReader(_RemoteFile(url, local), _REQUEST_BYTES)
        remote.peek(1)  # The first answer tells the size.
        if path.suffix != ".gguf":
            safetensors.parse_header(FileVersion.of(path), remote)
            return
        for tensor in header.parse_header(FileVersion.of(path), remote)[1]:
            if tensor.name.startswith("rope_"):  # These tables are settings.
                remote.seek(tensor.offset)
                remote.read(min(tensor.nbytes, _REQUEST_BYTES))


class _RemoteFile(io.RawIOBase):
    """Reads a URL by range requests, and writes each range to the same place in a local file."""

    def __init__(self, url: str, local: BinaryIO) -> None:
        self._url, self._local = url, local
        self._size: int | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._local.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        start = self._local.tell()
        if self._size is not None and start >= self._size:
            return 0
        try:
            data, self._size = _get_range(self._url, start, start + len(buffer))
            self._local.truncate(self._size)
            self._local.write(data)
        except Exception as error:  # The HTTP library's own errors differ between releases.
            raise RangeUnavailable from error
        buffer[: len(data)] = data
        return len(data)


def _get_range(url: str, start: int, stop: int) -> tuple[bytes, int]:
    """Returns these bytes of a file, and the file's size."""
    headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    with get_session().stream(
        "GET",
        url,
        headers=build_hf_headers() | headers,
        timeout=_ANSWER_SECONDS,
        follow_redirects=True,
    ) as response:
        given = re.fullmatch(rf"bytes {start}-\d+/(\d+)", response.headers.get("Content-Range", ""))
        if response.status_code != 206 or not given:
            raise ValueError("the answer is not the range")  # It may be the whole file.
        data, size = response.read(), int(given[1])
    if len(data) != min(stop, size) - start:
        raise ValueError("the range has another length")
    return data, size
