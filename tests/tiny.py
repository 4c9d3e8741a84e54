"""Tiny random models of the real architectures, and the independent answers that tests compare with."""

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from rollwright.algorithms.config import AlgorithmConfig
from rollwright.engines.builtin.engine import BuiltinEngine
from rollwright.engines.config import EngineConfig
from rollwright.learner.config import LearnerConfig, OptimConfig
from rollwright.learner.local import LearnerSettings, LocalLearner
from rollwright.protocols import Progress
from rollwright.types import Generation, Request, Sampling, Segment

WORDS = ["<s>", "</s>", "<end>", *"abcdefghijklmnopqrstuvwxyz0123456789 \n:+=?", "ab"]
BOS, EOS, END = 0, 1, 2
VOCABULARY = 56  # more than the tokenizer has, as in most published models
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}a:{{ opening }}{% endif %}"
)

_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}
_CONFIGS = {
    "llama": {**_SIZES, "tie_word_embeddings": True, "attention_dropout": 0.5},
    "qwen2": {**_SIZES, "tie_word_embeddings": False},
    "qwen3": {**_SIZES, "head_dim": 16},
    "gemma3_text": {
        **_SIZES,
        "head_dim": 8,
        "query_pre_attn_scalar": 4,
        "sliding_window": 5,
        "layer_types": ["sliding_attention", "full_attention"],
        "final_logit_softcapping": 6.0,
    },
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 128, "scale_attn_by_inverse_layer_idx": True},
    # Off the fast path: convolution layers, and soft-capped attention.
    "lfm2": {**_SIZES, "layer_types": ["conv", "full_attention"]},
    "gemma2": {**_SIZES, "head_dim": 8, "attn_logit_softcapping": 2.0, "sliding_window": 5},
}
FAST = ["llama", "qwen2", "qwen3", "gemma3_text", "gpt2"]
SLOW = ["lfm2", "gemma2"]


def make_tokenizer(template=TEMPLATE):
    core = Tokenizer(models.BPE({word: index for index, word in enumerate(WORDS)}, [("a", "b")]))
    core.pre_tokenizer = pre_tokenizers.Sequence([])
    core.decoder = decoders.Fuse()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="</s>", extra_special_tokens=["<end>"]
    )
    tokenizer.chat_template = template
    return tokenizer


def make_model(family="llama", *, spread=0.25, seed=0, **changes):
    """Every weight is drawn wide, biases and norms too, because a near-uniform model hides most faults."""
    ids = {"vocab_size": VOCABULARY, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(family, **{**ids, **_CONFIGS[family], **changes})
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(spread * torch.randn_like(weight))
    return model


def save_model(folder, model=None, tokenizer=None):
    (model or make_model()).save_pretrained(folder)
    (tokenizer or make_tokenizer()).save_pretrained(folder)
    return str(folder)


def plain_logits(model, ids):
    return model(input_ids=torch.tensor(np.asarray(ids), dtype=torch.long, device=model.device)[None]).logits[0].float()


def plain_logprobs(model, segment, temperature=1.0):
    """The trained tokens' logprobs, by transformers' own forward on the segment alone."""
    logprobs = (plain_logits(model, segment.ids)[:-1] / temperature).log_softmax(-1)
    picked = logprobs[range(len(logprobs)), segment.ids[1:].tolist()]
    return picked[segment.mask[1:].tolist()]


def random_ids(size, seed):
    return np.random.default_rng(seed).integers(3, len(WORDS), size, dtype=np.int32)


def segment_of(model, prompt, response, temperature=1.0, version=0):
    """As an engine that agrees with `model` would have made it."""
    context, size = Segment.of_context(np.asarray(prompt, np.int32)), len(response)
    segment = context.extended(Generation(list(response), [0.0] * size, [version] * size, "length"))
    with torch.no_grad():
        segment.logprobs[segment.mask] = plain_logprobs(model, segment, temperature).cpu().numpy()
    return segment


def request(ids, seed=0, max_new_tokens=8, **sampling):
    return Request(f"r{seed}", np.asarray(ids, np.int32), Sampling(max_new_tokens, **sampling), seed)


def gap(model, asked, generation):
    """The largest difference between an engine's logprobs and the plain forward's."""
    segment = Segment.of_context(asked.ids).extended(generation)
    with torch.no_grad():
        expected = plain_logprobs(model, segment, asked.sampling.logprob_temperature).cpu().numpy()
    return float(np.abs(expected - generation.logprobs).max())


def make_engine(policy, device, progress=None, **config):
    def decode(ids):
        return "".join(WORDS[token] for token in ids if token < len(WORDS))

    return BuiltinEngine(EngineConfig(**config), policy, device, decode, progress or Progress())


def make_learner(policy, device, *, algorithm=None, optim=None, temperature=1.0, max_mismatch_kl=1e-4, **memory):
    sections = AlgorithmConfig(**algorithm or {}), OptimConfig(**optim or {}), LearnerConfig(**memory)
    return LocalLearner(LearnerSettings(*sections, temperature, 10, max_mismatch_kl), policy, device, Progress())


def weights_of(model):
    return {name: weight.detach().clone() for name, weight in model.named_parameters()}


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)
