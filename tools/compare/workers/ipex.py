"""transformers on torch, as intel-extension-for-pytorch optimises it."""

from typing import Any

import intel_extension_for_pytorch as ipex
import torch

from .eager import Eager
from .protocol import Setup, answer, read_setup


class Ipex(Eager):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.model = ipex.optimize(self.model, dtype=self.dtype, inplace=True)

    def describe(self) -> dict[str, Any]:
        facts = super().describe()
        return facts | {"version": f"IPEX {ipex.__version__}, {facts['version']}"}


if __name__ == "__main__":
    with torch.no_grad():
        answer(Ipex(read_setup()))
