"""The gates as the dealer runs them. It sees only shapes, and receives nothing meanwhile.

Each party shares a fresh AES-CTR stream with it, so only corrections cross the network. A stream
is never rewound or stored, so no mask can serve twice.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tllm.ops.core.secure_random import KEY_BYTES, SecureRandom
from tllm.ops.mpc_infer.network.wire import Channel
from tllm.ops.mpc_infer.protocol.curves import Curve
from tllm.ops.mpc_infer.protocol.engine import Engine
from tllm.ops.mpc_infer.protocol.kernels import Kernels
from tllm.ops.mpc_infer.protocol.meter import Meter
from tllm.ops.mpc_infer.protocol.values import Coin, Masked, Secret


class Dealing(Engine):
    """Its `tensors` are the masks of the matrices. Its shares mean nothing but their shape."""

    def __init__(
        self,
        kernels: Kernels,
        tensors: Mapping[str, Tensor],
        meter: Meter,
        *,
        client: Channel,
        server: Channel,
        exact: bool,
    ) -> None:
        super().__init__(kernels, tensors, meter, exact=exact)
        self._client, self._server = client, server
        self._own, self._streams = SecureRandom(), []
        self._payloads: dict[str, Tensor] = {}
        for channel in (client, server):
            key = self._own.words(KEY_BYTES // 8)
            channel.send_words(key)
            self._streams.append(SecureRandom(key=key.numpy().tobytes()))

    def _nothing(self, shape: Sequence[int]) -> Tensor:
        return self.zeros().expand(*shape)

    def _drawn(self, party: int, *shape: int) -> Tensor:
        return self._streams[party].words(*shape).to(self.device)

    def _deal(self, words: Tensor) -> Tensor:
        self._server.send_words(words - self._drawn(0, *words.shape))
        return words

    def _send_keys(self, points: Tensor, bits: int, payload: Tensor) -> None:
        roots = [self._drawn(party, len(points), 2) for party in (0, 1)]
        corrections = self.kernels.generate(points, roots, payload, bits).cpu()
        self._client.send_words(corrections)
        self._server.send_words(corrections)

    def mask(self, x: Secret, bits: int) -> Masked:
        signed = self._own.words(*x.words.shape).to(self.device) >> 64 - bits
        masks = self._deal(torch.stack([signed, signed & (1 << bits) - 1]))
        return Masked(self._nothing(signed.shape), masks, None, x.fraction, bits)

    def blind(self, x: Secret) -> Masked:
        masks = self._drawn(0, 1, *x.words.shape) + self._drawn(1, 1, *x.words.shape)
        return Masked(self._nothing(x.words.shape), masks, None, x.fraction, x.ring, x.ring)

    def toss(self, bits: Tensor) -> Coin:
        toss = self._deal(self._own.words(*bits.shape).to(self.device) & 1)
        return Coin(self._nothing(bits.shape), toss)

    def linear(self, matrix: str, x: Secret) -> Tensor:
        product = self.kernels.product(self._drawn(0, *x.words.shape), self.tensors[matrix])
        return self._nothing(self._deal(product).shape)

    def mask_products(self, a: Masked, b: Masked) -> Tensor:
        if a is b:
            return self._nothing(self._deal(a.masks * a.masks).shape[1:])
        return self._nothing(self._deal(a.masks[:, None] * b.masks[None]).shape[2:])

    def mask_matmul(self, a: Masked, b: Masked) -> Tensor:
        return self._nothing(self._deal(self.kernels.product(a.mask, b.mask)).shape)

    def matmul(self, a: Masked, b: Masked) -> Secret:
        return Secret(self.mask_matmul(a, b), a.fraction + b.fraction, min(a.ring, b.ring))

    def at_least(self, x: Masked, thresholds: Sequence[int], coarse: int = 0) -> Tensor:
        masks, step = x.masks[-1].flatten(), 0 if self.exact else coarse
        self._send_keys(masks >> step, x.bits - step, self.zeros(len(masks), 0))
        return self._nothing([*x.public.shape, len(thresholds)])

    def curve(self, x: Masked, curve: Curve) -> tuple[Secret, Tensor]:
        masks, step = x.masks[-1].flatten(), 0 if self.exact else curve.step
        if curve.name not in self._payloads:
            payloads = self.zeros(1, 1) + 1 if self.exact else curve.payloads()
            self._payloads[curve.name] = payloads.to(self.device)
        payload = self._payloads[curve.name].index_select(0, masks & (1 << step) - 1)
        self._send_keys(masks >> step, x.bits - step, payload)
        bits = self._nothing([*x.public.shape, len(curve.limits)])
        return Secret(self._nothing(x.public.shape), curve.out_fraction), bits

    def forbid(self, bits: Tensor) -> None:
        """The parties need nothing for this."""

    def reveal(self, x: Secret) -> Tensor:
        return self._nothing(x.words.shape)
