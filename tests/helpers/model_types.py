"""A tiny config for any type that transformers knows, made by shrinking its default one."""

import re
from itertools import cycle, islice

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers import PreTrainedConfig as Config

WIDTH, VOCABULARY, CONTEXT = 32, 408, 160
_DEPTH = r"num_hidden_layers|n_layers?|num_layers|num_blocks|depth|(num_)?(en|de)coder_layers"
# The first pattern that matches a key gives its value.
_SIZES = {
    r"(pad|eos)_(token_id|index)": 1,
    r"(bos|decoder_start)_(token_id|index)": 0,
    r".*_token_(id|index)": VOCABULARY - 1,
    r"(decoder_|unpadded_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r".*vocab(_size)?(_base)?|codebook_size": 64,
    r"(original_)?max_(target_|source_)?position(s|_embeddings)|n_positions|n_ctx": CONTEXT,
    r"max_seq_len|context_length|model_max_length": CONTEXT,
    r"(out_)?hidden_size|d_model|n_embd|emb_dim|.*embedding_(dim|size)|word_embed_proj_dim": WIDTH,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|mlp_dim).*|d_inner|dff|dim_ff": 48,
    r"lru_width|attention_hidden_size|output_channels": WIDTH,
    r".*_(out|in)(put)?_dim|adapter_input_size": WIDTH,
    r"rotary_dim": 4,
    r"mamba_(d_head|head_?dim)|(qk|index)_head_dim": 16,
    r"index(er)?_kv_heads": 1,
    r".*head_(dim|size)|d_head|dim_head|kv_channels": 8,
    r".*(key_value|kv)_heads|num_query_groups": 2,
    r".*heads|n_head": 4,
    r".*(experts_per_tok(en)?|moe_k|moe_top_?k)": 2,
    r"n_groups?|topk_group|num_expert_group|mamba_n_?groups|first_k_dense_replace": 1,
    r"(num|n|moe_num)_(local_|routed_)?experts|zero_expert_num": 4,
    r".*(rank|d_state|state_size)|.*per_layer_input|router_hidden_size|ple_embed_dim": 8,
    r"(sliding|attention)_window(_size)?|window_size|local_attention|.*chunk_size": 8,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"attn_layer_period|expert_layer_period|layer_group_size": 2,
    r"attn_layer_offset|hc_sinkhorn_iters": 1,
    r"image_size": 32,
    r"patch_size": 16,
}
_GLOBAL_LAYERS = {"per_layer_config": {1: {"head_dim": 16}, 3: {"head_dim": 16}}}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 8}
_INDEXER |= {"indexer_budget": 8, "indexer_compress_ratio": 2}
_HYBRID = ["linear_attention", "full_attention"] * 2
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_SECTIONS = {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1]}}
# What shrinking gets wrong, or the default leaves out. It applies inside another config too.
_MENDED = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _SECTIONS["rope_parameters"]}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {
        "n_input_layers": 1,
        "n_recurrent_layers": 2,
        "n_output_layers": 1,
        "layer_types": None,
    },
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note_vision_encoder": {"per_layer_config": {}},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 16},
    "emu3": {"vocabulary_map": {"<image>": 407, "<|extra_200|>": 406}},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1], "num_res_blocks": 1},
    "ergo": {"pad_token_id": VOCABULARY - 1},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3n_text": {"intermediate_size": [48] * 4, "pad_token_id": VOCABULARY - 1},
    "gemma4_text": _GLOBAL_LAYERS,
    "gemma4_unified_text": _GLOBAL_LAYERS,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "hrm_text": {"num_layers_per_stack": 2, "H_cycles": 1, "L_cycles": 1, "L_bp_cycles": [1]},
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8},
    "kolibri1_1": {"index_layers": [1, 3], "head_dim": 16, "index_num_heads": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"head_dim": 16},
    "ministral": {"head_dim": 8},
    "mistral4": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "qwen2_5_vl_text": _SECTIONS,
    "qwen4_exp_text": _INDEXER,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 4},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 64, "attention_head_dim": 16},
    "zamba2": {"attention_hidden_size": 64, "attention_head_dim": 16, "hybrid_layer_ids": [1, 3]},
    "zaya": {"num_experts_per_tok": 1},
}
_NO_LAYER_INPUTS = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
_DEFAULTS = {"gemma4_assistant": {"text_config": _NO_LAYER_INPUTS}}  # without which it is invalid


def _shrunk(config, depth):
    own = config.to_dict()
    was = next((own[key] for key in own if re.fullmatch(_DEPTH, key)), None)
    sizes = {_DEPTH: depth, "max_window_layers": depth // 2} | _SIZES
    found = {}
    for key, value in own.items():
        size = next((size for keys, size in sizes.items() if re.fullmatch(keys, key)), None)
        if key in config.sub_configs and isinstance(part := getattr(config, key), Config):
            found[key] = _shrunk(part, depth if "text" in key else 1)
        elif size is not None and (
            (isinstance(value, list) and key.endswith("_id")) or (type(value) is int and value > 0)
        ):
            found[key] = size
        elif isinstance(value, list | tuple) and len(value) == was:  # a kind for each layer
            found[key] = list(islice(cycle(dict.fromkeys(value)), depth))
        elif key in {"initializer_range", "init_std"}:
            found[key] = 0.15
        else:
            found[key] = value
    ropes = found.get("rope_parameters") or {}
    for rope in [ropes, *ropes.values()]:
        if isinstance(rope, dict) and "mrope_section" in rope:
            rope |= {"mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
    if "kv_lora_rank" in own:  # latent attention has a key for each head
        found["num_key_value_heads"] = 4
    mended = _MENDED.get(config.model_type, {})
    return found | ({"is_decoder": True} if "is_decoder" in own else {}) | mended


def tiny_config(kind, depth=4, **changes):
    config = AutoConfig.for_model(kind, **_DEFAULTS.get(kind, {}))
    return type(config).from_dict(_shrunk(config, depth) | changes)


def stock_class(config):
    """The class that holds the whole checkpoint, with any vision tower."""
    whole = type(config) in AutoModelForImageTextToText._model_mapping
    return AutoModelForImageTextToText if whole else AutoModelForCausalLM


def tiny_net(kind, depth=4, seed=0, **changes):
    config = tiny_config(kind, depth, **changes)
    with torch.device("meta"):
        if (size := stock_class(config).from_config(config).num_parameters()) > 30e6:
            raise ValueError(f"Shrinking left {size:,} parameters.")
    torch.manual_seed(seed)
    return stock_class(config).from_config(config).eval()
