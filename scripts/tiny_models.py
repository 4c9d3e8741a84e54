"""Build a tiny random model of any family of transformers, from its default config. `model_sweep.py` trains them.

Each head keeps its size and each image its patches, since other settings depend on those. Heads, layers, experts and
all other widths become few, and windows so short that a few tokens pass them.
"""

import copy
import inspect
import json
import re
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

from rollwright.chat.loading import load_chat
from rollwright.chat.processor import load_processor
from rollwright.models.config import ModelConfig
from rollwright.models.packing import Context
from rollwright.models.pretrained import takes_images
from rollwright.models.vision import plain_inputs

VOCABULARY = 512
MOST_WEIGHTS = 100e6
TEMPLATE = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ 'IMAGE' if p.type == 'image' else p.text }}{% endfor %}{% endif %}</s>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
ENDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}

WIDTH = ("embed_dim", "hidden_size", "d_model", "n_embd", "emb_dim")
HEADS = ("num_attention_heads", "num_heads", "n_head", "n_heads", "attention_heads", "decoder_attention_heads")
DEPTH = r"(num_hidden_|num_|n_|decoder_|encoder_|num_decoder_|num_encoder_)layers?|depth|num_blocks"
LIMITS = {
    r".*(intermediate|ffn|mlp|feed_forward|expert)_(hidden_)?(size|dim)(_mlp)?": 32,
    r"d_ff|dff|dim_ff|d_inner|moe_hidden_size": 32,
    r".*_lora_rank|.*lowrank|laurel_rank|hidden_size_per_layer_input|.*(d_state|state_size)|.*chunk_size": 16,
    r"projection_dim|projector_hidden_size": 16,
    r"(num_|num_local_|n_routed_|moe_num_)experts|zero_expert_num|sliding_window(_size)?|attention_chunk_size": 8,
    r"index_topk|index_kpool|linear_(key|value)_head_dim": 8,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts|(?!index).*_heads(_per_layer)?|n_head|num_query_groups": 2,
    r"(mamba_)?n_groups?|topk_group|num_(expert_)?groups?|first_k_dense_replace|num_dense_layers": 1,
    r".*vocab(_size)?(_per_layer_input|_base)?|num_embeddings": VOCABULARY,
    r"codebook_size|hidden_sizes|base_channels": 32,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
}
"""The most that a setting may be, by its name. The first pattern that matches counts."""

UNSET = {
    "num_experts": 8,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
    "num_key_value_heads": 2,
}
"""Values for settings that some default configs leave unset, and their models need."""

_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_GLM = {"text_config": {"head_dim": 128, "rope_parameters": _ROPE | {"partial_rotary_factor": 0.5}}}
_COMPASS = {"rope_parameters": {"full_attention": _ROPE, "sliding_attention": _ROPE}}
_INDEXER = {
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}
_CONVOLVING = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}
_DRAFTER = {"text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "num_hidden_layers": 4}}
ARGUMENTS = {
    "aria": {"vision_config": {"image_size": 490, "patch_size": 14}},
    "bamba": {"num_hidden_layers": 4, "attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": 500}},
    "dory": {"initializer_range": 0.1},  # it divides scales by this, and its own forward would not repeat to 5e-4
    "emu3": {"vocabulary_map": {"<image>": 500, "<|extra_200|>": 501}},
    "cohere_compass": {"text_config": _COMPASS},
    "cohere_compass_text": _COMPASS,
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2": {"text_config": {"num_hidden_layers": 2, "mlp_layer_types": ["dense", "sparse"]}},
    "deepseek_vl": {"vision_config": {"image_size": 384}},
    "gemma3": {"mm_tokens_per_image": 4},
    "gemma4": {"vision_config": {}},
    "gemma4_assistant": _DRAFTER,
    "gemma4_unified": {"vision_config": {}},
    "glm46v": _GLM,
    "glm4v": _GLM,
    "glm4v_moe": _GLM,
    "glmga": _GLM,
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/1"},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    "hunyuan_vl": {"text_config": {"head_dim": 128, "rope_parameters": _ROPE | {"mrope_section": [16] * 4}}},
    "idefics3": {"vision_config": {"patch_size": 14}},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": _CONVOLVING,
    "lfm2_moe": _CONVOLVING,
    "lfm2_vl": {"text_config": _CONVOLVING},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "reformer": {"is_decoder": True, "axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "step3p7": {"text_config": {"sliding_window": 8}},
    "vipllava": {"vision_feature_layers": [-1, -2]},
    "fast_vlm": {"vision_config": {"model_type": "clip_vision_model"}},
    "xmod": {"default_language": "en_XX"},
}
"""What a family's default config lacks, or has at odds with itself or with the published models."""

CHANGES = {
    "apertus1p5": {"image_token_offset": 300, "audio_token_offset": 332},
    "kolibri1_1": {"index_num_heads": 2},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 64, "hidden_size": 64},
    "zamba2": {"attention_hidden_size": 320, "mamba_headdim": 160},
}
"""What the rules get wrong, by the `model_type` of a config or of a part of one."""


