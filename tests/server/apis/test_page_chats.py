"""The page in daily use: Markdown, saved chats, editing, mishaps, images and adapters."""

import base64
import re

import pytest
import torch
import transformers
from playwright.sync_api import expect

from cpuinfer.text.chat.template import load_template
from cpuinfer.text.tokenizer.tokenizer import load_tokenizer
from tests.adapters.checkpoints import random_adapter
from tests.images.checkpoints import picture, saved, write_family
from tests.support.browsing import change_requests, configure, endless, press, say
from tests.support.calling import CHAT
from tests.support.output_formats import write_sayer, write_tokenizer
from tests.support.serving import serving

CODE = 'if a < b:\n    print("<b>")\n'
MARKDOWN = (
    f"# Steps\n\n1. **Mix** `a`\n\n2. Bake\n\n```python\n{CODE}```\n\n| x |\n|--:|\n| 1 |\n\n"
    "[ok](https://a.test) [bad](javascript:alert(1)) ![pic](https://a.test/p.png) "
    "<script>x</script>"
)


@pytest.fixture(scope="module")
def writer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("writer")
    size = write_tokenizer(folder, "qwen3")
    tokenizer = load_tokenizer(folder, size)
    prompt = load_template(tokenizer).encode([{"role": "user", "content": "How?"}])
    write_sayer(folder, size, {len(prompt): tokenizer.encode(MARKDOWN)})
    with serving(folder) as server:
        yield server


@pytest.fixture
def page(visit, server):
    page = visit(server.url)
    configure(page, max_tokens=4, temperature=0)
    return page


def answered(page, text):
    sent = say(page, text)
    expect(page.locator("article").last.get_by_role("button", name="Replay")).to_be_visible()
    return sent.post_data_json["messages"]


def questions(page, *texts):
    expect(page.locator(".question:visible")).to_have_text(list(texts))


def test_markdown_is_formatted_and_copied_and_stays_harmless(visit, writer):
    page = visit(writer.url, permissions=["clipboard-read", "clipboard-write"])
    answered(page, "How?")
    for _ in ("streamed", "reloaded"):
        answer = page.locator(".answer")
        expect(answer).to_contain_text("<script>x</script>")
        expect(answer.locator("h1, ol > li, strong, td")).to_have_text(
            ["Steps", "Mix a", "Mix", "Bake", "1"]
        )
        assert answer.locator("ol").count() == 1
        links = answer.locator("a, img, script").evaluate_all("all => all.map(a => a.href)")
        assert links == ["https://a.test/", "https://a.test/p.png"]
        for place, expected in ((".code", CODE), (".actions", MARKDOWN)):
            page.locator(f"{place} .copy").click()
            assert page.evaluate("navigator.clipboard.readText()") == expected
        page.reload()


def test_chats_the_draft_and_settings_stay_and_a_chat_can_be_deleted(page):
    answered(page, "First")
    page.get_by_label("Message").fill("Half a thou")
    page.reload()
    questions(page, "First")
    press(page, "New chat")
    questions(page)
    expect(page.get_by_label("Message")).to_have_value("Half a thou")
    assert say(page, "Second").post_data_json["max_tokens"] == 4
    expect(page.get_by_role("button", name="Replay")).to_be_visible()
    press(page, "Chats")
    page.get_by_role("button", name=re.compile("^First")).click()
    questions(page, "First")
    press(page, "Replay")
    expect(page.locator(".verdict")).to_contain_text("the same 4 tokens")
    page.on("dialog", lambda dialog: dialog.accept())
    press(page, "Chats")
    press(page, "Delete First")
    questions(page)
    expect(page.locator("#chats li span")).to_have_text(["Second"])


def test_a_message_sent_right_after_new_chat_begins_that_chat(page):
    answered(page, "First")
    page.get_by_label("Message").fill("Second")
    at_once = "['#clear', '#send'].forEach(button => document.querySelector(button).click())"
    with page.expect_request(f"**{CHAT}") as sent:
        page.evaluate(at_once)
    assert sent.value.post_data_json["messages"] == [{"role": "user", "content": "Second"}]
    questions(page, "Second")


