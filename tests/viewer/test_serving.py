"""What the server refuses, what the command refuses, and what an export holds."""

import io
import json
import re
import signal
import socket
import subprocess
import sys
import traceback
from functools import partial
from urllib.parse import quote

import pytest
from PIL import Image

from rollwright.commands import main
from rollwright.runs.tracefile import TraceWriter
from rollwright.runtime.trace import Span
from rollwright.viewer import export
from rollwright.viewer.access import Access
from tests import tiny
from tests.viewer.rig import Viewer, add_step, append, begin, viewing, written

IMAGE = "rollouts/images/0.png"


def with_image(run, content=None):
    (run / IMAGE).parent.mkdir(parents=True, exist_ok=True)
    (run / IMAGE).write_bytes(content or tiny.picture(0))
    return run


def test_no_path_leads_to_a_file_that_is_not_one_of_the_runs_images(tmp_path):
    run = with_image(written(tmp_path / "run", 1))
    (outside := tmp_path / "outside.png").write_bytes(tiny.picture(1))
    (run / "rollouts/images/link.png").symlink_to(outside)
    (run / "rollouts/images/loop.png").symlink_to("loop.png")
    (run / "rollouts/images/page.png").write_text("<script></script>")
    names = ["../outside.png", "rollouts/images/../../../outside.png", str(outside), "run.json", "\0", "", "x" * 999]
    names += [f"rollouts/images/{name}.png" for name in ("link", "loop", "page")]
    paths = [f"/api/image?run=0&name={quote(name)}" for name in names]
    paths += ["/../outside.png", "/api/..%2Frun.json?run=0", "/run.json", f"/api/image?run=1&name={IMAGE}"]
    with viewing(run) as viewer:
        assert viewer.get(f"/api/image?run=0&name={IMAGE}")[:2] == (200, tiny.picture(0))
        assert {path: viewer.get(path)[0] for path in paths} == dict.fromkeys(paths, 404)
        for query in ("run=0&kind=../../x&step=1", "run=0&kind=train&step=../1", "run=-1&kind=train&step=1", ""):
            assert viewer.get(f"/api/groups?{query}")[0] == 400


def test_files_that_are_links_to_another_folder_count_as_missing(tmp_path):
    other, run = with_image(written(tmp_path / "other", 2)), begin(tmp_path / "run")
    TraceWriter(other).write(1, [Span("learn", 1, 2, "loop", "driver", {})])
    for name in ("metrics.jsonl", "ledger.jsonl", "rollouts", "trace.json"):
        (run / name).symlink_to(other / name)
    with viewing(run) as viewer:
        assert viewer.ask("curves")["train"]["steps"] == viewer.ask("steps")["train"] == []
        assert viewer.ask("groups", kind="train", step=1) == viewer.ask("timeline", step=1)["phases"] == []
        assert (viewer.ask("fates", step=1)[0]["groups"], viewer.ask("runs")[0]["latest"]) == ([], {})
        assert viewer.get(f"/api/image?run=0&name={IMAGE}")[0] == 404


def test_an_image_that_a_browser_cannot_show_is_converted(tmp_path):
    Image.new("RGB", (3000, 30)).save(file := io.BytesIO(), "TIFF")
    with viewing(with_image(begin(tmp_path / "run"), file.getvalue())) as viewer:
        _, body, headers = viewer.get(f"/api/image?run=0&name={IMAGE}")
    assert (headers["Content-Type"], Image.open(io.BytesIO(body)).size) == ("image/jpeg", (1280, 13))


def test_only_names_of_loopback_are_answered_and_under_a_strict_policy(tmp_path):
    hosts = {"localhost:9": 200, "[::1]:9": 200, "127.0.0.1": 200}
    hosts |= dict.fromkeys(["other.example", "localhost.example", "127.0.0.1.example", "192.0.2.1", "[::1"], 403)
    with viewing(begin(tmp_path / "run")) as viewer:
        assert {host: viewer.get("/api/runs", host)[0] for host in hosts} == hosts
        policy = viewer.get("/")[2]["Content-Security-Policy"]
    assert policy.startswith("default-src 'none'; script-src 'sha256-")
    assert "unsafe" not in policy


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "0.0.0.0"])
def test_every_request_needs_the_token(tmp_path, host):
    access = Access.when_listening_on(host)  # its rules alone: the server stays on loopback
    with viewing(with_image(begin(tmp_path / "run")), access=access) as viewer:
        for path in ("/?", "/api/runs?", "/api/curves?run=0", f"/api/image?run=0&name={IMAGE}"):
            given = ["", "&token=wrong", "&token=%C3%A9", f"&token={access.token}"]
            assert [viewer.get_bare(path + each)[0] for each in given] == [401, 401, 401, 200]
        assert viewer.address.endswith(f"/?token={access.token}")


