"""Real runs on Ray, as commands, in which processes are killed and frozen."""

import signal

import psutil
import pytest

from tests import tiny
from tests.cluster.rig import (
    check_all_gone,
    check_books,
    has_two_engines_after,
    launch,
    lives,
    marked,
    metrics,
    nodes,
    strike,
    wait_for,
)
from tests.conftest import rows_of

__all__ = ["launch", "nodes"]
pytestmark = [pytest.mark.cluster, pytest.mark.long]

STEPS = 60
TRAIN = "rollwright", "train", "run.toml"


def test_a_run_on_two_nodes_outlives_a_killed_engine_a_frozen_one_and_a_killed_rank(launch, nodes, tmp_path):
    (address, variables), out = nodes(2, 2), tmp_path / "run"
    flags = "--cluster.learners", "2", "--cluster.engines", "2", "--cluster.colocate", "false", "--cluster.scorers", "1"
    run = launch(*TRAIN, *flags, "--cluster.address", address, steps=STEPS, **variables)

    wait_for(lambda: metrics(out), run)
    names = "learner-0", "learner-1", "engine-0", "engine-1"
    assert len({lives(out, name)[0][1] for name in names}) == 2
    strike(out, "engine-0", signal.SIGKILL)
    wait_for(lambda: has_two_engines_after(out, 1), run)
    strike(out, "engine-1", signal.SIGSTOP)
    wait_for(lambda: has_two_engines_after(out, 2), run)
    wait_for(lambda: len(metrics(out)) % 3 == 1, run)
    strike(out, "learner-1", signal.SIGKILL)
    (tmp_path / "slow").unlink()
    output = run.communicate(timeout=400)[0]
    assert run.returncode == 0, output
    assert "learner-1 has died" in output
    check_books(out, STEPS)
    check_all_gone(out, *names, "scorer-0")

    watched = rows_of(tmp_path / "watched.jsonl")
    assert all(row["nodes"] for row in watched)  # what lies in the driver's own memory is on no node
    assert max(row["pieces"] for row in watched) > 1
    assert max(row["held"] for row in watched) < 16 * STEPS / 2  # each step trains 16 rollouts, so a leak passes it


def lose_node_of(out, name):
    """Its raylet and all that it has started end at once, and its object store with them."""
    raylet = psutil.Process(int(lives(out, name)[-1][0])).parent()
    assert raylet.name() == "raylet" and raylet in marked(str(out.parent))
    for process in (raylet, *raylet.children(recursive=True)):
        process.kill()


@pytest.mark.parametrize(
    ("family", "engines", "restarts"),
    [("llama", 1, 0), ("llama", 2, 5), ("qwen3_moe", 2, 5)],
)
def test_a_run_moves_to_a_spare_node_when_an_engines_is_lost(launch, nodes, tmp_path, family, engines, restarts):
    (address, variables), out = nodes(0, *[1] * (engines + 2)), tmp_path / "run"
    flags = "--cluster.colocate", "false", "--cluster.address", address, "--checkpoint.every", "1000"
    sizes = "--cluster.engines", str(engines), "--engine.max-restarts", str(restarts)
    run = launch(*TRAIN, *flags, *sizes, steps=20 * engines, family=family, **variables)
    wait_for(lambda: len(metrics(out)) >= 2, run)
    lose_node_of(out, last := f"engine-{engines - 1}")
    wait_for(lambda: len(lives(out, "learner-0")) == 2, run)
    (tmp_path / "slow").unlink()
    output = run.communicate(timeout=300)[0]
    assert run.returncode == 0, output
    assert len({node for _, node in lives(out, last)}) == 2
    if family == "llama":  # it has no routes to lose, so it saves first, and no step is made twice
        assert "is lost, and its engines with it" in output
        assert output.count("step  1/") == 1
    else:
        assert "routes are gone" in output or metrics(out)[-1]["groups/expired"], output
    check_books(out, 20 * engines, lost_node=True)
    check_all_gone(out, "learner-0", "engine-0", last)


def test_without_a_spare_node_the_run_stops_and_a_smaller_one_resumes_it(launch, nodes, tmp_path):
    (address, variables), out = nodes(0, 1, 1), tmp_path / "run"
    flags = "--cluster.address", address, "--cluster.timeout", "30"
    run = launch(*TRAIN, *flags, "--cluster.colocate", "false", steps=20, **variables)
    wait_for(lambda: len(metrics(out)) >= 4, run)
    lose_node_of(out, "learner-0")
    (tmp_path / "slow").unlink()
    output = run.communicate(timeout=300)[0]
    assert run.returncode == 1, output
    assert "needs 2 CPUs" in output and "goes on from the checkpoint" in output
    output = (run := launch(*TRAIN, *flags, steps=20, **variables)).communicate(timeout=300)[0]
    assert run.returncode == 0, output
    check_books(out, 20)


def test_a_run_outlives_a_frozen_rank(launch, tmp_path):
    out = tmp_path / "run"
    run = launch(*TRAIN, "--cluster.learners", "2", "--cluster.timeout", "15", steps=12)
    wait_for(lambda: len(metrics(out)) >= 4, run)
    strike(out, "learner-1", signal.SIGSTOP)
    (tmp_path / "slow").unlink()
    output = run.communicate(timeout=300)[0]
    assert run.returncode == 0, output
    assert "learner-1 has not answered" in output
    check_books(out, 12)
    wait_for(lambda: not marked(str(tmp_path)), seconds=10)


def test_a_private_ray_stays_on_loopback_and_goes_with_its_killed_launcher(launch, tmp_path):
    (tmp_path / "image.png").write_bytes(tiny.picture(0))
    (tmp_path / "rows.jsonl").write_text('{"prompt": "<image>?", "images": ["image.png"]}\n' * 50)
    command = "rollwright", "train", "run.toml", "--cluster.learners", "1"
    run = launch(*command, family="qwen3_5_moe", RAY_ADDRESS="127.0.0.1:1")
    assert wait_for(lambda: metrics(tmp_path / "run"), run)[0]["mismatch/max_abs"] < 5e-4
    listening = [
        each for process in marked(str(tmp_path)) for each in process.net_connections() if each.status == "LISTEN"
    ]
    assert {each.laddr.ip.removeprefix("::ffff:") for each in listening} == {"127.0.0.1"}
    run.kill()
    wait_for(lambda: not marked(str(tmp_path)), seconds=10)
    assert {row["inputs"] for row in rows_of(tmp_path / "watched.jsonl")} == {"DeferredInputs"}
