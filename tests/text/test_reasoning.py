import json

import pytest

from cpuinfer.engine.request import EngineRequest
from cpuinfer.errors import RequestError
from cpuinfer.sampling_params import SamplingParams
from cpuinfer.text.calls import formats
from cpuinfer.text.chat.template import load_template
from cpuinfer.text.output.plan import plan_reply
from tests.support.masks import allowed_ids, split
from tests.support.output_formats import THINKING, WRITTEN

JSON = {"response_format": {"type": "json_object"}}
QUESTION = [{"role": "user", "content": "Why?"}]


def answer(family, reasoning, content):
    opening, closing, header = THINKING[family]
    return f"{opening}{reasoning}{closing}{header}{content}"


@pytest.mark.parametrize("family", THINKING)
@pytest.mark.parametrize("tools", [{}, {"tools": None}], ids=["tools", "none"])
def test_reasoning_is_apart_from_the_content(speaker, family, tools):
    reasoning, content = "a < b\n\nso </thin", "Write <think> first.\n"
    model = speaker(family)
    assert model.split(answer(family, reasoning, content), **tools) == (reasoning, content, [])
    assert model.split(THINKING[family][0] + reasoning, cut=True, **tools) == (reasoning, "", [])


@pytest.mark.parametrize("family", THINKING)
@pytest.mark.parametrize("inline", [False, True])
def test_a_call_inside_reasoning_is_never_a_call(speaker, family, inline):
    model, draft = speaker(family), WRITTEN[family]
    reasoning, content, calls = model.split(answer(family, draft, "No."), inline_reasoning=inline)
    assert calls == []
    assert "Tromsø" in (content if inline else reasoning)
    assert model.split(THINKING[family][0] + draft, cut=True)[2] == []


def test_qwens_xml_calls_end_reasoning_only_if_the_model_stops_after_them(speaker):
    model, calls = speaker("qwen3_5"), WRITTEN["qwen3_5"]
    reasoning, content, found = model.split(f"Look it up.\n\n{calls}\n")
    assert (reasoning, content, len(found)) == ("Look it up.", "", 2)
    assert model.split(f"{calls} or not") == (f"{calls} or not", "", [])
    assert model.split("A <tool_call> tag</think>Yes") == ("A <tool_call> tag", "Yes", [])
    assert model.split(f"{calls}\n</think>Yes") == (calls, "Yes", [])


@pytest.mark.parametrize("family", THINKING)
@pytest.mark.parametrize(
    "options", [{}, {"tools": None}, JSON, {"tool_choice": "required"}], ids=str
)
def test_inline_reasoning_keeps_its_markers_and_changes_no_token(speaker, family, options):
    model, forced = speaker(family), "tool_choice" in options
    opening, closing, header = THINKING[family]
    said = f"{opening}Hm.{closing}" + (WRITTEN[family] if forced else header + "{}")
    reasoning, content, calls = model.split(said, inline_reasoning=True, **options)
    shown = f"{opening}Hm.{closing.removesuffix('<|start|>assistant')}"
    assert (reasoning, content) == ("", shown.rstrip() if forced else shown + "{}")
    assert calls == model.split(said, **options)[2]

    inline, apart = model.plan(inline_reasoning=True, **options), model.plan(**options)
    assert (inline.markers, inline.constrained) == (apart.markers, apart.constrained)
    if apart.constrained:
        assert inline.grammar().source == apart.grammar().source


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5", "glm", "gemma4", "deepseek_v31"])
def test_no_effort_switches_thinking_off(speaker, family):
    model = speaker(family, "none")
    assert model.split("Yes") == ("", "Yes", [])
    constraint = model.constraint(**JSON)
    assert model.may_say(constraint, "{}")
    assert not model.may_say(constraint, answer(family, "Hm.", "{}"))


@pytest.mark.parametrize(
    ("effort", "level"), [(None, "medium"), ("none", "low"), ("high", "high"), ("max", "high")]
)
def test_effort_becomes_the_nearest_level_that_the_template_knows(speaker, effort, level):
    model = speaker("gpt_oss", effort)
    assert f"Reasoning: {level}\n" in model.tokenizer.decode(model.prompt)


def test_a_requests_variables_win_over_its_effort_and_that_over_the_defaults(pieces):
    template = load_template(pieces, "{{ thinking }}", default_kwargs={"thinking": "default"})

    def prompt(**options):
        return pieces.decode(template.encode(QUESTION, **options))

    assert (prompt(), prompt(reasoning_effort="low")) == ("default", "True")
    assert prompt(reasoning_effort="low", kwargs={"thinking": "own"}) == "own"
    with pytest.raises(RequestError, match="must be one of"):
        prompt(reasoning_effort="ultra")


def test_a_continued_message_goes_on_inside_its_reasoning(speaker):
    model = speaker("qwen3")
    for begun, expected in ("<think>\nSo", ("b", "c")), ("<think>a</think>So", ("", "b</think>c")):
        chat = [*QUESTION, {"role": "assistant", "content": begun}]
        ids = model.template.encode(chat, add_generation_prompt=False, continue_final_message=True)
        assert split(model.plan(), "b</think>c", prompt=ids)[:2] == expected


def test_a_header_that_is_cut_short_is_no_content(speaker):
    reasoning = "<|channel|>analysis<|message|>a<|end|><|start|>"
    for text in "<|channel|>analysis", reasoning + "assi", reasoning + "assistant<|channel|>final":
        assert speaker("gpt_oss").split(text, cut=True)[1:] == ("", [])


