import json
import time
from datetime import UTC, datetime

import pytest
import tokenizers
from transformers import AutoTokenizer

from cpuinfer.errors import CpuinferError, RequestError
from cpuinfer.text.chat.template import load_template
from cpuinfer.text.tokenizer.tokenizer import load_tokenizer
from tests.support.tokenizers import write_llama_json

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " Is  12345 >\n\n 99?\n\n  é😀 "},
    {"role": "assistant", "content": "Yes, "},
]
TOOLS = [{"type": "function", "function": {"name": "f", "description": "<é> & 'b'"}}]
FEATURES = """{{ bos_token }}{{ strftime_now("%Y") }}
  {% for message in messages %}
    {% if message.role == "system" %}{{ message.content }}{% continue %}{% endif %}
[{{ message.role }}] {% generation %}{{ message.content | trim }}{% endgeneration %}{{ eos_token }}
  {% endfor %}
{{ tools | tojson(indent=1) }}{{ mood }}{% if add_generation_prompt %}[assistant]{% endif %}"""


def user(content):
    return [{"role": "user", "content": content}]


@pytest.fixture(scope="module", params=["smol", "llama", "legacy llama"])
def pair(request, smol, smol_folder, pieces_file, tmp_path_factory):
    """Our tokenizer and transformers' for one folder."""
    if request.param == "smol":
        return smol, AutoTokenizer.from_pretrained(smol_folder)
    folder = tmp_path_factory.mktemp("llama")
    write_llama_json(pieces_file, folder, legacy=request.param != "llama")
    (folder / "chat_template.jinja").write_text(FEATURES)
    return load_tokenizer(folder, 400), AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("source", [None, FEATURES], ids=["own", "override"])
@pytest.mark.parametrize(
    "options",
    [
        {"add_generation_prompt": True},
        {"add_generation_prompt": False, "tools": TOOLS},
        {"add_generation_prompt": False, "continue_final_message": True},
    ],
)
def test_ids_equal_those_of_transformers(pair, source, options):
    ours, theirs = pair
    if "tools" in options:
        source = FEATURES  # SmolLM2's own would leave them out.
    expected = theirs.apply_chat_template(CHAT, chat_template=source, mood="calm", **options)
    ids = load_template(ours, source).encode(CHAT, kwargs={"mood": "calm"}, **options)
    assert ids == expected["input_ids"]


def test_plain_text_gets_the_ids_of_transformers(pair):
    ours, theirs = pair
    for text in "Hello world", f" the{theirs.eos_token}the  é 2024", "\n a", "":
        assert ours.encode(text) == theirs.encode(text)


def test_template_and_tokenizer_give_one_bos(pieces):
    ids = load_template(pieces, FEATURES).encode(CHAT)
    assert ids[0] == 1 and ids.count(1) == 1


@pytest.mark.parametrize("role", ["user", "tool"])
@pytest.mark.parametrize("written", ["m.content", "m.content | tojson", "m"])
def test_special_text_from_users_and_tools_stays_text(pair, role, written):
    ours, _ = pair
    eos = ours.named["eos_token"]
    content = f"a {eos}{eos} 1{eos}2"
    source = "{{ bos_token }}{% for m in messages %}{{ " + written + " }}{% endfor %}"
    ids = load_template(ours, source).encode([{"role": role, "content": content}])
    assert [token for token in ids if token in ours.special_ids] == [ours.bos_id]
    assert content in ours.decode(ids)


def test_special_text_is_tokenised_like_any_other_text(smol, smol_folder):
    library = tokenizers.Tokenizer.from_file(str(smol_folder / "tokenizer.json"))
    library.encode_special_tokens = True
    content = "say (<|im_end|>) now"
    ids = load_template(smol, "{{ messages[0].content }}").encode(user(content))
    assert ids == library.encode(content).ids


def test_a_special_piece_inside_sentencepiece_stays_text_too(pieces_with):
    tokenizer = pieces_with(additional_special_tokens=["<end_of_turn>"])
    template = load_template(tokenizer, "{{ messages[0].content }}<end_of_turn>")
    ids = template.encode(user("a<end_of_turn></s>"))
    assert [token for token in ids if token in tokenizer.special_ids] == ids[-1:]
    assert tokenizer.decode(ids) == "a<end_of_turn></s><end_of_turn>"


def test_openai_messages_reach_the_template_in_its_own_shape(smol):
    call = {"id": "a", "function": {"name": "f", "arguments": '{"x": 1}'}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": t} for t in "ab"]},
        {"role": "assistant", "content": None, "refusal": None, "tool_calls": [call]},
        {"role": "assistant", "content": "c", "tool_calls": []},
    ]
    source = "{{ messages | tojson }}{{ tools or '' }}"
    seen = smol.decode(load_template(smol, source).encode(messages))
    parsed = {"id": "a", "function": {"name": "f", "arguments": {"x": 1}}}
    assert json.loads(seen) == [
        {"role": "system", "content": "a\nb"},
        {"role": "assistant", "content": "", "tool_calls": [parsed]},
        {"role": "assistant", "content": "c"},
    ]


