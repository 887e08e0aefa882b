"""A slow float64 decoder for `SyntheticTensors`, to hold the kernels against."""

import numpy as np
from scipy.special import softmax


def reference_logits(spec, tensors, tokens):
    def matrix(role, layer=None):
        found = tensors.matrix(role, layer)
        return found.read(0, found.shape[0]).astype(np.float64)

    def norm(x, role, layer=None):
        scale = np.sqrt((x * x).mean(-1, keepdims=True) + spec.norm_eps)
        return x / scale * tensors.array(role, layer)

    def heads(x, attention, rope):
        x = x.reshape(len(x), -1, attention.head_size).copy()
        if rope:
            pairs = len(rope.frequencies)
            turn = np.exp(1j * np.outer(np.arange(len(x)), rope.frequencies))[:, None]
            turned = (x[..., :pairs] + 1j * x[..., pairs : 2 * pairs]) * turn
            x[..., :pairs], x[..., pairs : 2 * pairs] = turned.real, turned.imag
        return np.repeat(x, attention.heads // x.shape[1], axis=1).transpose(1, 0, 2)

    x = matrix("embedding")[tokens] * spec.embedding_scale
    age = np.subtract.outer(np.arange(len(x)), np.arange(len(x)))
    for index, (attention, _) in enumerate(spec.layers):
        h = norm(x, "attention_norm", index)
        q, k = (heads(h @ matrix(role, index).T, attention, attention.rope) for role in "qk")
        scores = q @ k.transpose(0, 2, 1) * attention.scale
        seen = (age >= 0) & (age < (attention.window or len(x)))
        v = heads(h @ matrix("v", index).T, attention, None)
        mixed = softmax(np.where(seen, scores, -np.inf), -1) @ v
        x = x + mixed.transpose(1, 0, 2).reshape(len(x), -1) @ matrix("o", index).T
        h = norm(x, "mlp_norm", index)
        gate, up = h @ matrix("gate", index).T, h @ matrix("up", index).T
        x = x + (gate / (1 + np.exp(-gate)) * up) @ matrix("down", index).T
    return norm(x, "final_norm") @ matrix("embedding" if spec.tied else "head").T
