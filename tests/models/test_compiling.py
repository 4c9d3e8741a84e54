"""Compiled layers in the engine's decode step and in the learner: what is traced, how often, and what it computes."""

import copy
import logging
import os
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

from rollwright.core.errors import RunError
from rollwright.core.protocols import Progress
from rollwright.core.types import Segment
from rollwright.engines.builtin.engine import BuiltinEngine, MemoryBudget
from rollwright.engines.config import EngineConfig
from rollwright.models import compiler, logprobs
from rollwright.models.config import ModelConfig
from rollwright.models.device import Device
from rollwright.models.fast_path import wrap_model
from rollwright.models.kernels.experts import padded_product
from rollwright.models.views import for_learning
from tests import tiny
from tests.engines.test_builtin import generate_all
from tests.models.test_language_model import check_against_plain, mixed_segments
from tests.models.test_lora import load, saved_by
from tests.models.test_routing import shake

slow = partial(pytest.param, marks=pytest.mark.smoke)
INDUCTOR = compiler.compile_graph
KINDS = {"qwen3": 1, "granitemoe": 1, "qwen3_5": 2, "qwen3_5_moe": 2}
"""The kinds of layer. Each of these models has two layers of one kind."""


def as_traced(graph, inputs):
    return graph.forward


def with_autograd(graph, inputs):
    """All of inductor's work on a graph, which decides what the backward pass keeps, except generating code."""
    return torch._dynamo.lookup_backend("aot_eager_decomp_partition")(graph, inputs)


class Graphs:
    count, backend = 0, staticmethod(as_traced)

    def __call__(self, graph, inputs):
        self.count += 1
        return self.backend(graph, inputs)


@pytest.fixture(autouse=True)
def graphs(monkeypatch, tmp_path_factory):
    torch.compiler.reset()
    # PyTorch 2.11's CUDA build with no GPU crashes if the first thread that made fake tensors has ended.
    with FakeTensorMode():
        pass
    monkeypatch.setattr(compiler, "_failed", set())
    monkeypatch.setattr(compiler, "compile_graph", graphs := Graphs())
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "inductor"))
    # Otherwise pytest gives this logger a handler, for which the compiler then describes each of its steps.
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "propagate", True)
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # a CPU chooses its convolution by the number of rows
    with torch.backends.nnpack.flags(enabled=False):
        yield graphs


@pytest.fixture
def device():
    device = Device(ModelConfig(name="tiny", device="cpu", dtype="float32", compile=True))
    yield device
    device.close()


def requests(rows, length=3):
    return [tiny.request(tiny.random_ids(4 + seed % 3, seed), seed, length) for seed in range(rows)]


async def check_engine(engine, policy, rows):
    """The policy's own model has the adapter, and runs one sequence at a time on operators that were never traced."""
    asked = requests(rows)
    generations = await generate_all(engine, asked)
    for request, generation in list(zip(asked, generations, strict=True))[-3:]:
        segment = Segment.of_context(request.ids).extended(generation)
        assert (segment.routes is None) == (policy.routers is None)
        with torch.no_grad():
            scores = policy.score([segment], 1.0)
        np.testing.assert_allclose(generation.logprobs, scores.logprobs, atol=1e-4)
        assert scores.rerouted is None or scores.rerouted.max() == 0
    return asked[-1], generations[-1]


@pytest.mark.parametrize(
    ("family", "lora", "backend"),
    [
        ("qwen3", None, as_traced),
        ("granitemoe", None, as_traced),
        ("qwen3_5", None, as_traced),
        *(slow(family, lora, as_traced) for family in list(KINDS)[:3] for lora in ("merged", "apart")),
        slow("qwen3_5_moe", "apart", INDUCTOR, marks=[pytest.mark.smoke, pytest.mark.long]),
    ],
)
async def test_the_engine_traces_each_kind_of_layer_whole_and_once(folder_of, device, graphs, family, lora, backend):
    targets = ("all-linear", "experts") if "moe" in family else ()
    policy, graphs.backend = load(folder_of(family), **({"rank": 2, "targets": targets} if lora else {})), backend
    budget = MemoryBudget(merges=lora == "merged")
    engine = BuiltinEngine(EngineConfig(), policy, device, lambda ids: "", Progress(), budget)
    expected = KINDS[family] + policy.hybrid  # prefill runs a recurrence outside its graph, and decoding inside
    for version, rows in enumerate((3, 2, 32, 8), start=1):  # some are as many as the heads, or as a head is wide
        request, generation = await check_engine(engine, policy, rows)
        assert (graphs.count, compiler._failed) == (expected, set())
        if lora is None:
            plain = tiny.make_model(family)
            plain.load_state_dict(policy.model.state_dict())
            assert tiny.gap(plain, request, generation) < 1e-4
        await engine.pause()
        shake(policy.model, version)
        engine.set_version(version)
        await engine.resume()


