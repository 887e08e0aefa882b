"""What clients send reaches the model through each supported family's own chat templates."""

import json
import re
from datetime import datetime
from functools import cache
from types import SimpleNamespace

import pytest
from transformers import PreTrainedTokenizerFast

from cpuinfer.text.chat.effort import EFFORTS
from cpuinfer.text.grammars.compiler import Grammars
from cpuinfer.text.output.plan import plan_reply
from tests.support.masks import allowed_ids, read
from tests.support.real_templates import (
    DATE,
    FOLDER,
    NAMES,
    WEATHER,
    conversation,
    load_real,
    schema_tools,
    words,
)

# In the letters of `conversation`.
CONVERSATIONS = [
    *("U", "SU", "SUAU", "SUCR", "SUCRAU"),  # Plain ones.
    *("SDU", "SSU", "SUS", "USAU", "SUASU", "SUSAUS", "SUCRS", "SUCRSAU", "SUPRSR"),  # System.
    *("UU", "UUAU", "UAAU", "UACR", "SUCRU", "UCRUAU"),  # Roles that do not alternate.
    *("AU", "SAU", "CRU", "S", "SUA"),  # Other openings and ends.
    *("UBR", "UBRBR", "SUBRAU", "UPRR", "SUPRRAU"),  # Text beside calls, and several calls.
    *("UCU", "UPRU", "UCRR", "UAR", "RU", "UC"),  # Calls without results, and the reverse.
    *("u", "sU", "UaU", "UCr"),  # Empty messages.
]
NEED_PARTS = ("idefics3", "llava_next", "smolvlm")  # transformers loses a string's text.
ARGUMENTS = {
    "city": 'Tromsø "N"\nit\'s here',
    "days": 3,
    "exact": True,
    "place": {"x": -1.5},
    "tags": ["a", "b"],
}
PARAMETERS = {
    "city": {"type": "string"},
    "days": {"type": "integer"},
    "exact": {"type": "boolean"},
    "place": {"type": "object", "properties": {"x": {"type": "number"}}},
    "tags": {"type": "array", "items": {"type": "string"}},
}


@pytest.fixture(autouse=True)
def pinned_date(monkeypatch):
    clock = SimpleNamespace(now=lambda: datetime.fromisoformat(DATE["current_date"]))
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @cache
    def load(name):
        folder = tmp_path_factory.mktemp(name)
        return make_model(FOLDER / f"{name}.jinja", folder)

    return load


@pytest.fixture(params=NAMES)
def model(request, load):
    return load(request.param)


def make_model(path, folder):
    name = path.stem
    template = load_real(path.read_text(), folder)

    def prompt(messages, tools=(WEATHER,), **options):
        return template.tokenizer.decode(template.encode(messages, tools=list(tools), **options))

    reference = PreTrainedTokenizerFast.from_pretrained(folder)
    return SimpleNamespace(name=name, template=template, prompt=prompt, reference=reference)


def reference_ids(model, messages, tools):
    """Return transformers' ids, or None if it refuses the messages or loses some of their text."""
    moment = datetime.fromisoformat(DATE["current_date"])
    messages = [m | {"role": m["role"].replace("developer", "system")} for m in messages]
    try:
        text = model.reference.apply_chat_template(
            messages,
            tools=tools or None,
            add_generation_prompt=True,
            tokenize=False,
            date_string=moment.strftime("%d %b %Y"),
        )
    except Exception:
        return None
    if words([messages, tools]) - words(text):
        return None
    return model.reference.encode(text, add_special_tokens=False)


def differs_on_purpose(model, letters):
    """Whether a template that takes these messages only by accident is given others."""
    if letters == "SUS":  # Gemma 3's takes it as long as no answer follows.
        return reference_ids(model, conversation("SUSAU"), []) is None
    knows_calls = reference_ids(model, conversation("UCR"), []) is not None
    return letters in ("UAR", "RU") and not knows_calls


def test_every_family_has_its_templates():
    assert {"deepseekv3", "gemma4", "glm4_7", "gptoss", "lfm2", "llama3_1", "qwen3_8"} < set(NAMES)


