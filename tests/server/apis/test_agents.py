"""What Codex, Claude Code and opencode send is served, and gives the prompt of a plain chat."""

import json

import pytest

from cpuinfer.server.apis.responses.tools import CustomTool, call_item, offered_tools
from cpuinfer.text.output.events import Call
from tests.support.calling import CHAT, post
from tests.support.sayer import GREETING

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
TURNS = {CHAT: "messages", RESPONSES: "input", MESSAGES: "messages"}


def said(role, content):
    return {"role": role, "content": content}


def texts(*words, kind="text"):
    return [{"type": kind, "text": word} for word in words]


HELLO = said("user", GREETING)


def prompt(agent, path, *turns, **fields):
    body = {TURNS[path]: turns or [HELLO], "max_tokens": 1, "return_token_ids": True}
    ids = post(agent, path, **body | fields)["prompt_token_ids"]
    return post(agent, "/detokenize", tokens=ids)["prompt"]


def refusal(agent, path, *turns, **fields):
    reply = agent.http.post(path, json={TURNS[path]: turns or [HELLO], **fields})
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]["message"]


def in_order(text, *words):
    places = [text.index(word) for word in words]
    return places == sorted(places)


@pytest.mark.parametrize(
    ("path", "field"),
    [
        (CHAT, "max_tokens"),
        (CHAT, "max_completion_tokens"),
        (RESPONSES, "max_output_tokens"),
        (MESSAGES, "max_tokens"),
    ],
)
def test_max_tokens_past_the_context_is_an_upper_bound(agent, path, field):
    body = {TURNS[path]: [said("user", "x" * 2020)], field: 32000, "ignore_eos": True}
    usage = post(agent, path, **body, cache_salt=f"{path} {field}")["usage"]
    assert (usage.get("total_tokens") or usage["input_tokens"] + usage["output_tokens"]) == 2048


NOW = {
    CHAT: {"type": "function", "function": {"name": "now"}},
    RESPONSES: {"type": "function", "name": "now"},
    MESSAGES: {"name": "now"},
}
SEARCH = {"type": "web_search", "external_web_access": False}
ANTHROPIC_SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 3}


@pytest.mark.parametrize(
    ("path", "hosted", "forcing"),
    [
        (CHAT, SEARCH, {"type": "web_search"}),
        (RESPONSES, SEARCH, {"type": "web_search"}),
        (RESPONSES, {"type": "mcp", "server_label": "wiki"}, {"type": "mcp"}),
        (RESPONSES, {"type": "tool_search"}, {"type": "tool_search"}),
        (MESSAGES, ANTHROPIC_SEARCH, {"type": "tool", "name": "web_search"}),
    ],
)
def test_a_hosted_tool_is_left_out_unless_it_is_forced(agent, path, hosted, forcing):
    both = [hosted, NOW[path]]
    assert prompt(agent, path, tools=both) == prompt(agent, path, tools=[NOW[path]])
    assert prompt(agent, path, tools=[hosted]) == prompt(agent, path)
    message = refusal(agent, path, tools=both, tool_choice=forcing)
    assert "tool_choice" in message
    assert forcing.get("name", forcing["type"]) in message