@pytest.mark.smoke
async def test_a_single_row_takes_one_more_graph(device, graphs):
    policy = wrap_model(tiny.make_model("granitemoe"))
    engine = tiny.make_engine(policy, device)
    for rows in (1, 5, 1, 2):
        await check_engine(engine, policy, rows)
    assert graphs.count == 2


@pytest.mark.parametrize(
    "family", ["granitemoe", *map(slow, ["qwen3", "gemma2", "deepseek_v3", "qwen3_5_moe", "gpt_oss", "gemma4_text"])]
)
def test_the_learner_has_the_plain_forwards_gradient_and_compiles_nothing_for_other_layouts(family, graphs):
    model = tiny.make_model(family)
    policy, counts = wrap_model(copy.deepcopy(model)), set()
    for segments in (mixed_segments(), mixed_segments()[:2], [tiny.unscored([3], tiny.random_ids(32, 1))]):
        model.zero_grad()
        views = [for_learning(policy, recompute=each, compiles=True) for each in (False, True)]
        check_against_plain(views[0], model, segments=segments, others=views[1:])
        counts.add(graphs.count)
    assert len(counts) == 1 and graphs.count >= 4 and not compiler._failed


@pytest.mark.smoke
@pytest.mark.parametrize("quantize", [None, "nf4"])
async def test_an_adapter_in_16_bits_is_traced_whole_and_changes_no_sample(folder_of, device, graphs, quantize):
    policy, samples = load(folder_of("qwen3"), torch.bfloat16, quantize, rank=2), []
    for device.compiles in (False, True):
        engine = BuiltinEngine(EngineConfig(), policy, device, lambda ids: "", Progress(), MemoryBudget(merges=False))
        samples.append([list(each.ids) for each in await generate_all(engine, requests(3))])
    assert samples[0] == samples[1]
    assert (graphs.count, compiler._failed) == (1, set())


def with_routes(policy, segments):
    """Routes that the routers would seldom choose."""
    if (shape := policy.routers) is None:
        return segments
    offsets = np.arange(shape.routers)[:, None] + np.arange(shape.top_k)
    routes = [np.sort((each.ids[:-1, None, None] + offsets) % shape.experts).astype(np.uint8) for each in segments]
    return [replace(segment, routes=each) for segment, each in zip(segments, routes, strict=True)]


def gradient_of(view, segments):
    view.model.zero_grad()
    scores = view.score(segments, 0.7)
    (scores.logprobs.mean() + 0.3 * scores.entropy.mean()).backward()
    return torch.cat([each.grad.flatten().float() for each in view.model.parameters() if each.requires_grad])


def kept_bytes(view, segments):
    """What a forward pass saves, beside the weights."""
    weights = [getattr(each, name, each) for each in view.model.parameters() for name in ("packed", "scales")]
    saved = [each for each in saved_by(lambda: view.score(segments, 0.7)) if type(each) is torch.Tensor]
    sizes = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in saved}
    own = {each.untyped_storage().data_ptr() for each in weights}
    return sum(size for address, size in sizes.items() if address not in own)


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("family", "dtype", "options"),
    [
        ("granitemoe", torch.float32, {}),
        ("qwen3", torch.float16, {"rank": 2}),
        ("qwen3", torch.bfloat16, {"rank": 2, "quantize": "nf4"}),
        pytest.param(
            "qwen3_5_moe", torch.bfloat16, {"rank": 2, "targets": ("all-linear", "experts")}, marks=pytest.mark.long
        ),
    ],
)
def test_compiled_backward_passes_agree_with_eager_ones_and_keep_no_more(folder_of, graphs, family, dtype, options):
    """Few tokens, so that a dequantized weight that was kept would show."""
    policy, graphs.backend = load(folder_of(family), dtype, **options), with_autograd
    segments = with_routes(policy, mixed_segments()[:2])
    expected = gradient_of(policy, segments)
    for recompute in (True, False):
        view = for_learning(policy, recompute=recompute, compiles=True)
        assert (gradient_of(view, segments) - expected).norm() < max(1e-5, 4 * torch.finfo(dtype).eps) * expected.norm()
    assert kept_bytes(view, segments) < kept_bytes(policy, segments)
    assert not compiler._failed


@pytest.mark.smoke
@pytest.mark.long
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
async def test_inductor_makes_the_update_that_eager_code_makes(folder_of, device, graphs, dtype):
    """The learner's own pass has the fixed order of sums, the loss scale, a reference and a pass for old logprobs."""
    graphs.backend, metrics = INDUCTOR, []
    for device.compiles in (False, True):
        policy = load(folder_of("granitemoe"), dtype)
        examples = [tiny.Example(each, i - 2.5) for i, each in enumerate(with_routes(policy, mixed_segments()))]
        options = {"algorithm": {"kl_coef": 0.1}, "optim": {"updates_per_step": 2}, "correction": {"level": "none"}}
        learner = tiny.make_learner(policy, device, max_mismatch_kl=np.inf, recompute=True, **options)
        metrics.append((await learner.update(tiny.batch_of(1, [examples[:3], examples[3:]]))).metrics)
    assert graphs.count and not compiler._failed
    for name in ("optim/grad_norm", "policy/entropy", "loss/kl", "optim/updates"):
        assert metrics[1][name] == pytest.approx(metrics[0][name], rel=1e-4 if dtype == torch.float32 else 1e-2)


