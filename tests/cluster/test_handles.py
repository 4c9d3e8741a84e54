"""Routes and pixels between the driver and its actors, against the same work in one process."""

import asyncio
import gc
import pickle
import threading
from dataclasses import replace

import numpy as np
import pytest

import rollwright
from rollwright.chat.loading import load_chat
from rollwright.cluster import engines, learners
from rollwright.cluster.placement import Place
from rollwright.config import read_config
from rollwright.core.errors import EngineDown, LearnerDown, RolloutError
from rollwright.core.prompts import Picture, Prompt
from rollwright.core.protocols import Progress
from rollwright.core.requests import Generation, Sampling
from rollwright.core.routes import RoutesHandle, resolve_routes
from rollwright.core.types import Segment
from rollwright.engines.config import EngineConfig, EngineSpec
from rollwright.engines.servers.preflight import PythonEnvironment
from rollwright.inputs.reading import read_chat
from rollwright.learner.batching import TokenBudget, split_batch
from rollwright.learner.config import LearnerSpec
from rollwright.models.config import LoraConfig, ModelConfig
from rollwright.models.fast_path import wrap_model
from rollwright.models.weights import Sender
from rollwright.rollout.producer import Producer
from rollwright.weight_sync.choice import find_candidates
from tests import tiny
from tests.cluster import standins
from tests.engines.servers.rig import StandInHost, spec_of

PLACE = Place("node", "127.0.0.1", ("",), 1)
TURNS = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "a"}]}]
SEEING = Prompt("row", TURNS, images=(Picture(tiny.picture(0, 32, 32), (32, 32)),), turns=TURNS)


@pytest.fixture
def logs(monkeypatch, tmp_path, device):
    """The folder for the actors' logs. The actors are stand-ins in this process."""
    for module in (engines, learners):
        monkeypatch.setattr(module, "Actor", standins.Actor)
        monkeypatch.setattr(module, "Device", lambda *_: device)
    return tmp_path


async def serving(replica):
    await replica.start()
    await replica.resume()
    return replica


def remote(kind, spec):
    return engines.RemoteReplica(EngineConfig(kind=kind), spec, 0, PLACE, standins.Store(), Progress())


def builtin(model, logs, with_image=None):
    return remote("builtin", EngineSpec(model, Sampling(8), logs, sample_image=with_image))


@pytest.mark.parametrize("kind", ["builtin", "sglang", "lmdeploy"])
async def test_routes_stay_out_of_the_driver_and_outlive_their_engine(kind, logs, folder_of, device, monkeypatch):
    policy, model = wrap_model(tiny.make_model("qwen3_moe")), ModelConfig(name=folder_of("qwen3_moe"), device="cpu")
    if kind == "builtin":
        replica = builtin(model, logs)
    else:
        monkeypatch.setattr(engines, "Host", lambda *_: StandInHost(device))
        spec = spec_of(model.name, logs, routes=policy.routers)
        replica = remote(kind, spec)
    asked, whole = tiny.request([0, 5, 6, 7], max_new_tokens=40, temperature=0), Generation((), (), (), "abort")
    crossed = b""
    for _ in range(2):
        await serving(replica)
        going_on = replace(asked.after(whole), sampling=replace(asked.sampling, max_new_tokens=20))
        whole = whole.then(await replica.generate(going_on))
        crossed += replica._actor.crossed
        await replica.kill()
    expected = await tiny.make_engine(policy, device).generate(asked)
    assert whole.ids == expected.ids
    np.testing.assert_array_equal(resolve_routes(whole.routes), expected.routes, strict=True)
    assert expected.routes[:20].tobytes() not in crossed + pickle.dumps(whole)


async def test_a_restarted_server_has_a_new_seed_and_is_streamed_to_as_it_now_is(
    logs, model_folder, device, monkeypatch
):
    monkeypatch.setattr(engines, "Host", lambda *_: host)
    host, replica, lives = StandInHost(device), remote("sglang", spec_of(model_folder, logs)), []
    for _ in range(2):
        await replica.start()
        lives.append((replica.receivers()[0].id, host.servers[0].flags["random_seed"]))
        await replica.kill()
        assert not host.servers
    assert all(first != second for first, second in zip(*lives, strict=True))
    with pytest.raises(EngineDown):
        await replica.generate(tiny.request([0]))


async def test_a_builtin_engine_takes_each_version_by_the_servers_broadcast(logs, folder_of):
    replica = builtin(ModelConfig(name=folder_of("qwen2"), device="cpu"), logs)
    await replica.start()
    streams = find_candidates(EngineConfig(), replica._spec, 20, PythonEnvironment(), PythonEnvironment()).streams
    sink = streams["gloo"](replica.receivers())
    asked = tiny.request([0, 5, 6, 7])
    for seed in (1, 2):
        model = tiny.make_model("qwen2", seed=seed)
        await asyncio.to_thread(Sender(model, 0).send, sink)
        await replica.resume()
        assert tiny.gap(model, asked, await replica.generate(asked)) < 1e-4
        await replica.pause()


