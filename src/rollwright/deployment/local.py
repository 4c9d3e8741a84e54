"""Start the learner in this process, and the built-in engine with it or servers as its children."""

import asyncio
import logging
import os
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollwright.agents.single_turn import SingleTurn
from rollwright.chat.chat import Chat
from rollwright.config import Config
from rollwright.core.errors import InputError, RolloutError
from rollwright.core.prompts import Prompt
from rollwright.core.protocols import Engine, Learner, Replica, Scorer, Transport
from rollwright.core.requests import Truncation
from rollwright.core.routes import RouteStore
from rollwright.core.types import Mismatch, Segment, derive_seed
from rollwright.deployment.absent import NoEngine, NoLearner, do_nothing
from rollwright.deployment.specs import engine_spec, nccl_variables
from rollwright.engines.backends import SERVERS
from rollwright.engines.builtin.engine import BuiltinEngine, MemoryBudget
from rollwright.engines.config import EngineSpec
from rollwright.engines.plugin import PluginReplica, load_engine
from rollwright.engines.pool import EnginePool
from rollwright.engines.servers.host import Host
from rollwright.engines.servers.preflight import PythonEnvironment, own_environment, require_environment
from rollwright.engines.servers.replica import ServerReplica
from rollwright.inputs.reading import Inputs
from rollwright.learner.building import build_learner
from rollwright.learner.config import LearnerSettings, LearnerSpec
from rollwright.learner.learner import LocalLearner
from rollwright.memory.advice import explain_misfit, size_text
from rollwright.memory.estimate import Workload
from rollwright.memory.plan import MemoryPlan, plan_memory
from rollwright.memory.target import Target
from rollwright.models.config import LoraConfig, ModelConfig
from rollwright.models.device import Device
from rollwright.models.export import export_description, needs_rounded_copy, write_rounded_copy
from rollwright.models.language_model import LanguageModel, PlainModel
from rollwright.models.loading import load_policy
from rollwright.models.profiler import Profiler
from rollwright.models.routing import RouteShape
from rollwright.models.views import frozen_copy
from rollwright.rollout.probe import probe, require_full_logprobs
from rollwright.runs.terminal import Terminal
from rollwright.runtime.memory import memory_now
from rollwright.weight_sync.choice import find_candidates
from rollwright.weight_sync.files import PublishedFolder
from rollwright.weight_sync.publisher import Publisher
from rollwright.weight_sync.selftest import Choice, TransportSelfTest
from rollwright.weight_sync.shared import CopiedWeights, SharedWeights

if TYPE_CHECKING:
    from rollwright.cluster.learners import ClusterLearner

log = logging.getLogger(__name__)


