"""Random numbers that nobody can predict: AES in counter mode, keyed by the operating system."""

import hashlib
import math
import os

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import Tensor

_CHUNK = 2**16  # Gaussians at a time, which keeps the work in the processor's cache
_DRAWS = 4
_ZEROS = memoryview(bytes(2**18))
KEY_BYTES = 32


class SecureRandom:
    def __init__(self, insecure_seed: str | None = None, *, key: bytes | None = None) -> None:
        """With a seed, anyone who knows it can repeat every number. That is for tests.

        A secret `key` lets two processes draw the same numbers.
        """
        seeded = insecure_seed is not None and hashlib.sha256(insecure_seed.encode()).digest()
        cipher = algorithms.AES(key or seeded or os.urandom(KEY_BYTES))
        self._stream = Cipher(cipher, modes.CTR(bytes(16))).encryptor()

    def words(self, *shape: int) -> Tensor:
        """Uniform int64."""
        size = 8 * math.prod(shape)
        found = torch.empty(size // 8 + 2, dtype=torch.int64)  # the cipher asks for a spare block
        place = found.numpy().data.cast("B")
        for start in range(0, size, len(_ZEROS)):
            self._stream.update_into(_ZEROS[: size - start], place[start:])
        return found[:-2].view(shape)

    def uniform(self, count: int) -> Tensor:
        """Float64 multiples of 2⁻⁵³ in (0, 1]."""
        words = self.words(count).numpy().view(np.uint64)
        return torch.from_numpy(((words >> 11) + 1).view(np.int64) * 2.0**-53)

    def normal(self, count: int) -> Tensor:
        """Standard Gaussians in float64.

        One floating-point Gaussian misses most nearby values, which can betray what it was added
        to. Each of these is half the sum of four. That mitigates the leak, and does not prove it
        absent.
        """
        found = torch.empty(count, dtype=torch.float64)
        for part in found.split(_CHUNK):
            radii, angles = self.uniform(_DRAWS * len(part)).view(2, _DRAWS // 2, len(part))
            radii, angles = radii.log_().mul_(-2).sqrt_(), angles.mul_(2 * math.pi)
            part.copy_((radii * (angles.cos() + angles.sin())).sum(0) / math.sqrt(_DRAWS))
        return found
