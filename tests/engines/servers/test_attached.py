"""Whole runs on servers that are the user's, which must not be left with the transport test's altered weights."""

import asyncio
import os
import signal
import socket
import threading

import pytest
from aiohttp import web

import rollwright
from rollwright.core.errors import EngineDown
from rollwright.engines.config import TOKEN_VARIABLE, EngineSpec
from rollwright.learner.learner import LocalLearner
from rollwright.models.config import ModelConfig
from rollwright.models.device import Device
from rollwright.weight_sync.publisher import Publisher
from tests import tiny
from tests.engines.servers import standins


class UsersServer(standins.Sglang):
    """While it holds other weights than its own, `on_altered` may take over a request by returning a response."""

    def __init__(self, folder, device):
        super().__init__(folder, {}, device, lambda *question: None)
        self.own, self.on_altered, self.was_altered = tiny.weights_of(self.model), lambda path: None, False
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"

    @property
    def is_altered(self):
        return not tiny.same_weights(self.own, tiny.weights_of(self.model))

    async def _answer(self, request):
        if self.is_altered:
            self.was_altered = True
            if (response := self.on_altered(request.path)) is not None:
                return response
        return await super()._answer(request)


@pytest.fixture
def servers(model_folder, monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, "a-token-for-tests")
    loop, device = asyncio.new_event_loop(), Device(ModelConfig(name="tiny", device="cpu"))
    (thread := threading.Thread(target=loop.run_forever, daemon=True)).start()
    made = [UsersServer(model_folder, device) for _ in range(2)]
    for each in made:
        asyncio.run_coroutine_threadsafe(each.listen("127.0.0.1", each.port, "a-token-for-tests"), loop).result()
    yield made
    for each in made:
        asyncio.run_coroutine_threadsafe(each.stop(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()
    device.close()


@pytest.fixture
def settings(run_settings, servers):
    engine = {"kind": "sglang", "urls": [each.url for each in servers], "max_restarts": 0, "start_timeout": 20}
    return run_settings | {"engine": engine}


def assert_put_back(servers):
    assert [(each.was_altered, each.is_altered, each.open.is_set()) for each in servers] == [(True, False, True)] * 2


def test_a_refused_run_puts_the_weights_back(settings, servers):
    def wrong_while_altered(reply):
        for entry in reply["meta_info"]["output_token_logprobs"] * servers[0].is_altered:
            entry[0] -= 1
        return reply

    servers[0].tamper = wrong_while_altered
    with pytest.raises(rollwright.InputError, match=r"not the learner's.*or engine\.kind\.$"):
        rollwright.train(settings)
    assert_put_back(servers)


@pytest.mark.parametrize("status", [400, 500])
def test_a_run_that_fails_in_the_test_puts_the_weights_back(settings, servers, status):
    servers[0].on_altered = lambda path: web.Response(status=status) if path == "/generate" else None
    with pytest.raises(rollwright.RunError, match=f"status {status}") as raised:
        rollwright.train(settings)
    assert_put_back(servers)
    assert "altered" not in str(raised.value)


def test_ctrl_c_in_the_test_puts_the_weights_back(settings, servers):
    def interrupt(path):
        if path == "/generate":
            servers[0].on_altered = lambda path: None
            os.kill(os.getpid(), signal.SIGINT)

    servers[0].on_altered = interrupt
    with pytest.raises(KeyboardInterrupt):
        rollwright.train(settings)
    assert_put_back(servers)


def test_a_run_that_is_refused_after_the_test_leaves_the_weights_sound(settings, run_settings, servers):
    (state,) = rollwright.train(run_settings, steps=1).out.glob("checkpoints/*/state.safetensors")
    state.write_bytes(b"damaged")
    with pytest.raises(rollwright.InputError, match="is damaged"):
        rollwright.train(settings)
    assert_put_back(servers)


def test_the_error_names_a_server_that_does_not_take_its_weights_back(settings, servers):
    def refuse(path):
        return web.Response(status=400) if path in ("/generate", "/update_weights_from_disk") else None

    servers[0].on_altered = refuse
    with pytest.raises(rollwright.RunError, match=rf"status 400.*may have left altered weights in {servers[0].url}\. "):
        rollwright.train(settings)
    assert [each.is_altered for each in servers] == [True, False]


def test_the_error_names_every_server_if_the_learner_fails(settings, servers, monkeypatch):
    async def down(*arguments):
        raise rollwright.RunError("The learner has failed.")

    def break_the_learner(path):
        monkeypatch.setattr(LocalLearner, "compare", down)
        monkeypatch.setattr(LocalLearner, "send_weights", down)

    servers[0].on_altered = break_the_learner
    with pytest.raises(rollwright.RunError, match=f"altered weights in {servers[0].url}, {servers[1].url}"):
        rollwright.train(settings)


def test_a_run_that_passes_the_test_trains_on_the_servers(settings, servers):
    assert rollwright.train(settings, steps=1).metrics[0]["mismatch/max_abs"] < 5e-4


def test_a_lora_run_does_not_sample_from_what_an_earlier_run_left(settings, servers, tmp_path, capsys):
    for each in servers:
        each.flags |= {"enable_lora": True, "max_lora_rank": 8}
    rollwright.train(settings, steps=1, optim={"lr": 1e-4})
    assert all(each.is_altered for each in servers)
    result = rollwright.train(settings, out=tmp_path / "lora", lora={"rank": 4})
    assert "weights go by adapter" in capsys.readouterr().out
    assert all(row["mismatch/max_abs"] < 5e-4 for row in result.metrics)
    assert not any(each.is_altered for each in servers)


def test_a_run_that_fails_in_the_adapters_test_unloads_it(settings, servers):
    server, generate = servers[0], servers[0].on_generate
    for each in servers:
        each.flags |= {"enable_lora": True, "max_lora_rank": 8}

    async def refuse_adapter(body, query):
        return web.Response(status=400) if server.adapters else await generate(body, query)

    server.on_generate = refuse_adapter
    with pytest.raises(rollwright.RunError):
        rollwright.train(settings, lora={"rank": 4})
    assert not any(each.adapters for each in servers)


def test_an_lmdeploy_of_the_users_gets_streams_also_when_it_comes_back(run_settings, model_folder, monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, "a-token-for-tests")
    monkeypatch.setattr(EngineSpec, "on_gpu", True)
    loop, device = asyncio.new_event_loop(), Device(ModelConfig(name="tiny", device="cpu"))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    server = standins.Lmdeploy(model_folder, {}, device, lambda *question: None)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    asyncio.run_coroutine_threadsafe(server.listen("127.0.0.1", port, "a-token-for-tests"), loop).result()
    engine, send = {"kind": "lmdeploy", "urls": [f"http://127.0.0.1:{port}"], "start_timeout": 20}, Publisher.send

    async def break_once(publisher, version, *rest):
        if version == 1:
            raise EngineDown("The stream broke.")
        await send(publisher, version, *rest)

    monkeypatch.setattr(Publisher, "send", break_once)
    try:
        rows = rollwright.train(run_settings, engine=engine, steps=3).metrics
    finally:
        asyncio.run_coroutine_threadsafe(server.stop(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        device.close()
    assert all(row["mismatch/max_abs"] < 5e-4 for row in rows)
    assert rows[-1]["engine/restarts"] == 1