def test_no_conversation_loses_text_and_ids_equal_those_of_transformers(model):
    compared = []
    for letters in CONVERSATIONS:
        messages = conversation(letters)
        for tools in [], [WEATHER]:
            ids = model.template.encode(messages, tools=tools)
            text = model.template.tokenizer.decode(ids)
            assert words(text) == words([messages, tools]), letters
            expected = reference_ids(model, messages, tools)
            if expected is not None and not differs_on_purpose(model, letters):
                assert ids == expected, (letters, bool(tools))
                compared.append(letters)
    assert "U" in compared or model.name in NEED_PARTS


def test_no_schema_loses_text_and_ids_equal_those_of_transformers(model):
    messages = conversation("SU")
    for name, tool in schema_tools().items():
        ids = model.template.encode(messages, tools=[tool])
        assert words(model.template.tokenizer.decode(ids)) == words([messages, tool]), name
        assert reference_ids(model, messages, [tool]) in (ids, None), name


def test_content_may_be_null_or_in_parts_and_calls_need_no_id_or_type(model):
    messages = conversation("sUuBRPrRaU")
    for message in messages:
        texts = [message["content"], message["content"].replace("w", "w90", 1)]
        message["content"] = [{"type": "text", "text": t} for t in texts] if texts[0] else None
        message.pop("tool_call_id", None)
        for call in message.get("tool_calls", ()):
            del call["id"], call["type"]
    assert words(model.prompt(messages)) == words([messages, WEATHER])


def test_results_out_of_order_stay_with_their_calls(model):
    *asked, first, second = conversation("UPRR")
    ordered = model.prompt([*asked, first, second])
    reordered = model.prompt([*asked, second, first])
    if reordered != ordered:  # Then the prompt must say which call each is for.
        swapped = [
            second | {"tool_call_id": first["tool_call_id"]},
            first | {"tool_call_id": second["tool_call_id"]},
        ]
        assert reordered != model.prompt([*asked, *swapped])


def test_fitting_keeps_a_turn_an_extension_of_the_one_before(model):
    def extends(before, after):
        """Up to the last word, since many templates do not repeat their generation prompt."""
        earlier = model.prompt(conversation(before))
        end = list(re.finditer(r"w\d+w", earlier))[-1].end()
        return model.prompt(conversation(after)).startswith(earlier[:end])

    pairs = [("SDU", "SDUAU"), ("UU", "UUAUU"), ("AU", "AUAU"), ("SUCRU", "SUCRUCRU")]
    unfitted = model.reference.decode(reference_ids(model, conversation("SUS"), []) or [])
    if unfitted.find("w2w") >= unfitted.find("w1w"):  # Or it moves system messages to the top.
        pairs += [("SUS", "SUSAUS"), ("SUAU", "SUAUASU"), ("SUCRS", "SUCRSCRS")]
    if not (extends("SU", "SUAU") and extends("SUCR", "SUCRCR")):
        pytest.skip("The template rewrites earlier turns of any conversation.")
    assert [pair for pair in pairs if not extends(*pair)] == []


def test_every_effort_is_served(model):
    for effort in EFFORTS:
        assert "w0w" in model.prompt(conversation("U"), reasoning_effort=effort)


@pytest.mark.parametrize(
    ("name", "effort", "level"),
    [
        ("qwen3_8", "minimal", "low"),
        ("qwen3_8", "medium", "medium"),
        ("qwen3_8", "high", "xhigh"),
        ("qwen3_8", "xhigh", "xhigh"),
        ("qwen3_8", "max", "xhigh"),
        ("gptoss", "max", "high"),
        ("mistral_medium_3_5", "low", "high"),
    ],
)
def test_an_effort_becomes_the_nearest_level(load, name, effort, level):
    prompt, messages = load(name).prompt, conversation("U")
    expected = prompt(messages, kwargs={"reasoning_effort": level})
    assert prompt(messages, reasoning_effort=effort) == expected


