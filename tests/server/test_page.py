"""The chat page in headless Chromium, against a real server."""

import os
import re
import shutil

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from scripted import TEMPLATE, reciter
from serving import ask, serving
from tiny import typist

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
expect.set_options(timeout=30_000)

MARKDOWN = """# Title
Some **bold**, *slanted* and `a<b` text, with snake_case_name and 2 * 3 * 4.

3. three
   - inner
4. four

> quoted

| x | y |
|---|---|
| 1 | a\\|b |

```python
if a < b:
    print("**not bold**", "a line that is far too long for the width of any phone, and so must scroll")
```
"""
BAIT = "/bait"  # on the same server, whose log would show it
HOSTILE = f"""<script>window.hit = 1</script> <img src="{BAIT}" onerror="window.hit = 1">
![picture]({BAIT}) [link](javascript:window.hit=1) [link]({BAIT}) <{BAIT}> <a href="{BAIT}">a</a>
<iframe src="{BAIT}"></iframe><style>@import "{BAIT}";</style><meta http-equiv="refresh" content="0;{BAIT}">

```"><svg onload="window.hit = 1">
</code></pre><video poster="{BAIT}">
```
| <object data="{BAIT}"> | b |
|---|---|
"""
SCRIPTS = {
    "markdown": ["<think>", "Let me see.", "</think>", *MARKDOWN.partition("> quoted")],
    "hostile": [f"<think>{HOSTILE}</think>", HOSTILE],
    "question": ["Plain."],
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    cue = f"{{%- set cue = messages[-1].content if messages[-1].content in {list(SCRIPTS)} else none %}}"
    reciter(folder / "reciter", SCRIPTS, cue + TEMPLATE)
    typist(folder / "typist", max_position_embeddings=2**17)
    with serving(
        None, "--models-dir", folder, "--api-key", "key", "--temp", 0, HF_HUB_CACHE=str(folder / "hub")
    ) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, chromium_sandbox=os.getuid() != 0)


@pytest.fixture
def page(browser, server):
    with browser.new_context() as context:
        page, problems = context.new_page(), []
        page.on("pageerror", problems.append)
        page.on("console", lambda line: "Security Policy" in line.text and problems.append(line.text))
        page.on("request", lambda request: request.url.startswith(server.url) or problems.append(request.url))
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(server.url)
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type("key\n")
        expect(page.get_by_label("Model").locator("option")).to_have_text(["reciter", "typist"])
        yield page
        assert problems == []


