"""Gets an image's file from a message. Faults are ValueErrors that follow the image's name."""

import base64
import time
from collections.abc import Collection
from pathlib import Path

import httpx
from PIL import Image

from cpuinfer.images.decode import as_png

MAX_DOWNLOAD_BYTES = 20 * 2**20
_SILENT_SECONDS = 5  # That a host may take to connect, or to send the next bytes.
_MOST_REDIRECTS = 3


def read_source(source: object, domains: Collection[str], deadline: float) -> bytes:
    """Read an image. Text is a URL or base64, so JSON can name no local file."""
    if isinstance(source, bytes):
        return source
    if isinstance(source, Image.Image):
        return as_png(source)
    if isinstance(source, Path):
        try:
            return source.expanduser().read_bytes()
        except OSError as error:
            raise ValueError(f"cannot be read from {source}: {error.strerror}") from None
    if not isinstance(source, str) or not source:
        raise ValueError("has no data; give a data: URL")
    scheme = source[:8].lower()
    if scheme.startswith(("http://", "https://")):
        return _download(source, domains, deadline)
    encoded = source.partition(",")[2] if scheme.startswith("data:") else source
    try:
        return base64.b64decode("".join(encoded.split()), validate=True)
    except ValueError:
        raise ValueError("is neither a data: URL in base64 nor an http(s) URL") from None


def _download(address: str, domains: Collection[str], deadline: float) -> bytes:
    try:
        url = httpx.URL(address)
        for _ in range(1 + _MOST_REDIRECTS):
            if url.host not in domains:
                raise ValueError(
                    f"is on {url.host[:100]!r}, which --allowed-media-domains does not list; "
                    "send it as a data: URL"
                )
            headers = {"Accept-Encoding": "identity", "User-Agent": "cpuinfer"}
            with httpx.stream("GET", url, headers=headers, timeout=_SILENT_SECONDS) as response:
                if not response.next_request:
                    return _body(response, deadline)
                url = response.next_request.url
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise ValueError(f"could not be downloaded ({type(error).__name__})") from None
    raise ValueError(f"is behind over {_MOST_REDIRECTS} redirects")


def _body(response: httpx.Response, deadline: float) -> bytes:
    if response.status_code != httpx.codes.OK:
        raise ValueError(f"could not be downloaded (HTTP {response.status_code})")
    data = bytearray()
    for chunk in response.iter_raw():
        data += chunk
        if len(data) > MAX_DOWNLOAD_BYTES:
            raise ValueError(f"has over {MAX_DOWNLOAD_BYTES} bytes")
        if time.monotonic() > deadline:
            raise ValueError("took too long to download")
    return bytes(data)
