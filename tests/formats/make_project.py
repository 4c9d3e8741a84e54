"""Make a project with runs of the present format, in a new folder. README.md says when."""

import json
import shutil
import socket
import sys
import tempfile
from pathlib import Path

from safetensors.numpy import load_file

import rollwright
from tests import tiny

SHARED = """
[model]
name = "model"
device = "cpu"

[[data.sources]]
name = "pictures"
path = "train.jsonl"

[reward]
parts = [{ name = "reward.py:score", weight = 0.5, log_as = "letters" }]

[optim]
lr = 0.01
"""
FILES = {
    "config.toml": f"""\
out = "run"
steps = 2
seed = SEED
{SHARED}
[rollout]
prompts_per_step = 2
samples_per_prompt = 2
max_new_tokens = 12
stop_ids = [3, 4, 5, 6]
oversample = 1.0
partial = true
max_staleness = 8
filter = "dapo"

[eval]
sets = [{{ path = "test.jsonl", samples = 2 }}]

[batches]
save = true
""",
    "agent.toml": f"""\
out = "agent-run"
steps = 1
{SHARED}
[rollout]
prompts_per_step = 1
samples_per_prompt = 2
max_new_tokens = 8

[agent]
name = "agent.py:run"

[batches]
sample_only = true
""",
    "reward.py": """\
import asyncio


async def score(rollout, label):
    await asyncio.sleep(0)  # a reward that awaits needs no worker process
    if label == "unscored":
        return None
    return {"score": 0 if label == "flat" else sum(rollout.response_ids) / 100, "length": rollout.length}
""",
    "agent.py": """\
async def run(prompt, policy):
    messages = prompt.messages
    draft = await policy.chat(messages, max_tokens=3)
    await policy.chat([*messages, draft.message, {"role": "user", "content": "go on"}], max_tokens=3)
    return {"score": len(draft.content) / 10}
""",
    "train.jsonl": "".join(
        json.dumps({"prompt": f"{at}?", "label": label, "image": "picture.png"}) + "\n"
        for at, label in enumerate(["a", "b", "c", "d", "e", "f", "flat", "unscored"])
    ),
    "test.jsonl": '{"prompt": "z?", "label": "z"}\n',
    "text.jsonl": "".join(json.dumps({"prompt": f"{at}?", "label": "a"}) + "\n" for at in range(8)),
}
LORA = "\n[lora]\nrank = 2\n"
TEXT = """\
out = "NAME-run"
steps = 2
model = { name = "text-model", device = "cpu" }
data = "text.jsonl"
reward = "reward.py:score"
rollout = { prompts_per_step = 2, samples_per_prompt = 2, max_new_tokens = 6 }
optim = { lr = 0.01 }
batches = { save = true }
"""
FILES |= {
    "lora.toml": FILES["config.toml"].replace('"run"', '"lora-run"') + LORA,
    "text.toml": TEXT.replace("NAME", "text"),
    "text-lora.toml": TEXT.replace("NAME", "text-lora") + LORA,
}


def save_model(folder):
    config = tiny.make_model("qwen3_5_moe").config.to_dict()
    text = config["text_config"] | {
        **dict.fromkeys(("hidden_size", "head_dim"), 8),
        **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 1),
        **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 1),
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 4),
        **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 4),
        "num_experts": 3,
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "partial_rotary_factor": 1.0,
    }
    text["rope_parameters"]["partial_rotary_factor"] = 1.0
    sizes = {"depth": 1, "hidden_size": 4, "intermediate_size": 4, "num_heads": 1, "out_hidden_size": 8}
    tiny.save_model(
        folder, tiny.make_model("qwen3_5_moe", text_config=text, vision_config=config["vision_config"] | sizes)
    )


def holds_everything(run):
    index = json.loads(load_file(run / "checkpoints/step-2/buffer.safetensors")["index"].tobytes())
    held = [each for draft in index["drafts"] for each in draft["rollouts"] if each]
    fates = {json.loads(line)["fate"] for line in (run / "ledger.jsonl").read_text().splitlines()}
    return (
        fates == {"trained", "filtered", "failed"}
        and any(each["finish_reason"] == "abort" and each["response"] for each in held)
        and any(each["reward"] for each in held)
    )


def train_until_it_holds_everything(config):
    for seed in range(50):
        config.write_text(FILES[config.name].replace("SEED", str(seed)))
        run = rollwright.train(config, log={"quiet": True}).out
        if holds_everything(run):
            return
        shutil.rmtree(run)
    sys.exit("No seed gave a run with all that it should hold.")


def main(target):
    with tempfile.TemporaryDirectory() as scratch:
        project = Path(scratch).resolve()
        save_model(project / "model")
        (project / "picture.png").write_bytes(tiny.picture(0, 8, 8))
        for name, text in FILES.items():
            (project / name).write_text(text)
        for name in ("config.toml", "lora.toml"):
            train_until_it_holds_everything(project / name)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 4, "num_hidden_layers": 1}
        tiny.save_model(project / "text-model", tiny.make_model(**sizes))
        for name in ("agent", "text", "text-lora"):
            rollwright.train(project / f"{name}.toml")
        for record in project.glob("*/run.json"):
            record.write_text(record.read_text().replace(str(project), "/project"))
        shutil.copytree(project, target, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    for path in filter(Path.is_file, target.rglob("*")):
        for private in (project.name, str(Path.cwd()), sys.prefix, f'"{socket.gethostname()}"'):
            assert private.encode() not in path.read_bytes(), f"{path} holds {private}"


if __name__ == "__main__":
    main(Path(sys.argv[1]))
