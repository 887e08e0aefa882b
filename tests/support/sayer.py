"""A checkpoint that plays an agent: it thinks, calls two tools, and answers from their results."""

from cpuinfer.text.chat.template import load_template
from cpuinfer.text.tokenizer.tokenizer import load_tokenizer
from tests.support.output_formats import ARGUMENTS, TOOLS, WRITTEN, write_sayer, write_tokenizer

KEY = "sesame"
GREETING, REPLY = "Hi", "Hej <b>då</b> <img src=x onerror=alert(1)>"  # After the thought `Greet.`
QUESTION, RESULTS = "Weather?", ("Snow", "Noon")
THOUGHT, REMARK, ANSWER = "Look it up.", "One moment.", '{"sky": "snø"}'


def write_agent(folder):
    """Any other prompt gets an empty answer, unless it ends within one of these."""
    size = write_tokenizer(folder, "qwen3")
    tokenizer = load_tokenizer(folder, size)
    calls = [
        {"function": {"name": "weather", "arguments": ARGUMENTS}},
        {"function": {"name": "now"}},
    ]
    asked = [{"role": "user", "content": QUESTION}]
    called = {"role": "assistant", "content": REMARK, "reasoning": THOUGHT, "tool_calls": calls}
    told = [*asked, called, *({"role": "tool", "content": text} for text in RESULTS)]
    script = [
        ([{"role": "user", "content": GREETING}], None, f"<think>\nGreet.\n</think>\n\n{REPLY}"),
        (asked, TOOLS, f"<think>\n{THOUGHT}\n</think>\n\n{REMARK}\n{WRITTEN['qwen3']}"),
        (told, TOOLS, ANSWER),
    ]
    encode = load_template(tokenizer).encode
    answers = {
        len(encode(chat, tools=tools)): tokenizer.encode(text) for chat, tools, text in script
    }
    answers[len(encode(told, tools=TOOLS, call_or_json=True))] = tokenizer.encode(ANSWER)
    write_sayer(folder, size, answers)
    return folder
