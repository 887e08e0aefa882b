"""How far the logits are from those of transformers in fp32. This is accuracy, not determinism."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from cpuinfer.cb_check.cases import Case, Cases, greedy
from cpuinfer.cb_check.results import Result
from cpuinfer.errors import CpuinferError

_TOKENS = 200


def require_libraries() -> None:
    if not (find_spec("torch") and find_spec("transformers")):
        raise CpuinferError(
            "--reference needs torch and transformers: install cpuinfer's extra 'reference'."
        )


def reference_case(cases: Cases, context: int) -> Case:
    """A passage with a row of logits for each of its tokens."""
    params = replace(greedy(1), prompt_logprobs=0)
    return Case("reference", cases.passage(min(_TOKENS, context - 1)), params)


def compare_with_transformers(folder: Path, case: Case, logits: np.ndarray) -> Result:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=torch.float32,
            attn_implementation="eager",  # The others leave out soft-capping.
            local_files_only=True,
            trust_remote_code=False,
            use_safetensors=True,
        )
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise CpuinferError(f"transformers cannot load {folder}: {cause}") from None
    with torch.no_grad():
        theirs = model(torch.tensor([case.prompt])).logits[0].double().log_softmax(-1)
    ours = torch.from_numpy(logits).double().log_softmax(-1)

    divergence = (theirs.exp() * (theirs - ours)).sum(-1)
    following = torch.tensor(case.prompt[1:])[:, None]
    measures = {
        "mean_kl": float(divergence.mean()),
        "max_kl": float(divergence.max()),
        "top1_agreement": float((theirs.argmax(-1) == ours.argmax(-1)).double().mean()),
        "max_logprob_error": float((theirs - ours)[:-1].gather(1, following).abs().max()),
    }
    evidence = (
        f"{len(case.prompt)} tokens: mean KL {measures['mean_kl']:.2g}, top-1 agreement "
        f"{measures['top1_agreement']:.1%}, logprobs within {measures['max_logprob_error']:.2g}"
    )
    return Result("against transformers in fp32", "measured", evidence, measures=measures)
