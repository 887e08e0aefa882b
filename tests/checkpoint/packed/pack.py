"""Writes the files in this folder, with the packers of each format's own library.

    pip install --no-deps --target /tmp/packers \\
        autoawq==0.2.9 auto-gptq==0.7.1 compressed-tensors==0.21.0 accelerate loguru
    PYTHONPATH=/tmp/packers python tests/checkpoint/packed/pack.py

Each file holds the quantised modules of a random one-layer model. Its metadata has the model's
config, and for each module the digest of the fp32 weights that the library itself reads back.
"""

import importlib
import importlib.util
import json
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers
from digest import weight_digest
from safetensors.torch import save_file

HIDDEN, MLP, KEYS, EXPERTS = 64, 96, 32, 3
SIZES = {
    "vocab_size": 300,
    "hidden_size": HIDDEN,
    "intermediate_size": MLP,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}
LLAMA = {"model_type": "llama", **SIZES}
MIXTRAL = {"model_type": "mixtral", "num_local_experts": EXPERTS, **SIZES}
ATTENTION = {f"self_attn.{n}_proj": (KEYS if n in "kv" else HIDDEN, HIDDEN) for n in "qkvo"}
WIDEN, NARROW = (MLP, HIDDEN), (HIDDEN, MLP)
DENSE = {"mlp.gate_proj": WIDEN, "mlp.up_proj": WIDEN, "mlp.down_proj": NARROW}
SPARSE = {
    f"block_sparse_moe.experts.{expert}.{name}": shape
    for expert in range(EXPERTS)
    for name, shape in (("w1", WIDEN), ("w3", WIDEN), ("w2", NARROW))
}


def module_of(name):
    """Import a module without its packages' __init__, which need transformers 4."""
    parts = name.split(".")
    for package in (".".join(parts[:end]) for end in range(1, len(parts))):
        if package not in sys.modules:
            spec = importlib.util.find_spec(package)
            sys.modules[package] = importlib.util.module_from_spec(spec)
    return importlib.import_module(name)


def rounded_linear(shape, bits, group):
    """A linear layer whose weights lie on a grid, with the grid's scales and zero points."""
    rows, inputs = shape
    groups = (torch.randn(shape) / inputs**0.5).view(rows, -1, group if group > 0 else inputs)
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    scales = ((high - low) / (2**bits - 1)).half().float()
    zeros = (-low / scales).round()
    codes = (groups / scales + zeros).round().clamp(0, 2**bits - 1)
    linear = torch.nn.Linear(inputs, rows, bias=False)
    linear.weight.data = ((codes - zeros) * scales).view(shape)
    return linear, scales[..., 0], zeros[..., 0]


def awq(shape, group):
    linear, scales, zeros = rounded_linear(shape, 4, group)
    layer = module_of("awq.modules.linear.gemm").WQLinear_GEMM
    packed = layer.from_linear(linear, 4, group, scales=scales.T, zeros=zeros.T)
    read = module_of("awq.utils.packing_utils").dequantize_gemm
    return packed.state_dict(), read(
        packed.qweight, packed.qzeros, packed.scales.float(), 4, group
    ).T


def gptq(shape, bits, group):
    linear, scales, zeros = rounded_linear(shape, bits, group)
    layer = module_of("auto_gptq.nn_modules.qlinear.qlinear_cuda_old").QuantLinear
    packed = layer(bits, group, shape[1], shape[0], bias=False)
    packed.pack(linear, scales, zeros, None)
    return {**packed.state_dict(), "scales": packed.scales.half()}, packed(torch.eye(shape[1])).T


def save(name, config, tensors, weights):
    digests = {module: weight_digest(weight.numpy()) for module, weight in weights.items()}
    metadata = {"config": json.dumps(config), "digests": json.dumps(digests)}
    tensors = {key: tensor.contiguous() for key, tensor in tensors.items()}
    save_file(tensors, Path(__file__).with_name(f"{name}.safetensors"), metadata)


def by_module(name, config, modules, pack, **settings):
    tensors, weights = {}, {}
    for module, shape in modules.items():
        module = f"model.layers.0.{module}"
        state, weights[module] = pack(shape)
        tensors |= {f"{module}.{key}": tensor for key, tensor in state.items()}
    save(name, config | {"quantization_config": settings}, tensors, weights)


def compressed(name, *schemes):
    """Each scheme is a preset's name, its targets, and changes to its weights' settings."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    groups = {}
    for preset, targets, changes in schemes:
        scheme = groups[f"group_{len(groups)}"] = quantization.preset_name_to_scheme(
            preset, targets
        )
        scheme.weights = scheme.weights.model_copy(update=changes)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).bfloat16()
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    modules = {n: m for n, m in model.named_modules() if hasattr(m, "weight_scale")}
    for module in modules.values():
        rows, inputs = module.weight.shape
        module.weight.data = (torch.randn(rows, inputs) / inputs**0.5).bfloat16()
        high, wide = (*module.weight_scale.shape, 1)[:2]
        tiles = module.weight.data.view(high, rows // high, wide, inputs // wide)
        found = calculate_qparams(
            tiles.amin((1, 3)), tiles.amax((1, 3)), module.quantization_scheme.weights
        )
        for key, value in zip(("weight_scale", "weight_zero_point"), found, strict=True):
            if hasattr(module, key):
                getattr(module, key).data.copy_(value.view(getattr(module, key).shape))
        if hasattr(module, "input_scale"):
            module.input_scale.data.fill_(1)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    tensors = {
        k: v.clone() for k, v in model.state_dict().items() if k.rpartition(".")[0] in modules
    }
    with TemporaryDirectory() as folder:
        (path := Path(folder, "config.json")).write_text(json.dumps(LLAMA))
        compressor.update_config(folder)
        saved = json.loads(path.read_text())
    for module in modules.values():
        module.weight_scale.data = (
            module.weight_scale.data.float()
        )  # So that it reads back in fp32.
    compressor.decompress_model(model)
    save(name, saved, tensors, {key: module.weight.data for key, module in modules.items()})


def main():
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    gemm = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}
    pack = partial(awq, group=32)
    by_module("awq", LLAMA, ATTENTION | DENSE, pack, **gemm, zero_point=True)
    by_module(
        "awq-mixtral", MIXTRAL, ATTENTION | SPARSE, pack, **gemm, modules_to_not_convert=["gate"]
    )
    for bits, group in ((4, 32), (8, -1)):
        settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": False}
        pack = partial(gptq, bits=bits, group=group)
        by_module(f"gptq-int{bits}", LLAMA, ATTENTION | DENSE, pack, **settings, desc_act=False)
    every, attention, mlp = ["Linear"], ["re:.*self_attn.*_proj"], ["re:.*mlp.*_proj"]
    compressed("compressed-int4", ("W4A16", every, {"group_size": 32}))
    compressed("compressed-int8", ("W8A8", every, {}))
    compressed("compressed-fp8", ("FP8", every, {}))
    compressed("compressed-fp8-dynamic", ("FP8_DYNAMIC", every, {}))
    compressed("compressed-fp8-block", ("FP8_BLOCK", every, {"block_structure": [32, 32]}))
    compressed(
        "compressed-mixed",
        ("W8A16", attention, {"strategy": "group", "group_size": 16}),
        ("W4A16_ASYM", mlp, {"group_size": 32}),
    )


if __name__ == "__main__":
    main()