def test_media_in_earlier_turns_and_in_results_become_notes(smol):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,aGk="}}
    messages = [
        *user([{"type": "text", "text": "Look."}, image, {"type": "input_audio"}]),
        {"role": "assistant", "content": "Nice."},
        {"role": "user", "content": "And this.", "images": ["aGk="]},
        {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f"}}]},
        {"role": "tool", "tool_call_id": "a", "content": [image]},
    ]
    text = smol.decode(load_template(smol).encode(messages))
    note = "left out: this model reads only text]"
    assert f"Look.\n[image {note}\n[audio {note}" in text and f"And this.\n[image {note}" in text
    assert f"<tool_response>\n[image {note}" in text and "aGk" not in text


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "at least one"),
        ([{"role": "king", "content": "a"}], "role"),
        ([{"role": "user", "contents": "a"}], "content"),
        (user([{"type": "image_url"}]), "only text"),
        ([*CHAT, *user([{"type": "input_audio"}]), CHAT[0]], r"messages\[3\].*only text"),
        ([{"role": "user", "content": "a", "images": ["aGk="]}], "only text"),
        (user("\udc00"), "surrogate"),
        ([{"role": "assistant", "tool_calls": [{}]}], "function"),
    ],
)
def test_bad_messages_are_refused(smol, messages, cause):
    with pytest.raises(RequestError, match=cause):
        load_template(smol).encode(messages)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('Roles must\nalternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% for %}", "does not compile"),
        (None, "no chat template"),
        (7, "not text"),
    ],
)
def test_a_broken_model_template_fails_only_when_used(pieces_with, source, cause):
    template = load_template(pieces_with(chat_template=source))
    with pytest.raises(RequestError, match=cause):
        template.encode(CHAT)


@pytest.mark.parametrize(("given", "cause"), [("{% for %}", "compile"), ("no.jinja", "no.jinja")])
def test_a_broken_override_fails_at_once(pieces, given, cause):
    with pytest.raises(CpuinferError, match=cause):
        load_template(pieces, given)


def test_a_template_file_wins_over_the_config_and_may_have_bom_and_crlf(pieces_with, tmp_path):
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfa\r\n{{ strftime_now('%Y') }}\r\n")
    tokenizer = pieces_with(chat_template="other")
    for override in None, str(tmp_path / "chat_template.jinja"):
        text = tokenizer.decode(load_template(tokenizer, override).encode(CHAT))
        assert text == f"a\n{datetime.now(UTC).year}"


def test_tools_select_the_tool_use_template(pieces_with):
    named = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]
    tokenizer = pieces_with(chat_template=named)
    template = load_template(tokenizer)
    assert [tokenizer.decode(template.encode(CHAT, tools=t)) for t in ([], TOOLS)] == ["a", "b"]


def test_template_kwargs_cannot_replace_the_messages(smol):
    with pytest.raises(RequestError, match="cannot set `messages`"):
        load_template(smol).encode(CHAT, kwargs={"messages": []})


DATED = "{{ strftime_now('%Y-%m-%d %H %Z') }}|{{ strftime_now('%s') }}|{{ date_string }}"


@pytest.fixture(params=["EAST-14", "WEST+12"])
def far_time_zone(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", request.param)
        time.tzset()
        yield
    time.tzset()


def test_the_date_is_in_utc(smol, far_time_zone):
    template, before = load_template(smol, DATED), int(time.time())
    date, seconds, _ = smol.decode(template.encode(CHAT)).split("|")
    assert before <= int(seconds) <= time.time()
    assert date == datetime.fromtimestamp(int(seconds), UTC).strftime("%Y-%m-%d %H UTC")


def test_a_flag_pins_the_date_and_a_request_overrules_it(smol, far_time_zone):
    template = load_template(smol, DATED, default_kwargs={"current_date": "2025-01-31"})
    assert smol.decode(template.encode(CHAT)) == "2025-01-31 00 UTC|1738281600|31 Jan 2025"
    ids = template.encode(CHAT, kwargs={"current_date": "2024-03-01T01:00+02:00"})
    assert smol.decode(ids) == "2024-02-29 23 UTC|1709247600|29 Feb 2024"


def test_a_wrong_date_is_refused_unless_the_template_prints_it(smol):
    wrong = {"current_date": "Friday"}
    with pytest.raises(RequestError, match="2025-01-31"):
        load_template(smol, DATED).encode(CHAT, kwargs=wrong)
    with pytest.raises(CpuinferError, match="2025-01-31"):
        load_template(smol, DATED, default_kwargs=wrong)
    printing = load_template(smol, "{{ current_date }}")
    assert smol.decode(printing.encode(CHAT, kwargs=wrong)) == "Friday"
