"""AttTok's own parts: embedding books, the cross-attention adapter (ACC), the matching loss (ACM).

The authors' code has neither part, so these follow a summary of the paper.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

MOMENTUM, GAMMA, TEMPERATURE = 0.99, 0.1, 0.07


class Books(nn.Module):
    """Each attribute has three vectors: its token's, its keyword's, and a visual prototype."""

    keywords: Tensor
    prototypes: Tensor

    def __init__(self, keywords: Tensor) -> None:
        super().__init__()
        width = keywords.shape[1]
        self.register_buffer("keywords", keywords.clone())
        self.register_buffer("prototypes", torch.zeros_like(keywords))
        self.query, self.key, self.value, self.output, self.match = (
            nn.Linear(width, width, bias=False) for _ in range(5)
        )
        nn.init.zeros_(self.output.weight)  # so that training starts from the plain model

    def pages(self, tokens: Tensor) -> Tensor:
        """[attributes, 3, d]."""
        return torch.stack([tokens, self.keywords, self.prototypes], 1)

    @torch.no_grad()
    def remember(self, attribute: int, visual: Tensor) -> None:
        self.prototypes[attribute].lerp_(visual.mean(0), 1 - MOMENTUM)

    def attend(self, visual: Tensor, pages: Tensor) -> Tensor:
        rows = pages.flatten(0, 1)
        scores = self.query(visual) @ self.key(rows).T * rows.shape[1] ** -0.5
        read: Tensor = self.output(scores.softmax(-1) @ self.value(rows))
        return visual + GAMMA * read

    def mismatch(self, states: Tensor, pages: Tensor, attributes: Tensor) -> Tensor:
        """ACM, summed over the states [n, d] that predict those attributes."""
        cosines = normalize(self.match(pages), dim=2) @ normalize(self.match(states)).T
        by_book = (cosines / TEMPERATURE).logsumexp(1).T
        return nn.functional.cross_entropy(by_book, attributes, reduction="sum")
