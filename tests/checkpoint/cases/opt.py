from tests.checkpoint.cases.plain import Case, text

OPT = text("opt", ffn_dim=88, num_key_value_heads=None, intermediate_size=None)

CASES = {"opt": Case(OPT, "float16")}
MISREADINGS = {
    "opt-activation": ("opt", {"activation_function": "gelu"}),
    "opt-biases": ("opt", {"enable_bias": False}),
}
