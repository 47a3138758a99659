"""Products modulo 2⁶⁴ and function secret sharing, compiled if that is possible here."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tllm.ops.core.models.devices import choose_device
from tllm.ops.core.options import RunOptions
from tllm.ops.core.progress import warn
from tllm.ops.mpc_infer.protocol import plain_kernels
from tllm.ops.mpc_infer.protocol.native import load_kernels

PATHS = ("portable", "avx2", "avx512")


def key_words(bits: int, payload: int) -> int:
    return 2 * plain_kernels.tree_depth(bits, payload) + (payload or 2)


@dataclass(frozen=True)
class Keys:
    """One party's keys for secret points of `bits` bits. With no payload they only compare."""

    corrections: Tensor  # [n, key_words]
    roots: Tensor  # [n, 2]
    bits: int
    payload: int
    party: int


@dataclass(frozen=True)
class Kernels:
    """All tensors are int64 on `device`, but packed bits, which are for the network."""

    operators: Any
    device: torch.device
    path: int = 0  # in PATHS

    @property
    def name(self) -> str:
        if self.operators is plain_kernels:
            return "pytorch"
        return PATHS[self.path] if self.device.type == "cpu" else self.device.type

    def product(self, left: Tensor, right: Tensor) -> Tensor:
        """[..., m, k], [..., n, k] -> [..., m, n]."""
        flat = (x.reshape(-1, *x.shape[-2:]).contiguous() for x in (left, right))
        out: Tensor = self.operators.ring_product(*flat, self.path)
        return out.view(*left.shape[:-1], right.shape[-2])

    def generate(self, points: Tensor, roots: list[Tensor], payload: Tensor, bits: int) -> Tensor:
        """The corrections that both parties get, for [n] points and their [n, words] payloads."""
        given = (x.contiguous() for x in (points, *roots, payload))
        corrections: Tensor = self.operators.generate_keys(*given, bits, self.path)
        return corrections

    def compare(self, keys: Keys, points: Tensor) -> Tensor:
        """XOR shares of [secret point ≤ point], for [n, each] points."""
        given = keys.corrections, keys.roots, points.contiguous(), keys.bits, keys.payload
        shares: Tensor = self.operators.compare(*given, keys.party, self.path)
        return shares

    def look_up(self, keys: Keys, starts: Tensor, rows: Tensor, table: Tensor) -> Tensor:
        """Shares of payload · table[row, secret point - start], or of 0 outside the table."""
        given = keys.corrections, keys.roots, starts.contiguous(), rows % len(table), table
        pieces: Tensor = self.operators.look_up(*given, keys.bits, keys.party, self.path)
        return pieces.sum(1)

    def pack(self, values: Tensor, bits: int) -> Tensor:
        flat = values.flatten().cpu().contiguous()
        return flat if bits == 64 else self.operators.pack(flat, bits)

    def unpack(self, packed: Tensor, shape: torch.Size, bits: int) -> Tensor:
        flat = packed if bits == 64 else self.operators.unpack(packed, shape.numel(), bits)
        return flat.view(shape).to(self.device)


def best_kernels(device: torch.device) -> Kernels:
    cpu = torch.device("cpu")
    if failure := load_kernels("mpc.cpp"):
        warn(
            f"The C++ kernels did not build ({failure}), so much slower PyTorch code runs, on the "
            "CPU. Install a C++20 compiler."
        )
        return Kernels(plain_kernels, cpu)
    failure = load_kernels("mpc.cu") if device.type == "cuda" else "it is not a CUDA device"
    if failure and device.type != "cpu":
        warn(f"There are no kernels for {device} ({failure}), so the CPU does the work.")
        device = cpu
    return Kernels(torch.ops.tllm_mpc, device, torch.ops.tllm_mpc.fastest_path())


def kernels_for(options: RunOptions) -> Kernels:
    """A GPU must be asked for by name: hundreds of small rounds a token may not suit it."""
    return best_kernels(choose_device("cpu" if options.device == "auto" else options.device))