def test_beyond_loopback_the_machines_own_names_are_answered(tmp_path):
    with viewing(begin(tmp_path / "run"), access=Access.when_listening_on("0.0.0.0")) as viewer:
        hosts = (socket.gethostname(), "192.0.2.1:80", "other.example")
        assert [viewer.get("/", host)[0] for host in hosts] == [200, 200, 403]


def test_bad_input_is_one_message(tmp_path, capsys):
    run, newer = begin(tmp_path / "runs/one"), begin(tmp_path / "newer")
    (newer / "run.json").write_text('{"format_version": 99}')
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, message in [
            ([tmp_path / "none"], "is not a run folder"),
            ([run / "run.json"], "is not a run folder"),
            ([run.parent], f"Did you mean {run}?"),
            ([run, newer], "has format 99"),
            ([run, "--port", taken.getsockname()[1]], "address already in use"),
            ([run, "--port", 70000], "from 0 to 65535"),
            ([run, "--export", run / "run.json"], "ends in .html"),
            ([run, "--export", tmp_path / "none/page.html"], "Cannot write"),
        ]:
            assert main(["view", *map(str, arguments)]) == 2
            (line,) = capsys.readouterr().err.splitlines()
            assert message in line


@pytest.mark.timeout(120)
def test_the_command_serves_until_it_is_interrupted(tmp_path):
    command = [sys.executable, "-m", "rollwright", "view", written(tmp_path / "run", 3), "--port", "0"]
    as_in_a_terminal = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=as_in_a_terminal) as process:
        try:
            assert Viewer(process.stdout.readline().split()[-1]).ask("runs")[0]["step"] == 3
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 130
        finally:
            process.kill()


def exported(run):
    path = run.parent / "page.html"
    assert main(["view", str(run), "--export", str(path)]) == 0
    return json.loads(re.search(r'type="application/json">(.*?)</script>', path.read_text("utf-8"))[1])


def test_an_export_holds_all_the_curves_and_a_sample_and_says_what_it_left_out(tmp_path, capsys):
    run = with_image(written(tmp_path / "run", 20))
    add_step(run, 21, images=[IMAGE], response="</script><!--")
    data = exported(run)
    (answers,) = data["runs"]
    assert (len(answers["curves"]["train"]["steps"]), answers["steps"]["train"]) == (21, [1, 6, 11, 16, 21])
    assert answers["group train 21 42"][0]["response"] == "</script><!--"
    assert answers[f"image {IMAGE}"].startswith("data:image/png;base64,")
    assert "10 groups: up to the first 8 in 5 of the 21 stored files" in data["statuses"][0]["left_out"]
    assert data["statuses"][0]["left_out"] in capsys.readouterr().out
    assert str(tmp_path) not in json.dumps(data)


def test_an_export_replaces_only_an_earlier_one_of_the_same_runs(tmp_path):
    first, second = (written(tmp_path / name, 1) for name in "ab")
    page, mine = tmp_path / "page.html", tmp_path / "mine.html"
    mine.write_text("my page")
    assert (main(["view", str(first), "--export", str(mine)]), mine.read_text()) == (2, "my page")
    assert [main(["view", str(run), "--export", str(page)]) for run in (first, first, second)] == [0, 0, 2]


def test_an_exports_errors_name_none_of_the_users_files(tmp_path):
    def grade(missing):
        (tmp_path / "my project" / missing).read_text()

    try:
        grade("answers.txt")
    except OSError as error:
        alone, grouped = ("".join(traceback.format_exception(each)) for each in (error, ExceptionGroup("g", [error])))
    command = f"{tmp_path}/bin/agent ended with exit status 1. See http://localhost/a/b, or 3/4/5"
    run = begin(tmp_path / "run")
    for step, text in enumerate((alone, grouped, command), 1):
        add_step(run, step, error=text, reward=None, conversations=[[{"role": "tool", "content": f"Error: {text}"}]])
        append(run / "ledger.jsonl", {"step": step, "group_id": 9, "fate": "failed", "reason": text})
    (answers,) = exported(run)["runs"]
    private = (tmp_path.name, "my project", "answers.txt", "test_serving.py", "read_text")
    assert [each for each in private if each in json.dumps(answers)] == []
    assert [answers[f"group train {step} {2 * step}"][0]["error"].strip() for step in (1, 3)] == [
        "FileNotFoundError: [Errno 2] No such file or directory: '⟨path⟩'",
        "⟨path⟩ ended with exit status 1. See http://localhost/a/b, or 3/4/5",
    ]


def test_an_export_leaves_out_groups_that_would_make_it_too_large(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "GROUP_BYTES", 20_000)
    add_step(run := written(tmp_path / "run", 1), 2, response="long " * 2000)
    data = exported(run)
    assert [len(data["runs"][0][f"groups train {step}"]) for step in (1, 2)] == [2, 0]
    assert "less 2 that were too large" in data["statuses"][0]["left_out"]
