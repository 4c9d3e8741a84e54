"""The page in headless Chromium. With ROLLWRIGHT_TEST_SCREENSHOTS set to a folder, each view is also saved there."""

import os
import re
import shutil
import time
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

import rollwright
from rollwright.commands import main
from rollwright.runs.logs import Logs
from rollwright.runs.tracefile import TraceWriter
from rollwright.runtime.trace import Span
from rollwright.viewer.access import Access
from tests import tiny
from tests.agents import rig
from tests.conftest import rows_of
from tests.viewer.rig import add_step, append, begin, viewing, written

pytestmark = pytest.mark.browser
expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    if not (program := next(filter(None, map(shutil.which, ("chromium", "google-chrome", "chromium-browser"))), None)):
        pytest.skip("no Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    """A test fails if the page throws, breaks its own policy, or asks anyone but the viewer for anything."""
    page, faults = browser.new_page(viewport={"width": 1360, "height": 900}), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("request", lambda each: each.url.startswith(("http://127.0.0.1:", "file:")) or faults.append(each.url))
    yield page
    page.close()
    # The viewer stops before the page does, whose next poll may then fail.
    assert not [each for each in faults if "ERR_CONNECTION" not in str(each)]


def settle(page, screenshot=None):
    expect(page.locator("main")).to_have_attribute("aria-busy", "false")
    expect(page.locator(".broken")).to_have_count(0)
    if screenshot and (folder := os.environ.get("ROLLWRIGHT_TEST_SCREENSHOTS")):
        page.screenshot(path=Path(folder) / f"{screenshot}.png")


def show(page, view, screenshot=None):
    page.click(f"#tab-{view}")
    settle(page, screenshot)


def chart(page, title):
    return page.locator(".chart").filter(has=page.locator("h2", has_text=re.compile(f"^{title}(Remove)?step")))


def has_color(canvas, color):
    """Whether some pixel has it."""
    return canvas.evaluate(
        """(canvas, [r, g, b]) => canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data
            .some((red, at, all) => at % 4 === 0 && red === r && all[at + 1] === g && all[at + 2] === b)""",
        list(bytes.fromhex(color)),
    )


def drag_across(page, element):
    box = element.bounding_box()
    page.mouse.move(box["x"] + 0.3 * box["width"], box["y"] + 5)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.7 * box["width"], box["y"] + 5, steps=3)
    page.mouse.up()


def test_a_real_run_shows_its_curves_groups_ledger_and_timeline(page, run_settings, tmp_path):
    def reward(response):
        vowels = sum(letter in "aeiou" for letter in response)
        return {"score": vowels / 4, "accuracy": vowels > 1, "vowels": vowels}

    result = rollwright.train(run_settings, steps=4, reward=reward, eval={"holdout": 0.2, "every": 2})
    rows = rows_of(result.out / "rollouts/train_rollout_4.jsonl")
    with viewing(result.out, written(tmp_path / "other", 6)) as viewer:
        page.goto(viewer.address)
        settle(page, "curves")
        assert all(has_color(chart(page, "Reward").locator("canvas"), color) for color in ("2f6fdd", "e8762c"))
        for title in ("Held-out accuracy", "Parts of the reward", "Truncated", "Staleness in versions", "Memory"):
            expect(chart(page, title).locator("canvas")).to_be_visible()
        entropy = float(chart(page, "Entropy").locator(".legend b").inner_text())
        assert entropy == pytest.approx(result.metrics[-1]["policy/entropy"], rel=0.01)
        expect(page.locator(".warning code")).to_have_text(["rollout.max_new_tokens", "data.system_prompt"])
        page.select_option("#add", "optim/lr")
        expect(chart(page, "optim/lr").locator(".legend b")).to_have_text("0.001")
        drag_across(page, chart(page, "Reward").locator(".u-over"))
        page.click("#unzoom")
        expect(page.locator("#unzoom")).to_have_count(0)

        show(page, "groups")
        expect(page.locator(".item")).to_have_count(4)
        assert sorted(page.locator(".card .response").all_text_contents()) == sorted(
            row["response"] or "An empty response." for row in rows[:4]
        )
        page.select_option("#shade", "logprob")
        settle(page, "groups")
        card = page.locator(".card", has_text=f"Rollout {rows[0]['rollout_id']}")
        titles = [each.get_attribute("title") for each in card.locator(".token").all()]
        assert [float(title.split()[1].rstrip(",")) for title in titles] == pytest.approx(rows[0]["logprobs"], rel=0.01)
        expect(card.locator(".fact").last).to_have_text(f"vowels {rows[0]['reward']['vowels']}")
        page.fill("#search", wanted := max((row["response"] for row in rows[4:]), key=len).strip())
        page.press("#search", "Enter")
        expect(page.locator(".card")).to_have_count(1)
        expect(page.locator(".prompt h2")).to_contain_text(
            next(r["prompt_id"] for r in rows if wanted in r["response"])
        )
        page.fill("#search", "")
        page.press("#search", "Enter")
        page.select_option("#filter", "best")
        expect(page.locator(".item")).to_have_count(4)
        best = max(row["reward"]["score"] for row in rows[:4])
        expect(page.locator(".card .score")).to_have_text(
            [f"{best:g}"] * [r["reward"]["score"] for r in rows[:4]].count(best)
        )

        page.select_option("#kind", "eval")
        settle(page)
        page.click("#follow")
        expect(page.locator(".card h3 button")).to_have_text(["Step 0", "Step 2", "Step 4"])
        settle(page, "prompt")

        show(page, "ledger", "ledger")
        expect(page.locator("h2").first).to_have_text("16 groups drawn by step 4, and each is accounted for")
        page.locator(".tile").nth(5).click()
        expect(page.locator("#step")).to_have_value("3")
        expect(page.locator(".item.chosen")).to_have_id("group-9")

        show(page, "timeline", "timeline")
        expect(page.locator("h2")).to_contain_text("16 rollouts")
        for name in ("prefill", "decode", "reward", "learn", "publish", "forward and backward", "optimizer"):
            expect(page.locator(".panel")).to_contain_text(name)
        lanes = page.locator("canvas").last
        assert has_color(lanes, "2f6fdd")
        drag_across(page, lanes)
        expect(page.locator("#unzoom")).to_be_enabled()
        lanes.click(position={"x": 300, "y": lanes.bounding_box()["height"] - 8})
        expect(page.locator(".item.chosen")).to_have_id("group-11")


def test_a_vision_run_shows_its_images_served_with_a_token_and_exported(page, run_settings, folder_of, tmp_path):
    data = [{"prompt": f"{index} <image>?", "images": [tiny.picture(index, 16, 24)]} for index in range(4)]
    result = rollwright.train(run_settings, steps=1, data=data, model={"name": folder_of("idefics3")})
    assert main(["view", str(result.out), "--export", str(tmp_path / "page.html")]) == 0
    with viewing(result.out, access=Access.when_listening_on("0.0.0.0")) as viewer:
        for address, name in ((viewer.address, "vision"), ((tmp_path / "page.html").as_uri(), "export")):
            page.goto(address)
            show(page, "groups")
            expect(page.locator(".prompt img")).to_have_js_property("naturalWidth", 24)
            page.select_option("#shade", "version")
            expect(page.locator(".shades .token")).to_have_text("version 0")
            settle(page, name)
    expect(page.locator(".note")).to_contain_text("Of the rollouts it has 4 groups")
    page.fill("#search", "2 <IMAGE>")
    page.press("#search", "Enter")
    expect(page.locator(".item")).to_have_count(1)
    page.click("#follow")
    expect(page.locator(".card h3 button")).to_have_text("Step 1")
    for view, drawn in (("curves", ".chart canvas"), ("ledger", ".tile"), ("timeline", ".lanes")):
        show(page, view)
        expect(page.locator(drawn).first).to_be_visible()


def test_an_agent_run_shows_its_turns_and_tool_calls_and_shades_each_reply(page, tmp_path):
    def look() -> str:
        """Look."""
        time.sleep(0.02)  # some pixels of the timeline, of which a shorter span can cover one
        return "x"

    example = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "z"}]
    result = rollwright.train(
        out=tmp_path / "run",
        steps=1,
        model={"name": rig.save_caller(tmp_path / "caller"), "device": "cpu"},
        data=[{"prompt": [*example, {"role": "user", "content": "?"}], "label": letter} for letter in "xyz"],
        rollout={"prompts_per_step": 3, "samples_per_prompt": 6, "max_new_tokens": 40},
        agent={"tools": [look]},
        reward=lambda rollout: rollout.length / 10,
    )
    row = next(row for row in rows_of(result.out / "rollouts/train_rollout_1.jsonl") if row["counts"]["turns"] > 1)
    with viewing(result.out) as viewer:
        page.goto(f"{viewer.address}#view=groups&filter=tools&group={row['group_id']}")
        settle(page, "agent")
        card = page.locator(".card", has_text=f"Rollout {row['rollout_id']}")
        expect(card.locator(".call")).to_have_text(["look {}"] * row["counts"]["tool_calls"])
        expect(card.locator(".message.tool").first).to_have_text("tool: lookx")
        page.select_option("#shade", "logprob")
        settle(page, "agent-shaded")
        assert [each.locator(".token").count() for each in card.locator(".message").all()] == row["replies"][0]
        expect(card.locator("summary")).to_have_text("3 earlier messages")
        show(page, "timeline", "agent-timeline")
        assert has_color(page.locator("canvas").last, "e8762c")


def test_markup_and_escapes_stay_text_wherever_they_come_from(page, tmp_path):
    text = "</script><img src=x onerror=\"document.title='run'\"><i>&amp;</i> [bold red]a[/] \x1b[31mb\u202e"
    shown = text.replace("\x1b", "⟨U+1b⟩").replace("\u202e", "⟨U+202e⟩")
    tokenizer = rig.byte_tokenizer("").backend_tokenizer
    ids = tokenizer.encode(text).ids
    tokenizer.save(str((run := begin(tmp_path / "<i>run", model={"name": text})) / "tokenizer.json"))
    fields = dict.fromkeys(("response", "prompt", "label", "error", "finish_reason", "source"), text)
    tokens = {"response_ids": ids, "logprobs": [None] * len(ids), "versions": [0] * len(ids)}
    add_step(run, 1, {f"reward/parts/{text}": 1}, **fields, **tokens, reward={"score": None, text: text})
    call = {"function": {"name": text, "arguments": {"innerHTML": text}}}
    turns = [
        {"role": "assistant", "content": text, "tool_calls": [call]},
        {"role": text, "content": {"innerHTML": text}},
    ]
    add_step(run, 2, conversations=[turns], prompt={"innerHTML": text}, error={"innerHTML": text})
    append(run / "ledger.jsonl", {"step": 2, "group_id": 9, "prompt_id": text, "fate": "failed", "reason": text})
    TraceWriter(run).write(1, [Span(text, 1, 2, track, text, {text: text}) for track in ("loop", "rollout 2.0")])
    assert main(["view", str(run), "--export", str(tmp_path / "page.html")]) == 0
    with viewing(run) as viewer:
        for address in (viewer.address, (tmp_path / "page.html").as_uri()):
            for state, where in [
                ("view=curves", ".legend:has-text('script')"),
                ("view=groups&step=1", ".card .response"),
                ("view=groups&step=1&shade=logprob", ".card .response"),
                ("view=groups&step=2", ".call"),
                ("view=follow&prompt=data:0", ".card .response"),
                ("view=ledger", "table"),
                ("view=timeline&step=1", ".legend"),
            ]:
                page.goto(f"{address}#{state}")
                settle(page)
                expect(page.locator(where).first).to_contain_text(shown)
                expect(page.locator("img, i")).to_have_count(0)
            assert page.title() == "<i>run – Rollwright"  # noqa: RUF001


def test_the_page_keeps_up_with_a_run_from_its_start_and_through_a_resume(page, tmp_path):
    page.clock.install()

    def after_a_poll(selector):
        page.clock.fast_forward(2000)
        return expect(page.locator(selector).first)

    with viewing(run := begin(tmp_path / "run", log={"rollouts_every": 0})) as viewer:
        page.goto(viewer.address)
        for view, words in [("ledger", "No step"), ("timeline", "nothing"), ("groups", "log.rollouts_every")]:
            show(page, view)
            expect(page.locator(".empty")).to_contain_text(words)
        show(page, "curves")
        add_step(run, 1)
        after_a_poll(".chart .legend b").to_have_text("0.1")
        add_step(run, 2)
        after_a_poll(".chart .legend b").to_have_text("0.2")
        show(page, "groups")
        add_step(run, 3)
        after_a_poll("#latest").to_have_text("Latest: 3")
        expect(page.locator("#step")).to_have_value("2")  # the reader is not moved on
        Logs(run).roll_back(1)
        after_a_poll("#step").to_have_value("1")
    after_a_poll(".warning").to_contain_text("no longer live")
