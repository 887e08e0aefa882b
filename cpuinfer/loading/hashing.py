"""The hashing of weight files for the fingerprint, which runs beside compiling and loading."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path

from cpuinfer.checkpoint.files.digests import Hashing
from cpuinfer.checkpoint.files.versions import Snapshot
from cpuinfer.checkpoint.side_files import TOKENIZER_FILES
from cpuinfer.config import LoadConfig
from cpuinfer.loading.agreement import (
    check_same_checkpoint,
    first_on_host_goes_first,
    is_first_on_host,
)
from cpuinfer.loading.fingerprint import Numerics
from cpuinfer.loading.registry import Role
from cpuinfer.loading.resolve import ResolvedModels
from cpuinfer.mpi.world import World


class WeightHasher:
    """Collective. Hashes in the background from the moment that it is made."""

    def __init__(self, models: ResolvedModels, world: World, threads: int) -> None:
        self._models = models.all
        self._world = world
        self._threads = threads
        self._files = [file for model in models.all for file in model.checkpoint.weight_versions]
        self._named_files = list(_files_named_by_flags(models.main.config))
        self._hashing = Hashing(self._files, threads) if is_first_on_host(world) else None

    def wait(self, quiet: bool) -> dict[Role, Numerics]:
        """Collective. Return each model's numerics, or refuse if any of its files has changed."""
        with first_on_host_goes_first(self._world):
            self._hashing = self._hashing or Hashing(self._files, self._threads)
            digests = self._hashing.digests(quiet)
        for model in self._models:
            model.checkpoint.check_unchanged()
        for snapshot in self._named_files:
            snapshot.check()
        numerics = {}
        for model in self._models:
            weight_digests = [digests[file] for file in model.checkpoint.weight_versions]
            numerics[model.role] = model.numerics(weight_digests)
            check_same_checkpoint(self._world, numerics[model.role])
        return numerics

    def close(self) -> None:
        if self._hashing:
            self._hashing.close()


def _files_named_by_flags(config: LoadConfig) -> Iterator[Snapshot]:
    """Yield the local files that stand in for a checkpoint's own."""
    for name, patterns in (
        (config.tokenizer, TOKENIZER_FILES),
        (config.chat_template, ()),
        (config.generation_config, ("generation_config.json",)),
    ):
        path = Path(os.path.expanduser(name or ""))
        if name and os.path.isdir(path):
            yield Snapshot(path, patterns)
        elif os.path.isfile(path):
            yield Snapshot(path.parent, (glob.escape(path.name), *patterns))
