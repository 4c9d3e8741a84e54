import torch

from rollwright.models.host_memory import Slabs, release_free_memory


def test_a_slab_is_used_again_only_after_its_last_tensor_is_gone():
    release_free_memory()
    slabs, shape = Slabs(), torch.empty(3, 5)
    first, second = slabs.like(shape), slabs.like(shape)
    start, survivor = first.data_ptr(), second[1:].detach()
    assert (start % 64, second.data_ptr() - start) == (0, 64)
    del slabs, first, second
    other = Slabs().like(shape)
    assert other.data_ptr() != start
    del survivor
    assert Slabs().like(shape).data_ptr() == start
