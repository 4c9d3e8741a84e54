import pytest
import torch
from safetensors.torch import load_file

from rollwright import InputError
from rollwright.learner.config import OptimConfig
from rollwright.learner.optimizer import Optimizer
from rollwright.learner.optimizer import schedule as schedule_of
from rollwright.models.weights import round_stochastically


@pytest.mark.parametrize(
    ("schedule", "after_warmup"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.853553, 0.5, 0.146447])],
)
def test_the_rate_warms_up_and_then_follows_its_schedule(schedule, after_warmup):
    config = OptimConfig(lr=1, warmup_steps=2, schedule=schedule)
    assert [schedule_of(config, step, 6) for step in range(1, 7)] == pytest.approx([0.5, 1, *after_warmup], abs=1e-6)


def layer_of(dtype):
    layer = torch.nn.Linear(4, 1, bias=False, dtype=dtype)
    torch.nn.init.constant_(layer.weight, 0.0625)
    return layer


def test_bfloat16_does_not_swallow_small_updates(tmp_path):
    low, reference = layer_of(torch.bfloat16), layer_of(torch.float32)
    optimizer = Optimizer(low, OptimConfig(max_grad_norm=0))
    adam = torch.optim.AdamW(reference.parameters(), lr=1e-6, weight_decay=0)
    x = torch.tensor([1.0, -2.0, 0.5, 4.0])
    for step in range(400):
        low(x.bfloat16()).sum().backward()
        optimizer.step(1)
        reference(x).sum().backward()
        adam.step()
        adam.zero_grad()
        if step == 50:  # while all of the change is still too small for bfloat16, so only the masters hold it
            assert (optimizer.masters["weight"].bfloat16() == 0.0625).all()
            optimizer.save(tmp_path)
            optimizer = Optimizer(low := layer_of(torch.bfloat16), OptimConfig(max_grad_norm=0))
            optimizer.load(tmp_path)
    torch.testing.assert_close(optimizer.masters["weight"], reference.weight.detach(), atol=1e-8, rtol=0)
    assert (low.weight - reference.weight).abs().max() < 2**-11, "each is one of its master's two neighbours"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_in_16_bits_show_an_update_far_below_their_gap(dtype, monkeypatch):
    monkeypatch.setattr("rollwright.learner.optimizer._ROUNDED_AT_ONCE", 100_000)
    layer = torch.nn.Linear(1024, 512, bias=False, dtype=dtype)
    torch.nn.init.constant_(layer.weight, 0.15625)
    optimizer = Optimizer(layer, OptimConfig(lr=2e-5, max_grad_norm=0))
    layer(torch.ones(1024, dtype=dtype)).sum().backward()
    optimizer.step(1)
    assert (layer.weight.double() - 0.15625).mean().item() == pytest.approx(-2e-5, rel=0.05)


def test_a_weight_is_rounded_by_its_name_and_position_however_it_is_cut(monkeypatch):
    monkeypatch.setattr("rollwright.learner.optimizer._ROUNDED_AT_ONCE", 100)
    layer = torch.nn.Linear(32, 32, dtype=torch.bfloat16)
    optimizer = Optimizer(layer, OptimConfig(lr=1e-4))
    layer(torch.ones(32, dtype=torch.bfloat16)).sum().backward()
    optimizer.step(1)
    for name, weight in layer.named_parameters():
        assert torch.equal(weight, round_stochastically(optimizer.masters[name], name))


def test_micro_batches_of_a_bfloat16_model_are_summed_in_float32():
    layer = layer_of(torch.bfloat16)
    optimizer = Optimizer(layer, OptimConfig())
    for size in (256.0, 0.25, 0.25):
        layer(torch.full((4,), size, dtype=torch.bfloat16)).sum().backward()
    assert (optimizer.masters["weight"].grad == 256.5).all()


def stepped(layers=6):
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(layers)))
    optimizer = Optimizer(model, OptimConfig(lr=0.1))
    model(torch.ones(8)).sum().backward()
    optimizer.step(1)
    return optimizer


def test_a_checkpoint_is_written_in_small_files_and_none_may_be_missing(tmp_path, monkeypatch):
    monkeypatch.setattr("rollwright.learner.optimizer.FILE_BYTES", 1000)
    saved, loaded = stepped(), stepped()
    saved.save(tmp_path)
    loaded.load(tmp_path)
    torch.testing.assert_close(loaded._state(), saved._state(), atol=0, rtol=0)
    files = list(tmp_path.iterdir())
    assert len(files) > 4
    for file in files:
        assert sum(tensor.nbytes for tensor in load_file(file).values()) < 1000 + 8 * 8 * 4
        hidden = file.rename(tmp_path / "hidden")
        with pytest.raises(InputError, match="damaged"):
            loaded.load(tmp_path)
        hidden.rename(file)


def test_memory_that_runs_out_for_adams_state_leaves_every_weight_as_it_was(monkeypatch):
    model, zeros_like = torch.nn.Linear(4, 2), torch.zeros_like
    optimizer, before = Optimizer(model, OptimConfig(lr=0.1)), model.weight.clone()
    model(torch.ones(4)).sum().backward()

    def none_for_the_bias(tensor, **options):
        if tensor.ndim == 1:
            raise torch.OutOfMemoryError
        return zeros_like(tensor, **options)

    monkeypatch.setattr(torch, "zeros_like", none_for_the_bias)
    with pytest.raises(torch.OutOfMemoryError):
        optimizer.step(1)
    assert torch.equal(model.weight, before)
