import io

from rich.console import Console

from rollwright.runs import terminal as terminal_module
from rollwright.runs.terminal import Terminal


def shown(act, *, live, quiet=False):
    console = Console(file=io.StringIO(), force_terminal=live, force_interactive=live, width=100, _environ={})
    terminal = Terminal(console=console, quiet=quiet)
    with terminal.showing():
        act(terminal)
    return console.file.getvalue()


def generate(terminal):
    terminal.begin("generating", 64, "rollouts")
    terminal.count_tokens(1200)
    terminal.advance(3)


def test_a_terminal_gets_a_live_bar():
    assert "generating: 3/64 rollouts, 1,200 tokens" in shown(generate, live=True)


def test_without_a_terminal_a_long_phase_gets_plain_lines(monkeypatch):
    assert shown(generate, live=False) == ""
    monkeypatch.setattr(terminal_module, "_PLAIN_PROGRESS_SECONDS", -1)
    assert shown(generate, live=False).endswith("\n  generating: 3/64 rollouts, 1,200 tokens\n")


def test_a_steps_line_says_how_long_is_left():
    row = {"step": 3, "reward/mean": 0.5, "response/mean_length": 99.6, "response/truncated": 0.25}
    line = shown(lambda terminal: terminal.step(row | {"tokens/per_second": 1500, "time/step": 40}, 100), live=False)
    assert line == "step   3/100  reward 0.500  length 100  truncated 25%  1,500 tok/s  40.0s  1h04m left\n"


def test_users_text_stays_text_and_warnings_get_past_quiet():
    def act(terminal):
        terminal.say("hidden")
        terminal.warn("[red]:smile:\x1b[2J")

    assert shown(act, live=False, quiet=True) == "warning: [red]:smile:\\x1b[2J\n"
