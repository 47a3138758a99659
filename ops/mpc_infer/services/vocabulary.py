"""A tokenizer as words, so that the client needs none of the model's files."""

from typing import Any, get_args

import torch
from torch import Tensor

from tllm.ops.mpc_infer.network.connections import PeerError
from tllm.ops.mpc_infer.program.messages import SpecialToken, Vocabulary


def pack_tokenizer(tokenizer: Any) -> Tensor:
    special = {name: getattr(tokenizer, name) for name in get_args(SpecialToken)}
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    vocabulary = Vocabulary(
        tokenizer=backend.to_str(),
        chat_template=tokenizer.get_chat_template() if tokenizer.chat_template else None,
        special_tokens={name: token for name, token in special.items() if token is not None},
    )
    text = vocabulary.model_dump_json().encode()
    return torch.frombuffer(bytearray(text + b" " * (-len(text) % 8)), dtype=torch.int64)


def unpack_tokenizer(words: Tensor) -> Any:
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    try:
        vocabulary = Vocabulary.model_validate_json(words.numpy().tobytes())
        backend = Tokenizer.from_str(vocabulary.tokenizer)
    except Exception:  # the library raises this very class
        raise PeerError("The server sent a tokenizer that does not load.") from None
    special: dict[Any, str] = vocabulary.special_tokens
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=vocabulary.chat_template, **special
    )
