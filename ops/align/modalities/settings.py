"""What a user can set about aligning text embeddings with image embeddings."""

from dataclasses import dataclass
from typing import Literal, get_args

from tllm.ops.core.errors import check_choice, check_range

Method = Literal["cs", "infonce", "shift", "procrustes", "mmd"]
METHODS: tuple[Method, ...] = get_args(Method)
DEFAULT_IMAGE_MODEL = "facebook/dinov2-small"
DEFAULT_TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass(frozen=True, kw_only=True)
class ModalitySettings:
    """Each field is the flag of the same name."""

    method: Method = "cs"
    weight: float = 1.0
    sigma: float = 1.0
    token_weight: float = 0.0
    hidden: int = 0
    epochs: float = 25.0
    lr: float = 3e-3
    batch_size: int = 128
    baselines: bool = True

    def __post_init__(self) -> None:
        check_choice("method", self.method, METHODS)
        check_range(self, "weight", "token_weight", "hidden", least=0)
        check_range(self, "sigma", "epochs", "lr", above=0)
        check_range(self, "batch_size", least=2)
