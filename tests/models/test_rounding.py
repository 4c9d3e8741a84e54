import pytest
import torch

from rollwright.models import export
from rollwright.models.weights import round_stochastically
from tests import tiny


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_number_of_the_type_stays_as_it_is(dtype):
    numbers = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(256, 256)
    rounded = round_stochastically(numbers.float(), "weight", dtype)
    assert torch.equal(rounded.isnan(), numbers.isnan())
    assert torch.equal(rounded.view(torch.int16)[~numbers.isnan()], numbers.view(torch.int16)[~numbers.isnan()])


def test_a_nan_with_every_bit_set_stays_a_nan():
    nans = torch.full((8, 8), 2**31 - 1, dtype=torch.int32).view(torch.float32)
    assert round_stochastically(nans, "weight").isnan().all()


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("share", [0.01, 0.5, 0.9])
@pytest.mark.parametrize("shape", [(512, 512), (4, 256, 256)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_value_goes_to_each_neighbour_as_often_as_it_is_near(shape, share, sign, dtype):
    gap = torch.finfo(dtype).eps  # between 1 and the next number
    rounded = round_stochastically(torch.full(shape, sign * (1 + share * gap)), "weight", dtype)
    moved = (rounded.float() * sign - 1) / gap
    assert moved.unique().tolist() == [0, 1]
    assert moved.mean() == pytest.approx(share, abs=4 * (share * (1 - share) / moved.numel()) ** 0.5)


def test_the_dither_follows_the_name_and_the_position_and_nothing_else():
    weight = torch.randn(64, 48, generator=torch.Generator().manual_seed(0))
    first = round_stochastically(weight, "a")
    torch.rand(1)
    assert torch.equal(first, round_stochastically(weight.T.contiguous().T, "a"))
    assert not torch.equal(first, round_stochastically(weight, "b"))


@pytest.mark.parametrize("family", ["llama", "deepseek_v3", "qwen3_5_moe"])
def test_a_rounded_copy_in_many_files_loads_whole_and_keeps_float32_weights_exact(family, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "EXPORT_FILE_BYTES", 10_000)
    model, source, copy = tiny.make_model(family), tmp_path / "source", tmp_path / "copy"
    model.save_pretrained(source, max_shard_size=50_000)
    assert not export.needs_rounded_copy(str(source))
    export.export_description(str(source), "float32", tmp_path)
    (tmp_path / "config.json").replace(source / "config.json")
    assert export.needs_rounded_copy(str(source))

    copy.mkdir()
    export.write_rounded_copy(str(source), copy)
    assert not export.needs_rounded_copy(str(copy))
    loaded = type(model).from_pretrained(copy)
    assert loaded.dtype == torch.bfloat16
    for name, weight in loaded.state_dict().items():
        gap = 0 if weight.dtype == torch.float32 else 2**-7
        torch.testing.assert_close(weight.float(), model.state_dict()[name], atol=0, rtol=gap)