IMAGES = {
    CHAT: {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
    RESPONSES: {"type": "input_image", "image_url": "data:image/png;base64,AAAA"},
    MESSAGES: {"type": "image", "source": {"type": "base64", "data": "AAAA"}},
}


def image_result(path):
    image = [IMAGES[path]]
    return {
        CHAT: {"role": "tool", "tool_call_id": "a", "content": image},
        RESPONSES: {"type": "function_call_output", "call_id": "a", "output": image},
        MESSAGES: said("user", [{"type": "tool_result", "tool_use_id": "a", "content": image}]),
    }[path]


@pytest.mark.parametrize("path", TURNS)
def test_an_image_is_a_note_except_in_the_last_user_message(agent, path):
    shown = said("user", [*texts("Look"), IMAGES[path]])
    earlier = prompt(agent, path, shown, said("assistant", "No."), HELLO)
    assert in_order(earlier, "Look", "[image left out", "No.")
    assert "[image left out" in prompt(agent, path, HELLO, image_result(path))
    message = refusal(agent, path, HELLO, said("assistant", "Yes?"), shown)
    assert message.startswith(f"{TURNS[path]}[2].content")
    assert repr(IMAGES[path]["type"]) in message


# Codex

PATCH = {
    "type": "custom",
    "name": "patch",
    "description": "Edits files.",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: HUNK+"},
}
ONLY_SNOW = {"type": "object", "properties": {"sky": {"const": "snø"}}, "required": ["sky"]}
PLANS = {
    "type": "namespace",
    "name": "plans",
    "description": "Long tasks.",
    "tools": [
        {"type": "function", "name": "get", "parameters": ONLY_SNOW, "strict": True},
        PATCH,
    ],
}
FIND = {"type": "tool_search", "execution": "client", "parameters": ONLY_SNOW}
CODEX = {
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "reasoning": {"summary": "auto"},
    "prompt_cache_key": "session",
    "client_metadata": {"turn_id": "1"},
}


def test_codex_history_reaches_the_model(agent):
    text = prompt(
        agent,
        RESPONSES,
        {"type": "message", "id": "1", **said("developer", texts("Rules", kind="input_text"))},
        said("developer", texts("Skills", "Sandbox", kind="input_text")),
        said("user", "Directory"),
        said("user", "Task"),
        {"type": "web_search_call", "id": "2", "status": "completed"},
        {"type": "reasoning", "summary": [], "content": texts("Hm", kind="reasoning_text")},
        {
            "type": "function_call",
            "call_id": "a",
            "namespace": "plans",
            "name": "get",
            "arguments": "{}",
        },
        {"type": "function_call_output", "call_id": "a", "output": "Nothing"},
        {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": '+ "ø"\n'},
        {"type": "custom_tool_call_output", "call_id": "b", "output": "Patched"},
        said("developer", "Later"),
        tools=[PATCH, PLANS, SEARCH],
        text={"verbosity": "low"},
        **CODEX,
    )
    assert in_order(
        text,
        *("Edits files.", "start: HUNK+", "Long tasks.", "plans__patch", "brief", "Rules"),
        *("Skills", "Sandbox", "Directory", "Task", '{"name": "plans__get", "arguments": {}}'),
        *("Nothing", r'{"name": "patch", "arguments": {"input": "+ \"ø\"\n"}}', "Patched", "Later"),
    )


def forced(responses, tools, choice):
    """The streamed events of a forced call, which must add up to the whole reply."""
    # The model has nothing to say here, so a bias makes it write the shortest call.
    steered = {"seed": 1, "logit_bias": {ord('"'): 100, ord("}"): 90, ord(":"): 90, ord("{"): 90}}
    asked = {"input": "x" * 40, "tools": tools, "tool_choice": choice, "extra_body": steered}
    asked |= {"reasoning": {"effort": "none"}, "temperature": 0}
    events = list(responses.create(**asked, stream=True))
    (streamed,), (whole,) = events[-1].response.output, responses.create(**asked).output
    assert streamed == events[-2].item
    assert streamed.to_dict() | {"id": whole.id} == whole.to_dict()
    return events


def test_a_call_in_a_namespace_comes_back_in_it(responses):
    choice = {"type": "function", "namespace": "plans", "name": "get"}
    events = forced(responses, [SEARCH, PLANS], choice)
    for call in events[2].item, events[-2].item:
        assert (call.type, call.namespace, call.name) == ("function_call", "plans", "get")
    deltas = [event.delta for event in events if event.type.endswith("arguments.delta")]
    assert json.loads("".join(deltas)) == {"sky": "snø"}
    assert [tool.type for tool in events[-1].response.tools] == ["namespace"]


def test_a_custom_tool_is_called_with_text(responses):
    events = forced(responses, [PATCH], {"type": "custom", "name": "patch"})
    assert [event.type.removeprefix("response.") for event in events[2:-1]] == [
        "output_item.added",
        "custom_tool_call_input.delta",
        "custom_tool_call_input.done",
        "output_item.done",
    ]
    call = events[-2].item
    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", events[3].delta)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (r'{"input": "+ \"\u00f8\"\n"}', '+ "ø"\n'),
        ('{"patch": "a"}', "a"),
        ('{"input": "cut sho', "cut sho"),
        ('{"a": 1, "b": "c"}', '{"a": 1, "b": "c"}'),
        ("*** Begin", "*** Begin"),
        ("", ""),
    ],
)
def test_a_custom_calls_input_is_its_one_argument(arguments, text):
    (offered,) = offered_tools([CustomTool(**PATCH)])
    assert call_item(Call(0, arguments, "a", "patch"), offered)["input"] == text


