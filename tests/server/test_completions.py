import json

import pytest

from cpuinfer.server.apis.openai import floored
from tests.support.calling import COMPLETIONS, post, stream

GREEDY = {"temperature": 0, "ignore_eos": True}


def complete(server, **body):
    return post(server, COMPLETIONS, **body)


def first(server, **body):
    return complete(server, **body)["choices"][0]


def only(server, letters):
    """A logit_bias under which a sampled answer consists of these letters."""
    ids = post(server, "/tokenize", prompt=letters, add_special_tokens=False)["tokens"]
    return {str(token): 100 for token in ids}


def test_a_reply_has_openais_shape_and_defaults(server):
    prompt = post(server, "/tokenize", prompt="Once")["count"]
    reply = complete(server, prompt="Once", ignore_eos=True, cache_salt="shape")
    assert reply["id"].startswith("cmpl-")
    assert (reply["object"], reply["model"]) == ("text_completion", "tiny")
    assert reply["system_fingerprint"]
    assert reply["usage"] == {
        "prompt_tokens": prompt,
        "completion_tokens": 16,
        "total_tokens": prompt + 16,
        "prompt_tokens_details": {"cached_tokens": 0},
    }
    (choice,) = reply["choices"]
    assert choice.pop("text")
    assert choice == {"index": 0, "logprobs": None, "finish_reason": "length", "stop_reason": None}


def test_null_means_the_default_and_unknown_fields_are_ignored(server):
    spec = server.http.get("/openapi.json").json()
    nulls = dict.fromkeys(spec["components"]["schemas"]["CompletionBody"]["properties"])
    assert {"n", "max_tokens", "stop", "stream"} <= nulls.keys()
    plain = {"prompt": "Once", "seed": 0}
    neutral = {"suffix": None, "use_beam_search": False, "best_of": 1, "colour": {"a": 1}}
    assert first(server, **nulls | plain | neutral) == first(server, **plain, max_tokens=16.0)


def test_the_drawn_seed_replays_every_prompt_and_choice(server):
    body = {"prompt": ["One", "Two"], "n": 2, "logprobs": 1, "temperature": 2}
    reply, other = complete(server, **body), complete(server, **body, seed=-1)
    assert reply["seed"] != other["seed"]
    assert reply["choices"] != other["choices"]
    assert complete(server, **body, seed=reply["seed"])["choices"] == reply["choices"]


def test_a_prompt_list_gives_each_prompts_own_answers_in_order(server):
    texts, body = ["One", "Another"], {"n": 2, "seed": 5, "max_tokens": 4, "ignore_eos": True}
    ids = [post(server, "/tokenize", prompt=text)["tokens"] for text in texts]
    body["return_token_ids"] = True
    reply = complete(server, prompt=texts, **body)
    alone = [choice for one in ids for choice in complete(server, prompt=one, **body)["choices"]]
    assert reply["choices"] == [choice | {"index": i} for i, choice in enumerate(alone)]
    assert reply["choices"] == complete(server, prompt=ids, **body)["choices"]
    assert [choice["prompt_token_ids"] for choice in alone] == [ids[0], ids[0], ids[1], ids[1]]
    assert reply["usage"]["prompt_tokens"] == sum(map(len, ids))
    assert reply["usage"]["completion_tokens"] == 16


@pytest.mark.parametrize("echo", [False, True])
def test_a_streams_pieces_join_to_the_whole_reply(server, echo):
    body = {"prompt": ["Héllo", "Bye"], "n": 2, "seed": 1, "max_tokens": 40, "logprobs": 2}
    body |= {"echo": echo, "return_token_ids": True, "stop": ["e", "ab"]}
    whole, chunks = complete(server, **body), stream(server, COMPLETIONS, **body)
    assert len({chunk["id"] for chunk in chunks}) == 1
    assert {(c["seed"], c["system_fingerprint"]) for c in chunks} == {
        (1, whole["system_fingerprint"])
    }
    assert not any("usage" in chunk for chunk in chunks)
    for choice in whole["choices"]:
        own = [c["choices"][0] for c in chunks if c["choices"][0]["index"] == choice["index"]]
        assert "".join(piece["text"] for piece in own) == choice["text"]
        assert [token for piece in own for token in piece["token_ids"]] == choice["token_ids"]
        for name, values in choice["logprobs"].items():
            assert [value for piece in own for value in piece["logprobs"][name]] == values
        reasons = [piece["finish_reason"] for piece in own]
        assert reasons == [None] * (len(own) - 1) + [choice["finish_reason"]]


