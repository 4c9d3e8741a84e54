import socket

import pytest

from tests.environments.rig import PACKAGES


@pytest.fixture(autouse=True)
def importable_packages(monkeypatch):
    monkeypatch.syspath_prepend(PACKAGES)


@pytest.fixture
def dead_proxy(monkeypatch):
    """Name a proxy for every host, at a port of this test's that takes no connection."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for spell in str.lower, str.upper:
            monkeypatch.setenv(spell("http_proxy"), f"http://127.0.0.1:{closed.getsockname()[1]}")
            monkeypatch.delenv(spell("no_proxy"), raising=False)
        yield
