"""Tiny random encoders, saved by sentence-transformers, which is also their reference."""

import json
import zlib
from typing import NamedTuple

import numpy as np
import tokenizers
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.checkpoint.reference import hf_config
from tests.support.prose import PROSE

WORDS = PROSE.split()
# Lengths on both sides of a page, a piece, a window and a segment of attention.
TEXTS = [" ".join(WORDS[count : 2 * count]) for count in (1, 2, 5, 11, 12, 20, 47, 130, 225)]
QUERY = " ".join(WORDS[40:47])
LIMIT = 300
PROMPTS = {"query": "the question is ", "document": ""}
_SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]


class Case(NamedTuple):
    config: dict
    pooling: str | None = None  # A reranker has none.
    dense: tuple = ()
    normalize: bool = True
    include_prompt: bool = True


def config(model_type, **changes):
    sizes = {"hidden_size": 48, "intermediate_size": 72, "num_attention_heads": 3}
    ids = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
    shape = {"num_hidden_layers": 2, "max_position_embeddings": LIMIT + 2, "vocab_size": 500}
    return {"model_type": model_type, **sizes, **ids, **shape, **changes}


BERT = config("bert", layer_norm_eps=1e-3)
XLMR = config("xlm-roberta", type_vocab_size=1)
MODERN = config(
    "modernbert", num_hidden_layers=3, local_attention=20, global_attn_every_n_layers=2
) | {"local_rope_theta": 100.0, "cls_token_id": 0, "sep_token_id": 2}
QWEN3 = config("qwen3", num_key_value_heads=1, head_dim=16)
GEMMA = config("gemma3_text", num_key_value_heads=1, head_dim=16, query_pre_attn_scalar=16) | {
    "use_bidirectional_attention": True,
    "sliding_window": 24,
    "sliding_window_pattern": 2,
}
EMBEDDERS = {
    "bert": Case(BERT, "mean", dense=((40, torch.nn.Tanh(), True),), include_prompt=False),
    "xlm-roberta": Case(XLMR, "cls"),
    "roberta": Case(XLMR | {"model_type": "roberta"}, "max", normalize=False),
    "mpnet": Case(config("mpnet"), "mean"),
    "modernbert": Case(MODERN, "mean"),
    "qwen3": Case(QWEN3, "lasttoken"),
    "embeddinggemma": Case(GEMMA, "mean", dense=((100, None, False), (24, None, False))),
}
BIASES = dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)
RERANKERS = {
    "bert-reranker": Case(BERT),
    "xlm-roberta-reranker": Case(XLMR),
    "modernbert-reranker": Case(MODERN | BIASES | {"classifier_pooling": "mean"}),
    "qwen3-reranker": Case(QWEN3),
}


def write(name, folder):
    """Returns sentence-transformers' model of what was written."""
    case = (EMBEDDERS | RERANKERS)[name]
    auto = (
        transformers.AutoModel if case.pooling else transformers.AutoModelForSequenceClassification
    )
    labels = {} if case.pooling else {"num_labels": 1}
    model = _randomised(auto.from_config(hf_config(case.config | labels)), "gemma" in name)
    model.save_pretrained(folder)
    _tokenizer(types=case.config["model_type"] == "bert").save_pretrained(folder)
    if not case.pooling:
        return CrossEncoder(str(folder), local_files_only=True)
    width = case.config["hidden_size"]
    steps = [modules.Transformer(str(folder))]
    steps.append(modules.Pooling(width, case.pooling, include_prompt=case.include_prompt))
    for size, activation, bias in case.dense:
        steps.append(_randomised(modules.Dense(width, width := size, bias, activation), False))
    steps += [modules.Normalize()] * case.normalize
    whole = SentenceTransformer(modules=steps, prompts=PROMPTS)
    whole.save(str(folder), create_model_card=False)
    return whole


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def _randomised(model, offset_norms):
    for name, parameter in model.named_parameters():
        random = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(parameter.shape)
        if parameter.ndim == 1:
            values = 0.3 * random + (not name.endswith("bias") and not offset_norms)
        else:
            values = 1.2 * random / (1 if "relative" in name else parameter.shape[-1] ** 0.5)
        parameter.data = torch.from_numpy(values).half().bfloat16().float()
    return model.eval()


def _tokenizer(types):
    splitter = tokenizers.pre_tokenizers.Whitespace()
    words = sorted({word for word, _ in splitter.pre_tokenize_str(PROSE)})[:496]
    vocabulary = {word: index for index, word in enumerate([*_SPECIAL, *words])}
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    made.pre_tokenizer = splitter
    made.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A </s>",
        pair=f"<s> $A </s> $B:{types:d} </s>:{types:d}",
        special_tokens=[("<s>", 0), ("</s>", 2)],
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=made,
        **dict(zip(("bos_token", "pad_token", "eos_token", "unk_token"), _SPECIAL, strict=True)),
        model_max_length=LIMIT,
        model_input_names=["input_ids", "attention_mask", *["token_type_ids"] * types],
    )
