"""The small files that are read beside a checkpoint's weights, as glob patterns."""

from cpuinfer.checkpoint.adapters.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from cpuinfer.checkpoint.encoders import pipeline
from cpuinfer.checkpoint.files.shards import INDEX
from cpuinfer.checkpoint.quantized.schemes import SIDE_FILES

# The first that is present is used.
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json")
TOKENIZER_FILES = (
    "config.json",
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *VOCABULARIES,
)
MODEL_FILES = (
    *TOKENIZER_FILES,
    *("generation_config.json", "config.ini", ADAPTER_CONFIG, ADAPTER_WEIGHTS, INDEX),
    *SIDE_FILES,
    *pipeline.FILES,
)
