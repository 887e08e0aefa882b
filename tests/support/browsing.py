"""Headless Chromium, and what a user does on the chat page."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.calling import CHAT

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        # A name under .test leads here, as a foreign one does after DNS rebinding.
        names = "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=program, args=[*FLAGS, names])


@pytest.fixture
def visit(browser):
    """Opens a page, which must raise nothing, keep to its policy, and call only its own server."""
    faults, contexts = [], []

    def visit(url, **device):
        contexts.append(browser.new_context(**device))
        page, origin = contexts[-1].new_page(), re.match(r"\w+://[^/]+", url)[0]
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        page.on(
            "request",
            lambda sent: sent.url.startswith((origin, "data:")) or faults.append(sent.url),
        )
        page.goto(url)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert not faults


def say(page, text):
    """Gives what the page sent."""
    page.get_by_label("Message").fill(text)
    with page.expect_request(f"**{CHAT}") as sent:
        page.get_by_role("button", name="Send").click()
    return sent.value


def configure(page, **settings):
    page.get_by_role("button", name="Settings").click()
    for name, value in settings.items():
        page.locator(f"[name={name}]").fill(str(value))


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def change_requests(page, changes):
    """Set these fields in each chat request, as `changes` has them when it is sent."""
    page.route(f"**{CHAT}", lambda r: r.continue_(post_data=r.request.post_data_json | changes))


def endless(page):
    """Make the page's answers go on until they are stopped."""
    change_requests(page, {"ignore_eos": True})
    return page