def test_tools_that_the_clients_search_finds_can_be_called(agent, responses):
    search = forced(responses, [FIND], "required")[-2].item
    assert (search.type, search.arguments) == ("tool_search_call", {"sky": "snø"})
    found = {"type": "tool_search_output", "call_id": search.call_id, "tools": [PLANS]}
    text = prompt(agent, RESPONSES, HELLO, search.to_dict(), found, tools=[FIND])
    assert in_order(text, "Long tasks.", GREETING + "<", "found: plans__get, plans__patch.")


# Claude Code


def claude_code(agent, version, *turns):
    return prompt(
        agent,
        MESSAGES,
        *turns,
        system=texts(f"x-anthropic-billing-header: cc_version={version};", "Rules"),
        tools=[{"name": "Read", "input_schema": {"type": "object"}, "defer_loading": True}],
        thinking={"type": "adaptive", "display": "omitted"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        output_config={"effort": "high"},
        metadata={"user_id": version},
    )


def test_claude_codes_conversations_differ_only_from_the_question_on(agent):
    environment = said("system", texts("Environment"))
    first = claude_code(agent, "1.a", said("user", texts("Git", "Why?")), environment)
    second = claude_code(agent, "1.b", said("user", texts("Git", "How?")), environment)
    assert "billing" not in first
    assert first.replace("Why?", "How?") == second
    assert in_order(first, "Rules", "Environment", "Git", "Why?")


def test_claude_codes_later_system_messages_stay_in_place(agent):
    turns = [said("user", "Why?"), said("system", "Environment")]
    call = {"type": "tool_use", "id": "a", "name": "Read", "input": {}}
    found = [{"type": "tool_reference", "tool_name": "Edit"}]
    result = {"type": "tool_result", "tool_use_id": "a", "content": found}
    later = [said("assistant", [call]), said("user", [result]), said("system", "Reminder")]
    text = claude_code(agent, "1", *turns, *later)
    assert text.startswith(claude_code(agent, "1", *turns))
    assert in_order(text, "Why?", "tool Edit is available", "Reminder")


def test_documents_and_search_results_are_text(agent):
    plain = {"type": "text", "media_type": "text/plain", "data": "Lease"}
    blocks = [
        {"type": "document", "source": plain, "title": "Flat", "context": "Draft"},
        {"type": "document", "source": {"type": "content", "content": texts("One", "Two")}},
        {"type": "search_result", "source": "wiki/7", "title": "Rent", "content": texts("Due")},
    ]
    words = "Flat", "Draft", "Lease", "One", "Two", "Rent", "wiki/7", "Due"
    result = {"type": "tool_result", "tool_use_id": "a", "content": blocks}
    for content in blocks, [result]:
        assert in_order(prompt(agent, MESSAGES, said("user", content)), *words)
    pdf = said("user", [{"type": "document", "source": {"type": "base64", "data": "AAAA"}}])
    assert "'document' has media" in refusal(agent, MESSAGES, pdf)
    assert "[file left out" in prompt(agent, MESSAGES, pdf, said("assistant", "No."), HELLO)


@pytest.mark.parametrize(
    ("kind", "name", "argument"),
    [
        ("bash_20250124", "bash", "restart"),
        ("text_editor_20250124", "str_replace_editor", "undo_edit"),
        ("text_editor_20250728", "str_replace_based_edit_tool", "insert_text"),
        ("memory_20250818", "memory", "old_path"),
    ],
)
def test_anthropics_client_tools_get_a_schema(agent, kind, name, argument):
    text = prompt(agent, MESSAGES, tools=[{"type": kind, "name": name}])
    assert in_order(text, f'"name": "{name}"', '"command"', f'"{argument}"')


# opencode


def test_opencodes_title_request_is_served(agent):
    turns = said("system", "Rules"), said("user", "Name this:\n"), said("user", "Task")
    assert in_order(prompt(agent, CHAT, *turns, max_tokens=32000), "Rules", "Name this", "Task")
