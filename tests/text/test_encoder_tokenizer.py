import tokenizers

from cpuinfer.text.tokenizer.encoder_tokenizer import EncoderTokenizer


def test_a_tokenizer_that_was_saved_with_dropout_still_makes_every_merge(tmp_path):
    model = tokenizers.models.BPE({"a": 0, "b": 1, "ab": 2}, [("a", "b")], dropout=0.9)
    tokenizers.Tokenizer(model).save(str(tmp_path / "tokenizer.json"))
    assert EncoderTokenizer(tmp_path, False, 3).read("ab" * 50, "input").ids == [2] * 50
