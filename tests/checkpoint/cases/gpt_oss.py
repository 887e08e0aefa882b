from tests.checkpoint.cases.plain import ORIGINAL, Case, scaled, text

YARN = scaled("yarn", factor=4.0, beta_fast=4.0, truncate=False, **ORIGINAL)
GPT_OSS = text(
    "gpt_oss",
    **YARN,
    head_dim=16,
    intermediate_size=96,
    rope_theta=100.0,
    sliding_window=6,
    num_local_experts=5,
    num_experts_per_tok=3,
    swiglu_limit=1.25,
)

CASES = {"gpt-oss": Case(GPT_OSS)}
MISREADINGS = {
    "gpt-oss-limit": ("gpt-oss", {"swiglu_limit": 7.0}),
    "gpt-oss-slope": ("gpt-oss", {"swiglu_alpha": 1.0}),
    "gpt-oss-windows": ("gpt-oss", {"layer_types": ["full_attention", "sliding_attention"]}),
    "gpt-oss-yarn": ("gpt-oss", {"rope_scaling": YARN["rope_scaling"] | {"truncate": True}}),
}
