import os
import pty
import re
import select
import signal
import subprocess
import sys

import psutil

from cpuinfer import LLM, SamplingParams
from tests.support.serving import wait_until
from tests.support.tiny import TEMPLATE


def command(model, *flags):
    return [sys.executable, "-m", "cpuinfer", "chat", str(model), "--temperature=0", *flags]


def printable(text):
    return "".join(c for c in text if c in "\t\n" or not (c < " " or "\x7f" <= c <= "\x9f"))


def test_piped_lines_are_one_conversation_until_cleared(tiny_model):
    lines = ["\ufeffa\\", "b", "", "too long " * 50, "c", "/clear", "c", "/exit", "never read"]
    done = subprocess.run(
        command(tiny_model, "--max-tokens=6", "--max-model-len=200", "--system_prompt=s"),
        input="\r\n".join(lines).encode(),
        capture_output=True,
        timeout=200,
    )
    expected, messages = "", []
    with LLM(tiny_model, quiet=True) as llm:
        for question, kept in ("a\nb", 0), ("c", 2), ("c", 0):
            messages = [*messages[:kept], {"role": "user", "content": question}]
            conversation = [{"role": "system", "content": "s"}, *messages]
            (result,) = llm.chat(conversation, SamplingParams(temperature=0, max_tokens=6))
            messages.append({"role": "assistant", "content": result.outputs[0].text})
            expected += result.outputs[0].text + "\n"
    assert done.stdout.decode() == printable(expected)
    assert b"prompt is too long" in done.stderr
    assert done.returncode == 1


def test_thoughts_go_to_stderr_and_leave_pythons_text(tiny_model):
    template = TEMPLATE.replace("assistant\n", "assistant\n<think>\n") + "{# </think> #}"
    with LLM(tiny_model, chat_template=template) as llm:
        params = SamplingParams(temperature=0, max_tokens=30)
        (apart,) = llm.chat([{"role": "user", "content": "a"}], params)[0].outputs
    assert apart.text == "" and apart.reasoning.strip()
    flags = ("--max-tokens=30", "--chat-template", template)
    done = subprocess.run(command(tiny_model, *flags), input=b"a", capture_output=True, timeout=200)
    assert done.stdout == b"\n"
    assert printable(apart.reasoning) in done.stderr.decode()


def test_in_a_terminal_ctrl_c_returns_to_the_prompt_and_ctrl_d_leaves(tiny_model):
    ours, theirs = pty.openpty()
    chat = subprocess.Popen(
        command(tiny_model, "--max-tokens=6"), stdin=theirs, stdout=theirs, stderr=theirs
    )
    os.close(theirs)

    def read_until(pattern):
        seen = b""
        while not re.search(pattern, seen, re.DOTALL):
            assert select.select([ours], [], [], 120)[0], seen
            seen += os.read(ours, 4096)

    try:
        read_until(rb">>> ")
        os.write(ours, b"half a line")
        read_until(rb"half a line")
        # Python's readline misses a signal that comes between its echo and its next wait.
        wait_until(lambda: psutil.Process(chat.pid).status() == psutil.STATUS_SLEEPING)
        chat.send_signal(signal.SIGINT)
        read_until(rb">>> ")
        os.write(ours, b"Hello\n")
        read_until(rb"tokens/s.*>>> ")
        os.write(ours, b"\x04")
        assert chat.wait(60) == 0
    finally:
        chat.kill()
        chat.wait()
        os.close(ours)
