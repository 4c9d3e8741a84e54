import threading

import pytest
from filelock import FileLock

from rollwright import InputError
from rollwright.runs import lock


@pytest.fixture(autouse=True)
def quick_beats(monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.05)


def test_a_dead_hosts_lock_does_not_block_a_resume(tmp_path):
    (tmp_path / ".holder").write_text("gone-host 7")
    with FileLock(tmp_path / ".lock"), lock.holding(tmp_path):  # as a file server that has not noticed would keep it
        second = lock.holding(tmp_path)
        with pytest.raises(InputError, match="A live run"):
            second.__enter__()
    assert not (tmp_path / ".holder").exists()


def test_a_live_run_on_another_host_is_seen_though_its_lock_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 5)
    (tmp_path / ".holder").write_text("other-host 7")
    threading.Timer(0.5, (tmp_path / ".holder").write_text, ["other-host 8"]).start()
    with pytest.raises(InputError, match="A live run"), lock.holding(tmp_path):
        pass
