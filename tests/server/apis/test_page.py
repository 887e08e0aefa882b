"""The page at /, in headless Chromium."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.browsing import change_requests, configure, say
from tests.support.calling import CHAT, HELLO, wait_for_idle
from tests.support.sayer import GREETING, KEY, REPLY
from tests.support.serving import serving


@pytest.fixture
def page(visit, agent):
    page = visit(f"{agent.url}/llm")
    page.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")
    expect(page.get_by_label("Message")).to_be_focused()
    return page


def test_it_asks_for_the_key_and_says_when_it_is_wrong(visit, agent):
    page = visit(agent.url)
    expect(page.get_by_label("API key")).to_be_focused()
    expect(page.get_by_label("Message")).to_be_hidden()
    assert "agent" not in page.content()
    page.keyboard.type("sésame\n")
    expect(page.get_by_role("alert")).to_have_text("That API key is wrong.")
    page.keyboard.type(f"{KEY}\n")
    expect(page.locator("#model")).to_have_text("agent")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_a_late_refusal_does_not_swallow_the_key_that_is_being_typed(visit, agent):
    page = visit(agent.url)
    expect(page.get_by_label("API key")).to_be_focused()
    page.route("**/v1/models", lambda route: None)
    page.keyboard.type(f"wrong\n{KEY[:2]}")
    page.unroute_all()  # It lets the held request go on.
    expect(page.get_by_role("alert")).to_have_text("That API key is wrong.")
    page.keyboard.type(KEY[2:])
    expect(page.get_by_label("API key")).to_have_value(KEY)


def test_a_chat_its_replay_and_its_probabilities_by_keyboard(page):
    page.keyboard.type(f"{GREETING}\n")
    expect(page.get_by_role("button", name="Replay")).to_be_visible()
    expect(page.locator(".answer")).to_have_text(REPLY)
    assert page.locator("#log img, #log b").count() == 0
    figures = r"56\stokens.*first\sin\s\d+\.\d\d\ss.*seed\s\d+$"
    expect(page.locator(".figures")).to_have_text(re.compile(figures))
    expect(page.locator(".reasoning")).to_be_hidden()
    for key in ("Shift+Tab",) * 6 + ("Enter",):
        page.keyboard.press(key)
    expect(page.locator(".reasoning")).to_have_text("Greet.", use_inner_text=True)
    for key in ("Tab",) * 4 + ("Enter",):
        page.keyboard.press(key)
    expect(page.locator(".verdict")).to_contain_text("the same 56 tokens")
    for key in "Tab", "Enter":
        page.keyboard.press(key)
    expect(page.locator(".tokens")).to_be_visible()
    for key in "Tab", "ArrowRight", "ArrowRight":
        page.keyboard.press(key)
    expect(page.locator(".choices .current")).to_have_text('"G"100.0%')
    assert page.locator(".tokens span").count() == 56


def test_settings_and_history_are_sent_under_the_root_path(page):
    say(page, GREETING)
    expect(page.get_by_role("button", name="Replay")).to_be_visible()
    configure(page, system="Be brief.", temperature=0, top_p=0.5, seed=7)
    page.get_by_label("Thinking").select_option("none")
    sent = say(page, "<i>More</i>")
    expected = {"temperature": 0, "top_p": 0.5, "seed": 7, "reasoning_effort": "none"}
    assert sent.url.endswith(f"/llm{CHAT}") and expected.items() <= sent.post_data_json.items()
    said = [message["content"] for message in sent.post_data_json["messages"]]
    assert said == ["Be brief.", GREETING, REPLY, "<i>More</i>"]
    expect(page.locator(".question").last).to_have_text("<i>More</i>")
    page.get_by_role("button", name="New chat").click()
    expect(page.locator("article")).to_have_count(0)
    assert len(say(page, GREETING).post_data_json["messages"]) == 2


def test_a_refusal_is_shown_in_words_and_the_message_is_kept(page):
    say(page, "x" * 3000)
    expect(page.get_by_role("alert")).to_contain_text("2,048")
    expect(page.get_by_label("Message")).to_have_value("x" * 3000)
    page.context.set_offline(True)
    say(page, GREETING)
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    assert page.locator("article").count() == 0


def test_on_a_phone_an_answer_is_stopped_and_replayed_as_far_as_it_came(visit, server):
    page = visit(server.url, viewport={"width": 320, "height": 600}, has_touch=True, is_mobile=True)
    changes = {"ignore_eos": True}  # Or the answer would end before it could be stopped.
    change_requests(page, changes)
    say(page, "W" * 200)
    expect(page.locator(".figures")).to_contain_text("tokens/s")
    page.get_by_role("button", name="Stop").tap()
    expect(page.locator(".figures")).to_contain_text("stopped")
    wait_for_idle(server)
    page.get_by_role("button", name="Replay").tap()
    expect(page.locator(".verdict")).to_contain_text("the same")
    changes["seed"] = 10**7
    page.get_by_role("button", name="Replay").tap()
    expect(page.locator(".verdict")).to_contain_text("differs from token")
    configure(page)
    widths = "[innerWidth, document.body.scrollWidth, scroller.scrollWidth, settings.scrollWidth]"
    assert page.evaluate(widths) == [320] * 4


def test_a_rebound_name_cannot_use_a_server_without_a_key(visit, server):
    page = visit(server.url.replace("127.0.0.1", "rebound.test"))
    expect(page.locator("body")).to_contain_text("--allowed-hosts")


def test_an_embedder_says_that_it_does_not_chat(visit):
    with serving("sentence-transformers/all-MiniLM-L6-v2") as embedder:
        page = visit(embedder.url)
        expect(page.get_by_role("heading", name="There is no chat here")).to_be_visible()
        expect(page.get_by_label("Message")).to_be_hidden()
        expect(page.locator("#model")).to_contain_text("MiniLM")


def test_the_policy_allows_nothing_from_elsewhere(server):
    policy = server.http.get("/").headers["content-security-policy"]
    sources = {word for rule in policy.split("; ") for word in rule.split()[1:]}
    assert policy.startswith("default-src 'none'") and "frame-ancestors 'none'" in policy
    assert {s for s in sources if "sha256" not in s} == {"'none'", "'self'", "'script'", "data:"}


@pytest.mark.parametrize(
    ("origin", "host", "site", "keyless", "keyed"),
    [
        ("http://127.0.0.1:8000", "127.0.0.1:8000", None, 200, 200),
        ("http://localhost:8000", "localhost:8000", "same-origin", 200, 200),
        ("http://[::1]:8000", "[::1]:8000", None, 200, 200),
        ("https://proxy.test", "127.0.0.1:8000", "same-origin", 200, 200),
        ("http://rebound.test:8000", "rebound.test:8000", None, 403, 200),
        ("http://localhost.test:8000", "localhost.test:8000", "same-origin", 403, 200),
        ("http://localhost:3000", "localhost:8000", "same-site", 403, 403),
        ("http://127.0.0.1", "127.0.0.1", "cross-site", 403, 403),
        ("https://other.test", "127.0.0.1:8000", None, 403, 403),
        ("null", "127.0.0.1:8000", None, 403, 403),
        ("http://[", "[", None, 403, 200),
    ],
)
def test_only_the_pages_own_origin_passes(server, agent, origin, host, site, keyless, keyed):
    headers = {"Origin": origin, "Host": host} | ({"Sec-Fetch-Site": site} if site else {})
    body = {"messages": HELLO, "max_tokens": 1}
    statuses = [s.http.post(CHAT, json=body, headers=headers).status_code for s in (server, agent)]
    assert statuses == [keyless, keyed]
