"""Random checkpoints that transformers writes, and the fp32 logits that it computes from them."""

import copy
import json
import re
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from cpuinfer.model.weights.tensors import Matrix
from tests.checkpoint.cases import TOKENS

PACKED = {path.stem: path for path in sorted(Path(__file__).parent.glob("packed/*.safetensors"))}


def hf_config(config):
    config = copy.deepcopy(config)
    config.pop("quantization_config", None)
    return transformers.AutoConfig.for_model(config.pop("model_type"), **config)


def random_model(config):
    """Weights that fp16 and bf16 both hold exactly, and large enough for attention to be sharp."""
    vision = "vision_config" in config
    auto = transformers.AutoModelForImageTextToText if vision else transformers.AutoModelForCausalLM
    model = auto.from_config(hf_config(config), attn_implementation="eager", dtype=torch.float32)
    return randomized(model, config["model_type"])


def randomized(model, model_type):
    for name, parameter in _learned(model):
        random = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(parameter.shape)
        if name.endswith("bias"):
            values = 0.3 * random
        elif parameter.ndim <= 1:
            values = _centre(model_type, name) + 0.3 * random
        else:
            values = 1.2 * random / parameter.shape[-1] ** 0.5
        parameter.data = torch.tensor(values).half().bfloat16().float()
    return model.eval()


def _centre(model_type, name):
    if "gemma4" in model_type and name.endswith("q_norm.weight"):
        return 0.25  # Nothing else scales its scores.
    if name.endswith("A_log"):
        return -2.5  # Recurrent states last for some tokens.
    offset = (
        re.search("gemma(?!4)|qwen3_5|qwen3_next|qwen4", model_type) and "linear_attn" not in name
    )
    return 0.0 if offset else 1.0


def _learned(model):
    """Parameters, and the buffers that are saved with them, such as a router's correction."""
    saved = model.state_dict().keys()
    buffers = ((n, b) for n, b in model.named_buffers() if n in saved and b.is_floating_point())
    return [*model.named_parameters(), *buffers]


def logits_of(model):
    with torch.no_grad():
        return model(input_ids=torch.tensor([TOKENS]), use_cache=False).logits[0].numpy()


def write_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))


def write_case(case, folder):
    """Save the case with the config that transformers 5 writes, and return its logits."""
    model = random_model(case.config)
    logits = logits_of(model)
    model.to(getattr(torch, case.dtype)).save_pretrained(
        folder, max_shard_size=case.shard_size, save_original_format=case.original_names
    )
    return logits


def packed_metadata(name, key):
    with safe_open(PACKED[name], "np") as file:
        return json.loads(file.metadata()[key])


def write_packed(name, folder):
    """The modules that a quantiser's library packed, amid random unquantised tensors."""
    config, modules = packed_metadata(name, "config"), packed_metadata(name, "digests")
    random_model(config).half().save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    tensors = {
        key: t.clone() for key, t in tensors.items() if key[: -len(".weight")] not in modules
    }
    save_file(tensors | load_file(PACKED[name]), folder / "model.safetensors")
    write_config(folder, config)


def dequantized(matrix, start=0, stop=None):
    rows = matrix.read(start, matrix.shape[0] if stop is None else stop)
    if isinstance(matrix, Matrix):
        return rows.astype(np.float32)
    assert (rows.codes.dtype, rows.scales.dtype, rows.offsets.dtype) == ("uint8", "f4", "f4")
    codes = rows.codes.view(ml_dtypes.float8_e4m3fn) if matrix.code == "fp8" else rows.codes
    groups = np.arange(matrix.shape[1]) // matrix.group
    weight = codes.astype(np.float64) * rows.scales[:, groups] + rows.offsets[:, groups]
    return weight.astype(np.float32)


def quantized_modules(checkpoint):
    matrices = (m for m in checkpoint.tensors.matrices() if not isinstance(m, Matrix))
    return {matrix.name.rpartition(".")[0]: matrix for matrix in matrices}


def packed_logits(checkpoint):
    """From the dequantised weights, which another test holds to those of the makers' library."""
    modules = quantized_modules(checkpoint)
    stored = load_file(checkpoint.folder / "model.safetensors")
    state = {key: t.float() for key, t in stored.items() if key.rpartition(".")[0] not in modules}
    state |= {f"{key}.weight": torch.from_numpy(dequantized(m)) for key, m in modules.items()}
    config = hf_config(json.loads((checkpoint.folder / "config.json").read_text()))
    model, report = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
        None, config=config, state_dict=state, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return logits_of(model)
