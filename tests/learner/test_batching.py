import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rollwright.learner.batching import Layout, plan_updates
from rollwright.models.context import Context
from rollwright.models.packing import pack
from rollwright.types import Example, Generation, Segment
from tests import tiny


def group_of(index, lengths):
    prompt = Segment.of_context(np.full(10, 100 + index, np.int32))
    generations = [Generation(tiny.random_ids(n, s), [0.0] * n, [0] * n, "stop") for s, n in enumerate(lengths)]
    return [Example(prompt.extended(generation), 1.0) for generation in generations]


def plan(groups, budget, updates=1):
    return plan_updates(groups, tiny.learner_settings(optim={"updates_per_step": updates}), Layout(budget, 1 / 32))


@given(
    st.lists(st.lists(st.integers(1, 40), min_size=1, max_size=5), max_size=6), st.integers(1, 200), st.integers(1, 4)
)
def test_every_example_is_planned_once_and_within_the_budget(lengths, budget, updates):
    groups = [group_of(*each) for each in enumerate(lengths)]
    plans = plan(groups, budget, updates)
    micro_batches = [micro for each in plans for micro in each]
    planned = [id(example) for micro in micro_batches for example in micro.examples]
    assert sorted(planned) == sorted(id(example) for group in groups for example in group)
    assert sum(each[0].update_tokens for each in plans if each) == sum(map(sum, lengths))
    for micro in micro_batches:
        assert micro.tokens == pack([Context.to_score(example.segment).keys for example in micro.examples]).size
        assert micro.tokens <= budget or len(micro.examples) == 1


def test_a_group_that_fits_is_never_split():
    (only,) = plan([group_of(index, [11, 11]) for index in range(3)], budget=55)
    assert [len(micro.examples) for micro in only] == [2, 2, 2]
