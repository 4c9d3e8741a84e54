import pytest

from rollwright import RunError
from rollwright.core.types import Mismatch, Update
from rollwright.runs.guard import Guard


def check(guard, k3_kl=0.0, *, max_abs=0.0, finite=True):
    mismatch = Mismatch(100, 0.0, k3_kl, max_abs)
    guard.check_step(1, Update({}, mismatch, None, finite), mismatch)


@pytest.mark.parametrize(("fault", "message"), [({"k3_kl": 0.06}, "likely causes"), ({"finite": False}, "NaN")])
def test_only_three_bad_steps_in_a_row_stop_a_run(fault, message):
    guard = Guard(0.05, float32=False)
    for options in (fault, fault, {}, fault, fault):
        check(guard, **options)
    with pytest.raises(RunError, match=message):
        check(guard, **fault)


@pytest.mark.parametrize(
    ("float32", "k3_kl", "max_abs", "warns"),
    [(False, 0.004, 0.3, False), (False, 0.006, 0.3, True), (True, 0, 4e-4, False), (True, 0, 6e-4, True)],
)
def test_a_gap_under_the_limit_may_still_be_warned_of(caplog, float32, k3_kl, max_abs, warns):
    check(Guard(0.05, float32=float32), k3_kl, max_abs=max_abs)
    assert ("more than usual" in caplog.text) == warns
    assert ('try model.dtype = "float32"' in caplog.text) == (warns and not float32)


def test_a_step_that_measured_nothing_is_no_strike(caplog):
    guard = Guard(0.05, float32=False)
    check(guard, 0.06)
    for step in (2, 3):
        guard.check_step(step, Update({}, None, None), None)
    assert caplog.text.count("disagree") == 1
