"""The life of an `LLM`: loading its models, and closing them."""

import os
import threading
import weakref
from contextlib import ExitStack, closing
from itertools import count
from typing import Any, Self

from cpuinfer.config import DEFAULT_MODEL
from cpuinfer.errors import CpuinferError
from cpuinfer.generation.inproc import InprocClient
from cpuinfer.generation.prepare import Preparer
from cpuinfer.llm import arguments
from cpuinfer.llm.adapters import AdapterCache
from cpuinfer.llm.ranks import program_world
from cpuinfer.loading.registry import ModelRegistry
from cpuinfer.loading.start import start_models


class LLMBase:
    def __init__(
        self, model: str | os.PathLike[str] = DEFAULT_MODEL, *, quiet: bool = False, **settings: Any
    ) -> None:
        config = arguments.engine_config({"model": model, **settings}, quiet)
        with ExitStack() as stack:
            world = stack.enter_context(program_world())
            models = stack.enter_context(start_models(config, world, quiet=quiet))
            if models:
                self._preparer = None
                if models.generator:
                    self._preparer = stack.enter_context(closing(Preparer(models.generator)))
                self._client = stack.enter_context(closing(InprocClient(models)))
                self._release = weakref.finalize(self, stack.pop_all().close)
        if models is None:  # This is not rank 0, and rank 0 has closed its LLM.
            raise SystemExit(0)
        self._models: ModelRegistry | None = models
        self._quiet = quiet
        self._adapters = AdapterCache(quiet)
        self._request_ids = count()
        self._thread = threading.get_ident() if world.size > 1 else None
        self.fingerprint: str = models.main.fingerprint
        self.max_model_len: int = models.main.runner.context_length

    def close(self) -> None:
        """Free the model's memory and threads. This also happens when the LLM is collected."""
        self._check_thread()
        self._models = None
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *fault: object) -> None:
        self.close()

    def _check_thread(self) -> None:
        if self._thread not in (None, threading.get_ident()):
            raise CpuinferError("On several ranks, only the thread that made an LLM may use it")

    def _get_models(self) -> ModelRegistry:
        if self._models is None:
            raise CpuinferError("This LLM is closed")
        return self._models

    def _get_preparer(self) -> Preparer:
        models = self._get_models()
        if self._preparer is None:
            raise models.no_generator_error()
        return self._preparer
