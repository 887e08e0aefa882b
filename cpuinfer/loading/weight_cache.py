"""`--weight-cache-dir`: finds a model's file of packed weights, or makes it."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path

from cpuinfer import checkpoint
from cpuinfer.errors import CpuinferError
from cpuinfer.kernels.runtime.compiler import sources_digest
from cpuinfer.model import weights
from cpuinfer.model.run.sizing import size_text
from cpuinfer.model.weights.loader import Loader
from cpuinfer.model.weights.packed_file import PackedFile
from cpuinfer.terminal import notice


def load_cached(
    folder: str, model: str, loader: Loader, threads: int, pack: Callable[[], None], needed: bool
) -> PackedFile | None:
    """Fill a loader's memory from its file, which `pack` fills first if need be.

    `model` is the digest of the weights and the config. Unless the file is `needed`, a folder that
    cannot take it costs only a notice.
    """
    name = hashlib.sha256(ascii((model, loader.layout, _packing_code())).encode()).hexdigest()
    file = PackedFile(Path(folder).expanduser() / f"{name[:32]}.weights", loader.regions, threads)
    copy = loader.experts_on_disk  # The rest must not be paged out in their favour.
    if file.load(copy):
        return file
    try:
        with file.locked():
            if file.load(copy):  # Another replica has just written it.
                return file
            file.write(pack)
            if file.load(copy):
                return file
        cause = "it was not read back as it was written"
    except OSError as error:
        cause = str(error.strerror)
    message = f"--weight-cache-dir {folder} cannot take {size_text(file.size)} of weights: {cause}"
    if needed:
        raise CpuinferError(message)
    notice(f"Note: {message}")
    pack()
    return None


@cache
def _packing_code() -> str:
    """Digest the code that reads and packs weights, so that no other release's file is taken."""
    folders = [Path(package.__file__ or "").parent for package in (checkpoint, weights)]
    files = sorted(file for folder in folders for file in folder.rglob("*.py"))
    return sources_digest() + hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
