from scripts.test_gpu import ROOT, Stage, run_all, speed_stages, stages


def test_the_stages_go_on_past_a_failure_and_a_hang_and_all_are_in_the_report(tmp_path):
    planned = [
        Stage("Hangs", ["-c", "import time; time.sleep(60)"], 0.2),
        Stage("Fails", ["-c", "import os; raise SystemExit(os.getcwd() + '/model')"], 60),
        Stage("Passes", ["-c", "import os; print('offline', os.environ['HF_HUB_OFFLINE'])"], 60),
        Stage("Not installed", ["-S", "-c", "import importlib.metadata as m; m.version('rollwright')"], 60),
    ]
    assert not run_all(planned, tmp_path / "new/report.md")
    text = (tmp_path / "new/report.md").read_text()
    for part in ("| Hangs | ran out of time |", "| Fails | failed |", "| Passes | passed |", "./model", "offline 1"):
        assert part in text
    assert "| Not installed | passed |" in text
    assert str(ROOT) not in text


def test_every_test_for_a_real_gpu_is_in_a_stage_and_the_limits_leave_ten_minutes():
    planned = stages(simulated=False)
    named = {each for stage in planned for each in stage.arguments}
    marks = "pytest.mark" + ".gpu", "usefixtures(" + '"cuda")', ", triton" + ")"
    files = [path for path in (ROOT / "tests/gpu").glob("test_*.py") if any(map(path.read_text().count, marks))]
    assert {f"tests/gpu/{path.name}" for path in files} == {each for each in named if each.startswith("tests/")}
    assert sum(stage.seconds for stage in planned) < 570
    assert sum(stage.seconds for stage in speed_stages()) < 570
