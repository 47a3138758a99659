"""The gates that a model is built from. The parties, the dealer and the emulator run one program.

Which gates run, and on what shapes, never depends on a secret.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tllm.ops.mpc_infer.protocol.curves import Curve
from tllm.ops.mpc_infer.protocol.kernels import Kernels
from tllm.ops.mpc_infer.protocol.meter import Meter
from tllm.ops.mpc_infer.protocol.values import Coin, Masked, Secret


class Engine(ABC):
    """A bit is a tensor of XOR shares. In `exact` mode, no result depends on the masks."""

    owner = False  # holds the weights, and adds in every public constant

    def __init__(
        self, kernels: Kernels, tensors: Mapping[str, Tensor], meter: Meter, *, exact: bool
    ) -> None:
        self.kernels, self.tensors, self.meter, self.exact = kernels, tensors, meter, exact
        self.device = kernels.device
        self.checksum = self.zeros(1, 1)  # shares of zero, until a value leaves its range

    @abstractmethod
    def mask(self, x: Secret, bits: int) -> Masked:
        """Open a value within ±2^(bits - 2), which lifts it into the whole ring. One round.

        A larger one either comes through unharmed or spoils the checksum.
        """

    @abstractmethod
    def blind(self, x: Secret) -> Masked:
        """Open any value in its own ring. One round."""

    @abstractmethod
    def toss(self, bits: Tensor) -> Coin:
        """Make bits usable in arithmetic. One round."""

    @abstractmethod
    def linear(self, matrix: str, x: Secret) -> Tensor:
        """Shares of x times one of the owner's matrices. One message, to the server."""

    @abstractmethod
    def mask_products(self, a: Masked, b: Masked) -> Tensor:
        """Shares of the masks' elementwise product."""

    @abstractmethod
    def mask_matmul(self, a: Masked, b: Masked) -> Tensor:
        """Shares of a's mask times the transpose of b's."""

    @abstractmethod
    def at_least(self, x: Masked, thresholds: Sequence[int], coarse: int = 0) -> Tensor:
        """Bits [x ≥ threshold] on a new last axis. x may count as up to 2^coarse units higher."""

    @abstractmethod
    def curve(self, x: Masked, curve: Curve) -> tuple[Secret, Tensor]:
        """The curve's value, and bits [x's knot ≥ each of its thresholds] on a new last axis."""

    @abstractmethod
    def forbid(self, bits: Tensor) -> None:
        """Spoil the checksum if any of the bits is set."""

    @abstractmethod
    def reveal(self, x: Secret) -> Tensor:
        """The words modulo 2^ring, to the client alone."""

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.int64, device=self.device)

    def constant(self, value: float, fraction: int) -> Secret:
        return Secret(self.zeros() + self.owner * round(value * 2.0**fraction), fraction)

    def owned(self, name: str, fraction: int, *shape: int) -> Secret:
        """One of the owner's tensors. The client's share is zero."""
        return Secret(self.tensors[name] if self.owner else self.zeros().expand(shape), fraction)

    def shares(self, x: Masked) -> Secret:
        return Secret(x.public - x.mask if self.owner else -x.mask, x.fraction, x.ring)

    def round(self, x: Secret, fraction: int) -> Secret:
        """Each party drops its own low bits. The ring shrinks by as many, so this cannot fail.

        The lost carry makes it round up or down without bias. Exact mode works the carry out.
        """
        if (dropped := x.fraction - fraction) <= 0:
            return x.raised(fraction)
        if not self.exact:
            return Secret((x.words >> dropped) + self.owner, fraction, x.ring - dropped)
        words = x.words + (self.owner << dropped - 1)
        low = self.blind(Secret(words & (1 << dropped) - 1, 0, dropped + 2))
        carry = self.count(self.toss(self.at_least(low, [1 << dropped])[..., 0]))
        return Secret((words >> dropped) + carry.words, fraction, x.ring - dropped)

    def truncate(self, x: Secret, fraction: int, within: int) -> Masked:
        """Round a value that lies within ±2^within, and win the whole ring back."""
        return self.mask(self.round(x, fraction), fraction + within + 2)

    def multiply(self, a: Masked, b: Masked) -> Secret:
        """Beaver's product, elementwise."""
        words = self.shares(a).words * b.public - a.public * b.mask + self.mask_products(a, b)
        return Secret(words, a.fraction + b.fraction, min(a.ring, b.ring))

    def matmul(self, a: Masked, b: Masked) -> Secret:
        """Beaver's product of [..., m, k] and [..., n, k]. The rows of b may be old ones."""
        product = self.kernels.product
        words = product(self.shares(a).words, b.public) - product(a.public, b.mask)
        return Secret(words + self.mask_matmul(a, b), a.fraction + b.fraction, min(a.ring, b.ring))

    def count(self, coin: Coin) -> Secret:
        """The bits as the numbers 0 and 1."""
        return Secret(coin.public * self.owner + (1 - 2 * coin.public) * coin.toss, 0)

    def select(self, coin: Coin, x: Masked) -> Secret:
        """x where the bit is set, and zero elsewhere."""
        toss = Masked(self.zeros(), -coin.toss[None], None, 0, 64)
        tossed = coin.toss * x.public + self.mask_products(toss, x)
        words = coin.public * self.shares(x).words + (1 - 2 * coin.public) * tossed
        return Secret(words, x.fraction, x.ring)

    def release(self, x: Secret) -> Tensor:
        """Show the client [rows, n] values, or zeros if anything has left its range."""
        signs = self.at_least(self.blind(Secret(self.checksum, 0)), [0, 1])
        return self.reveal(self.select(self.toss(signs[..., 0] ^ signs[..., 1]), self.blind(x)))
