import numpy as np
import pytest
from scipy.special import log_softmax

from cpuinfer.config import EngineConfig
from cpuinfer.loading.start import start
from cpuinfer.mpi.world import World
from tests.support.models import SMOL
from tests.support.prose import PROSE
from tests.support.runners import all_logits


@pytest.fixture(scope="module")
def reference():
    import torch
    import transformers

    tokens = transformers.AutoTokenizer.from_pretrained(SMOL).encode(PROSE)[:200]
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    with torch.no_grad():
        return tokens, log_softmax(model(torch.tensor([tokens])).logits[0].double().numpy(), 1)


@pytest.mark.parametrize(
    ("dtype", "mean_kl", "worst"),
    [
        ("fp16", 1e-5, 0.05),
        ("w16a16", 1.5e-4, 0.1),
        ("int8", 0.002, 0.3),
        ("w8a8", 0.005, 0.5),
        ("int4", 0.17, 3),
    ],
)
def test_real_text_scores_as_in_transformers(reference, dtype, mean_kl, worst):
    tokens, expected = reference
    with start(EngineConfig(model=SMOL, dtype=dtype), World.solo(), quiet=True) as loaded:
        ours = log_softmax(all_logits(loaded.runner, tokens).astype(np.float64), 1)
    assert (np.exp(expected) * (expected - ours)).sum(1).mean() <= mean_kl
    assert np.abs(ours - expected)[np.arange(199), tokens[1:]].max() <= worst
