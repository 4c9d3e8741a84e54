import subprocess
import sys

SCRIPT = """
import asyncio, cProfile, time
from rollwright.runtime.executor import Lane, SideLoop

async def main():
    lane = Lane(SideLoop())
    try:
        await lane.call(lambda: time.sleep(0.2), {}, lambda: asyncio.timeout(0.05))
    except TimeoutError:
        print("late")
    print(await lane.call(lambda: 7, {}))

cProfile.Profile().runcall(asyncio.run, main())
"""


def test_a_users_function_can_run_and_time_out_under_a_profiler():
    assert subprocess.check_output([sys.executable, "-c", SCRIPT], text=True, timeout=30).split() == ["late", "7"]
