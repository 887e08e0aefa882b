import io
import json
import shutil

import pytest
import sentencepiece
import tokenizers

from cpuinfer.checkpoint.hub import locate
from cpuinfer.text.grammars.compiler import Grammars
from cpuinfer.text.tokenizer.tokenizer import load_tokenizer
from tests.support.models import SMOL

CORPUS = [
    "Once upon a time there was a little girl who liked to have adventures.",
    'Hello world, the weather is {"name": "fine", "arguments": [1, 2]} today!',
    "The quick brown fox jumps over the lazy dog <and> the end_of_turn.",
]


@pytest.fixture(scope="session")
def smol_folder():
    return locate(SMOL, weights=False, quiet=True)


@pytest.fixture(scope="session")
def smol(smol_folder):
    """SmolLM2's tokenizer, for a model with 48 more ids than it has."""
    return load_tokenizer(smol_folder, 49200)


@pytest.fixture(scope="session")
def grammars(smol):
    grammars = Grammars(smol, [smol.eos_id])
    yield grammars
    grammars.close()


@pytest.fixture(scope="session")
def pieces_file(tmp_path_factory):
    """A bare `tokenizer.model` of 400 pieces, with Llama 2's settings."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS * 10),
        model_writer=model,
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        character_coverage=1.0,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        user_defined_symbols=["<end_of_turn>"],
        control_symbols=["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"],
        num_threads=1,
        minloglevel=2,
    )
    path = tmp_path_factory.mktemp("pieces") / "tokenizer.model"
    path.write_bytes(model.getvalue())
    return path


@pytest.fixture(scope="session")
def pieces(pieces_file):
    return load_tokenizer(pieces_file, 400)


@pytest.fixture
def pieces_with(pieces_file, tmp_path):
    """Loads the SentencePiece model from a folder with the given `tokenizer_config.json`."""

    def load(**config):
        shutil.copy(pieces_file, tmp_path)
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
        return load_tokenizer(tmp_path, 410)

    return load


def write_llama_json(pieces_file, folder, **settings):
    """The SentencePiece model as a `tokenizer.json` of the kind that Llama 2 came with."""
    model = sentencepiece.SentencePieceProcessor(str(pieces_file))
    vocab = {model.id_to_piece(i): i for i in range(model.get_piece_size())}
    splits = ((piece[:i], piece[i:]) for piece in vocab for i in range(1, len(piece)))
    merges = [(left, right) for left, right in splits if left in vocab and right in vocab]
    bpe = tokenizers.models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True)
    made, steps = tokenizers.Tokenizer(bpe), tokenizers.decoders
    made.add_special_tokens(["<unk>", "<s>", "</s>"])
    made.normalizer = tokenizers.normalizers.Sequence(
        [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    )
    made.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)]
    )
    made.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    made.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | settings))
