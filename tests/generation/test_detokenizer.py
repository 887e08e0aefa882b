from hypothesis import given, settings
from hypothesis import strategies as st

from cpuinfer.engine.request import EngineRequest, Update
from cpuinfer.generation.detokenizer import DecodedText, Detokenizer
from cpuinfer.model.run.batch import Token
from cpuinfer.sampling_params import SamplingParams
from cpuinfer.text.output.stops import StopStrings


def read(tokenizer, ids, *, size=1, ending="length", stop_token=None, reader=None, **options):
    """The pieces for `ids`, given `size` tokens an update."""
    request = EngineRequest((1,), SamplingParams(max_tokens=None, **options), 0)
    choice = Detokenizer(tokenizer, request, StopStrings(request.params.stop), **reader or {})
    pieces = []
    for start in range(0, len(ids), size):
        tokens = tuple(map(Token, ids[start : start + size]))
        end = (ending, stop_token) if start + size >= len(ids) else (None, None)
        pieces.append(choice.read(Update(request, 0, tokens, None, *end)))
    return pieces


def joined(pieces):
    (last,) = [piece for piece in pieces if piece.finish_reason]
    tokens, offsets = sum((p.tokens for p in pieces), ()), sum((p.offsets for p in pieces), ())
    text = "".join(piece.text for piece in pieces)
    return DecodedText(text, tokens, offsets, last.finish_reason, last.stop_reason)


def test_a_character_split_over_tokens_is_held_back_until_whole(pieces):
    ids = pieces.encode("a😀", False)
    assert [piece.text for piece in read(pieces, ids)] == [" a", "", "", "", "😀"]
    assert [piece.text for piece in read(pieces, ids[:-1])] == [" a", "", "", "\ufffd"]


def test_the_first_sentencepiece_word_keeps_its_space(pieces):
    assert joined(read(pieces, pieces.encode("Hello world", False))).text == " Hello world"


def test_the_start_of_a_stop_string_is_held_back_then_released(smol):
    ids = smol.encode("one two three two")
    texts = [piece.text for piece in read(smol, ids, stop="two four")]
    assert texts == ["one", " ", "two three", " two"]


def test_a_stop_string_cuts_the_text_and_drops_later_tokens(smol):
    ids = smol.encode("one two three four")
    whole = joined(read(smol, ids, size=4, stop=["thr", "wo th"]))
    assert whole == DecodedText("one t", tuple(map(Token, ids[:3])), (0, 3, 7), "stop", "wo th")
    kept = read(smol, ids, stop="wo th", include_stop_str_in_output=True)
    assert joined(kept).text == "one two th"


def test_stop_strings_wait_for_min_tokens(smol):
    ids = smol.encode("a, b, c, d")
    assert joined(read(smol, ids, stop=",", min_tokens=2)).text == "a, b"


def test_a_stop_token_counts_but_has_no_text(smol):
    ids = smol.encode("one two")
    whole = joined(read(smol, ids, ending="stop", stop_token=ids[1], reader={"offset": 10}))
    assert whole == DecodedText("one", tuple(map(Token, ids)), (10, 13), "stop", ids[1])


def test_special_tokens_have_no_text_unless_they_are_markers(smol):
    ids = [*smol.encode("a<|im_start|>b<|endoftext|>"), 49199]
    assert joined(read(smol, ids)).text == "ab"
    assert joined(read(smol, ids, reader={"markers": frozenset([1])})).text == "a<|im_start|>b"


def test_thousands_of_stop_strings_over_a_long_answer(smol):
    text = "".join(f"<{i}>" for i in range(3000))
    stops = [f"<{i}!" for i in range(5000)] + ["<2999"]
    assert joined(read(smol, smol.encode(text), stop=stops)).text == text.removesuffix("<2999>")


@settings(derandomize=True, deadline=None, max_examples=400, database=None)
@given(
    words=st.lists(st.sampled_from(["a", "b", "ab", "ba", "é", "😀", "aa"]), min_size=1),
    stops=st.lists(st.text("abé", min_size=1, max_size=4), max_size=4),
    size=st.integers(1, 5),
)
def test_any_grouping_gives_what_searching_the_whole_text_gives(smol, words, stops, size):
    ids = [token for word in words for token in smol.encode(word)]
    for count in range(1, len(ids) + 1):
        text = smol.decode(ids[:count])
        if starts := [text.index(stop) for stop in stops if stop in text]:
            text = text[: min(starts)]
            break
    whole = joined(read(smol, ids, size=size, stop=stops))
    assert (whole.text, len(whole.tokens)) == (text, count)
    assert whole.finish_reason == ("stop" if starts else "length")
    assert whole == joined(read(smol, ids, stop=stops))
