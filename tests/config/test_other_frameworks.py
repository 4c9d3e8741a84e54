import dataclasses
import re

import pytest

from rollwright import InputError
from rollwright.config import read_config
from rollwright.config.reading import explain_unknown
from rollwright.config.schema import keys


@pytest.mark.parametrize(
    ("key", "said"),
    [
        ("reward_weights", "Did you mean reward.parts?"),
        ("reward.reward_weights", "Did you mean reward.parts?"),
        ("algorithm.beta", "Did you mean algorithm.kl_coef?"),
        ("num_generations", "Did you mean rollout.samples_per_prompt?"),
        ("opd_kl_coef", "Did you mean algorithm.teacher_coef?"),
        ("enable_partial_rollout", "Did you mean rollout.partial?"),
        ("ppo_mini_batch_size", "Did you mean optim.updates_per_step?"),
        ("top_entropy_quantile", "Rollwright has none for it."),
        ("rollout.use_rainbows", "Rollwright has no such setting."),
        ("rollout.max_new_token", "Did you mean rollout.max_new_tokens?"),
    ],
)
def test_an_unknown_key_gets_our_key_for_it_or_the_word_that_there_is_none(key, said):
    with pytest.raises(InputError, match=re.escape(said)):
        read_config({"model": "m", "data": "rows.jsonl", "reward": "math"}, {key: 1})


def test_no_setting_of_trls_trainer_is_left_to_a_guess():
    from transformers import TrainingArguments
    from trl import GRPOConfig

    from rollwright.config.other_frameworks import explain_foreign

    ours = {key.name for key in keys()}
    last_words = {name.rpartition(".")[2] for name in ours}
    theirs, inherited = ({each.name for each in dataclasses.fields(kind)} for kind in (GRPOConfig, TrainingArguments))
    for name in theirs - inherited - last_words:
        assert explain_foreign(name) == explain_unknown(name)
        assert set(re.findall(r"\w+\.\w+", explain_unknown(name))) <= ours
