import json

import pytest

from rollwright.core.redaction import masked, scrubbed

FORMS = [
    lambda key: {"headers": [f"X-Api-Key: {key}"]},
    lambda key: {"headers": [["Authorization", f"Bearer {key}"]]},
    lambda key: {"headers": json.dumps({"x-api-key": key})},
    lambda key: {"api_key_judge": key},
    lambda key: {"token_judge": key},
    lambda key: {"apitoken": key},
    lambda key: {"backend_key": key},
    lambda key: {"reward_token": key},
    lambda key: {"extra_args": ["--api-key", key, "--port", "80"]},
    lambda key: {"extra_args": f"--port 80 --api-key {key}"},
    lambda key: {"extra_args": [f"--env=SEARCH_KEY={key}"]},
    lambda key: {"dsn": f"host=a password={key} port=5"},
    lambda key: {"url": f"https://localhost/api?code={key}&task=sums"},
    lambda key: {"auth": ["me", key]},
]


@pytest.mark.parametrize("form", FORMS)
def test_a_key_is_hidden_in_any_form_and_may_change(form):
    first, second = (f"Zq{FORMS.index(form)}-kkdk-2939-{word}" for word in ("first", "second"))
    stored = masked(form(first))
    assert "Zq" not in json.dumps(stored)
    assert stored == masked(form(second)) == masked(stored)
    assert scrubbed(f"bad key {first}!") == "bad key <secret>!"


@pytest.mark.parametrize(
    ("name", "key"), [("key", "supersecret"), ("token", "my_secret_token"), ("api_key", 123456789012)]
)
def test_a_key_need_not_look_random(name, key):
    assert (masked({name: key}), scrubbed(str(key))) == ({name: "<secret>"}, "<secret>")


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("target_key", "expected_output_text", "Gold"),
        ("secret", "banana", "cherry"),
        ("signature", "def f(x):", "def g(x):"),
        ("mask_token", "MASK", "BLANK"),
        ("url", "http://localhost/hooks/0123456789abcdef0123456789abcdef", "http://localhost/hooks/other"),
    ],
)
def test_what_only_may_be_a_key_is_not_shown_and_its_change_is_noticed(name, first, second):
    stored = masked({name: first})
    assert first not in json.dumps(stored)
    assert masked(stored) == stored != masked({name: second})


def test_ordinary_options_stay_as_they_are():
    options = {
        "score_key": "rouge1_f1",
        "api_key_env": "GRADER_KEY",
        "max_tokens": 512,
        "eos_token": "<|im_end|>",
        "model": "Qwen/Qwen2.5-72B-Instruct",
        "rubric": "The key: clarity. Answer: {{answer}}",
        "url": "http://localhost:8000/v1",
    }
    assert masked(options) == options
    assert scrubbed("Never say banana.") == "Never say banana."
