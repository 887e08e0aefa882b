"""Holds the lossy decoders and the resizing to pixels that every machine must give."""

import base64
import hashlib

import PIL

from cpuinfer.errors import CpuinferError
from cpuinfer.images.decode import decode
from cpuinfer.images.resize import BICUBIC, BILINEAR, LANCZOS, Size, resize

# Gradients of 19 by 17 pixels. The JPEG's colours are subsampled, where decoders differ most.
_JPEG = (
    "/9j/4AAQSkZJRgABAQAAAQABAAD/2wBDABQODxIPDRQSEBIXFRQYHjIhHhwcHj0sLiQySUBMS0dARkVQWnNiUFVtVkVG"
    "ZIhlbXd7gYKBTmCNl4x9lnN+gXz/2wBDARUXFx4aHjshITt8U0ZTfHx8fHx8fHx8fHx8fHx8fHx8fHx8fHx8fHx8fHx8"
    "fHx8fHx8fHx8fHx8fHx8fHx8fHz/wAARCAARABMDASIAAhEBAxEB/8QAFgABAQEAAAAAAAAAAAAAAAAAAAQF/8QAJRAA"
    "AQMCAwkAAAAAAAAAAAAAAAECBAMhESJxEjIzQVFhkdHw/8QAGgEAAQUBAAAAAAAAAAAAAAAABQABAgMEBv/EACIRAAEC"
    "BAcBAAAAAAAAAAAAAAABAgMEYXERExQhMTIzQf/aAAwDAQACEQMRAD8AwY8JFTFUsXUoaWwb5NChEytt3LaUTEWY1Gps"
    "QlZupmtht2UyoDdbFypYDpGZhwGNVUmpbiaey5nL7oAYHdFshycr8LKXDboAC+F5tsgWP//Z"
)
_WEBP = (
    "UklGRqIAAABXRUJQVlA4IJYAAACQBQCdASoTABEAPxF6tVOsJ6UiqAqpgCIJbACxHzLjocBhZIB4XpVx1+C2ph06RQid"
    "KdOlAAD+7EIw+DVVu+vlTMmon1CVHs4BwY+wLUnQbsYZEZsD1Sy2+Eo/BlrxYK0Hv3HOOtzemJv50PO4W9h8udUQGnMc"
    "mxzXbTFHkhZr/rhsRtMv5//JvYvEo1fz/+TepAAAAAA="
)
_ANSWERS = {"JPEG": (_JPEG, "e7e500c6afd1f49a"), "WebP": (_WEBP, "2ff229976ec83d5e")}


def check_decoding() -> None:
    for name, (file, known) in _ANSWERS.items():
        if answer(base64.b64decode(file)) != known:
            raise CpuinferError(
                f"Pillow {PIL.__version__} decodes {name} to other pixels here than on other "
                "machines; install its wheel from PyPI, or serve with --language-model-only"
            )


def answer(file: bytes) -> str:
    pixels = decode(file)
    digest = hashlib.sha256(pixels.tobytes())
    for method in (LANCZOS, BILINEAR, BICUBIC):
        digest.update(resize(pixels, Size(7, 45), method).tobytes())
    return digest.hexdigest()[:16]
