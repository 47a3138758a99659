"""The gates on plain integers, in one process. Exact mode gives these same words."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from tllm.ops.mpc_infer.protocol.curves import Curve
from tllm.ops.mpc_infer.protocol.engine import Engine
from tllm.ops.mpc_infer.protocol.kernels import Kernels
from tllm.ops.mpc_infer.protocol.meter import Meter
from tllm.ops.mpc_infer.protocol.values import Coin, Masked, Secret


def signed(words: Tensor, ring: int) -> Tensor:
    return words << 64 - ring >> 64 - ring


class Emulator(Engine):
    owner = True

    def __init__(self, kernels: Kernels, tensors: Mapping[str, Tensor]) -> None:
        super().__init__(kernels, tensors, Meter(), exact=True)

    def round(self, x: Secret, fraction: int) -> Secret:
        if (dropped := x.fraction - fraction) <= 0:
            return x.raised(fraction)
        return Secret(x.words + (1 << dropped - 1) >> dropped, fraction, x.ring - dropped)

    def mask(self, x: Secret, bits: int) -> Masked:
        words = signed(x.words, x.ring)
        self.forbid(words != signed(words, bits - 1))
        return Masked(words, self.zeros(1, *words.shape), None, x.fraction, bits)

    def blind(self, x: Secret) -> Masked:
        return Masked(x.words, self.zeros(1, *x.words.shape), None, x.fraction, x.ring, x.ring)

    def toss(self, bits: Tensor) -> Coin:
        return Coin(bits, self.zeros(*bits.shape))

    def linear(self, matrix: str, x: Secret) -> Tensor:
        return self.kernels.product(x.words, self.tensors[matrix])

    def mask_products(self, a: Masked, b: Masked) -> Tensor:
        return self.zeros()

    def mask_matmul(self, a: Masked, b: Masked) -> Tensor:
        return self.zeros()

    def at_least(self, x: Masked, thresholds: Sequence[int], coarse: int = 0) -> Tensor:
        return (signed(x.public, x.ring)[..., None] >= x.public.new_tensor(thresholds)).long()

    def curve(self, x: Masked, curve: Curve) -> tuple[Secret, Tensor]:
        table = self.tensors[f"{curve.name}.exact"].flatten()
        place = curve.units[-1] - signed(x.public, x.ring)
        words = table[place % len(table)] * ((place >= 0) & (place < len(table)))
        return Secret(words, curve.out_fraction), self.at_least(x, curve.limits)

    def forbid(self, bits: Tensor) -> None:
        self.checksum += bits.sum()

    def reveal(self, x: Secret) -> Tensor:
        return x.words & (1 << x.ring) - 1
