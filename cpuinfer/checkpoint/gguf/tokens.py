"""Reads the tokens that a GGUF file lists, and finds those that end an answer."""

from cpuinfer.checkpoint.config.fields import ConfigFields

PREFIX = "tokenizer.ggml."
NORMAL, UNKNOWN, CONTROL, ADDED, UNUSED, BYTE = range(1, 7)

# The converter keeps one end token, so llama.cpp knows the others by their spelling.
_ENDS = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>"),
    *("<end_of_utterance>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
}


def typed_tokens(metadata: ConfigFields) -> list[tuple[str, int]]:
    tokens = metadata.items(PREFIX + "tokens", str)
    kinds = metadata.items(PREFIX + "token_type", int) or [NORMAL] * len(tokens)
    if len(kinds) != len(tokens):
        raise metadata.invalid(
            PREFIX + "token_type", f"a list of {len(tokens)}, one for each token"
        )
    return list(zip(tokens, kinds, strict=True))


def end_ids(metadata: ConfigFields) -> frozenset[int]:
    ends = {
        name: token
        for token, (name, kind) in enumerate(typed_tokens(metadata))
        if (name in _ENDS and kind != NORMAL) or (name, kind) == ("</s>", CONTROL)
    }
    if "<|call|>" in ends:  # Here it only ends a channel.
        ends.pop("<|end|>", None)
    keys = (f"{PREFIX}{role}_token_id" for role in ("eos", "eot", "eom"))
    named = [*map(metadata.get, keys), *metadata.items(PREFIX + "eos_token_ids", int)]  # Ollama's.
    return frozenset([*ends.values(), *(token for token in named if type(token) is int)])