@pytest.mark.parametrize("can_compile", [True, False])
def test_the_fused_head_has_the_value_and_the_gradient_of_the_formula(monkeypatch, graphs, can_compile):
    monkeypatch.setitem(logprobs.CHUNK_BYTES, "cpu", 4 * 11 * 20)
    monkeypatch.setitem(logprobs.KEPT_CHUNKS, "cpu", 1)
    graphs.backend = as_traced if can_compile else fail
    torch.manual_seed(0)
    hidden, targets = (4 * torch.randn(45, 11)).requires_grad_(), torch.randint(11, (45,))
    found = logprobs.score_fused(torch.clone, logprobs.LogitScaling(1.5, 0.8, 6.0), hidden, targets, 0.7, 11)
    logs = ((hidden * 1.5 / 0.8 / 6).tanh() * 6 / 0.7).log_softmax(-1)
    expected = logs[range(45), targets], -(logs.exp() * logs).sum(-1)
    torch.testing.assert_close(found[:2], expected)
    weights = torch.randn(45), torch.randn(45)
    torch.testing.assert_close(*(torch.autograd.grad(each, hidden, weights) for each in (found[:2], expected)))
    assert (graphs.count, bool(compiler._failed)) == (2, not can_compile)


def fail(graph, inputs):
    raise RuntimeError("Failed to find C compiler.")


@pytest.mark.parametrize("cause", ["no compiler", slow("too many graphs"), slow("a graph break")])
async def test_a_failure_is_reported_once_and_the_samples_stay_right(device, graphs, caplog, monkeypatch, cause):
    """A layer that ran twice would write to the next one's cache, or step its recurrent state again."""
    policy = wrap_model(tiny.make_model("qwen3_5"))
    if cause == "no compiler":
        graphs.backend = fail
    elif cause == "too many graphs":
        monkeypatch.setattr(compiler, "MOST_GRAPHS", 1)
    else:
        mlp = type(policy.model.get_decoder().layers[0].mlp)
        monkeypatch.setattr(mlp, "forward", torch.compiler.disable(mlp.forward))
    engine = tiny.make_engine(policy, device)
    for rows in (3, 2):
        await check_engine(engine, policy, rows)
    assert caplog.text.count("Compilation failed") == 1
    assert graphs.count == {"no compiler": 2, "too many graphs": 1, "a graph break": 0}[cause]


@pytest.mark.smoke
def test_layers_that_were_compiled_before_a_failure_are_recomputed_as_they_first_ran(graphs, monkeypatch):
    """The two layers differ only in their window. Compiled and eager code save different tensors."""
    monkeypatch.setattr(compiler, "MOST_GRAPHS", 1)
    model, graphs.backend = tiny.make_model("gemma2"), with_autograd
    check_against_plain(for_learning(wrap_model(copy.deepcopy(model)), recompute=True, compiles=True), model)
    assert len(compiler._failed) == 1


@pytest.mark.parametrize("is_compiling", [True, False])
def test_a_lack_of_memory_or_an_error_in_a_running_graph_is_not_taken_for_a_failure_to_compile(graphs, is_compiling):
    def raising(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.") if is_compiling else RunError("Something else.")

    graphs.backend, double = raising if is_compiling else lambda *_: raising, compiler.Compiled(lambda x: 2 * x)
    with pytest.raises(Exception, match="out of memory" if is_compiling else "Something else"):
        double(torch.ones(2))
    assert not compiler._failed


def test_compiled_code_is_kept_in_the_users_cache_unless_they_name_a_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "own"))
    compiler.Compiled(lambda x: x + 1)(torch.ones(2))
    assert os.environ.pop("TORCHINDUCTOR_CACHE_DIR") == str(tmp_path / "own")
    compiler.Compiled(lambda x: x + 2)(torch.ones(2))
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(tmp_path / "rollwright" / "inductor")


@pytest.mark.parametrize(("tokens", "is_transposed"), [(1, False), (1, True), (9, False)])
def test_the_product_of_fixed_shapes_gives_each_row_its_experts_weights(tokens, is_transposed):
    torch.manual_seed(0)
    scores = torch.rand(tokens, 8)
    scores[:, 3], scores[:, 7] = 2, -1  # every token's expert, and no token's
    ids, rows = scores.topk(2).indices.flatten().sort().values, torch.randn(2 * tokens, 4)
    weights = torch.randn(8, 6, 4).mT if is_transposed else torch.randn(8, 4, 6)
    ends = ids.bincount(minlength=8).cumsum(0).int()
    expected = torch.stack([row @ weights[expert] for row, expert in zip(rows, ids, strict=True)])
    torch.testing.assert_close(padded_product(rows, weights, ends, tokens), expected)
