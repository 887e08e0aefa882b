import pytest

from tests.support.calling import CHAT, HELLO, post


def test_usage_counts_the_predicted_tokens(server):
    body = {"messages": HELLO, "max_tokens": 9, "guided_regex": "abcdefgh", "n": 2}
    parts = [{"type": "text", "text": "abc"}, {"type": "text", "text": "XYefgh"}]
    reply = post(server, CHAT, **body, prediction={"type": "content", "content": parts})
    assert [choice["message"]["content"] for choice in reply["choices"]] == ["abcdefgh"] * 2
    counts = {"accepted_prediction_tokens": 14, "rejected_prediction_tokens": 4}
    assert reply["usage"]["completion_tokens_details"] == counts


@pytest.mark.parametrize(
    "prediction",
    ["text", {"content": "a"}, {"type": "content", "content": [1]},
     {"type": "content", "content": "a" * 2**19 + "a"}],
    ids=["bare", "no type", "no text", "too long"],
)  # fmt: skip
def test_a_bad_prediction_is_refused_by_name(server, prediction):
    reply = server.http.post(CHAT, json={"messages": HELLO, "prediction": prediction})
    assert reply.status_code == 400 and "prediction" in reply.json()["error"]["message"]
