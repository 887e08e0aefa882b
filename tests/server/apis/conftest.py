import json

import anthropic
import openai
import pytest

from tests.support.sayer import KEY, write_agent
from tests.support.serving import serving


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return write_agent(tmp_path_factory.mktemp("agent"))


@pytest.fixture(scope="package")
def stuck(folder):
    """Rules that leave no token, which shows only once the request runs."""
    tokens = json.loads((folder / "config.json").read_text())["vocab_size"]
    return {"min_tokens": 1, "stop_token_ids": list(range(tokens))}


@pytest.fixture(scope="package")
def agent(folder):
    """A server with a key, whose model says what `tests.support.sayer` has it say."""
    flags = "--served-model-name", "agent", "--api-key", KEY
    with serving(folder, *flags, "--root-path", "/llm") as running:
        running.http.headers["Authorization"] = f"Bearer {KEY}"
        yield running
        assert "Traceback" not in running.log()


# Both clients check every reply and event against their makers' types.
_STRICT = {"api_key": KEY, "max_retries": 0, "_strict_response_validation": True}


@pytest.fixture(scope="package")
def responses(agent):
    with openai.OpenAI(base_url=f"{agent.url}/v1", **_STRICT) as client:
        yield client.responses


@pytest.fixture(scope="package")
def messages(agent):
    with anthropic.Anthropic(base_url=agent.url, **_STRICT) as client:
        yield client.messages
