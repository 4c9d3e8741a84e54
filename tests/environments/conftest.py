import pytest

from tests.environments.rig import PACKAGES


@pytest.fixture(autouse=True)
def importable_packages(monkeypatch):
    monkeypatch.syspath_prepend(PACKAGES)
