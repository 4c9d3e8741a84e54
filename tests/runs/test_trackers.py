import struct
import sys
import threading

from tensorboardX import SummaryWriter
from tensorboardX.proto.event_pb2 import Event

import rollwright
from rollwright.runs import trackers


def test_both_trackers_get_every_step_and_evaluation(run_settings, monkeypatch, tmp_path):
    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "CACHE_DIR": tmp_path,
        "CONFIG_DIR": tmp_path,
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    result = rollwright.train(**run_settings, eval={"holdout": 0.2}, log={"tensorboard": True, "wandb": "mine"})
    (file,) = (result.out / "tensorboard").iterdir()
    data, scalars = file.read_bytes(), {}
    while data:  # a record is its length, a checksum, its bytes and another checksum
        (size,) = struct.unpack("<Q", data[:8])
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        scalars |= {(value.tag, event.step): value.simple_value for value in event.summary.value}
    assert [scalars["tokens/generated", step] for step in (1, 2)] == [row["tokens/generated"] for row in result.metrics]
    assert {step for tag, step in scalars if tag == "eval/holdout/accuracy"} == {0, 2}
    (stored,) = result.out.glob("wandb/offline-run-*/*.wandb")
    assert b"eval/holdout/accuracy" in stored.read_bytes()


def test_a_tracker_that_is_missing_fails_or_hangs_does_not_stop_the_run(run_settings, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.setattr(trackers, "_CLOSING_SECONDS", 0.2)
    released = threading.Event()
    for steps, flush in ((2, lambda *_: 1 / 0), (3, lambda *_: released.wait())):
        monkeypatch.setattr(SummaryWriter, "flush", flush)
        result = rollwright.train(**run_settings | {"steps": steps}, log={"tensorboard": True, "wandb": "mine"})
        assert len(result.metrics) == steps
    released.set()
    for reason in ("Install `rollwright[wandb]`", "ZeroDivisionError", "did not finish"):
        assert reason in caplog.text
