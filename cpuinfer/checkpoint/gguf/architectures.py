"""Maps each of llama.cpp's architectures to a family.

A setting that the converter drops is what llama.cpp assumes for it.
"""

from collections.abc import Callable
from typing import NamedTuple

from cpuinfer.checkpoint.config.names import TensorNames
from cpuinfer.checkpoint.gguf import decoders, hybrids, names
from cpuinfer.checkpoint.gguf.config import Config, ConfigReader


class Architecture(NamedTuple):
    model_type: str
    names: TensorNames = names.PLAIN
    # Returns its specific config keys, which may include another `model_type`.
    read: Callable[[ConfigReader], Config] = lambda _: {}
    tiled: bool = False  # See `DeltaNet.tiled`.


ARCHITECTURES = {
    "llama": Architecture("llama", names.LLAMA, decoders.llama),
    "mistral3": Architecture("ministral3", names.LLAMA, decoders.mistral3),
    "smollm3": Architecture("smollm3", names.LLAMA, decoders.smollm3),
    "phi3": Architecture("phi3", names.PHI3, decoders.phi3),
    "gpt2": Architecture("gpt2", read=decoders.gpt2),
    "qwen2": Architecture("qwen2"),
    "qwen2moe": Architecture("qwen2_moe", read=decoders.qwen2_moe),
    "qwen2vl": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe", read=decoders.qwen_moe),
    "qwen3vl": Architecture("qwen3"),
    "qwen3vlmoe": Architecture("qwen3_moe", read=decoders.qwen_moe),
    "qwen3next": Architecture("qwen3_next", names.QWEN3_5, hybrids.qwen3_5),
    "qwen35": Architecture("qwen3_5_text", names.QWEN3_5, hybrids.qwen3_5, tiled=True),
    "qwen35moe": Architecture("qwen3_5_moe_text", names.QWEN3_5, hybrids.qwen3_5, tiled=True),
    "qwen4exp": Architecture("qwen4_exp_text", names.QWEN4, hybrids.qwen4, tiled=True),
    "gemma": Architecture("gemma"),
    "gemma2": Architecture("gemma2", read=decoders.gemma2),
    "gemma3": Architecture("gemma3_text", read=decoders.gemma3),
    "gemma4": Architecture("gemma4_text", names.GEMMA4, decoders.gemma4),
    "gpt-oss": Architecture("gpt_oss", names.GPT_OSS, decoders.gpt_oss),
    "granite": Architecture("granite", names.LLAMA, decoders.granite),
    "granitemoe": Architecture("granitemoe", names.LLAMA, decoders.granite),
    "granitehybrid": Architecture("granitemoehybrid", names.LLAMA, hybrids.granite_hybrid),
    "nemotron_h": Architecture("nemotron_h", names.NEMOTRON, hybrids.nemotron),
    "nemotron_h_moe": Architecture("nemotron_h", names.NEMOTRON, hybrids.nemotron),
    "lfm2": Architecture("lfm2", names.LFM2, hybrids.lfm2),
    "lfm2moe": Architecture("lfm2_moe", names.LFM2, hybrids.lfm2),
    "lfm3": Architecture("lfm3", names.LFM3, hybrids.lfm3),
    "chatglm": Architecture("glm", names.GLM4),
    "glm4": Architecture("glm4", names.GLM4, decoders.glm4),
    "glm4moe": Architecture("glm4_moe", names.POST_NORM, decoders.glm4_moe),
    "deepseek2": Architecture("deepseek_v3", names.DEEPSEEK, decoders.deepseek),
}
