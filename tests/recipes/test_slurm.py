"""The job script, with stand-ins for Slurm's commands and for the run."""

import os
import signal
import socket
import subprocess

import pytest

from rollwright.commands import main

STAND_INS = {
    "scontrol": 'echo "scontrol $*" >> calls; [ "$1" = show ] && printf "127.0.0.1\\nsecond\\n"; true',
    "srun": 'echo "srun $* token=${#RAY_AUTH_TOKEN}" >> calls; exec sleep 60 >/dev/null',
    "rollwright": """
        trap 'sleep 0.3; echo saved >> calls; exit 130' USR1
        until [ "$(grep -c srun calls)" = 2 ]; do sleep 0.05; done
        echo "rollwright $*" >> calls; echo running
        [ "$2" = "my short.toml" ] || while true; do sleep 0.05; done
    """,
}


@pytest.mark.parametrize("is_preempted", [False, True])
def test_the_job_forms_one_cluster_and_is_requeued_only_after_a_signal_and_a_save(tmp_path, is_preempted):
    assert main(["init", "slurm", str(tmp_path)]) == 0
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job_id = next(each for each in range(os.getpid(), os.getpid() + 99) if is_free(20000 + each % 10000))
    address, config = f"127.0.0.1:{20000 + job_id % 10000}", "long.toml" if is_preempted else "my short.toml"
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": str(job_id), "SLURM_JOB_NODELIST": "two"}
    with (
        socket.create_server(("127.0.0.1", 20000 + job_id % 10000)),
        subprocess.Popen(["bash", "job.sbatch", config], cwd=tmp_path, env=variables, stdout=subprocess.PIPE) as job,
    ):
        assert job.stdout.readline() == b"running\n"
        if is_preempted:
            job.send_signal(signal.SIGUSR1)
        assert job.wait(30) == 130 * is_preempted
    calls = (tmp_path / "calls").read_text()
    assert "--nodelist=127.0.0.1 ray start --block --head" in calls
    assert f"--nodelist=second ray start --block --address={address} token=64" in calls
    assert calls.endswith(
        f"rollwright train {config} --cluster.address {address}\n"
        + f"saved\nscontrol requeue {job_id}\n" * is_preempted
    )


def is_free(port):
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True
