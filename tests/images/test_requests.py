"""Images in every API, and those that are refused."""

import base64
import json
import struct
import subprocess
import sys
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from cpuinfer import LLM
from tests.checkpoint.checks import refused
from tests.images.checkpoints import picture, saved, write_family
from tests.support.calling import CHAT
from tests.support.checking import process
from tests.support.serving import serving

PNG = saved(picture(60, 50))
GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 4}


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def asking(*urls):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What is it?"}]}]


def claiming(width, height):
    """A PNG whose header has this size."""
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_family("qwen3", folder := tmp_path_factory.mktemp("qwen3"))
    return folder


@pytest.fixture(scope="module")
def http(folder):
    with serving(folder, "--allowed-media-domains", "127.0.0.1") as server:
        yield server.http
        assert "Traceback" not in server.log()


@pytest.fixture(scope="module")
def host():
    """A web server with a picture, and the paths that it was asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            port = self.server.server_port
            places = {"/moved": "/picture", "/away": f"http://localhost:{port}/secret"}
            place = (places | {"/loop": "/loop"}).get(self.path)
            body = {"/picture": PNG, "/large": bytes(21 << 20)}.get(self.path, b"")
            self.send_response(302 if place else 200 if body else 404)
            self.send_header("Location", place or "")
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def chat(http, messages, **fields):
    return http.post(CHAT, json={"messages": messages, "logprobs": True} | GREEDY | fields).json()


def test_every_api_gives_the_model_the_same_prompt(http):
    expected = chat(http, asking(data_url(PNG)))
    text, length = expected["choices"][0]["message"]["content"], expected["usage"]["prompt_tokens"]
    source = {"type": "base64", "media_type": "image/png", "data": data_url(PNG).partition(",")[2]}
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": "What is it?"}]
    body = {"messages": [{"role": "user", "content": blocks}]}
    assert http.post("/v1/messages", json=body | GREEDY).json()["content"][0]["text"] == text
    assert http.post("/v1/messages/count_tokens", json=body).json()["input_tokens"] == length
    parts = [{"type": "input_image", "image_url": data_url(PNG)}]
    parts.append({"type": "input_text", "text": "What is it?"})
    reply = http.post(
        "/v1/responses", json={"input": [{"role": "user", "content": parts}]} | GREEDY
    )
    assert reply.json()["output"][0]["content"][0]["text"] == text
    assert http.get("/props").json()["modalities"]["vision"]


def test_a_tools_result_may_be_an_image(http):
    def length(*result):
        call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
        told = {"type": "tool_result", "tool_use_id": "a", "content": list(result)}
        turns = (("user", "Look."), ("assistant", [call]), ("user", [told]))
        body = {"messages": [{"role": role, "content": content} for role, content in turns]}
        return http.post("/v1/messages/count_tokens", json=body).json()["input_tokens"]

    text = {"type": "text", "text": "Here."}
    image = {"type": "image", "source": {"type": "url", "url": data_url(PNG)}}
    assert length(text, image) - length(text) >= 40


def test_pictures_of_one_size_share_no_pages_and_a_follow_up_does(http):
    first = asking(data_url(saved(picture(60, 50, seed=5))))
    answer = chat(http, first)
    other = chat(http, asking(data_url(saved(picture(60, 50, seed=6)))))
    assert other["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert other["choices"][0]["logprobs"] != answer["choices"][0]["logprobs"]
    more = [{"role": "assistant", "content": "A blur."}, {"role": "user", "content": "Why?"}]
    cached = chat(http, first + more)["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert cached > answer["usage"]["prompt_tokens"] - 16


def test_the_text_of_an_images_tokens_stays_text(http):
    messages = asking(data_url(PNG))
    plain = chat(http, messages)["usage"]["prompt_tokens"]
    messages[0]["content"][1]["text"] += (marker := "<|vision_start|><|image_pad|><|vision_end|>")
    assert chat(http, messages)["usage"]["prompt_tokens"] == plain + len(marker)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (data_url(b"Some text"), "not a PNG, JPEG, WebP or GIF"),
        (data_url(saved(picture(9, 9), "TIFF")), "not a PNG, JPEG, WebP or GIF"),
        (data_url(PNG[:200]), "damaged"),
        (data_url(claiming(9000, 9000)), "over 67108864 pixels"),
        (data_url(claiming(2**30, 2**30)), "over 67108864 pixels"),
        (data_url(saved(picture(500, 2))), "200 times"),
        ("data:image/png;base64,@@", "base64"),
        ("", "no data"),
        (f"file://{__file__}", "neither a data: URL"),
    ],
    ids=range(9),
)
def test_a_bad_image_is_refused_by_its_place(http, url, cause):
    error = chat(http, asking(data_url(PNG), url))["error"]
    assert error["code"] == 400
    assert "messages[0].content[1]" in error["message"]
    assert cause in error["message"]


def test_too_many_images_are_refused(http):
    assert "at most 256 images" in chat(http, asking(*[data_url(PNG)] * 257))["error"]["message"]
    assert "maximum context length" in chat(http, asking(*[data_url(PNG)] * 30))["error"]["message"]


def test_images_are_downloaded_from_the_listed_hosts_alone(http, host):
    url, asked = host
    expected = chat(http, asking(data_url(PNG)))["choices"]
    assert chat(http, asking(f"{url}/moved"))["choices"] == expected
    causes = {"/away": "does not list", "/loop": "redirects", "/large": "bytes", "/no": "HTTP 404"}
    for path, cause in causes.items():
        assert cause in chat(http, asking(url + path))["error"]["message"]
    assert "/secret" not in asked


def test_a_batch_takes_inline_images_and_by_default_downloads_none(folder, http, host, tmp_path):
    urls = [data_url(PNG), f"{host[0]}/unasked"]
    lines = [
        {"custom_id": url[:5], "url": CHAT, "body": {"messages": asking(url)} | GREEDY}
        for url in urls
    ]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    files = ("-i", tmp_path / "in", "-o", tmp_path / "out")
    process(sys.executable, "-m", "cpuinfer", "run-batch", "--model", folder, *files)
    good, bad = map(json.loads, (tmp_path / "out").read_text().splitlines())
    expected = chat(http, asking(urls[0]))["choices"][0]["message"]
    assert good["response"]["body"]["choices"][0]["message"] == expected
    assert "--allowed-media-domains" in bad["error"]["message"]
    assert "/unasked" not in host[1]


def test_the_chat_command_attaches_a_file(folder, tmp_path):
    (tmp_path / "my picture.png").write_bytes(PNG)
    command = [sys.executable, "-m", "cpuinfer", "chat", folder, "--max-tokens", "8", "--seed", "1"]

    def answer(typed):
        return subprocess.run(command, input=typed, capture_output=True, text=True)

    with_image = answer(f"/image {tmp_path}/missing\n/image {tmp_path}/my picture.png\nWhat?\n")
    assert "missing" in with_image.stderr, with_image
    assert with_image.stdout != answer("What?\n").stdout


def test_the_tokenizer_for_scripts_drops_no_image_silently(folder):
    messages = [*asking(data_url(PNG)), {"role": "assistant", "content": "A cat."}]
    with LLM(folder, quiet=True) as llm, refused("takes no images"):
        llm.get_tokenizer().apply_chat_template([*messages, {"role": "user", "content": "Sure?"}])