def test_an_edited_message_replaces_the_typo_and_loses_no_later_turn(page):
    def edit(place, text):
        page.locator(".edit").nth(place).click()
        page.keyboard.press("Control+a")
        page.keyboard.type(f"{text}\n")
        expect(page.get_by_role("button", name="Send")).to_be_visible()

    answered(page, "Helo")
    edit(0, "Hello")
    questions(page, "Hello")
    assert answered(page, "More")[0]["content"] == "Hello"
    edit(0, "Bye")
    questions(page, "Bye")
    with page.expect_request(f"**{CHAT}") as again:
        press(page, "Ask again")
    assert len(again.value.post_data_json["messages"]) == 1
    questions(page, "Bye")
    press(page, "Chats")
    page.get_by_role("button", name=re.compile("^Hello")).click()
    questions(page, "Hello", "More")


def test_an_invalid_setting_does_not_cost_an_edit(page):
    answered(page, "Helo")
    page.get_by_label("Temperature").fill("-1")
    page.locator(".edit").click()
    page.locator(".editor textarea").fill("Hello")
    page.keyboard.press("Enter")
    page.get_by_label("Temperature").fill("0")
    press(page, "Save and ask")
    questions(page, "Hello")


def test_a_question_that_gets_no_answer_comes_back_beside_the_draft(page):
    page.route(f"**{CHAT}", lambda route: None)
    say(page, "Sent")
    page.keyboard.type("Typed on")
    page.keyboard.press("Escape")
    expect(page.get_by_label("Message")).to_have_value("Sent\n\nTyped on")
    say(page, "Again")
    page.reload()
    expect(page.get_by_label("Message")).to_have_value("Again")


def test_escape_in_an_input_method_does_not_stop_the_answer(page):
    page.route(f"**{CHAT}", lambda route: None)
    say(page, "Sent")
    page.get_by_label("Message").dispatch_event("keydown", {"key": "Escape", "isComposing": True})
    page.unroute_all()
    expect(page.locator(".figures")).to_contain_text("4\u00a0tokens")


def test_a_double_click_sends_once_and_enter_in_a_setting_sends_nothing(visit, server):
    page = endless(visit(server.url))
    page.get_by_label("Message").fill("Once")
    configure(page, seed=3)
    page.keyboard.press("Enter")
    expect(page.get_by_label("Message")).to_have_value("Once")
    page.get_by_role("button", name="Send").dblclick(delay=60)
    expect(page.locator(".figures")).to_contain_text(re.compile(r"\d\d\d\stokens.*seed\s3$"))
    questions(page, "Once")


def test_the_view_follows_until_the_reader_scrolls(visit, server):
    page = endless(visit(server.url, viewport={"width": 360, "height": 640}))
    say(page, "Go on")
    expect(page.locator(".figures")).to_contain_text(re.compile(r"\d,\d\d\d\stokens"))
    page.get_by_label("Message").fill("1\n2\n3\n4\n5")
    configure(page)
    page.wait_for_timeout(300)
    expect(page.locator(".figures")).to_be_in_viewport()
    page.locator("#scroller").hover()
    page.mouse.wheel(0, -100000)
    page.wait_for_timeout(700)
    expect(page.locator(".question")).to_be_in_viewport()


def test_settings_show_the_values_in_force_and_large_text_overlaps_nothing(visit, server):
    page = visit(server.url, viewport={"width": 320, "height": 568})
    page.evaluate("document.documentElement.style.fontSize = '200%'")
    configure(page)
    expect(page.get_by_label("Temperature")).to_have_attribute("placeholder", "1")
    title, buttons = (page.locator(part).bounding_box() for part in ("h1", "nav"))
    assert title["y"] + title["height"] <= buttons["y"]
    assert page.evaluate("[document.body.scrollWidth, settings.scrollWidth]") == [320, 320]
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)


