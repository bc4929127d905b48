"""The chat loses nothing that the user typed or read, whatever the server or the user does."""

import contextlib

import pytest
from playwright.sync_api import expect

from tests.support.browser import ask, finished, tune
from tests.support.observability import needs

pytestmark = needs("chromium")
CHAT = "**/v1/chat/completions"
LONG = "".join(f"Paragraph {n}.\n\n" for n in range(60))


def press(within, name):
    within.get_by_role("button", name=name).click()


def exchange(page, server, prompt, text):
    """Asks, has the server answer with `text`, and gives the reply with the request in it."""
    answer = ask(page, prompt)
    reply = server.reply().finish(text)
    finished(answer)
    return reply


def shown(page):
    return page.locator(".question, .markdown:not(:empty)")


@contextlib.contextmanager
def server_down(page):
    page.route(CHAT, lambda route: route.abort("connectionrefused"))
    yield
    page.unroute(CHAT)


def test_a_regeneration_that_brings_no_text_keeps_the_answer(page, server):
    exchange(page, server, "Q", "Kept.")
    answer = page.locator(".answer")
    with server_down(page):
        press(page, "Regenerate")
        expect(answer.get_by_role("alert")).to_contain_text("cannot be reached")
    expect(shown(page)).to_have_text(["Q", "Kept."])

    endings = [
        lambda reply: reply.refuse(429, "Busy."),
        lambda reply: reply.refuse(400, "Bad."),
        lambda reply: reply.fail("Broke."),
        lambda reply: reply.finish(" "),
        lambda reply: press(page, "Stop"),
    ]
    for end in endings:
        press(page, "Regenerate")
        reply = server.reply()
        assert reply.messages == [("user", "Q")]
        expect(shown(page)).to_have_text(["Q", "Kept."])
        end(reply)
        expect(finished(answer).locator(".markdown")).to_have_text("Kept.")
    assert exchange(page, server, "R", "").messages[:2] == [("user", "Q"), ("assistant", "Kept.")]


def test_every_version_of_an_answer_is_kept_and_the_one_shown_is_sent(page, server):
    exchange(page, server, "Q", "One.")
    answer = page.locator(".answer")
    press(page, "Regenerate")
    reply = server.reply().say("Tw")
    expect(shown(page)).to_have_text(["Q", "Tw"])
    reply.fail("The replica died.")
    expect(finished(answer).get_by_role("alert")).to_contain_text("The replica died.")
    expect(shown(page)).to_have_text(["Q", "One."])

    press(page, "Regenerate")
    server.reply().finish("Three.")
    expect(finished(answer)).to_contain_text("3/3")
    expect(shown(page)).to_have_text(["Q", "Three."])
    for text in ("Tw", "One."):
        press(page, "Earlier version")
        expect(shown(page)).to_have_text(["Q", text])
    assert exchange(page, server, "R", "").messages[1] == ("assistant", "One.")


def test_messages_that_got_no_answer_are_sent_with_the_next_and_can_be_retried(page, server):
    with server_down(page):
        for prompt in "AB":
            expect(finished(ask(page, prompt)).get_by_role("alert")).to_be_visible()
    answer = ask(page, "C")
    reply = server.reply()
    assert reply.messages == [("user", "A\n\nB\n\nC")]
    reply.refuse(429, "The queue is full.")
    expect(answer.get_by_role("alert")).to_have_text("The queue is full.")

    press(page, "Retry")
    reply = server.reply().say("Half")
    assert reply.messages == [("user", "A\n\nB\n\nC")]
    reply.drop()
    expect(answer.get_by_role("alert")).to_contain_text("connection was lost")
    expect(shown(page)).to_have_text(["A", "B", "C", "Half"])
    sent = exchange(page, server, "D", "").messages
    assert sent == [("user", "A\n\nB\n\nC"), ("assistant", "Half"), ("user", "D")]


def test_a_refused_message_is_marked_as_left_out_and_can_be_edited(page, server):
    ask(page, "Too long")
    server.reply().refuse(400, "No room.")
    expect(page.locator(".answer")).to_contain_text("Not sent")
    answer = ask(page, "Too long too")
    server.reply().keep_alive().fail("No room.", "context_length_exceeded")
    expect(answer).to_contain_text("Not sent")
    assert exchange(page, server, "Short", "Yes.").messages == [("user", "Short")]
    expect(shown(page)).to_have_text(["Short", "Yes."])

    page.get_by_label("Message").fill("A draft")
    press(page.locator(".answer").first, "Edit")
    expect(page.get_by_label("Message")).to_have_value("Too long\n\nA draft")
    expect(page.locator(".unsent")).to_have_text(["Too long too"])


def test_a_message_waits_for_the_key_and_that_is_no_frozen_connection(page, server):
    page.clock.install()
    answer = ask(page, "Q")
    server.reply().refuse(401, "No key.")
    press(page, "Cancel")
    page.clock.fast_forward(60_000)
    page.clock.run_for(100)
    expect(answer.get_by_role("alert")).to_be_hidden()
    press(page, "Enter key")
    page.get_by_label("API key").fill("secret")
    press(page, "Continue")
    server.reply().finish("A.")
    expect(shown(page)).to_have_text(["Q", "A."])


def test_an_answer_carries_the_name_of_the_model_that_wrote_it(page, server):
    exchange(page, server, "Q", "A.")
    server.models = ["second"]
    exchange(page, server, "R", "B.")
    expect(page.locator(".answer > header")).to_have_text(["first", "second"])
    expect(page.locator("#model")).to_have_value("second")

    server.models = ["third", "fourth"]
    ask(page, "S")
    server.reply().refuse(404, "There is no model 'second'.")
    expect(page.locator("#model option")).to_have_text(["third", "fourth"])


