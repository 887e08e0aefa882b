"""The three tiny models that answered `in.jsonl`. Their bytes must never change."""

import json

import ml_dtypes

from tests.support.tiny import TEMPLATE, write_llama

FLAGS = ["chat", "--embedding-model", "embedder", "--rerank-model", "reranker"]
FLAGS += ["--max-model-len", "256"]
DATED_TEMPLATE = "{{ strftime_now('%Y-%m') }}" + TEMPLATE


def write_models(folder):
    write_chat(folder / "chat")
    write_embedder(folder / "embedder")

    def score_one_label(tensors):
        tensors["score.weight"] = tensors.pop("lm_head.weight")[:1] / 8

    classifier = {"architectures": ["LlamaForSequenceClassification"], "id2label": {"0": "score"}}
    write_llama(folder / "reranker", edit=score_one_label, **classifier)


def write_chat(folder, edit=lambda tensors: None):
    """In bf16 and with sampling defaults, since later releases treat both otherwise."""

    def to_bf16(tensors):
        edit(tensors)
        tensors.update({name: x.astype(ml_dtypes.bfloat16) for name, x in tensors.items()})

    write_llama(folder, edit=to_bf16, torch_dtype="bfloat16")
    sampling = {"do_sample": True, "temperature": 0.4, "top_k": 5, "max_new_tokens": 40}
    (folder / "generation_config.json").write_text(json.dumps(sampling))


def write_embedder(folder, edit=None):
    write_llama(folder, edit=edit, architectures=["LlamaModel"], tie_word_embeddings=True)
    modules = [
        {"path": "", "type": "sentence_transformers.models.Transformer"},
        {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_lasttoken": true}')
