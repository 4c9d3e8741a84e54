"""Named combinations of settings. Any key that the user sets overrides the preset's."""

PRESETS: dict[str, dict[str, object]] = {
    "grpo": {},
    "dapo": {"algorithm.clip_high": 0.28, "algorithm.dual_clip": 10.0, "rollout.filter": "dapo"},
    "dr_grpo": {"algorithm.advantage": "dr_grpo", "algorithm.normalize": "constant"},
    "rloo": {"algorithm.advantage": "rloo", "algorithm.normalize": "constant"},
    "opo": {"algorithm.advantage": "opo"},
    "pass_at_k": {"algorithm.advantage": "pass_at_k"},
    "reinforce_pp": {"algorithm.advantage": "reinforce_pp", "algorithm.kl_coef": 0.01, "algorithm.kl_estimator": "k1"},
    "ppo": {"algorithm.advantage": "gae", "algorithm.kl_estimator": "k1"},
    "gspo": {
        "algorithm.loss": "gspo",
        "algorithm.normalize": "rollout",
        "algorithm.clip_low": 3e-4,
        "algorithm.clip_high": 4e-4,
    },
    "cispo": {"algorithm.loss": "cispo", "algorithm.clip_low": 1.0, "algorithm.clip_high": 4.0},
    "oreal": {"algorithm.advantage": "rloo", "algorithm.loss": "oreal", "algorithm.normalize": "sign"},
    "distill": {"algorithm.advantage": "none"},
}
