"""`python -m tests.checkpoint.compare MODEL`: real weights against transformers in fp32."""

import gc
import sys

import torch
import transformers

from cpuinfer.config import EngineConfig
from cpuinfer.loading.start import start
from cpuinfer.mpi.world import World
from tests.checkpoint.run_models import logits_in_chunks
from tests.support.prose import PROSE

TOKENS = 512


def own_logits(name):
    config = EngineConfig(model=name, max_model_len=TOKENS)
    with start(config, World.solo(), quiet=True) as loaded:
        ids = list(loaded.tokenizer.encode(PROSE))[:TOKENS]
        logits = torch.from_numpy(logits_in_chunks(loaded.runner, ids, [64]))
        return ids, logits, loaded.checkpoint.folder, loaded.dtype


def main(name):
    ids, logits, folder, dtype = own_logits(name)
    gc.collect()  # Two copies of a large model may not fit.
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        expected = model(torch.tensor([ids])).logits[0].double().log_softmax(-1)
    errors = expected - logits.double().log_softmax(-1)
    divergence = (expected.exp() * errors).sum(-1).mean()
    worst = errors[range(len(ids) - 1), ids[1:]].abs().max()
    print(f"{name}: {dtype}, mean KL {divergence:.1e}, largest logprob error {worst:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
