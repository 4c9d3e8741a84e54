"""The page in headless Chromium. With ROLLWRIGHT_TEST_SCREENSHOTS set to a folder, each view is also saved there."""

import asyncio
import os
import re
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

import rollwright
from rollwright.commands import main
from rollwright.runs.logs import Logs
from rollwright.runs.tracefile import TraceWriter, read_step
from rollwright.runtime.trace import Span
from rollwright.viewer.access import Access
from tests import tiny
from tests.agents import rig
from tests.conftest import rows_of, small_run
from tests.contracts.test_plugins import Plain
from tests.viewer.rig import add_step, append, begin, evaluate, rollout, supervised, viewing, written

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


def click_line(page, title, step, value):
    """Click where a chart has this step and value."""
    over = chart(page, title).locator(".u-over")
    position = over.evaluate(
        """(over, [step, value]) => {
            const { plot } = [...charts].find((each) => each.plot?.over === over);
            return { x: plot.valToPos(step, "x"), y: plot.valToPos(value, "y") };
        }""",
        [step, value],
    )
    box = over.bounding_box()
    page.mouse.click(box["x"] + position["x"], box["y"] + position["y"])


def steps_on_show(page):
    expect(page.locator(".u-over").first).to_be_visible()
    return page.evaluate("() => { const { min, max } = [...charts][0].plot.scales.x; return [min, max]; }")


def search(page, text):
    page.fill("#search", text)
    page.press("#search", "Enter")
    settle(page)


def visit(page, address):
    """Open an address afresh, also where only the part after the # differs."""
    page.goto("about:blank")
    page.goto(address)
    settle(page)


def export_of(run):
    path = run.with_suffix(".html")
    assert main(["view", str(run), "--export", str(path)]) == 0
    return path.as_uri()


def seconds_in(legend):
    """A timeline's legend, as the seconds of each name."""
    entries = [re.fullmatch(r"(\D+)([\d.e-]+) (m?s)", text) for text in legend.locator("> span").all_text_contents()]
    return {each[1]: float(each[2]) / (1000 if each[3] == "ms" else 1) for each in entries if each}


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
        canvas = page.locator("canvas").last
        assert has_color(canvas, "2f6fdd")
        drag_across(page, canvas)
        expect(page.locator("#unzoom")).to_be_enabled()
        settle(page)
        canvas.click(position={"x": 300, "y": canvas.bounding_box()["height"] - 8})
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
    for view, drawn in (("curves", ".chart canvas"), ("ledger", ".tile"), ("timeline", ".tracks")):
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


def test_a_click_opens_the_run_the_set_and_the_step_of_the_line_under_it(page, tmp_path):
    first, second = written(tmp_path / "first", 6), written(tmp_path / "second", 4)
    for step in (0, 4):
        evaluate(second, step, "easy", **{"reward/mean": 0.9})
        evaluate(second, step, "hard", **{"reward/mean": 0.7})
    with viewing(first, second) as viewer:
        page.goto(f"{viewer.address}#search=nowhere&filter=truncated&set=easy")
        for step, value, run, response in [
            (4, 0.7, "second", "hard 4"),
            (1, 0.9, "second", "easy 0"),  # between two points of the line
            (6, 0.6, "first", "answer 12.1"),  # at the chart's edge
        ]:
            click_line(page, "Reward", step, value)
            expect(page.locator(".card .response").first).to_have_text(response)
            expect(page.locator(".run.chosen b")).to_have_text(run)
            expect(page.locator(".missing")).to_have_count(0)
            page.go_back()


def test_legends_and_headlines_say_what_their_figures_rest_on(page, tmp_path):
    run = begin(tmp_path / "run")
    for step in range(1, 7):
        add_step(run, step, {"response/mean_length": 40, "reward/failures": 0})
    evaluate(run, 0, accuracy=0.25, **{"reward/mean": 0.3})
    change = {"accuracy_change": 0.5, "accuracy_change_stderr": 0.1, "change_since": 0}
    evaluate(run, 4, accuracy=0.75, accuracy_stderr=0.09, **change, **{"reward/mean": 0.8, "reward/failures": 2})
    with viewing(run) as viewer:
        page.goto(viewer.address)
        settle(page, "headlines")
        reward = chart(page, "Reward")
        expect(reward.locator(".where")).to_have_text("step 6")
        expect(reward.locator(".legend > span")).to_have_text(["training0.6", "held-out0.8 at step 4"])
        expect(page.locator(".held-out > span")).to_have_text(
            ["25% → 75% ±9%", "24 prompts, at step 4", "+50% ±10% since step 0", "2 rollouts not scored"]
        )
        expect(page.locator(".figure", has_text="Length")).to_have_text("Length in tokens40 → 40")
        expect(page.locator("#add option", has_text="change")).to_have_text(
            ["held-out accuracy_change (holdout)", "held-out accuracy_change_stderr (holdout)"]
        )
        reward.locator(".u-over").hover()  # its middle
        expect(reward.locator(".where")).to_have_text("step 3")
        expect(reward.locator(".legend > span")).to_have_text(["training0.3", "held-out\N{EN DASH}"])


