import pytest

from cpuinfer.text.chat.template import REMINDER
from tests.support.output_formats import TOOLS

JSON = {"response_format": {"type": "json_object"}}
QUESTION = {"role": "user", "content": "Weather?"}
ROUND = [
    QUESTION,
    {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "now"}}]},
    {"role": "tool", "tool_call_id": "a", "content": "Noon"},
]


def reminders(speaker, messages, **options):
    choice = speaker.plan(**options).call_or_json
    ids = speaker.template.encode(messages, tools=TOOLS, call_or_json=choice)
    return speaker.tokenizer.decode(ids).count(REMINDER)


@pytest.mark.parametrize(
    ("messages", "options", "count"),
    [
        (ROUND * 2, JSON, 1),
        (ROUND, {"structured_outputs": {"json": {"type": "object"}}}, 1),
        (ROUND, {"structured_outputs": {"regex": "a"}}, 0),
        (ROUND, {}, 0),
        ([*ROUND, QUESTION], JSON, 0),
        (ROUND, JSON | {"tool_choice": "required"}, 0),
        (ROUND, JSON | {"tool_choice": "none"}, 0),
    ],
)
def test_a_last_result_asks_for_json_if_else_only_a_call_is_left(speaker, messages, options, count):
    assert reminders(speaker("granite"), messages, **options) == count


@pytest.mark.parametrize("family", ["qwen3", "glm"])
def test_every_family_gets_the_reminder(speaker, family):
    assert reminders(speaker(family), ROUND, **JSON) == 1
