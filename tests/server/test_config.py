"""Run as `python -m tests.server.test_config`, this rewrites the flag table in the docs."""

import re
from dataclasses import fields
from pathlib import Path
from unittest.mock import Mock

import pytest

from cpuinfer.cli import serve
from cpuinfer.cli.flags import Parser, read_settings
from cpuinfer.errors import CpuinferError
from cpuinfer.server import limits
from cpuinfer.server.config import KEY_VARIABLES, ServerConfig
from cpuinfer.server.listener import Listener, listen
from cpuinfer.vllm_options import ALWAYS_TRUE, IGNORED

PAGE = Path(__file__).parents[2] / "docs" / "server.md"
TABLE = re.compile(r"^\| Flag \| Default \|.*\n(?:\|.*\n)+", re.MULTILINE)


def flag_table():
    rows = ["| Flag | Default | Meaning |", "|---|---|---|"]
    for declared in fields(ServerConfig):
        flag, default = declared.name.replace("_", "-"), declared.default
        text, choices = declared.metadata["help"], declared.metadata["choices"]
        if choices:
            text += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
        if isinstance(default, bool):
            flag, shown = f"[no-]{flag}" if default else flag, "on" if default else "off"
        else:
            shown = "" if default in (None, ()) else f"`{default}`"
        rows.append(f"| `--{flag}` | {shown} | {text} |")
    return "\n".join(rows) + "\n"


def configure(line):
    parser = Parser()
    serve.add_arguments(parser)
    return read_settings(parser.parse_args(line.split()), ServerConfig)


def test_the_docs_flag_table_is_current():
    assert TABLE.search(PAGE.read_text())[0] == flag_table()


def test_the_docs_state_every_limit_and_ignored_flag():
    words = [f"`{name}`" for name in (*ALWAYS_TRUE, *IGNORED)]
    words += [f" {value} " for name, value in vars(limits).items() if name.isupper()]
    assert [word for word in words if word not in PAGE.read_text()] == []


def test_the_model_is_positional_or_a_flag():
    assert configure("a/b --port 1") == configure("--port=1 --model a/b")
    assert configure("a/b").model_names() == ("a/b",)


def test_the_key_comes_from_the_flag_or_else_the_environment(monkeypatch):
    for name in KEY_VARIABLES:
        monkeypatch.setenv(name, "")
    assert configure("").keys() == ()
    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    monkeypatch.setenv("CPUINFER_API_KEY", "ours\r\n")
    assert configure("").keys() == ("ours",)
    config = configure("--api-key s3cret second")
    assert config.keys() == ("s3cret", "second")
    assert "s3cret" not in repr(config)


@pytest.mark.parametrize(
    "words", ["http://a:1 https://B/", "http://a:1,https://b", '["http://a:1","https://b"]']
)
def test_origins_may_be_words_or_a_list(words):
    assert configure(f"--allowed-origins {words}").allowed_origins == ("http://a:1", "https://b")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("a --model b", "two models"),
        ("--port 65536", "--port"),
        ("--api-key=", "--api-key is empty"),
        ("--allowed-hosts *.example.com", "not a name"),
        ("--allowed-origins localhost", "not an origin"),
        ("--allowed-origins [1]", "not a JSON list of strings"),
        ("--shutdown-timeout nan", "--shutdown-timeout"),
        ("--ssl-keyfile key.pem", "need --ssl-certfile"),
        ("--ssl-certfile a.pem --ssl-cert-reqs 2", "needs --ssl-ca-certs"),
        ("--ssl-certfile /no/such.pem", "/no/such.pem"),
        (f"--ssl-certfile {__file__}", "cannot read a TLS certificate"),
    ],
)
def test_a_bad_setting_names_its_cause(line, cause):
    with pytest.raises(CpuinferError, match=cause):
        listen(configure(line))


@pytest.mark.parametrize(
    ("host", "url"),
    [
        ("127.0.0.2", None),
        ("::1", None),
        ("0.0.0.0", "http://0.0.0.0:80"),
        ("::", "http://[::]:80"),
    ],
)
def test_only_an_address_beyond_loopback_is_warned_of(host, url):
    warning = Listener(Mock(getsockname=lambda: (host, 80)), None).exposure()
    assert warning is None if url is None else url in warning


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(lambda _: flag_table(), PAGE.read_text()))
