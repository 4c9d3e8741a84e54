from types import SimpleNamespace

import pytest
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


@pytest.mark.parametrize(
    ("line", "folder", "limit", "counts"),
    [
        ("0::/job/step", "job", "memory.max", "anon 300\nfile 3000\nfile_mapped 100"),
        ("4:memory:/unseen/step", "memory", "memory.limit_in_bytes", "total_rss 300\ntotal_mapped_file 100"),
    ],
)
def test_a_containers_limit_counts_and_its_page_cache_does_not(tmp_path, monkeypatch, line, folder, limit, counts):
    monkeypatch.setattr(host_memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host_memory, "_OWN_CGROUPS", tmp_path / "own")
    (tmp_path / "own").write_text(f"1:cpu:/\n{line}\n")
    (tmp_path / folder).mkdir()
    (tmp_path / folder / "memory.stat").write_text(counts)
    (tmp_path / folder / limit).write_text("4000\n")
    assert host_memory.available_bytes() == 3600
    (tmp_path / folder / limit).write_text("max\n")
    assert host_memory.available_bytes() > 10**6