def say(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")
    return ended(page)


def ended(page):
    expect(page.get_by_role("button", name="Send", exact=True)).to_be_visible()
    reply = page.get_by_role("article").last
    expect(reply.get_by_role("button", name="Retry")).to_be_visible()
    return reply


def test_markdown_thinking_and_speeds_on_a_phone(page):
    page.set_viewport_size({"width": 320, "height": 600})
    reply = say(page, "markdown")
    shown = {
        "h1": "Title",
        "strong": "bold",
        "em": "slanted",
        "p code": "a<b",
        "ol[start='3'] > li > ul > li": "inner",
        "blockquote": "quoted",
        "td:last-child": "a|b",
        "pre": re.search(r"python\n(.*)\n```", MARKDOWN, re.DOTALL)[1],
        ".thinking": "Let me see.",
    }
    assert {selector: reply.locator(selector).text_content() for selector in shown} == shown
    expect(reply).to_contain_text("snake_case_name and 2 * 3 * 4")
    expect(reply.locator("footer")).to_contain_text(re.compile(r"reciter · \d+ prompt tokens .* 7 generated"))
    expect(reply.get_by_text("Let me see.")).to_be_hidden()
    reply.get_by_text("Thinking").press("Enter")
    expect(reply.get_by_text("Let me see.")).to_be_visible()
    assert page.evaluate("[document.documentElement, scroller].every((one) => one.scrollWidth <= 320)")
    page.get_by_role("button", name="Chats").click()
    page.get_by_role("button", name="New chat").click()
    expect(page.get_by_label("Message", exact=True)).to_be_focused()


def test_nothing_that_is_written_runs_or_loads(page, server):
    reply = say(page, "hostile")
    expect(reply.locator(".answer")).to_contain_text("<script>window.hit = 1</script>")
    for link in reply.locator(".answer").get_by_text("link", exact=True).all():
        link.click()
    say(page, HOSTILE)
    page.reload()
    expect(page.get_by_role("article")).to_have_count(4)
    tags = page.evaluate("[...document.querySelectorAll('#messages *, #chat-list *')].map((one) => one.localName)")
    harmless = "article div footer button span details summary p figure figcaption pre code table tr th li"
    assert set(tags) <= set(harmless.split())
    assert (page.evaluate("window.hit"), BAIT in server.log) == (None, False)


def test_markdown_that_is_made_to_be_slow_is_drawn(page):
    """Any of these would take minutes if its time grew with the square of its length."""
    render = "async (text) => (await import('/page/markdown.js')).markdown(text).length"
    for piece in ["[", "[a](", "*a ", "**a ", "`", "`a``", "> ", "- ", "|\n", " ", "~~a", "_ _"]:
        assert page.evaluate(render, "a" + "\n" + piece * 200_000) >= 1


def test_stop_retry_and_edit_by_keyboard(page, server):
    page.get_by_label("Model").select_option("typist")
    page.get_by_label("Message", exact=True).focus()
    page.keyboard.type("go on\n")
    expect(page.locator("article[aria-busy] .answer")).to_contain_text(re.compile(r"\S"))
    page.keyboard.press("Escape")
    expect(ended(page)).to_contain_text("Stopped.")
    server.wait_for("tilewave_sequences_running", 0)

    page.get_by_label("Model").select_option("reciter")
    page.get_by_role("button", name="Retry").press("Enter")
    expect(ended(page).locator(".answer")).to_have_text("Plain.")
    say(page, "and more")
    page.get_by_role("button", name="Edit").first.press("Enter")
    page.keyboard.press("ControlOrMeta+a")
    page.keyboard.type("markdown\n")
    expect(ended(page).locator("h1")).to_have_text("Title")
    expect(page.get_by_role("article")).to_have_count(2)


def test_chats_are_kept_and_two_tabs_lose_nothing(page, server):
    say(page, "first")
    page.get_by_role("button", name="New chat").click()
    say(page, "second")
    other = page.context.new_page()
    other.goto(server.url)
    expect(other.get_by_role("article").first).to_contain_text("second")
    say(other, "in one tab")
    say(page, "in the other")
    page.reload()
    expect(page.locator("nav .title")).to_have_text(["second", "second", "first"])
    page.locator("nav .title").nth(1).click()
    expect(page.get_by_role("article").nth(2)).to_contain_text("in one tab")
    page.get_by_role("button", name="Delete first").click()
    expect(page.locator("nav .title")).to_have_count(2)


def test_an_image_reaches_the_server_and_its_refusal_is_shown(page, tmp_path):
    Image.new("RGB", (8, 8), "red").save(tmp_path / "red.png")
    (tmp_path / "a.svg").write_text("<svg/>")
    page.locator("#files").set_input_files([tmp_path / "red.png", tmp_path / "a.svg"])
    expect(page.get_by_role("status")).to_contain_text("a.svg is not a PNG")
    expect(page.locator("#attached img")).to_have_count(1)
    expect(say(page, "What is it?")).to_contain_text("this model cannot see images")
    assert page.locator("article img").evaluate("(image) => image.naturalWidth") == 8
    for name in ("Edit", "Remove", "Send again"):
        page.get_by_role("button", name=name).click()
    expect(ended(page).locator(".answer")).to_have_text("Plain.")


def test_only_the_pages_own_origin_is_let_in(tmp_path):
    typist(tmp_path)
    with serving(tmp_path, "--host", "127.0.0.1") as server:
        assert ask(server, "/v1/models", Origin=server.url)[0] == 200
        assert ask(server, "/v1/models", Origin="http://127.0.0.1:1")[0] == 403
        assert ask(server, "/v1/models", Origin="http://site.example", Host="site.example")[0] == 403
    with serving(tmp_path, "--no-webui") as server:
        assert ask(server, "/")[0] == 404
