import json

import pytest

from cpuinfer.cb_check.prompts import read_prompts
from cpuinfer.errors import CpuinferError


def read(tmp_path, name, data):
    path = tmp_path / name
    path.write_bytes(data)
    return read_prompts(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("a.txt", ["", "Grüße\u2028 ", " \t", '"two"']),
        ("a.txt", ['{"prompt": "Grüße\u2028 ", "id": 1}', "", r'{"text": "\"two\""}', ""]),
        ("a.JSONL", ['"Grüße\u2028 "', "", "\ufeff" + r'"\"two\""', "", ""]),
    ],
)
def test_prompts_read_the_same_however_they_were_saved(tmp_path, encoding, newline, name, lines):
    data = newline.join(lines).encode(encoding)
    assert read(tmp_path, name, data) == ["Grüße\u2028 ", '"two"']


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.txt", b"\n \r\n", "holds no prompts"),
        ("a.txt", "Grüße".encode("cp1252"), "is not UTF-8"),
        ("a.txt", "wide".encode("utf-16"), "is not UTF-8 text .*; save it as UTF-8"),
        ("a.txt", "wide".encode("utf-16-le"), "line 1: the prompt is not UTF-8"),
        ("a.txt", b'{"prompt": "a"}\n\n{"prompt": "b"', "line 3: expected a JSON string"),
        ("a.jsonl", b'{"question": "a"}', "line 1: expected"),
        ("a.jsonl", b'{"prompt": ""}', "line 1: the prompt is empty"),
        ("a.jsonl", rb'"\ud800"', "line 1: the prompt is not UTF-8"),
        ("a.json", b'[\n"a"\n]', "line 1: expected"),
    ],
)
def test_a_file_that_would_be_misread_is_refused_with_the_line(tmp_path, name, data, cause):
    with pytest.raises(CpuinferError, match=cause):
        read(tmp_path, name, data)


def test_a_batch_file_gives_each_requests_text(tmp_path):
    parts = [{"type": "text", "text": "b"}]
    messages = [{"role": "system", "content": "a"}, {"role": "user", "content": parts}]
    bodies = [{"model": "m", "messages": messages}, {"prompt": "c"}, {"input": "d"}]
    data = "\n".join(json.dumps({"custom_id": "x", "body": body}) for body in bodies)
    assert read(tmp_path, "a.jsonl", data.encode()) == ["a\n\nb", "c", "d"]