def test_a_double_click_on_send_gets_one_answer(page, server):
    page.get_by_label("Message").fill("Q")
    page.get_by_role("button", name="Send").dblclick()
    expect(page.locator(".answer")).to_have_attribute("aria-busy", "true")
    server.reply().finish("A.")
    expect(shown(page)).to_have_text(["Q", "A."])
    assert len(server.replies) == 1


def test_keys_pressed_while_composing_or_streaming_lose_nothing(page, server):
    box = page.get_by_label("Message")
    composing = [{"isComposing": True}, {"keyCode": 229}]
    box.fill("にほん")
    for mark in composing:
        box.dispatch_event("keydown", {"key": "Enter", **mark})
    expect(box).to_have_value("にほん")

    box.press("Enter")
    box.press("Enter")
    reply = server.reply().say("A")
    box.fill("Next")
    box.press("Enter")
    for mark in composing:
        box.dispatch_event("keydown", {"key": "Escape", **mark})
    expect(page.locator(".answer")).to_have_attribute("aria-busy", "true")
    reply.finish("B")
    expect(shown(page)).to_have_text(["にほん", "AB"])
    expect(box).to_have_value("Next")
    assert len(server.replies) == 1


def test_a_frozen_connection_gets_a_notice_until_it_thaws(page, server):
    page.clock.install()
    answer = ask(page, "Q")
    reply, notice = server.reply(), answer.get_by_role("alert")
    for thaw in (lambda: reply.say("Half"), reply.keep_alive):  # before the headers, then after
        page.clock.fast_forward(15_000)
        expect(notice).to_contain_text("frozen")
        thaw()
        expect(notice).to_be_hidden()
    reply.finish(" and half.")
    expect(shown(page)).to_have_text(["Q", "Half and half."])


def test_a_reload_keeps_the_draft_the_settings_and_the_conversation(page, server):
    server.models = ["first", "second"]
    page.reload()
    page.get_by_label("Model", exact=True).select_option("second")
    tune(page, {"System prompt": "Be brief.", "Top-k": "7"})
    exchange(page, server, "Q", "A.")
    ask(page, "R")
    server.reply().say("Hm.", "reasoning_content").say("Half")
    page.get_by_label("Message").fill("A draft")
    expect(shown(page)).to_have_text(["Q", "A.", "R", "Half"])

    page.reload()
    expect(page.get_by_label("Message")).to_have_value("A draft")
    expect(page.get_by_label("System prompt")).to_have_value("Be brief.")
    expect(shown(page)).to_have_text(["Q", "A.", "R", "Half"])
    expect(page.locator(".thoughts p").last).to_have_text("Hm.")
    expect(page.get_by_role("alert")).to_contain_text("before the answer ended")
    reply = exchange(page, server, "S", "C.")
    assert [text for _, text in reply.messages] == ["Be brief.", "Q", "A.", "R", "Half", "S"]
    assert (reply.body["model"], reply.body["top_k"]) == ("second", 7)

    press(page, "Regenerate")
    server.reply().say("Oth")
    expect(shown(page).last).to_have_text("Oth")
    page.reload()
    expect(shown(page).last).to_have_text("C.")
    expect(page.get_by_label("Message")).to_have_value("")


@pytest.mark.parametrize(
    "stored", ["{", '[null, 1, {"prompt": "Q"}, {"prompt": 1, "answers": [1]}]']
)
def test_the_chat_works_and_warns_when_its_storage_is_spoilt_and_full(page, server, stored):
    page.add_init_script(
        f"Storage.prototype.getItem = () => {stored!r};"
        "Storage.prototype.setItem = () => { throw new Error('full') }"
    )
    page.reload()
    assert exchange(page, server, "Q", "A.").messages == [("user", "Q")]
    expect(page.get_by_role("alert")).to_contain_text("a reload would lose")


def test_new_chat_can_be_undone(page, server):
    ask(page, "Q")
    server.reply().say("Half")
    expect(shown(page)).to_have_text(["Q", "Half"])
    press(page, "New chat")
    press(page, "New chat")
    assert exchange(page, server, "Other", "B.").messages == [("user", "Other")]
    page.reload()
    for texts in (["Q", "Half"], ["Other", "B."]):
        press(page, "Previous chat")
        expect(shown(page)).to_have_text(texts)


def test_a_selection_outlives_the_tokens_that_follow(page, server):
    answer = ask(page, "Q")
    reply = server.reply()
    select = """node => {
        const text = node.firstChild;
        getSelection().setBaseAndExtent(text, 0, text, 4);
    }"""
    growing = [
        (".thoughts p", "reasoning_content", "Keep thinking", " more"),
        (".markdown > p", "content", "Keep **th", "is** more"),
        ("li p", "content", "\n\n- Keep this", "\n\n  more"),
        ("pre code", "content", "\n```\nKeep this", "\nmore\n```"),
    ]
    answer.locator(".thoughts").evaluate("details => details.open = true")
    for selector, field, start, rest in growing:
        reply.say(start, field)
        answer.locator(selector).get_by_text("Keep").evaluate(select)
        reply.say(rest, field)
        expect(answer.locator(selector).last).to_contain_text("more")
        assert page.evaluate("String(getSelection())") == "Keep", selector


def test_the_view_follows_an_answer_until_the_reader_scrolls_up_even_a_little(page, server):
    answer, scroller = ask(page, "Q"), page.locator("#scroller")
    reply = server.reply().say(LONG + "First end")
    expect(answer.get_by_text("First end")).to_be_in_viewport()
    top = scroller.evaluate("it => it.scrollTop -= 10")
    reply.finish("\n\n" + LONG)
    finished(answer)
    assert scroller.evaluate("it => it.scrollTop") == top
    page.reload()
    expect(scroller).to_have_js_property("scrollTop", top)