class Deployment:
    """A learner, an engine and the transport between them. `ClusterDeployment` starts the first two elsewhere."""

    learner: Learner = NoLearner()
    engine: BuiltinEngine | EnginePool | NoEngine = NoEngine()
    transport: Transport = NoEngine()
    store: RouteStore | None = None
    """Where routes lie, if they are handles."""
    profile: Callable[[Path | None], Awaitable[None]] | None = None
    """It switches PyTorch's profiler to a file, or off."""
    routers: RouteShape | None = None
    context: int | None = None
    """The most tokens of a prompt and its reply together, if the engine has a limit of its own."""
    _server_environment = PythonEnvironment()
    _shared_folder: Path | None = None
    """A folder that every process of the run can see, if the system's temporary folder is not one."""

    def __init__(
        self, config: Config, chat: Chat, scorer: Scorer, logs: Path, terminal: Terminal, cleanup: AsyncExitStack
    ) -> None:
        self._config, self._chat, self.scorer = config, chat, scorer
        self._logs, self._terminal, self._cleanup = logs, terminal, cleanup
        self._plan: MemoryPlan | None = None
        self.sampling = config.rollout.sampling(chat.stop_ids)
        self.probe: Callable[[], Awaitable[Mismatch | None]] = do_nothing
        """It compares the running engine with the learner on a few tokens, or gives None in a run that lacks either."""

    @property
    def dtype(self) -> str:
        """The name of the compute type."""
        return self._model.dtype

    @property
    def plan(self) -> MemoryPlan:
        assert self._plan is not None
        return self._plan

    def choose_device(self, *, cpu_bfloat16: bool) -> None:
        model = self._config.model
        self._device = device = Device(model, self._config.engine.timeout, cpu_bfloat16=cpu_bfloat16)
        self._cleanup.callback(device.close)
        self._terminal.say(f"model    {model.name} on {device}")
        self._model = model.model_copy(update={"device": str(device.torch), "dtype": device.dtype_name})
        self._target = Target.of(device, model.memory_gb)
        self._off_loop: Callable[[Callable[[], Any]], Awaitable[Any]] = device.prepare
        self.profile = Profiler(device).switch
        self._cleanup.push_async_callback(self.profile, None)

    async def follow_plan(self, workload: Workload) -> MemoryPlan:
        """Fill in the settings that the memory plan chooses. Raises `InputError` if the run cannot fit."""
        plan: MemoryPlan = await self._off_loop(partial(plan_memory, self._config, workload, self._target))
        if not plan.fits:
            raise InputError(await self._off_loop(partial(explain_misfit, plan)))
        self._config, self._plan = plan.applied(), plan
        self._model = self._model.model_copy(update={"image_cache_gb": plan.estimate.image_cache_bytes / 1e9})
        if plan.untrimmed_bytes:
            self._device.untrimmed_bytes = plan.untrimmed_bytes
        if plan.server_cache is not None:
            backend = SERVERS[self._config.engine.name](self._config.engine, self._engine_spec(self._model))
            self._server_environment = await self._beside_engines(partial(require_environment, backend))
        return plan

    async def start_for_training(self, inputs: Inputs, published: PublishedFolder) -> None:
        """Start the learner and, if the run samples, the engine and the transport."""
        config = self._config
        spec = await self._learner_spec(inputs, partial(published.new, "rounded"))
        self.learner = learner = await self._start_learner(spec)
        self.routers = learner.routers
        if not config.has_engine:
            return
        order = inputs.order()
        run_probe = partial(self._compare, order[order.next_usable(0)])
        if config.engine.kind != "builtin" or not isinstance(learner, LocalLearner):
            await self._start_publishing(learner, spec, published, run_probe)
        elif config.rollout.sync_interval == 1:
            self.engine = self._start_builtin(learner.policy)
            self.transport = SharedWeights(self.engine)
        else:
            served = frozen_copy(learner.policy)
            self.engine = self._start_builtin(served)
            self.transport = CopiedWeights(self.engine, learner.policy, served, self._device)
        self.probe = partial(run_probe, self.engine)

    async def start_for_sampling(self, sample_image: Segment | None) -> None:
        config, model = self._config, self._model
        if not config.engine.is_external:
            model = await self._rounded(model, self._temporary_folder)
        if config.engine.kind == "builtin" and config.cluster.learners is None:
            policy = await self._off_loop(partial(load_policy, model, LoraConfig(), self._device, 0, sample_image))
            self.engine = self._start_builtin(policy)
        else:
            self.engine = await self._start_pool(replace(self._engine_spec(model), sample_image=sample_image))
        self.transport = SharedWeights(self.engine)

    async def gauges(self) -> dict[str, float]:
        return {**await self.engine.metrics(), **await self._memory(), **memory_now("driver")}

    async def _memory(self) -> dict[str, float]:
        return {"memory/peak_bytes": self._device.peak_bytes()}

    async def _start_learner(self, spec: LearnerSpec) -> "LocalLearner | ClusterLearner":
        for name in spec.nccl_variables.keys() - os.environ.keys():
            os.environ[name] = spec.nccl_variables[name]
            self._cleanup.callback(os.environ.pop, name, None)
        return await self._device.prepare(partial(build_learner, spec, self._device, self._terminal))

    async def _start_publishing(
        self,
        learner: "LocalLearner | ClusterLearner",
        spec: LearnerSpec,
        published: PublishedFolder,
        run_probe: Callable[[Engine], Awaitable[Mismatch]],
    ) -> None:
        """Start a pool of engines with weights of their own, and find the fastest way by which the learner's arrive."""

        def describe(files: Path) -> None:
            export_description(spec.model.name, spec.model.dtype, files)
            self._chat.save(files)

        config = self._config
        of_engine = replace(self._engine_spec(spec.model), routes=learner.routers, sample_image=spec.with_image)
        self.engine = await self._start_pool(of_engine)
        require_full_logprobs(self.engine.logprob_kind, self.sampling)
        ours = await asyncio.to_thread(own_environment) if config.engine.is_server else PythonEnvironment()
        ways = find_candidates(config.engine, of_engine, config.cluster.timeout, ours, self._server_environment)
        self.transport = Publisher(self.engine, learner, published, describe)
        self._terminal.begin("testing that weights arrive", 0, "")
        test = TransportSelfTest(config.engine, ways, self.transport, run_probe, spec.settings.max_mismatch_kl)
        self._announce(await test.run())

    async def _compare(self, prompt: Prompt, engine: Engine) -> Mismatch:
        """Sample a few tokens on each of the engine's replicas, and compare their logprobs with the learner's."""
        config = self._config.engine
        count = len(engine.replicas) if isinstance(engine, EnginePool) else 1
        try:
            async with asyncio.timeout(config.timeout):
                return await probe(SingleTurn(self._chat), engine, self.learner, prompt, self.sampling, max(1, count))
        except TimeoutError:
            late = f"took more than {config.timeout:g} s (engine.timeout) for a few tokens"
            raise RolloutError(f"The engine {config.name} {late}.") from None

    async def _beside_engines(self, work: Callable[[], Any]) -> Any:
        """Call it on the machine where engines are launched."""
        return await asyncio.to_thread(work)

    def _announce(self, choice: Choice) -> None:
        model = self.plan.estimate.model
        size = 4 * model.adapter if choice.way == "adapter" else model.weights * self._target.itemsize
        why = f", because {' and '.join(choice.reasons)}" if choice.reasons else ", the fastest way"
        self._terminal.say(f"engine   {self._config.engine.name}; weights go by {choice.name}{why}")
        self._terminal.say(f"sync     {size_text(size)}, which took {choice.seconds:.1f} s in the test")

    def _require_context(self, context: int) -> None:
        estimate = self.plan.estimate
        remedy = "Raise the server's own limit, or give it a larger cache"
        if estimate.prompt_tokens >= context:
            raise InputError(
                f"The server's context is {context:,} tokens, and the longest prompt has {estimate.prompt_tokens:,}. "
                f"{remedy}, or set data.max_prompt_tokens."
            )
        if estimate.longest_tokens > context:
            log.warning(
                "The server's context is %d tokens, so it cuts off rollouts that could have had up to %d. %s.",
                *(context, estimate.longest_tokens, remedy),
            )

    def _start_builtin(self, policy: LanguageModel) -> BuiltinEngine:
        config, plan = self._config.engine, self.plan
        if isinstance(policy, PlainModel) and plan.running < plan.estimate.in_flight:
            config = config.model_copy(update={"max_running": max(1, plan.running)})  # it has no cache of ours
        budget = MemoryBudget(plan.merges, plan.spare_while_learning)
        chat = self._chat
        engine = BuiltinEngine(config, policy, self._device, chat.decode, self._terminal, budget, chat.tokenizer)
        self._cleanup.push_async_callback(engine.close)
        return engine

    async def _start_pool(self, spec: EngineSpec) -> EnginePool:
        config = self._config.engine
        replicas: list[Replica]
        if config.is_own:
            replicas = [PluginReplica(load_engine(config.kind, config.options), self._model.name, config.options)]
        else:
            replicas = self._replicas(spec)
        pool = EnginePool(config, replicas, sleeps=spec.colocated)
        self._cleanup.push_async_callback(pool.close)
        self._terminal.begin("starting the engines", 0, "")
        await pool.start()
        if config.is_server:
            self.context = min(filter(None, [await each.context() for each in pool.replicas]), default=None)
        if self.context is not None and self._plan is not None and not self._config.is_supervised:
            self._require_context(self.context)
        return pool

    def _replicas(self, spec: EngineSpec) -> list[Replica]:
        config = self._config.engine
        backend, count = SERVERS[config.name](config, spec), len(config.urls) or 1
        return [ServerReplica(backend, index, Host(), self._chat, self._terminal) for index in range(count)]

    def _engine_spec(self, model: ModelConfig) -> EngineSpec:
        return engine_spec(self._config, model, self._chat, self._plan, self._logs)

    async def _learner_spec(self, inputs: Inputs, new_folder: Callable[[], Path]) -> LearnerSpec:
        config, algorithm = self._config, self._config.algorithm
        model = await self._rounded(self._model, new_folder)
        if algorithm.teacher is not None:
            teacher = await self._rounded(self._model.without_adapter(algorithm.teacher), new_folder)
            algorithm = algorithm.model_copy(update={"teacher": teacher.name})
        sampled_with = self.sampling if inputs.replay is None else inputs.replay.sampling(self.sampling)
        settings = LearnerSettings(
            algorithm,
            config.correction,
            config.optim,
            config.learner,
            temperature=self.sampling.logprob_temperature,
            total_steps=inputs.steps,
            max_mismatch_kl=inputs.mismatch_limit(self.dtype),
            max_new_tokens=self.sampling.max_new_tokens,
            engine_replays_routes=config.engine.kind == "builtin",
            truncation=Truncation() if config.is_supervised else sampled_with.truncation,
        )
        with_image = self._chat.read_sample_image() if inputs.has_images else None
        seed, cluster = derive_seed(config.seed, "lora"), config.cluster
        copied_from = None if model is self._model else self._model.name
        layout = cluster.sizes, cluster.offloads
        return LearnerSpec(settings, model, config.lora, seed, with_image, *layout, copied_from, nccl_variables(config))

    async def _rounded(self, model: ModelConfig, new_folder: Callable[[], Path]) -> ModelConfig:
        """The model itself, or a copy in 16 bits if plain loading would round its training away.

        The copy is a folder, which serves every loader alike: the learner's ranks, built-in engines and servers.
        """
        if model.dtype == "float32" or not needs_rounded_copy(model.name, model.dtype):
            return model
        self._terminal.say(
            f"model    {model.name} is an export in a finer type, so it is rounded to {model.dtype} stochastically"
        )
        try:
            folder = new_folder().absolute()
            await self._off_loop(partial(write_rounded_copy, model.name, folder, model.dtype))
        except OSError as error:
            raise InputError(
                f'Cannot write a rounded copy of {model.name}: {error}. Make room, or set model.dtype = "float32".'
            ) from error
        return model.model_copy(update={"name": str(folder)})

    def _temporary_folder(self) -> Path:
        if self._shared_folder is not None:
            self._shared_folder.mkdir(parents=True, exist_ok=True)
        folder = tempfile.TemporaryDirectory(prefix="rollwright-", dir=self._shared_folder, ignore_cleanup_errors=True)
        return Path(self._cleanup.enter_context(folder))
