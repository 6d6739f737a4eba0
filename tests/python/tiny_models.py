"""Builds any model type of transformers at a tiny size, and guesses inputs that it takes."""

import importlib
import inspect
import itertools
import re

import torch
import transformers
from transformers.models.auto import configuration_auto, modeling_auto

WIDTH, HEADS, VOCABULARY, TOKENS, FRAMES = 64, 2, 256, 14, 64
MOST_PARAMETERS = 30_000_000

RESNET = {"model_type": "resnet", "depths": [1] * 4, "hidden_sizes": [32] * 4}
DEPTH = re.compile(r"(^|_)(n|num)_\w*(layers?|blocks)$|^(\w+_)?(depth|layers)$|_num_layers$")
# The first rule that matches a setting's name gives its largest value. None leaves it alone.
LIMITS = [
    (r"^(moe_)?(n|num|topk)_(expert_)?groups?$|n_?groups$", 1),
    (r"vocab_size", VOCABULARY),
    (r"experts_per_tok|^(moe_)?top_?k(_experts)?$|^moe_k$|selected_experts", 2),
    (r"experts$|tokens_per_image|index_topk|index_kpool", 4),
    (r"layer_period|_interval$|window_pattern", 2),
    (r"layer_offset|first_k_dense|expand$", 1),
    (r"^sliding_window(_size)?$|^local_attention$|^attention_chunk_size$", 4),
    (r"position|patch|image_size|window|frame|length|chunk|mel|feature_size|codebook|rate", None),
    (r"qk_(no|ro)pe_head_dim|^rotary_dim$", WIDTH // HEADS // 2),
    (r"head_(dim|size)|(^|_)d_(kv|head)$|dim_head|kv_channels", WIDTH // HEADS),
    (r"heads?(_|$)", HEADS),
    (r"hidden|dim|embd|embed|^d_|_d_|width|channels|intermediate|ffn|rank|inner|proj|mlp", WIDTH),
]
# Values for settings that have no default.
UNSET = dict.fromkeys(["num_experts", "n_routed_experts", "num_local_experts"], 4)
UNSET |= dict.fromkeys(["num_experts_per_tok", "top_k_experts", "num_key_value_heads"], 2)
UNSET |= {"n_shared_experts": 1, "moe_intermediate_size": WIDTH, "head_dim": WIDTH // HEADS}
UNSET |= {"vocab_size": VOCABULARY, "pad_token_id": 0, "prediction_length": 4}
# What no rule finds.
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
SPECIAL = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": VOCABULARY},
    "chameleon": {"vocabulary_map": {"<image>": 255, "IMGIMGBZ": 254}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 10000.0, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "dory": {
        "n_input_layers": 1,
        "n_recurrent_layers": 1,
        "n_output_layers": 0,
        "initializer_range": 1.0,
    },
    "emu3": {
        "vocabulary_map": {"<image>": 255, "<|extra_200|>": 254, "<|visual token 000000|>": 253}
    },
    "granitemoehybrid": HYBRID,
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "llama4_vision_model": {"intermediate_size": 4 * WIDTH, "image_size": 56},
    "mllama_vision_model": {
        "image_size": 28,
        "vision_output_dim": 2 * WIDTH,
        "intermediate_layers_indices": [0],
    },
    "mimi": {"upsample_groups": WIDTH},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "nemotron_h": {"layers_block_type": HYBRID["layer_types"]},
}


def model_types():
    return sorted(configuration_auto.CONFIG_MAPPING_NAMES)


def _limited(name, value, limits):
    limit = next((limit for pattern, limit in limits if re.search(pattern, name)), None)
    if limit == WIDTH // HEADS:
        return limit  # a head's size must fit the width
    return value if limit is None else min(value, limit)


def _shrunk(config, limits, ids, keeps_depth):
    """The settings that differ from `config`'s. `ids` renumbers special tokens across towers."""
    settings, changes = config.to_dict(), {}
    depths = {v for name, v in settings.items() if DEPTH.search(name) and type(v) is int and v > 2}
    kinds = settings.get("layer_types") or settings.get("layers_block_type") or []
    # Two layers, of different kinds if there are any.
    layers = [0, next((i for i, kind in enumerate(kinds) if kind != kinds[0]), 1)]
    for name, value in settings.items():
        part = vars(config).get(name)
        if getattr(part, "model_type", None) == "timm_backbone":  # timm is not installed
            changes[name] = RESNET | {"out_indices": value.get("out_indices") or [4]}
        elif isinstance(part, transformers.PreTrainedConfig):
            changes[name] = value | _shrunk(part, limits, ids, keeps_depth)
        elif keeps_depth and (DEPTH.search(name) or isinstance(value, (list, tuple))):
            continue
        elif type(value) is int and DEPTH.search(name):
            changes[name] = 0 if "shared" in name or "nextn" in name else min(value, 2)
        elif type(value) is int and re.search(r"_(id|index|idx)$", name) and value >= VOCABULARY:
            if any(pattern == "vocab_size" for pattern, _ in limits):
                changes[name] = ids.setdefault(value, VOCABULARY - 1 - len(ids))
        elif name == "image_size" and type(value) is type(settings.get("patch_size")) is int:
            changes[name] = value if value < 500 else 8 * settings["patch_size"]
        elif type(value) is int:
            is_rotary = name == "head_dim" and value == settings.get("qk_rope_head_dim")
            changes[name] = _limited("qk_rope_head_dim" if is_rotary else name, value, limits)
        elif name == "per_layer_config" and value:
            changes[name] = {}
        elif isinstance(value, (list, tuple)) and value and len(value) in depths | {len(kinds)}:
            changes[name] = [value[i] for i in layers if i < len(value)]
        elif isinstance(value, (list, tuple)) and name.endswith("depths"):
            changes[name] = [min(depth, 2) for depth in value]
        elif isinstance(value, (list, tuple)) and re.search(r"conv_dim|layer$|layers$", name):
            if all(type(x) is int for x in value):
                changes[name] = [min(x, WIDTH) for x in value] if "dim" in name else [1]
        elif name == "rope_parameters" and _has_rotary_axes(config) and limits is LIMITS:
            changes[name] = value | {"mrope_section": _sections(value, settings)}
        elif value is None and name in UNSET:
            changes[name] = UNSET[name]
    changes = {name: value for name, value in changes.items() if value != settings[name]}
    return changes | SPECIAL.get(config.model_type, {})


def _has_rotary_axes(config):
    known = [
        *(config.rope_parameters or ()),
        *(getattr(config, "ignore_keys_at_rope_validation", None) or ()),
    ]
    return config.rope_parameters and "mrope_section" in known


def _sections(rope, settings):
    count = len(rope.get("mrope_section") or "thw")
    share = 0.5 if "qk_rope_head_dim" in settings else rope.get("partial_rotary_factor", 1)
    pairs = int(WIDTH // HEADS * share) // 2
    return [pairs // count] * (count - 1) + [pairs - (count - 1) * (pairs // count)]


def configs(model_type):
    """Functions that make a config: the smallest first, then ones that keep more of the default."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    keeps_heads = [(r"head|kv_channels|d_kv|rotary|^(hidden_size|d_model|embed_dim)$", None)]
    all_limits = (LIMITS, keeps_heads + LIMITS, LIMITS[:7], [])
    for limits, keeps_depth in itertools.product(all_limits, (False, True)):
        yield lambda a=limits, b=keeps_depth: config_class(**_shrunk(config_class(), a, {}, b))


def model_class(model_type):
    """The base model, or else any that takes this type's config."""
    name = modeling_auto.MODEL_MAPPING_NAMES.get(model_type)
    if name is not None and hasattr(transformers, first := name if type(name) is str else name[0]):
        return getattr(transformers, first)
    config_class = transformers.CONFIG_MAPPING[model_type]
    module = importlib.import_module(config_class.__module__.replace("configuration_", "modeling_"))
    found = [
        value
        for value in vars(module).values()
        if isinstance(value, type)
        and issubclass(value, transformers.PreTrainedModel)
        and value.forward is not torch.nn.Module.forward
        and config_class in (value.config_class, _annotated_config(value))
    ]
    if not found:
        raise LookupError("no model takes this config alone")
    return found[0]


def _annotated_config(model):
    parameter = inspect.signature(model.__init__).parameters.get("config")
    return parameter and parameter.annotation


def build(cls, make_config, implementation):
    """A model whose scores are of order 1, so that a wrong mask or scale shows."""
    options = {"attn_implementation": implementation, "experts_implementation": "eager"}
    with torch.device("meta"):
        size = sum(x.numel() for x in cls._from_config(make_config(), **options).parameters())
    if size > MOST_PARAMETERS:
        raise MemoryError(f"{size} parameters")
    torch.manual_seed(0)
    model = cls._from_config(make_config(), dtype=torch.float32, **options).float().eval()
    with torch.no_grad():
        for x in model.parameters():
            if x.is_floating_point() and x.ndim in (2, 3) and x.numel():
                x.normal_(0, x.shape[-1] ** -0.5 if x.ndim == 2 else x[0].numel() ** -0.5)
            elif x.is_floating_point() and x.ndim < 2:
                x.add_(torch.randn_like(x) / 10)  # opens the gates that start shut
    return model


def _setting(config, *names, default=None):
    parts = [getattr(config, name, None) for name in config.sub_configs]
    parts = [part for part in parts if part is not None and "Text" not in type(part).__name__]
    values = (getattr(part, name, None) for part in (config, *parts) for name in names)
    value = next((value for value in values if value), default)
    return value[-1] if isinstance(value, (list, tuple)) else value


def text_inputs(model):
    names = inspect.signature(model.forward).parameters
    if "input_ids" not in names:
        if "inputs_embeds" not in names:
            return {}
        return {"inputs_embeds": torch.randn(2, TOKENS, _setting(model.config, "hidden_size"))}
    top = min(100, getattr(model.config.get_text_config(), "vocab_size", None) or 100)
    inputs = {"input_ids": torch.randint(min(10, top // 2), top, (2, TOKENS))}
    if "decoder_input_ids" in names:
        inputs["decoder_input_ids"] = inputs["input_ids"].flip(1)
    return inputs


def _pictures(config, names):
    size = _setting(config, "image_size", "img_size", default=64)
    channels = _setting(config, "num_channels", "in_channels", default=3)
    patch = _setting(config, "patch_size", default=16)
    frames = _setting(config, "num_frames", "frames_per_clip", default=2)
    grid = next((name for name in names if name.endswith("grid_thw")), None)
    name = next((name for name in names if name.startswith("pixel_values")), "hidden_states")
    if grid is not None:
        flat = [(32, channels * steps * patch**2) for steps in (2, 1)]
        for shape in (*flat, (32, channels, patch, patch), (1, 32, channels, patch, patch)):
            yield {name: torch.randn(shape), grid: torch.tensor([[1, 4, 4]] * 2)}
    if "flattened_patches" in names:
        patches = torch.rand(2, 16, 2 + _setting(config, "patch_embed_hidden_size"))
        yield {"flattened_patches": patches}
    if "pixel_position_ids" in names:
        places = torch.cartesian_prod(torch.arange(6), torch.arange(6)).expand(2, -1, -1)
        yield {name: torch.rand(2, 36, channels * patch**2), "pixel_position_ids": places}
    if "aspect_ratio_ids" in names:
        tiles = {
            "aspect_ratio_ids": torch.ones(2, 1).long(),
            "aspect_ratio_mask": torch.ones(2, 1, 4),
        }
        yield {name: torch.randn(2, 1, 4, channels, size, size), **tiles}
    if name == "hidden_states" or type(size) is not int or size > 800:
        return
    if "spatial_shapes" in names:
        mask = next((name for name in names if name.endswith("pixel_attention_mask")), None)
        shapes = {
            "spatial_shapes": torch.full((2, 2), 4),
            mask or "attention_mask": torch.ones(2, 16),
        }
        yield {name: torch.randn(2, 16, channels * patch**2), **shapes}
    if "image_sizes" in names:
        yield {name: torch.randn(2, channels, 64, 64), "image_sizes": torch.full((2, 2), 64)}
    yield {name: torch.randn(2, channels, size, size)}
    yield {name: torch.randn(2, (size // patch) ** 2, channels * patch**2)}
    for count in (1, frames):
        yield {name: torch.randn(2, count, channels, size, size)}


def _signals(config, names):
    bins = _setting(config, "num_mel_bins", "feature_size", "input_dim", default=80)
    if "input_values" in names:
        for shape in ((2, 3840), (2, 1, 3840), (2, _setting(config, "max_length") or 64, bins)):
            yield {"input_values": torch.randn(shape)}
    if "input_features" in names:
        frames = 2 * _setting(config, "max_source_positions", default=32)
        width = _setting(config, "feature_projection_input_dim", default=bins)
        for shape, axis in (((2, FRAMES, width), 1), ((2, bins, frames), 2)):
            mask = {"input_features_mask": torch.ones(2, shape[axis]).long()}
            yield {"input_features": torch.randn(shape)} | (
                mask if mask.keys() <= set(names) else {}
            )
    if "query_embeds" in names:
        queries = torch.randn(2, 4, config.hidden_size)
        yield {
            "query_embeds": queries,
            "encoder_hidden_states": torch.randn(2, 9, config.encoder_hidden_size),
        }
    if "past_values" in names:
        length = _setting(config, "context_length", default=64)
        for shape in ((2, length, 1), (2, length)):
            yield {"past_values": torch.randn(shape)}


def _with_image_tokens(model, text, pictures):
    """Puts a placeholder into the text for each of the tower's features."""
    features = model.get_image_features(**pictures)
    features = getattr(features, "pooler_output", features)
    count = sum(x.shape[:-1].numel() for x in features) // 2
    token = _setting(model.config, "image_token_id", "image_token_index")
    ids = torch.cat([text["input_ids"][:, :5], torch.full((2, count), token)], 1)
    ids = torch.cat([ids, text["input_ids"][:, 5:]], 1)
    names = inspect.signature(model.forward).parameters
    kinds = {name: (ids == token).long() for name in names if name.endswith("token_type_ids")}
    return {"input_ids": ids, **kinds, **pictures}


def media_inputs(model):
    """Functions that make inputs with pictures or sound, most likely first."""
    names, text = inspect.signature(model.forward).parameters, text_inputs(model)
    text.pop("inputs_embeds", None)
    if "decoder_input_ids" in names and not text:
        text = {"decoder_input_ids": torch.randint(3, 20, (2, TOKENS))}
    for media in (*_pictures(model.config, names), *_signals(model.config, names)):
        if "input_ids" in text and hasattr(model, "get_image_features"):
            yield lambda media=media: _with_image_tokens(model, text, media)
        yield lambda media=media: text | media
