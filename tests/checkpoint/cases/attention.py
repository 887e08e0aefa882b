"""Families that differ from Llama in how they turn or scale queries and keys."""

from tests.checkpoint.cases.plain import Case, text, tower


def ministral3_rope(**changes):
    rope = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "llama_4_scaling_beta": 0.4}
    rope |= {"original_max_position_embeddings": 16, "mscale": 1.0, "mscale_all_dim": 1.0}
    return {"rope_parameters": rope | changes}


MINISTRAL3 = text("ministral3", head_dim=24, sliding_window=50, **ministral3_rope())

CASES = {
    "ministral3": Case(MINISTRAL3),
    "ministral3-vision": Case(tower("mistral3", MINISTRAL3)),
    "glm": Case(text("glm", head_dim=24, attention_bias=False)),
    "glm4": Case(text("glm4", head_dim=32, partial_rotary_factor=0.75)),
}

MISREADINGS = {
    "ministral3-growth": ("ministral3", ministral3_rope(llama_4_scaling_beta=0.3)),
    "glm4-turned-part": ("glm4", {"partial_rotary_factor": 0.5}),
}
