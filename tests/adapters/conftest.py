import pytest
import torch
import transformers

from tests.adapters.checkpoints import random_adapter


@pytest.fixture(scope="session")
def adapters(tiny_model, tmp_path_factory):
    """A folder with the tiny model's adapters `one` and `two`."""
    folder = tmp_path_factory.mktemp("adapters")
    for seed, name in enumerate(("one", "two")):
        model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
        random_adapter(model, folder / name, seed, r=4 + 16 * seed)
    return folder
