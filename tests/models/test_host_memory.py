from types import SimpleNamespace

import torch

from rollwright.models import host_memory
from rollwright.models.host_memory import SLAB_BYTES, Ceiling, release_free_memory, scratch


def test_a_slab_is_used_again_only_after_its_last_view_is_gone():
    release_free_memory()
    like, shape = torch.empty(0), (2, SLAB_BYTES // 8)
    first = scratch(like, shape)
    start, survivor = first.data_ptr(), first[1:].detach()
    del first
    other = scratch(like, shape)
    assert start % 64 == 0
    assert other.data_ptr() != start
    del survivor
    assert scratch(like, shape).data_ptr() == start


def test_the_heap_is_trimmed_only_once_it_is_well_past_what_was_needed(monkeypatch):
    memory, trimmed_at = SimpleNamespace(rss=0), []

    def trim():
        trimmed_at.append(memory.rss >> 20)
        memory.rss = 1000 << 20

    monkeypatch.setattr(host_memory, "_trim_heap", trim)
    monkeypatch.setattr(host_memory.psutil.Process, "memory_info", lambda process: memory)
    ceiling = Ceiling()
    for megabytes in (1050, 1100, 500, 1150, 1200, 1100):
        memory.rss = megabytes << 20
        ceiling.hold()
    assert trimmed_at == [1050, 1200]
