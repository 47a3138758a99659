"""The gates as the client and the server run them. `Dealing` supplies each one, in this order."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tllm.ops.core.secure_random import KEY_BYTES, SecureRandom
from tllm.ops.mpc_infer.network.wire import Channel
from tllm.ops.mpc_infer.protocol.curves import Curve
from tllm.ops.mpc_infer.protocol.engine import Engine
from tllm.ops.mpc_infer.protocol.kernels import Kernels, Keys, key_words
from tllm.ops.mpc_infer.protocol.meter import Meter
from tllm.ops.mpc_infer.protocol.values import Coin, Masked, Secret, pick

_SIGN = -(2**63)
_STIR = 0x2545F4914F6CDD1D  # odd, so that multiplying by it never clears the checksum


class Party(Engine):
    """The server's `tensors` hold the matrices, and the client's hold them masked."""

    def __init__(
        self,
        kernels: Kernels,
        tensors: Mapping[str, Tensor],
        meter: Meter,
        *,
        peer: Channel,
        dealer: Channel,
        owner: bool,
        exact: bool,
    ) -> None:
        super().__init__(kernels, tensors, meter, exact=exact)
        self.owner, self._peer, self._dealer = owner, peer, dealer
        self._stream = SecureRandom(key=dealer.receive_words(KEY_BYTES // 8).numpy().tobytes())
        self._check_weights = self.zeros(0)

    def _random(self, *shape: int) -> Tensor:
        """Words that the dealer draws too."""
        return self._stream.words(*shape).to(self.device)

    def _dealt(self, *shape: int) -> Tensor:
        """Shares of something that the dealer worked out."""
        if not self.owner:
            return self._random(*shape)
        return self._dealer.receive_words(*shape).to(self.device)

    def _keys(self, count: int, bits: int, payload: int) -> Keys:
        corrections = self._dealer.receive_words(count, key_words(bits, payload)).to(self.device)
        return Keys(corrections, self._random(count, 2), bits, payload, self.owner)

    def _open(self, words: Tensor, bits: int) -> Tensor:
        packed = self._peer.exchange(self.kernels.pack(words, bits))
        opened = words + self.kernels.unpack(packed, words.shape, bits)
        return opened if bits == 64 else opened & (1 << bits) - 1

    def _receive(self, shape: torch.Size, bits: int) -> Tensor:
        packed = self._peer.receive_words(-(-shape.numel() * bits // 64))
        self._peer.rounds += 1
        return self.kernels.unpack(packed, shape, bits)

    def _send(self, words: Tensor, bits: int) -> None:
        self._peer.send_words(self.kernels.pack(words, bits))
        self._peer.rounds += 1

    def _expect_zero(self, words: Tensor, ring: int = 64) -> None:
        """Public odd weights keep one fault from hiding, and several from cancelling."""
        if (count := words.numel()) > len(self._check_weights):
            self._check_weights = SecureRandom("public").words(2 * count).to(self.device) | 1
        found = self.kernels.product(words.reshape(1, -1), self._check_weights[None, :count])
        self.checksum = self.checksum * _STIR + (found << 64 - ring)

    def mask(self, x: Secret, bits: int) -> Masked:
        if not 2 < bits <= min(x.ring, 62):
            raise ValueError(f"a ring of {x.ring} bits cannot give {bits}")
        masks, offset = self._dealt(2, *x.words.shape), 1 << bits - 2
        opened = self._open(x.words + masks[1] + offset * self.owner, bits)
        masked = Masked(opened - offset, masks, opened >= 2 * offset, x.fraction, bits)
        # What came back differs from what went in only if it was too large for its bits.
        self._expect_zero(self.shares(masked).words - x.words, x.ring)
        return masked

    def blind(self, x: Secret) -> Masked:
        masks = self._random(1, *x.words.shape)
        opened = self._open(x.words + masks[0], x.ring)
        return Masked(opened, masks, None, x.fraction, x.ring, x.ring)

    def toss(self, bits: Tensor) -> Coin:
        toss = self._dealt(*bits.shape)
        return Coin(self._open(bits + toss, 1), toss)

    def linear(self, matrix: str, x: Secret) -> Tensor:
        if self.owner:
            operand = x.words + self._receive(x.words.shape, x.ring)
        else:
            operand = self._random(*x.words.shape)
            self._send(x.words - operand, x.ring)
        product = self.kernels.product(operand, self.tensors[matrix])
        return product + self._dealt(*product.shape)

    def mask_products(self, a: Masked, b: Masked) -> Tensor:
        if a is b:
            return pick(self._dealt(*a.masks.shape), a.choice)
        shape = torch.broadcast_tensors(a.masks[:, None], b.masks[None])[0].shape
        return pick(pick(self._dealt(*shape), a.choice), b.choice)

    def mask_matmul(self, a: Masked, b: Masked) -> Tensor:
        return self._dealt(*a.public.shape[:-1], b.public.shape[-2])

    def _at_least(self, keys: Keys, x: Masked, thresholds: Sequence[int]) -> Tensor:
        """x ≥ t if the mask lies in (floor, public - t], an interval that may wrap."""
        step, half = x.bits - keys.bits, 1 << keys.bits - 1
        opened = x.public.reshape(-1, 1) >> step
        ends = opened - opened.new_tensor([t >> step for t in thresholds])
        if x.choice is None:
            floor, everything = opened + -half, torch.tensor(False)
        else:
            # Compare the very integer that `mask` recovered, which may be beyond half the ring.
            floor = torch.where(x.choice.reshape(-1, 1), -1, -half - 1)
            ends = ends.clamp(floor, floor + 2 * half)
            everything = ends == floor + 2 * half
        ends = torch.cat([ends, floor], 1)
        below = self.kernels.compare(keys, ends)
        bits = below[:, :-1] ^ below[:, -1:]
        if self.owner:
            unsigned = ends << 64 - keys.bits ^ _SIGN
            bits ^= (unsigned[:, :-1] < unsigned[:, -1:]) | everything
        return bits.view(*x.public.shape, -1)

    def at_least(self, x: Masked, thresholds: Sequence[int], coarse: int = 0) -> Tensor:
        step = 0 if self.exact else coarse
        keys = self._keys(x.public.numel(), x.bits - step, 0)
        return self._at_least(keys, x, thresholds)

    def curve(self, x: Masked, curve: Curve) -> tuple[Secret, Tensor]:
        table = self.tensors[f"{curve.name}.exact" if self.exact else curve.name]
        step, window = (0, curve.units) if self.exact else (curve.step, curve.knots)
        keys, opened = self._keys(x.public.numel(), x.bits - step, table.shape[2]), x.public >> step
        words = self.kernels.look_up(keys, opened.flatten() - window[-1], x.public.flatten(), table)
        value = Secret(words.view(opened.shape), curve.out_fraction)
        return value, self._at_least(keys, x, curve.limits) if curve.limits else self.zeros()

    def forbid(self, bits: Tensor) -> None:
        self._expect_zero(-bits if self.owner else bits)

    def reveal(self, x: Secret) -> Tensor:
        if self.owner:
            self._send(x.words, x.ring)
            return self.zeros(*x.words.shape)
        return x.words + self._receive(x.words.shape, x.ring) & (1 << x.ring) - 1
