"""The fields that evaluation scripts send to vLLM."""

import json

import pytest

from tests.support.calling import CHAT, HELLO

END_OF_TEXT = 256


def choice(server, **fields):
    body = {"prompt": "Once upon a time", "temperature": 0, "max_tokens": 12, "ignore_eos": True}
    reply = server.http.post("/v1/completions", json=body | {"return_token_ids": True} | fields)
    return reply.json().get("error") or reply.json()["choices"][0]


def test_prompt_logprobs_are_those_of_an_echo_with_their_ranks(server):
    scored = choice(server, prompt_logprobs=20, echo=True, logprobs=1)
    first, *entries = scored["prompt_logprobs"]
    assert first is None
    echoed = scored["logprobs"]["token_logprobs"][1:]
    for token, entry, logprob in zip(scored["prompt_token_ids"][1:], entries, echoed, strict=False):
        assert entry[str(token)]["logprob"] == logprob
        assert entry[str(token)]["decoded_token"] == chr(token)
        by_rank = sorted(entry.values(), key=lambda each: each["rank"])
        assert [each["rank"] for each in by_rank[:20]] == list(range(1, 21))
        assert by_rank == sorted(by_rank, key=lambda each: -each["logprob"])
    assert len(entries) == 15
    assert max(map(len, scored["logprobs"]["top_logprobs"][1:])) == 2
    assert "streamed" in choice(server, prompt_logprobs=1, stream=True)["message"]


def test_a_chat_scores_its_prompt_and_labels_tokens_by_id(server):
    fields = {"prompt_logprobs": 0, "logprobs": True, "return_tokens_as_token_ids": True}
    body = {"messages": HELLO, "max_tokens": 1, "return_token_ids": True}
    reply = server.http.post(CHAT, json=body | fields).json()
    scored = [int(token) for entry in reply["prompt_logprobs"][1:] for token in entry]
    assert scored == reply["prompt_token_ids"][1:]
    (answer,) = reply["choices"]
    assert answer["logprobs"]["content"][0]["token"] == f"token_id:{answer['token_ids'][0]}"
    labelled = choice(server, logprobs=0, return_tokens_as_token_ids=True)
    assert labelled["logprobs"]["tokens"] == [f"token_id:{n}" for n in labelled["token_ids"]]


def test_only_allowed_tokens_are_chosen_and_special_ones_may_be_shown(server):
    assert set(choice(server, allowed_token_ids=[65, 66])["text"]) <= {"A", "B"}
    special = {"allowed_token_ids": [END_OF_TEXT], "max_tokens": 2}
    assert choice(server, **special)["text"] == ""
    assert choice(server, **special, skip_special_tokens=False)["text"] == "<|endoftext|>" * 2
    assert choice(server, allowed_token_ids=[259])["param"] == "allowed_token_ids"


def test_a_bad_word_is_never_completed(server):
    fields = {"allowed_token_ids": [65, 66], "logit_bias": {"65": 50}, "max_tokens": 9}
    assert choice(server, **fields)["text"] == "AAAAAAAAA"
    assert choice(server, **fields, bad_words=["AAA"])["text"] == "AABAABAAB"
    assert choice(server, **fields, bad_words=["A"])["text"] == "BBBBBBBBB"


@pytest.mark.parametrize(("kept", "expected"), [(4, "time"), (100, "Once upon a time")])
def test_a_prompt_is_cut_from_the_left(server, kept, expected):
    cut = choice(server, truncate_prompt_tokens=kept, echo=True)
    assert cut == choice(server, prompt=expected, echo=True)


def test_progress_is_told_while_a_long_prompt_is_read(server):
    body = {"prompt": [7] * 30000, "max_tokens": 1, "stream": True, "return_progress": True}
    lines = server.http.post("/v1/completions", json=body).text.splitlines()
    *told, last = (json.loads(line[6:]) for line in lines if line[6:7] == "{")
    done = [chunk["prompt_progress"]["processed"] for chunk in told]
    assert any(0 < count < 30000 for count in done)
    assert last["choices"][0]["finish_reason"]