def build(family: str, folder: Path) -> transformers.PreTrainedModel:
    """Save a model whose own forward works, with a tokenizer. If none does, the last error is raised."""
    default = transformers.AutoConfig.for_model(family, **ARGUMENTS.get(family, {}))
    for layers in (4, 12, None):  # some families need a whole pattern of layers, or name layers by their numbers
        try:
            settings = default.to_dict()
            config = type(default).from_dict(_joined(_shrunk(settings, _widths(settings), layers, {})))
            model = _random_model(config)
            logits_of(model)
            break
        except Exception as error:
            if re.search("pixel_values|shared_kv_states", str(error)):  # it is sound, and wants more than text
                break
            if layers is None:
                raise
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return model


@torch.no_grad()
def logits_of(model: transformers.PreTrainedModel) -> torch.Tensor:
    return model(input_ids=torch.arange(40, 60)[None], use_cache=False).logits[0]


def make_tokenizer(**special: str) -> transformers.PreTrainedTokenizerFast:
    words = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>", extra_special_tokens=special
    )
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def _first(settings: dict, names: tuple[str, ...]) -> int | None:
    return next((settings[name] for name in names if type(settings.get(name)) is int), None)


def _widths(settings: dict) -> dict[int, int]:
    """Map the width of each part of a model to that of two heads, so that settings which repeat a width follow it."""
    widths = {}
    for name in sorted(settings, key=lambda name: name == "text_config"):
        if isinstance(settings[name], dict):
            widths |= _widths(settings[name])
    if width := _first(settings, WIDTH):
        heads = _first(settings, HEADS) or width // 64 or 1
        widths[width] = min(width, -(-width // heads // 8) * 16)
    return widths


def _shrunk(settings: dict, widths: dict[int, int], layers: int | None, tokens: dict[int, int]) -> dict:
    """`tokens` is filled with the new id of each special token."""
    depth = next((each for name, each in settings.items() if re.fullmatch(DEPTH, name) and type(each) is int), None)
    depth = settings.get("num_hidden_layers") or depth
    kept = _kept_layers(settings, depth, layers) if depth else []

    def shrink(name, value):
        if name == "per_layer_config":
            by_layer = {int(index): each for index, each in value.items()}
            return {new: shrink("", by_layer[old]) for new, old in enumerate(kept) if old in by_layer}
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            return _shrunk(value, widths, layers, tokens)
        if name in ENDS:
            return ENDS[name]
        if isinstance(value, list | tuple):
            if len(value) == depth:
                return [shrink(name, value[index]) for index in kept]
            if depth and re.search(r"layers?(_ids|_indices)?$|indexes|idxs", name):
                return [kept.index(index) for index in value if index in kept]
            return [shrink(name, each) for each in value]
        if value is None and name == "head_dim" and _first(settings, HEADS) and _first(settings, WIDTH):
            return widths[_first(settings, WIDTH)] // 2
        if value is None:
            return UNSET.get(name)
        if type(value) is not int:
            return value
        if re.search(r"_(id|ids|token_index)$", name) and value > 2:
            return tokens.setdefault(value, VOCABULARY - 1 - len(tokens))
        if re.fullmatch(DEPTH, name):
            return min(value, layers or value)
        if re.fullmatch(r"mamba_(n|num)_heads|mamba_d_ssm", name):
            return max(1, value * widths[settings["hidden_size"]] // settings["hidden_size"])
        if re.fullmatch(r"num_(key_value|kv)_heads", name) and value < (_first(settings, HEADS) or 0):
            return 1
        for pattern, most in LIMITS.items():
            if re.fullmatch(pattern, name):
                return min(value, most)
        is_width = name in WIDTH or re.search(r"hidden|embed|_dim$|channels|width|input_size", name)
        return widths.get(value, value) if is_width and "head" not in name else value

    return {name: shrink(name, value) for name, value in settings.items()} | CHANGES.get(settings.get("model_type"), {})


def _joined(settings: dict) -> dict:
    """Make the vision part's output as wide as the text part, which many default configs do not."""
    text, vision = settings.get("text_config") or settings, settings.get("vision_config") or {}
    for name in vision.keys() & {"out_hidden_size", "text_hidden_size"}:
        vision[name] = text["hidden_size"]
    if "embed_dim" in vision and "hidden_size" in vision:  # the first is then the tower's width
        vision["hidden_size"] = text["hidden_size"]
    return settings


def _kept_layers(settings: dict, depth: int, layers: int | None) -> list[int]:
    """Choose the first layer of each kind and the last layer, and then the earliest of the others."""
    columns = [each for name, each in settings.items() if name.endswith(("type", "types"))]
    kinds = list(zip(*(each for each in columns if isinstance(each, list) and len(each) == depth), strict=True))
    wanted = dict.fromkeys([*map(kinds.index, kinds), *([depth - 1] if kinds else []), *range(depth)])
    return sorted(list(wanted)[:layers])


def _random_model(config: transformers.PreTrainedConfig) -> transformers.PreTrainedModel:
    """Its weights are drawn wider than transformers draws them, because a near-uniform model hides most faults."""
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not takes_images(config)
    auto = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        sizes = {name: each.numel() for name, each in auto.from_config(copy.deepcopy(config)).named_parameters()}
    if sum(sizes.values()) > MOST_WEIGHTS:
        raise ValueError(f"it keeps {sum(sizes.values()):,} weights, most in {max(sizes, key=sizes.get)}")
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(
                torch.randn_like(weight), alpha=0.5 * max(weight.shape[-2:]) ** -0.5 if weight.ndim > 1 else 0.05
            )
    return model


def add_processor(model: transformers.PreTrainedModel, folder: Path) -> None:
    """Save the family's default processor with tokens for it. Raise unless the model's forward takes its output."""
    config = model.config
    kind = transformers.PROCESSOR_MAPPING[type(config)]
    known = (
        {"vision_feature_select_strategy": "default"} | config.to_dict() | (config.to_dict().get("vision_config") or {})
    )
    known |= {"num_additional_image_tokens": int(known["model_type"] == "clip_vision_model")}
    known |= {"image_seq_length": known.get("mm_tokens_per_image") or known.get("image_seq_length")}
    images = getattr(transformers, IMAGE_PROCESSOR_MAPPING_NAMES[config.model_type]["pil"])()
    if type(side := known.get("image_size")) is int:
        for name in ("size", "crop_size"):
            size = dict(getattr(images, name, None) or {})
            if size and "longest_edge" not in size:
                setattr(images, name, type(images.size)(**dict.fromkeys(size, side)))
    if type(getattr(images, "patch_size", None)) is type(known.get("patch_size")) is int:
        images.patch_size = known["patch_size"]
    images.save_pretrained(folder)
    wanted = known.keys() & inspect.signature(kind.__init__).parameters
    settings = {name: known[name] for name in wanted if "token_i" not in name and known[name] is not None}
    (folder / "processor_config.json").write_text(json.dumps(settings))

    # The tokens that a processor needs are those that its source asks the tokenizer for, or spells out.
    source = "".join(inspect.getsource(each) for each in kind.__mro__ if ".models." in each.__module__)
    names = set(re.findall(r'tokenizer(?:\.|, ")(\w+_token)(?:_id)?\b', source)) - {
        "pad_token",
        "bos_token",
        "eos_token",
    }
    tokenizer = make_tokenizer(**{name: f"<{name}>" for name in sorted(names)})
    tokenizer.add_tokens(
        sorted(set(re.findall(r"""["'](<[^<>"'\s{}]+>|\[[A-Z_]+\])["']""", source))), special_tokens=True
    )
    tokenizer.save_pretrained(folder)
    processor = load_processor(str(folder))
    tokenizer.chat_template = TEMPLATE.replace("IMAGE", str(processor.image_token))
    tokenizer.save_pretrained(folder)
    config.image_token_id = tokenizer.vocab["<image_token>" if "image_token" in names else str(processor.image_token)]
    config.save_pretrained(folder)
    sample = load_chat(ModelConfig(name=str(folder))).read_sample_image()
    with torch.no_grad():
        model(**plain_inputs(model, Context(sample.ids, sample.pixels)), use_cache=False)
