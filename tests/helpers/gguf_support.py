"""Tiny GGUF files, laid out as llama.cpp's converter and llama-quantize lay them out."""

import json

import gguf
import numpy as np

from support import stock

_CONTROL, _NORMAL = gguf.TokenType.CONTROL, gguf.TokenType.NORMAL


def _interleaved(weight, heads):
    """llama.cpp's Llama rotates neighbouring rows, where transformers' rotates two halves."""
    return weight.reshape(heads, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


def _tensors(net):
    config = net.config
    own = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == config.model_type)
    names = gguf.get_tensor_name_map(own, config.num_hidden_layers)
    for name, parameter in net.named_parameters():
        name, weight = names.get_name(name, (".weight", ".bias")), parameter.detach().numpy()
        if config.model_type == "gpt2" and name.startswith("blk."):
            weight = weight.T
        if config.model_type == "llama" and "attn_q" in name:
            weight = _interleaved(weight, config.num_attention_heads)
        if config.model_type == "llama" and "attn_k" in name:
            weight = _interleaved(weight, config.num_key_value_heads)
        yield name, np.ascontiguousarray(weight)


def _settings(config):
    own = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "attention.head_count": config.num_attention_heads,
    }
    if config.model_type == "gpt2":
        epsilon = {"attention.layer_norm_epsilon": config.layer_norm_epsilon}
        return own | epsilon | {"feed_forward_length": config.n_inner}
    return own | {
        "feed_forward_length": config.intermediate_size,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(config.rope_parameters["rope_theta"]),
    }


def _vocabulary(folder, size):
    stored = json.loads((folder / "tokenizer.json").read_text())["model"]
    tokens = sorted(stored["vocab"], key=stored["vocab"].get)
    found = {
        "ggml.model": "gpt2",
        "ggml.pre": "gpt-2",
        "ggml.tokens": tokens + [f"[PAD{at}]" for at in range(len(tokens), size)],
        "ggml.token_type": [int(_CONTROL if at < 2 else _NORMAL) for at in range(size)],
        "ggml.merges": [" ".join(pair) for pair in stored["merges"]],
        "ggml.bos_token_id": 0,
        "ggml.eos_token_id": 1,
    }
    template = folder / "chat_template.jinja"
    return found | ({"chat_template": template.read_text()} if template.exists() else {})


def write_gguf(folder, path, kind="F32", *, stated=(), change=lambda tensors: tensors):
    """`stated` overrides metadata by key, and `change` maps the tensors, by name, to others."""
    net = stock(folder)
    config, family = net.config, net.config.model_type
    fields = {f"{family}.{key}": value for key, value in _settings(config).items()}
    fields |= {f"tokenizer.{k}": x for k, x in _vocabulary(folder, config.vocab_size).items()}
    fields |= dict(stated)
    writer = gguf.GGUFWriter(path, fields.pop("general.architecture", family))
    for key, value in fields.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    tensors = change(dict(_tensors(net)))
    head = "output.weight" if "output.weight" in tensors else "token_embd.weight"
    for name, weight in tensors.items():
        own = "Q8_0" if name == head and kind.startswith("Q") else kind
        own = gguf.GGMLQuantizationType[own if weight.ndim > 1 and "posit" not in name else "F32"]
        writer.add_tensor(name, gguf.quantize(weight, own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
