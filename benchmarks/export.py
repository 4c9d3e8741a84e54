"""Measure how far an export raises the resident memory, on a random model of 1 GB in bfloat16. It needs Linux."""

import argparse
import re
import tempfile
from pathlib import Path

import torch
import transformers

from rollwright.models.config import LoraConfig, ModelConfig
from rollwright.models.device import Device
from rollwright.models.export import export_policy
from rollwright.models.host_memory import release_free_memory
from rollwright.models.loading import load_policy

SIZES = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 28, "num_attention_heads": 8}


def peak_gb() -> float:
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--quantize", action="store_true")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        shape = transformers.LlamaConfig(**SIZES, vocab_size=16_000)
        transformers.AutoModelForCausalLM.from_config(shape, dtype=torch.bfloat16).save_pretrained(folder)
        config = ModelConfig(
            name=folder, device="cpu", dtype="bfloat16", **{"quantize": "nf4"} if flags.quantize else {}
        )
        lora = LoraConfig(rank=16 if flags.lora or flags.quantize else None)
        policy = load_policy(config, lora, Device(config), 0, None)
        for weight in policy.model.parameters():
            weight.max()  # a weight that is mapped from its file is resident only once it has been read
        release_free_memory()
        Path("/proc/self/clear_refs").write_text("5")  # it resets the peak
        before = peak_gb()
        export_policy(policy, out := Path(folder, "export"))
        written = sum(file.stat().st_size for file in out.iterdir()) / 1e9
        print(f"{written:.2f} GB written, and the peak rose by {peak_gb() - before:.2f} GB")


if __name__ == "__main__":
    main()