def test_usage_comes_in_a_last_chunk_or_in_all(server):
    body = {"prompt": "Hi", "max_tokens": 3, **GREEDY}
    *chunks, last = stream(server, COMPLETIONS, **body, stream_options={"include_usage": True})
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 3)
    assert all(chunk["choices"] and "usage" not in chunk for chunk in chunks)
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = stream(server, COMPLETIONS, **body, stream_options=options)
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 3, 3]


def test_a_stop_string_cuts_the_text_and_the_usage(server):
    body = {"prompt": "Hi", "seed": 3, "temperature": 2, "logit_bias": only(server, "abcdef")}
    text = first(server, **body, max_tokens=30)["text"]
    stop = text[10:13]
    end = text.index(stop)
    reply = complete(server, **body, max_tokens=30000, stop=["never", stop])
    choice = reply["choices"][0]
    assert (choice["text"], choice["finish_reason"]) == (text[:end], "stop")
    assert (choice["stop_reason"], reply["usage"]["completion_tokens"]) == (stop, end + 3)
    kept = first(server, **body, max_tokens=30, stop=stop, include_stop_str_in_output=True)
    assert kept["text"] == text[: end + 3]


def test_a_stop_token_is_counted_but_not_shown(server):
    bias = only(server, "a")
    token = int(*bias)
    body = {"prompt": "Hi", "logit_bias": bias, "stop_token_ids": [token], "temperature": 0}
    choice = first(server, **body, return_token_ids=True)
    assert (choice["text"], choice["token_ids"], choice["stop_reason"]) == ("", [token], token)


def test_echo_scores_every_prompt_token_even_when_the_prefix_is_cached(server):
    prompt = "A prompt that is longer than two pages of the cache."
    body = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 0}
    choice = first(server, **body)
    scores = choice["logprobs"]
    assert (choice["text"], choice["finish_reason"]) == (prompt, "length")
    assert len(scores["tokens"]) == post(server, "/tokenize", prompt=prompt)["count"]
    assert (scores["token_logprobs"][0], scores["top_logprobs"][0]) == (None, None)
    rows = list(zip(*scores.values(), strict=True))[1:]
    for token, logprob, top, offset in rows:
        assert top[token] == logprob < 0
        assert prompt[offset] == token
    assert first(server, **body) == choice


def test_scoring_a_generation_returns_its_own_floats(server):
    made = first(server, prompt="Hi", seed=2, logprobs=0, return_token_ids=True, ignore_eos=True)
    ids = made["prompt_token_ids"] + made["token_ids"]
    scored = first(server, prompt=ids, echo=True, logprobs=0, max_tokens=0)
    assert scored["logprobs"]["token_logprobs"][-16:] == made["logprobs"]["token_logprobs"]
    assert scored["text"] == post(server, "/detokenize", tokens=ids)["prompt"]


def test_the_best_of_colliding_texts_is_kept(server):
    scores = first(server, prompt="Hi", max_tokens=40, logprobs=20, **GREEDY)["logprobs"]
    assert any(len(top) < 20 for top in scores["top_logprobs"])  # Lone bytes all read U+FFFD.
    assert [max(top.values()) for top in scores["top_logprobs"]] == scores["token_logprobs"]


def test_the_prefix_cache_is_shared_only_under_an_equal_salt(server):
    def cached(salt):
        usage = complete(server, prompt="salted " * 10, max_tokens=1, cache_salt=salt)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(salt) for salt in ("a", "a", "b")] == [0, 64, 0]


def test_response_format_binds_a_completion(server):
    schema = {"type": "json_schema", "json_schema": {"schema": {"enum": ["yes", "no"]}}}
    assert json.loads(first(server, prompt="Hi", response_format=schema)["text"]) in ("yes", "no")


def test_generate_gives_prompt_and_output_whole_or_line_by_line(server):
    body = {"prompt": "Hi", "n": 2, "seed": 4, "ignore_eos": True}
    texts = ["Hi" + choice["text"] for choice in complete(server, **body)["choices"]]
    assert post(server, "/generate", **body)["text"] == texts
    *lines, rest = server.http.post("/generate", json=body | {"stream": True}).text.split("\n")
    states = [json.loads(line)["text"] for line in lines]
    assert (states[-1], rest) == (texts, "")
    assert all(texts[i].startswith(state[i]) for state in states for i in (0, 1))


def test_logprobs_are_floored():
    assert [floored(x) for x in (-1.5, -1e30, float("-inf"), None)] == [-1.5, -9999, -9999, None]