async def test_a_pause_aborts_a_request_that_still_waits_for_its_routes(logs, folder_of, monkeypatch):
    replica = await serving(builtin(ModelConfig(name=folder_of("qwen3_moe"), device="cpu"), logs))
    first = await replica.generate(asked := tiny.request([0, 5, 6], max_new_tokens=2))
    arrived, get = threading.Event(), standins.Store.get
    monkeypatch.setattr(standins.Store, "get", lambda *args: arrived.wait(20) and get(*args))
    waiting = asyncio.create_task(replica.generate(replace(asked.after(first), sampling=asked.sampling)))
    await asyncio.sleep(0)
    await replica.pause()
    await replica.resume()
    arrived.set()
    assert await waiting == Generation((), (), (), "abort")


async def test_a_rank_learns_from_handles_as_from_arrays_and_a_lost_one_is_a_clear_error(logs, folder_of, device):
    model = ModelConfig(name=folder_of("qwen3_5_moe"), device="cpu")
    plain, light = (load_chat(model, defers_pixels=defers).read(SEEING) for defers in (False, True))
    engine = await serving(builtin(model, logs, light))
    requests = [replace(tiny.request(light.ids, seed), pixels=light.pixels) for seed in range(3)]
    segments = [light.extended(await engine.generate(request)) for request in requests]
    resolved = [replace(each, pixels=plain.pixels, routes=resolve_routes(each.routes)) for each in segments]

    async def learn(given):
        plan = LearnerSpec(tiny.learner_settings(), model, LoraConfig(), 0, light)
        learner = learners.ClusterLearner(plan, [PLACE], logs, Progress(), 10)
        await learner._ranks[0].build(learners._Rank, plan, 60)
        learner._budget, _ = await learner._ranks[0].call("join", 0, "", 0)
        batch = tiny.batch_of(1, [[tiny.Example(each, at - 0.5) for at, each in enumerate(given)]])
        return await learner.update(batch), learner._ranks[0].crossed

    (update, crossed), (expected, bulky) = await learn(segments), await learn(resolved)
    assert update.metrics | {"flops/utilisation": 0} == expected.metrics | {"flops/utilisation": 0}
    assert update.mismatch.max_abs < 5e-4
    for array in (plain.pixels.inputs["pixel_values"], resolved[0].routes):
        assert array.tobytes() in bulky
        assert array.tobytes() not in crossed + engine._actor.crossed

    segments[0].routes.pieces[0].key.array = None
    with pytest.raises(LearnerDown, match="routes are gone"):
        await learn(segments)
    with pytest.raises(RolloutError, match="routes are gone"):
        await engine.generate(replace(requests[0], ids=segments[0].ids, routes=segments[0].routes))


def test_a_step_is_planned_alike_from_handles_that_are_never_resolved_and_are_a_fraction_of_the_size():
    rng, context = np.random.default_rng(0), Segment.of_context(np.arange(100, dtype=np.int32))
    shared, other = rng.integers(256, size=(2, 99, 48, 8), dtype=np.uint8)
    rests = rng.integers(256, size=(3, 200, 48, 8), dtype=np.uint8)

    def planned(hold):
        def turn(routes, tokens):
            return Generation([7] * tokens, [0.0] * tokens, [0] * tokens, "abort", hold(routes))

        pairs = zip((shared, shared, other), rests, strict=True)
        wholes = [turn(np.concatenate([first, rest[:50]]), 50).then(turn(rest[50:], 150)) for first, rest in pairs]
        batch = tiny.batch_of(1, [[tiny.Example(context.extended(each), 1.0) for each in wholes]])
        return split_batch(batch, tiny.learner_settings(), TokenBudget(1000, 1 / 32), 1)[0][0]

    light, plain = planned(lambda routes: RoutesHandle.of(routes, standins.Sealed())), planned(lambda routes: routes)
    assert [sum(micro.tokens for micro in each) for each in (light, plain)] == [3 * 299 - 99] * 2
    assert len(pickle.dumps(light)) < len(pickle.dumps(plain)) / 10


@pytest.mark.parametrize("family", tiny.VISION)
def test_only_a_cluster_defers_pixels_and_they_come_back_the_same(family, run_settings, folder_of):
    alone, driver = (
        read_chat(read_config(run_settings, {"model": folder_of(family)} | changes))
        for changes in ({}, {"cluster": {"learners": 1}})
    )
    plain, light = alone.read(SEEING).pixels, driver.read(SEEING).pixels
    assert type(plain.inputs) is dict
    np.testing.assert_equal(dict(pickle.loads(pickle.dumps(light)).inputs), plain.inputs)
    assert len(pickle.dumps(light)) < len(pickle.dumps(plain)) - 0.9 * plain.inputs["pixel_values"].nbytes


def test_a_trained_batch_is_let_go_before_the_next_is_made(run_settings, monkeypatch):
    held, fill, take, mark = [], Producer.fill, Producer.take, object()

    async def counting(self, version):
        gc.collect()
        held.append(sum(key.array is mark for key in standins.STORED.values()))
        await fill(self, version)

    def marking(self, version):
        batch = take(self, version)
        vars(batch.groups[0].rollouts[0].segments[0])["key"] = standins.Key(mark)
        return batch

    monkeypatch.setattr(Producer, "fill", counting)
    monkeypatch.setattr(Producer, "take", marking)
    rollwright.train(run_settings, log={"rollouts_every": 0}, steps=2)
    assert held == [0, 0]
