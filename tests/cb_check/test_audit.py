import json

import pytest

from cpuinfer.errors import CpuinferError
from tests.support.batches import batch_context, run_batch
from tests.support.calling import CHAT, COMPLETIONS, HELLO
from tests.support.checking import check, printed

LETTERS = {"max_tokens": 30, "guided_regex": "[a-z]{20}"}
REQUESTS = {
    "chat": (CHAT, {"messages": HELLO, "n": 2, "logprobs": True, **LETTERS}),
    "seeded": (COMPLETIONS, {"prompt": "a", "seed": 5, **LETTERS}),
    "unseeded": (COMPLETIONS, {"prompt": "a", **LETTERS}),
    "bytes": (COMPLETIONS, {"prompt": ["a", "b"], "max_tokens": 30, "echo": True}),
    "responses": ("/v1/responses", {"input": "Hi", "max_output_tokens": 20}),
    "messages": ("/v1/messages", {"messages": HELLO, "max_tokens": 20}),
    "generate": ("/generate", {"prompt": "a", "max_tokens": 20}),
    "ids": ("/tokenize", {"prompt": "a"}),
}


def write(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


@pytest.fixture(scope="module")
def batch(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("audit")
    lines = [
        {"custom_id": name, "url": url, "body": body} for name, (url, body) in REQUESTS.items()
    ]
    with batch_context(tiny_model) as context:
        run_batch(context, write(folder / "in", lines), folder / "out")
    return folder


@pytest.fixture
def audit(batch, tiny_model, tmp_path):
    def audit(name="chat", edit=lambda result: None, *flags):
        results = list(map(json.loads, (batch / "out").read_text().splitlines()))
        edit(next(result for result in results if result["custom_id"] == name))
        edited = write(tmp_path / "out", filter(None, results))
        status, found = check("-m", tiny_model, "--audit", batch / "in", edited, *flags)
        others = {found[other]["status"] for other in REQUESTS if other != name}
        return status, found[name]["status"], found[name]["evidence"], others

    return audit


def body(result):
    return result["response"]["body"]


def test_every_kind_of_result_passes(audit):
    assert audit() == (0, "pass", "42 tokens", {"pass"})


def change_a_token(result):
    text = body(result)["choices"][0]["text"]
    body(result)["choices"][0]["text"] = text[:7] + "!" + text[8:]


def cut_off(result):
    message = body(result)["choices"][1]["message"]
    message["content"] = message["content"][:12]


def change_a_logprob(result):
    body(result)["choices"][0]["logprobs"]["content"][3]["logprob"] += 1e-6


@pytest.mark.parametrize(
    ("name", "edit", "evidence"),
    [
        ("unseeded", change_a_token, "choices[0].text: token 7 is '!', where the model writes '"),
        ("chat", cut_off, "choices[1].message.content: token 12 is the end, where the model"),
        ("chat", change_a_logprob, "choices[0].logprobs.content[3].logprob has"),
        ("unseeded", lambda result: body(result).update(seed=6), "choices[0].text: token"),
        (
            "seeded",
            lambda result: body(result).update(seed=6),
            "seed has 6, where the model gives 5",
        ),
        ("chat", lambda result: body(result)["choices"].pop(), "choices[1] has nothing"),
        ("chat", lambda result: body(result)["usage"].update(completion_tokens=99), "usage has 99"),
    ],
)
def test_a_changed_result_differs_where_it_was_changed(audit, name, edit, evidence):
    status, verdict, found, others = audit(name, edit)
    assert (status, verdict, others) == (1, "differs", {"pass"}) and found.startswith(evidence)


@pytest.mark.parametrize(
    ("edit", "evidence"),
    [
        (lambda result: result["cpuinfer"].update(fingerprint="fp_1"), "another fingerprint, fp_1"),
        (lambda result: result["cpuinfer"].update(request="0"), "or has changed"),
        (
            lambda result: result["cpuinfer"].update(cut_off=True, max_model_len=9),
            "--max-model-len 9",
        ),
        (dict.clear, "it has no result"),
    ],
)
def test_what_cannot_be_checked_never_passes(audit, edit, evidence):
    status, verdict, found, others = audit("chat", edit)
    assert (status, verdict, others) == (2, "not checkable", {"pass"}) and evidence in found


def test_another_type_checks_nothing_and_says_so(batch, tiny_model):
    status, text = printed("-m", tiny_model, "-d", "int8", "--audit", batch / "in", batch / "out")
    assert status == 2 and "NOT CHECKABLE: 8 of 8." in text and "PASSED" not in text


def test_files_in_the_wrong_order_are_refused(batch, tiny_model):
    with pytest.raises(CpuinferError, match=r"Line 1 of .* is not a result"):
        printed("-m", tiny_model, "--audit", batch / "out", batch / "in")