def test_search_finds_and_marks_what_is_shown_served_and_exported(page, tmp_path):
    call = {"id": "call_1", "type": "function", "function": {"name": "add", "arguments": {"expression": "1+(2"}}}
    prompt = [{"role": "assistant", "content": "an example"}, {"role": "user", "content": "a question"}]
    turns = [*prompt, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Größe"}]
    tokenizer = rig.byte_tokenizer("").backend_tokenizer
    tokenizer.save(str((run := begin(tmp_path / "run")) / "tokenizer.json"))
    ids = tokenizer.encode("my question").ids
    tokens = {"response_ids": ids, "logprobs": [-1] * len(ids), "versions": [0] * len(ids)}
    agent = rollout(1, 0, prompt=prompt, conversations=[turns], replies=[[0, 0, 2, 0]])
    append(run / "rollouts/train_rollout_1.jsonl", agent, rollout(2, 0, prompt="?", response="my question", **tokens))
    with viewing(run) as viewer:
        for address in (viewer.address, export_of(run)):
            visit(page, f"{address}#view=groups")
            for scope, text, groups, marked in [
                ("", "EXPRESSION", [1], "expression"),
                ("", "größe", [1], "Größe"),
                ("", "example", [1], "example"),  # in a folded message
                ("", "7", [1, 2], "7"),
                *(("", hidden, [], None) for hidden in ("function", "call_1", "data:1", "assistant")),
                ("model", "1+(", [1], "1+("),
                *(("model", given, [], None) for given in ("größe", "example", "7")),
                ("model", "question", [2], "question"),
            ]:
                if page.input_value("#scope") != scope:
                    page.select_option("#scope", scope)
                    settle(page)
                search(page, text)
                listed = page.locator(".item").evaluate_all("(items) => items.map((each) => each.id)")
                assert listed == [f"group-{each}" for each in groups], (address, text)
                assert set(page.locator("mark:visible").all_text_contents()) == ({marked} if marked else set())
            page.select_option("#shade", "logprob")
            settle(page, "search")
            assert "".join(page.locator(".token mark").all_text_contents()) == "question"
            expect(page.locator(".card .response")).to_have_text("my question")


def test_typing_swallows_no_click_and_a_search_is_one_entry_of_the_history(page, tmp_path):
    with viewing(written(tmp_path / "run", 2)) as viewer:
        visit(page, f"{viewer.address}#view=groups")
        entries = page.evaluate("history.length")
        search(page, "answer")
        assert page.evaluate("history.length") == entries + 1
        for box, typed, group in (("#search", "answer 4", 5), ("#step", "1", 4)):
            page.fill(box, typed)
            page.locator(f"#group-{group}").hover()
            page.mouse.down()
            settle(page)  # whatever leaving the box has set off
            page.mouse.up()
            expect(page.locator(".item.chosen")).to_have_id(f"group-{group}")
            settle(page)
        page.fill("#search", "5.1")
        page.select_option("#scope", "model")
        expect(page.locator("mark")).to_have_text(["5.1"])
        page.fill("#step", "1")
        page.press("#step", "Enter")
        expect(page.locator(".empty")).to_contain_text("of step 1")


def test_an_address_keeps_its_zoom_and_its_run_in_any_order_of_the_folders(page, tmp_path):
    first, second = written(tmp_path / "first", 11), written(tmp_path / "second", 11)
    TraceWriter(second).write(11, [Span("learn", 0, 4, "loop", "driver", {})])
    with viewing(first, second) as viewer, viewing(second, first) as swapped, viewing(first) as alone:
        visit(page, viewer.address)
        drag_across(page, chart(page, "Reward").locator(".u-over"))
        expect(page.locator("#unzoom")).to_be_visible()
        show(page, "timeline")
        page.click("#run-1")
        settle(page)
        drag_across(page, page.locator("canvas").first)
        expect(page.locator("#unzoom")).to_be_enabled()
        place = page.evaluate("location.hash")

        visit(page, swapped.address + place)
        expect(page.locator(".run.chosen b")).to_have_text("second")
        expect(page.locator("#unzoom")).to_be_enabled()
        show(page, "curves")
        assert steps_on_show(page) == pytest.approx([4, 8], abs=0.1)
        page.click("#unzoom")
        settle(page)
        assert steps_on_show(page) == [1, 11]

        visit(page, alone.address + place)
        expect(page.locator(".note")).to_have_text(
            "The address names the run second, which is not open. This is first."
        )


def test_an_export_says_so_when_it_shows_another_step_than_was_asked_for(page, tmp_path):
    address = export_of(written(tmp_path / "run", 21))
    visit(page, address)
    click_line(page, "Reward", 7, 0.7)
    for view in ("groups", "ledger", "timeline"):
        show(page, view)
        expect(page.locator("#step")).to_have_value("6")
        expect(page.locator(".missing")).to_have_text(
            "This export does not hold step 7 for this view. This is step 6, the nearest."
        )
    page.fill("#step", "15")
    page.press("#step", "Enter")
    expect(page.locator(".missing")).to_contain_text("This is step 16")
    page.click("#later")
    expect(page.locator(".missing")).to_have_count(0)


@pytest.fixture(scope="module")
def oversampled(tmp_path_factory, model_folder):
    """A real run whose filter drops group 1. Its second step trains only groups that the first has sampled."""
    sampled = []

    async def reward(response):
        sampled.append(response)
        while len(sampled) < 24:  # so that all six groups are sampled in the first step, however busy the machine is
            await asyncio.sleep(0.01)
        return len(set(response))

    settings = small_run(tmp_path_factory.mktemp("oversampled"), model_folder) | {"reward": reward}
    settings["rollout"] |= {
        "prompts_per_step": 2,
        "oversample": 3.0,
        "synchronous_steps": 0,
        "filter": lambda group: group.id != 1,
    }
    return rollwright.train(settings)


def test_a_steps_spans_add_up_to_its_time_with_the_engines_probe(page, oversampled):
    assert oversampled.metrics[1]["mismatch/probed"] == 1
    with viewing(oversampled.out) as viewer:
        visit(page, f"{viewer.address}#view=timeline&step=2")
        settle(page, "probe")
    took, spans = oversampled.metrics[1]["time/step"], seconds_in(page.locator(".legend", has_text="The step").first)
    assert spans.keys() - {"other"} == {"rollout", "learn", "publish", "probe"}
    assert sum(spans.values()) == pytest.approx(took, rel=0.01, abs=1e-3)
    number, unit = re.match(r"Step 2: (\S+) (m?s)", page.inner_text("h2")).groups()
    assert float(number) / (1000 if unit == "ms" else 1) == pytest.approx(took, rel=0.01)
    assert seconds_in(page.locator(".legend", has_text="After the step")).keys() == {"save"}


def test_a_headline_counts_every_failure_where_a_point_stands_for_several_steps(page, tmp_path):
    run = begin(tmp_path / "run")
    for step in range(1, 2002):
        row = {"reward/mean": 0, "reward/failures": {1990: 1, 2001: 2}.get(step, 0), "loss/teacher_kl": 0.5}
        append(run / "metrics.jsonl", {"step": step, **row})
    with viewing(run) as viewer:
        visit(page, viewer.address)
        expect(page.locator(".figure")).to_have_text(["Reward0 → 03 rollouts not scored", "KL to the teacher0.5 → 0.5"])


def test_a_group_has_no_signal_if_its_scores_differ_by_rounding_but_not_if_it_has_none(page, tmp_path):
    add_step(run := begin(tmp_path / "run"), 1)
    rounded = [rollout(4, at, reward={"score": score}) for at, score in enumerate([0.1 + 0.2, 0.3])]
    append(run / "rollouts/train_rollout_1.jsonl", *rounded, rollout(5, 0, reward=None))
    with viewing(run) as viewer:
        for name, groups in (("signal", ["group-2", "group-3"]), ("flat", ["group-4"])):
            visit(page, f"{viewer.address}#view=groups&filter={name}")
            assert [item.get_attribute("id") for item in page.locator(".item").all()] == groups


def test_time_that_no_span_covers_is_shown_and_a_nested_span_is_not_counted_twice(page, tmp_path):
    add_step(run := begin(tmp_path / "run"), 1, {"time/step": 5})
    spans = [("rollout", 0, 2), ("my filter", 1, 2), ("learn", 2, 3), ("evaluate", 6, 9)]
    TraceWriter(run).write(1, [Span(*each, "loop", "driver", {}) for each in spans])
    visit(page, f"{export_of(run)}#view=timeline")
    expect(page.locator("h2")).to_contain_text("Step 1: 5 s")
    assert list(map(seconds_in, page.locator(".legend").all())) == [
        {"rollout": 2, "learn": 1, "other": 2},
        {"evaluate": 3},
    ]


def test_dropped_and_held_over_groups_open_where_they_ended_served_and_exported(page, oversampled):
    ledger = rows_of(oversampled.out / "ledger.jsonl")
    (dropped,) = [row for row in ledger if row["fate"] == "filtered"]
    held_over = next(row["group_id"] for row in ledger if (row["step"], row["fate"]) == (2, "trained"))
    rows = rows_of(oversampled.out / f"rollouts/dropped_rollout_{dropped['step']}.jsonl")
    with viewing(oversampled.out) as viewer:
        tracks = [row["track"] for row in viewer.ask("timeline", step=1)["rollouts"]]
        for address in (viewer.address, export_of(oversampled.out)):
            visit(page, f"{address}#view=ledger")
            expect(page.locator("td")).to_have_text(["1", "filtered", dropped["reason"]])
            page.click(".tile[title^='Group 1,']")
            expect(page.locator(".prompt .flag")).to_have_text("filtered")
            settle(page, "dropped")
            assert sorted(page.locator(".card .response").all_text_contents()) == sorted(
                row["response"] or "An empty response." for row in rows
            )
            for group, kind, step in ((held_over, "train", 2), (1, "dropped", dropped["step"])):
                visit(page, f"{address}#view=timeline&step=1")
                canvas = page.locator("canvas").last
                share = (tracks.index(f"rollout {group}.0") + 0.5) / len(tracks)
                canvas.click(position={"x": 300, "y": share * canvas.bounding_box()["height"]})
                expect(page.locator(".item.chosen")).to_have_id(f"group-{group}")
                assert (page.input_value("#kind"), page.input_value("#step")) == (kind, str(step))


def test_a_real_run_is_followed_while_it_trains_and_after_it_is_resumed(page, run_settings):
    has_stepped, may_go_on = threading.Event(), threading.Event()

    def hold(step):
        has_stepped.set()
        may_go_on.wait(120)

    def after_a_poll(selector):
        page.clock.fast_forward(2000)
        return expect(page.locator(selector).first)

    page.clock.install()
    # An engine with weights of its own is sent them at a resume, which leaves spans.
    settings = run_settings | {"callbacks": {"on_step": [hold]}, "engine": {"kind": Plain}}
    with ThreadPoolExecutor(1) as thread:
        training = thread.submit(rollwright.train, settings)
        training.add_done_callback(lambda _: has_stepped.set())
        assert has_stepped.wait(300)
        with viewing(settings["out"]) as viewer:
            try:
                visit(page, viewer.address)
                settle(page, "live")
                expect(page.locator(".run")).to_contain_text("step 1 of 2training")
            finally:
                may_go_on.set()
            training.result(300)
            after_a_poll(".where").to_have_text("step 2")
            after_a_poll(".live").to_have_count(0)
            timeline = viewer.ask("timeline", step=2)

            result = thread.submit(rollwright.train, settings, steps=3).result(300)
            after_a_poll(".run").to_contain_text("step 3 of 3")
            after_a_poll(".where").to_have_text("step 3")
            settle(page)
            assert steps_on_show(page) == [1, 3]
            show(page, "ledger")
            expect(page.locator("h2").first).to_have_text("12 groups drawn by step 3, and each is accounted for")
            expect(page.locator(".tile")).to_have_count(12)
            # The resume's own start is in the trace, and does not stretch the step that it went on from.
            assert read_step(result.out, 2) != read_step(result.out, 2, with_resumes=False)
            assert viewer.ask("timeline", step=2) == timeline


def test_a_supervised_run_leads_with_its_loss_and_shows_demonstrations(page, tmp_path):
    run = supervised(tmp_path / "run", 4)
    with viewing(run) as viewer:
        for address in (viewer.address, export_of(run)):
            visit(page, f"{address}#shade=logprob")
            settle(page, "supervised-curves")
            expect(page.locator(".run .flag")).to_have_text("supervised")
            expect(page.locator(".figure")).to_have_text(
                [
                    "Loss2 → 0.5",
                    "Held-out loss2.5 → 0.7520 prompts, at step 4",
                    "Length in tokens2 → 2",
                    "A step takes2 s",
                    "Of that, learning75%",
                ]
            )
            expect(page.locator(".chart h2").first).to_have_text("Lossstep 4")
            expect(chart(page, "Loss").locator(".legend > span")).to_have_text(["training0.5", "held-out0.75"])
            click_line(page, "Loss", 4, 0.75)
            expect(page.locator(".missing")).to_contain_text("any held-out rollouts. These are the trained ones.")
            expect(page.locator(".card")).to_have_text("Demonstration2 tokensanswer 8.0")
            page.click("#group-9")
            expect(page.locator(".card .written .text")).to_have_text(["assistant 1", "assistant 3"])
            settle(page, "supervised-groups")
            expect(page.locator(".failed, .score, #shade, .token")).to_have_count(0)
            expect(page.locator("#filter option")).to_have_text(["all", "with tool calls"])
