"""Whole words of a model's vocabulary, and which of them the model takes to be related."""

import re
from collections.abc import Iterable

import torch
from torch import nn

from tllm.ops.core.models.model import Model
from tllm.ops.edit.facts.phrasebook import FUNCTION_WORDS, stem
from tllm.ops.edit.facts.rewriting import Lexicon

_COMMONEST = 30_000  # tokenizers number their tokens roughly by frequency
_NEAREST = 6


@torch.no_grad()
def read_lexicon(model: Model, asked: Iterable[str], neutral: Iterable[str]) -> Lexicon:
    """`asked` words get their relatives. `neutral` words never stand in for a strange one."""
    tokens = model.tokenizer.convert_ids_to_tokens(range(min(len(model.tokenizer), _COMMONEST)))
    # Byte-level and SentencePiece vocabularies mark a word's start in these two ways.
    matches = (re.fullmatch("[\u0120\u2581]([A-Za-z][a-z]{2,})", token or "") for token in tokens)
    numbers = {match[1]: number for number, match in enumerate(matches) if match}
    words = [word for word in numbers if word.lower() not in FUNCTION_WORDS]
    known = [word for word in dict.fromkeys(map(str.lower, asked)) if word in words]
    related = {}
    if known:
        table = model.net.get_input_embeddings().weight[[numbers[w] for w in words]].float()
        table = nn.functional.normalize(table - table.mean(0), dim=1)
        cosines = table[[words.index(word) for word in known]] @ table.T
        nearest = cosines.topk(min(2 * _NEAREST, len(words))).indices.tolist()
        for word, row in zip(known, nearest, strict=True):
            related[word] = [words[i] for i in row if words[i].islower()][1 : _NEAREST + 1]
    taken = {stem(word) for word in (*neutral, *(w for row in related.values() for w in row))}
    strange = [word for word in words if len(word) > 3 and stem(word) not in taken]
    return Lexicon(
        [word for word in strange if word.islower()],
        [word for word in strange if word.istitle()],
        related,
    )