def test_a_long_prompt_shows_its_progress(page):
    say(page, "long " * 6000)
    expect(page.locator(".figures")).to_contain_text(re.compile(r"prompt: [\d,]+ of 30,0"))
    expect(page.get_by_role("progressbar")).to_be_visible()


def test_a_full_conversation_says_what_to_do(visit, long_model):
    with serving(long_model, "--max-model-len", 4000) as server:
        page = endless(visit(server.url))
        answered(page, "x" * 3950)
        expect(page.locator(".figures")).to_contain_text("the conversation is full")
        expect(page.locator("#use")).to_contain_text("4,000 of 4,000 tokens")
        say(page, "More")
        expect(page.get_by_role("alert")).to_contain_text("Start a new chat")


def test_an_answer_that_the_server_dies_in_is_marked_as_interrupted(visit, long_model):
    with serving(long_model) as server:
        page = endless(visit(server.url))
        say(page, "Go on")
        expect(page.locator(".figures")).to_contain_text("tokens/s")
        server.process.kill()
        expect(page.locator(".figures")).to_contain_text("interrupted")
        expect(page.get_by_role("button", name="Retry")).to_be_visible()


def test_images_are_attached_pasted_and_dropped_for_the_chosen_adapter(visit, tmp_path):
    write_family("qwen3", tmp_path)
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=torch.float32)
    random_adapter(model, tmp_path / "tuned", target_modules=["q_proj"])
    file = saved(picture(60, 50))
    hand_over = """([kind, encoded, send]) => {
        const transfer = new DataTransfer();
        transfer.items.add(new File([Uint8Array.from(atob(encoded), c => c.charCodeAt())], "a.png", { type: "image/png" }));
        document.dispatchEvent(kind === "paste" ? new ClipboardEvent(kind, { clipboardData: transfer }) : new DragEvent(kind, { dataTransfer: transfer }));
        if (send) document.querySelector("#send").click();
    }"""  # noqa: E501
    with serving(tmp_path, "--lora-modules", f"tuned={tmp_path / 'tuned'}") as server:
        page = endless(visit(server.url))
        configure(page, max_tokens=2)
        page.get_by_label("Model", exact=True).select_option("tuned")
        for name, data in (("notes.png", b"text"), ("a.png", file)):
            with page.expect_file_chooser() as chooser:
                press(page, "Attach an image")
            chooser.value.set_files({"name": name, "mimeType": "image/png", "buffer": data})
            if data != file:
                expect(page.get_by_role("alert")).to_contain_text("notes.png is not an image")
        encoded = base64.b64encode(file).decode()
        page.evaluate(hand_over, ["drop", encoded, False])
        press(page, "Remove image 2")
        page.get_by_label("Message").fill("What are they?")
        with page.expect_request(f"**{CHAT}") as request:
            page.evaluate(hand_over, ["paste", encoded, True])  # Sent before it is decoded.
        sent = request.value.post_data_json
        expect(page.locator(".figures")).to_contain_text("2\u00a0tokens")
    assert sent["model"] == "tuned"
    assert [part["type"] for part in sent["messages"][0]["content"]] == ["image_url"] * 2 + ["text"]
    assert page.locator(".question img").count() == 2


def test_a_replay_on_a_later_day_sees_the_date_of_its_answer(visit, tiny_model, tmp_path):
    template = tmp_path / "dated.jinja"
    template.write_text("{{ messages[0].content }} {{ strftime_now('%d %B %Y') }}")
    with serving(tiny_model, "--chat-template", template, "--max-model-len", 80) as server:
        page = endless(visit(server.url))
        answered(page, "Today is")
        later = {"ignore_eos": True, "chat_template_kwargs": {"current_date": "2099-09-09"}}
        page.route(f"**{CHAT}", lambda r: r.continue_(post_data=later | r.request.post_data_json))
        press(page, "Replay")
        expect(page.locator(".verdict")).to_contain_text("the same")


def test_the_page_learns_that_the_server_now_has_another_model(page):
    change_requests(page, {"model": "gone"})
    with page.expect_request("**/v1/models"):
        say(page, "Hi")
    expect(page.get_by_label("Message")).to_have_value("Hi")