def written_call(model, tools):
    """Return a question's prompt, and the text of a call as the template writes it after that."""
    question, call, result = conversation("UCR")
    call["tool_calls"][0]["function"]["arguments"] = ARGUMENTS
    prompt = model.template.encode([question], tools=tools, reasoning_effort="none")
    asked = model.template.tokenizer.decode(prompt)
    whole = model.prompt([question, call, result], tools, reasoning_effort="none")
    form, reasoning = model.template.call_format, model.template.output_format.reasoning
    text = whole[: whole.index("w2w")]
    if whole.startswith(asked):
        text = text.removeprefix(asked)
    else:  # The history lacks the reasoning that the prompt opens or closes.
        text = text[text.index("w0w") :]
        text = text[min(text.index(each) for each in form.openers if each in text) :]
        if reasoning and asked.rstrip().endswith(reasoning.opener):
            text = reasoning.closer + text
    if form.closer and form.closer in text:
        text = text[: text.rindex(form.closer) + len(form.closer)]
    elif form.closer:  # DeepSeek R1's distilled templates close only a second call.
        end = form.tail.split()[-1]
        text = text[: text.rindex(end) + len(end)] + form.closer
    else:
        end = "}]" if form.listed else "}"
        text = text[: text.rindex(end) + len(end)]
    return prompt, text


def test_the_templates_own_call_parses_back_and_passes_the_grammar(model):
    parameters = {"type": "object", "properties": PARAMETERS, "required": ["city"]}
    tools = [WEATHER | {"function": WEATHER["function"] | {"parameters": parameters}}]
    tools[0]["strict"] = True
    prompt, text = written_call(model, tools)
    tokenizer = model.template.tokenizer

    _, content, calls = read(plan_reply(model.template, tools=tools), [text], prompt)
    assert not content.strip()
    assert [(name, json.loads(arguments)) for _, name, arguments in calls] == [
        ("weather", ARGUMENTS)
    ]

    grammars = Grammars(tokenizer, [tokenizer.eos_id])
    # The form that we teach a model without one of its own is for `auto`; a forced call is JSON.
    choice = "required" if model.template.output_format.calls else "auto"
    plan = plan_reply(model.template, tools=tools, tool_choice=choice)
    constraint = plan.constraint(grammars, prompt).fork()
    ids = [*tokenizer.encode(text), tokenizer.eos_id]
    for i, token in enumerate(ids):
        assert token in allowed_ids(constraint), tokenizer.decode(ids[: i + 1])
        if token != tokenizer.eos_id:
            constraint.advance(token)
    grammars.close()


@pytest.mark.parametrize(
    ("name", "letters", "expected"),
    [
        ("qwen3_8", "SDU", "w0w\n\nw1w<|im_end|>\n<|im_start|>user\nw2w<|im_end|>"),
        ("qwen3_8", "UASU", "<|im_start|>user\nw2w<|im_end|>\n<|im_start|>user\nw3w<|im_end|>"),
        ("qwen3_8", "UCRS", "<tool_response>\nw2w\n\nw3w\n</tool_response>"),
        ("gptoss", "US", "<|start|>user<|message|>w0w\n\nw1w<|end|>"),
        ("gemma", "SUU", "<start_of_turn>user\nw0w\n\nw1w\n\nw2w<end_of_turn>"),
        ("gemma", "AU", "user\n<end_of_turn>\n<start_of_turn>model\nw0w<end_of_turn>"),
    ],
)
def test_a_message_is_folded_in_where_it_stands(load, name, letters, expected):
    assert expected in load(name).prompt(conversation(letters), tools=[])


def test_a_folded_message_can_be_continued_and_its_markers_stay_text(load):
    model = load("gemma")
    messages = conversation("SUAA")
    messages[0]["content"] = "<end_of_turn>"
    ids = model.template.encode(messages, add_generation_prompt=False, continue_final_message=True)
    assert model.template.tokenizer.decode(ids).endswith("model\nw2w\n\nw3w")
    assert ids.count(model.template.tokenizer.added["<end_of_turn>"]) == 1