def test_channels_may_come_in_any_order(speaker):
    text = (
        "<|channel|>analysis<|message|>a<|end|><|start|>assistant"
        "<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant"
        "<|channel|>analysis<|message|>b<|end|><|start|>assistant"
        "<|channel|>final <|constrain|>JSON<|message|> Done."
    )
    assert speaker("gpt_oss").split(text) == ("ab", "One moment. Done.", [])


@pytest.mark.parametrize("family", THINKING)
@pytest.mark.parametrize(
    ("asked", "fits", "other"),
    [
        ({"json": {"type": "integer"}}, "12", "a"),
        ({"regex": r" \d/[a-c]+"}, " 1/ab", "1/ab"),
        ({"choice": ["yes", 'n"o']}, 'n"o', "ye"),
        ({"grammar": 'root ::= "(" root? ")"'}, "(())", "(()"),
    ],
    ids=["json", "regex", "choice", "grammar"],
)
def test_a_grammar_starts_after_the_reasoning(speaker, family, asked, fits, other):
    model, options = speaker(family), {"structured_outputs": asked, "tools": None}
    constraint = model.constraint(**options)
    assert model.may_say(constraint, answer(family, "Is a < b?", fits))
    assert not model.may_say(constraint, answer(family, "Is a < b?", other))
    assert not model.may_say(constraint, THINKING[family][0] + "Is a < b?")
    assert model.split(answer(family, "Hm.", fits), **options) == ("Hm.", fits, [])


@pytest.mark.parametrize("family", THINKING)
@pytest.mark.parametrize("options", [{}, JSON], ids=["free", "json"])
@pytest.mark.parametrize("budget", [0, 5])
def test_a_budget_closes_the_reasoning_after_as_many_tokens_as_are_counted(
    speaker, family, options, budget
):
    model = speaker(family)
    encode, (opening, closing, header) = model.tokenizer.encode, THINKING[family]
    constraint = model.constraint(thinking_budget=budget, **options).fork()
    ids = encode(opening.strip() + "x" * budget + closing.strip() + header + "{}")
    forced = []
    for token in ids:
        allowed = allowed_ids(constraint)
        assert token in allowed
        forced.append(len(allowed) == 1)
        constraint.advance(token)
    start = len(encode(opening.strip())) + budget
    assert all(forced[start : start + len(encode(closing.strip()))])
    assert not any(forced[start - budget : start])
    assert model.tokenizer.eos_id in allowed_ids(constraint)
    parser = model.plan().parser(EngineRequest(model.prompt, SamplingParams(), 0), 0)
    parser.feed("", tokens=ids)
    assert parser.reasoning_tokens == budget


def test_with_no_tools_a_spent_budget_leads_to_the_final_channel(speaker):
    model = speaker("gpt_oss")
    constraint, forced = model.constraint(thinking_budget=0, tools=None).fork(), []
    for token in model.tokenizer.encode(THINKING["gpt_oss"][0]):
        constraint.advance(token)
    while len(allowed := allowed_ids(constraint)) == 1:
        forced.append(int(allowed[0]))
        constraint.advance(forced[-1])
    assert model.tokenizer.decode(forced) == "".join(THINKING["gpt_oss"][1:])


def test_markers_of_several_tokens_are_forced_and_not_counted(smol, grammars):
    template = load_template(smol, "{{ messages[0].content }}<think>")
    prompt = tuple(template.encode(QUESTION))
    plan = plan_reply(template, thinking_budget=3, **JSON)
    constraint, ids = plan.constraint(grammars, prompt).fork(), smol.encode("one two three")
    for token in ids:
        constraint.advance(token)
    while len(allowed := allowed_ids(constraint)) == 1:
        ids.append(int(allowed[0]))
        constraint.advance(ids[-1])
    assert smol.decode(ids) == "one two three</think>" and len(ids) > 4
    parser = plan.parser(EngineRequest(prompt, SamplingParams(), 0), 0)
    parser.feed("", tokens=[*ids, *smol.encode("{}")])
    assert parser.reasoning_tokens == 3


@pytest.mark.parametrize("opening", [{"open": "<muse>\n"}, {"open_pattern": r"\s*\<muse>\n?"}])
def test_formats_come_from_a_response_template(pieces_with, opening):
    fields = {
        "thinking": opening | {"close": ["</muse>", "</m>"]},
        "tool_calls": {"open_pattern": r"<\|tool_call>call:(?P<name>\w+)"},
    }
    template = load_template(pieces_with(response_template={"fields": fields}), "{{ 1 }}")
    assert template.output_format.calls == formats.GEMMA
    assert split(plan_reply(template), "<muse>\na</muse>b") == ("a", "b", [])


def test_vllms_names_override_and_an_unknown_one_gives_a_notice(speaker):
    named = speaker("granite", reasoning_parser="deepseek_r1", tool_call_parser="qwen3_coder")
    reasoning, _, calls = named.split(f"<think>a</think>{WRITTEN['qwen3_5']}")
    assert (reasoning, json.loads(calls[0][1])["days"], named.template.notices) == ("a", 3, ())
    assert (
        speaker("mistral", tool_call_parser="mistral").template.output_format.calls
        == formats.MISTRAL
    )

    unknown = speaker("qwen3", reasoning_parser="x", tool_call_parser="y")
    assert len(unknown.split(f"<think>a</think>{WRITTEN['qwen3']}")[2]) == 2
    assert unknown.split("<think>a</think>b") == ("a", "b", [])
    assert [line.split(" is not known")[0] for line in unknown.template.notices] == [
        "--tool-call-parser y",
        "--reasoning-parser x",
    ]
