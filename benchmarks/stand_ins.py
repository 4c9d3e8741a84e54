"""A random model of SmolLM2-135M's shape, and rows of GSM8K's length, for a machine that can download nothing."""

import json
import random
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

VOCABULARY = 49152
TEMPLATE = "{% for message in messages %}w3 {{ message.content }} w4 {% endfor %}w5"


def write_stand_ins(folder: Path, layers: int) -> tuple[Path, Path]:
    """The model's folder and the rows' file. Such a model hardly ever stops, so every response runs to its limit."""
    ids = write_tokenizer(folder / "model", VOCABULARY)
    torch.manual_seed(0)
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = LlamaConfig(**sizes, **ids, vocab_size=VOCABULARY, num_hidden_layers=layers, tie_word_embeddings=True)
    LlamaForCausalLM(config).save_pretrained(folder / "model")
    return folder / "model", write_rows(folder)


def write_tokenizer(folder: Path, vocabulary: int) -> dict[str, int]:
    """Return the ids of its special tokens, for the model's config."""
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(vocabulary)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"eos_token": f"w{vocabulary - 2}", "pad_token": f"w{vocabulary - 1}"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, **special)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}


def write_rows(folder: Path) -> Path:
    rng = random.Random(0)
    questions = (" ".join(f"w{rng.randrange(6, 4000)}" for _ in range(rng.randint(50, 100))) for _ in range(1000))
    rows = (json.dumps({"question": question, "answer": "#### 1"}) + "\n" for question in questions)
    (folder / "rows.jsonl").write_text("".join(rows), encoding="utf-8")
    return folder / "rows.jsonl"
