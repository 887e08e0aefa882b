"""The config keys and tensor names that mixtures of experts share."""

from dataclasses import replace
from typing import Any

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.config.model_config import LayerFilter, ModelConfig, all_layers
from cpuinfer.checkpoint.config.names import TensorNames, in_layer
from cpuinfer.model.blocks.experts import ExpertGroups, Experts, Router, SharedExpert
from cpuinfer.model.blocks.mlp import Mlp

EXPERT_GATE_UP = ("expert_gate", "expert_up")
SHARED_GATE_UP = ("shared_gate", "shared_up")
_STACK = {"stacked": True, "either_order": True}  # Qwen3-VL's releases have inputs first.


def expert_names(
    block: str = "mlp", gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj"
) -> TensorNames:
    """Names experts both ways: a module each, as in releases, or transformers 5's stacks."""
    gate_up = in_layer("mlp.experts.gate_up_proj", EXPERT_GATE_UP, **_STACK)
    return {
        "router": in_layer(f"{block}.gate") + in_layer("mlp.gate"),
        "expert_gate": in_layer(f"{block}.experts.{{expert}}.{gate}") + gate_up,
        "expert_up": in_layer(f"{block}.experts.{{expert}}.{up}") + gate_up,
        "expert_down": in_layer(f"{block}.experts.{{expert}}.{down}")
        + in_layer("mlp.experts.down_proj", (), **_STACK),
    }


def shared_names(module: str) -> TensorNames:
    return {f"shared_{part}": in_layer(f"{module}.{part}_proj") for part in ("gate", "up", "down")}


QWEN_NAMES: TensorNames = {
    **expert_names(),
    **shared_names("mlp.shared_expert"),
    "shared_weight": in_layer("mlp.shared_expert_gate"),
}
DEEPSEEK_NAMES: TensorNames = {
    **expert_names(),
    **shared_names("mlp.shared_experts"),
    "router_correction": in_layer("mlp.gate.e_score_correction_bias"),
}


def read_experts(
    config: ConfigFields,
    count_key: str,
    mlp: Mlp,
    chosen_key: str = "num_experts_per_tok",
    **fields: Any,
) -> Experts:
    """Reads experts shaped like `mlp`, with normalised routing weights. `fields` override both."""
    count, chosen = config.integer(count_key), config.integer(chosen_key)
    experts = replace(Experts(mlp.size, count, chosen, True, mlp.activation, mlp.gated), **fields)
    groups = experts.router.groups
    if count % groups.count or count // groups.count < groups.best:
        raise config.invalid(
            "n_group", f"a divisor of the {count} experts that leaves {groups.best} to a group"
        )
    most = count // groups.count * groups.chosen
    if chosen > most:
        raise config.invalid(chosen_key, f"at most the {most} experts")
    return experts


def with_experts(
    model: ModelConfig,
    config: ConfigFields,
    count_key: str,
    where: LayerFilter = all_layers,
    **fields: Any,
) -> ModelConfig:
    """Replaces the MLPs of the chosen layers with experts."""
    return model.swap_blocks(Mlp, lambda mlp: read_experts(config, count_key, mlp, **fields), where)


def with_qwen_experts(
    model: ModelConfig, config: ConfigFields, *, shared: bool = True
) -> ModelConfig:
    dense = config.items("mlp_only_layers", int)
    step = config.integer("decoder_sparse_step", 1)
    return with_experts(
        model,
        config,
        "num_local_experts" if config.get("num_local_experts") else "num_experts",
        lambda layer: layer not in dense and (layer + 1) % step == 0,
        size=config.integer("moe_intermediate_size"),
        normalize=config.flag("norm_topk_prob"),
        shared=SharedExpert(config.integer("shared_expert_intermediate_size"), True)
        if shared
        else None,
    )


def read_groups(config: ConfigFields, best: int) -> ExpertGroups:
    count, chosen = config.integer("n_group", 1), config.integer("topk_group", 1)
    if chosen > count:
        raise config.invalid("topk_group", f"at most the {count} groups")
    return ExpertGroups(count, chosen, best) if chosen < count else ExpertGroups()


def sigmoid_router(config: ConfigFields) -> Router:
    """Reads DeepSeek V3's router, which GLM and Nemotron use too."""
    config.choice("scoring_func", "sigmoid", default="sigmoid")
    config.choice("topk_method", "noaux_tc", default="noaux_tc")
    groups = read_groups(config, best=2)
    scale = config.number("routed_scaling_factor")
    return Router(sigmoid=True, corrected=True, groups=groups, epsilon=1e-20, scale=scale)


def with_deepseek_experts(
    model: ModelConfig, config: ConfigFields, router: Router, where: LayerFilter | None = None
) -> ModelConfig:
    """Puts experts in the layers that `where` picks, or else after `first_k_dense_replace`."""
    first = config.integer("first_k_dense_replace", 0, minimum=0)
    size = config.integer("moe_intermediate_size")
    shared = size * config.integer("n_shared_experts", 0, minimum=0)
    return with_experts(
        model,
        config,
        "n_routed_experts",
        where or (lambda layer: layer >= first),
        size=size,
        router=router,
        shared=SharedExpert(shared) if shared else None,
        normalize=config.flag("norm_topk_prob"),
    )
