import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rollwright.models.packing import pack

sequences = st.lists(st.lists(st.sampled_from([0, 1, 256, 70_000]), min_size=1, max_size=6), min_size=1, max_size=8)


@given(sequences)
def test_each_distinct_prefix_is_one_token_and_each_path_spells_its_sequence(lists):
    tokens = pack(arrays := [np.array(each, np.uint64) for each in lists])
    ids, positions = tokens.flatten(arrays), tokens.flatten([np.arange(len(each)) for each in lists])
    assert tokens.size == len({tuple(each[: end + 1]) for each in lists for end in range(len(each))})
    for each, path in zip(lists, tokens.paths, strict=True):
        assert ids[path].tolist() == each
        assert positions[path].tolist() == list(range(len(each)))
    assert np.concatenate([span.path[-span.size :] for span in tokens.spans]).tolist() == list(range(tokens.size))
