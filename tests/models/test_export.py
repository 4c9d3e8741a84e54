"""How much memory an export takes, and what survives a change of type."""

import pytest
import torch
from safetensors.torch import load_file
from torch.profiler import ProfilerActivity, profile

from rollwright.models import export, weights
from tests import tiny
from tests.models.test_lora import load, load_plain, share_shown


def peak_bytes(work):
    """The most that tensors made by `work` held at once."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [each for each in profiler.profiler.kineto_results.events() if each.name() == "[memory]"]
    changes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
    return int(torch.tensor([0, *changes]).cumsum(0).max())


@pytest.mark.parametrize("options", [{}, {"rank": 2}, {"rank": 2, "quantize": "nf4"}], ids=["all", "lora", "qlora"])
def test_an_export_holds_one_file_at_a_time(tmp_path, monkeypatch, options):
    model = tiny.make_model("qwen2", num_hidden_layers=8)
    layer = sum(weight.nbytes for weight in model.model.layers[0].parameters())
    monkeypatch.setattr(weights, "EXPORT_FILE_BYTES", 2 * layer)
    model.save_pretrained(tmp_path / "in")
    policy = load(tmp_path / "in", **options)
    assert peak_bytes(lambda: export.export_policy(policy, tmp_path / "out")) < 3 * layer
    sizes = [sum(each.nbytes for each in load_file(file).values()) for file in tmp_path.glob("out/*.safetensors")]
    assert max(sizes) < 3 * layer < 8 * layer < sum(sizes)
    exported, segment = load_plain(tmp_path / "out"), tiny.unscored([3, 4], [5, 6, 7])
    torch.testing.assert_close(tiny.plain_logprobs(exported, segment), policy.score([segment], 1.0).logprobs)
    assert exported.config.architectures == ["Qwen2ForCausalLM"]


def test_two_names_for_one_tensor_are_both_written(tmp_path):
    weight = torch.randn(4, 6)
    tensors = {"a": weight, "b": weight, "turned": weight.T, "half": weight[2:]}
    weights.write_tensors(tmp_path / "file", tensors)
    torch.testing.assert_close(load_file(tmp_path / "file"), tensors)


@pytest.mark.parametrize(("trained_in", "run_in"), [("float32", "float16"), ("float16", "bfloat16")])
def test_a_rounded_copy_keeps_a_change_far_below_its_types_rounding(tmp_path, trained_in, run_in):
    def matrices(model):
        return torch.cat([each.detach().double().flatten() for each in model.parameters() if each.ndim > 1])

    coarse, names = getattr(torch, run_in), {name: str(tmp_path / name) for name in ("base", "trained", "copy")}
    tiny.make_model("qwen2").to(coarse).save_pretrained(names["base"])
    policy = load(names["base"], getattr(torch, trained_in))
    start = matrices(policy.model)
    for weight in policy.model.parameters():
        weight.data *= 1 + torch.finfo(coarse).eps / 8 * torch.randn_like(weight).sign()
    export.export_policy(policy, tmp_path / "trained")
    assert [export.needs_rounded_copy(names["trained"], each) for each in (trained_in, run_in)] == [False, True]

    (tmp_path / "copy").mkdir()
    export.write_rounded_copy(names["trained"], tmp_path / "copy", run_in)
    assert (copy := load_plain(names["copy"])).dtype == coarse
    assert share_shown(matrices(copy) - start, matrices(policy.model) - start) == pytest.approx(1, abs=0.1)
