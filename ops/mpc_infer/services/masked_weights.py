"""Weights are masked once: the dealer can make B, and the client keeps E = W - B."""

import hashlib
import hmac
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress

import torch
from filelock import FileLock
from torch import Tensor

from tllm.ops.core.progress import progress
from tllm.ops.core.secure_random import KEY_BYTES, SecureRandom
from tllm.ops.core.storage import cache
from tllm.ops.mpc_infer.network.wire import Channel
from tllm.ops.mpc_infer.program.messages import ChoiceMessage, Offer
from tllm.ops.mpc_infer.program.plan import Layout
from tllm.ops.mpc_infer.program.transformer import table_shapes

_KEPT_SETUPS = 2


def masks(key: bytes, layout: Layout) -> Iterator[tuple[str, Tensor]]:
    stream = SecureRandom(key=key)
    return ((name, stream.words(*shape)) for name, shape in layout.matrices.items())


def _server_secret() -> bytes:
    """It is kept so that a restart does not make every client fetch the weights again."""
    path, fresh = cache.cache_folder() / "mpc-infer" / "server.key", os.urandom(KEY_BYTES)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with FileLock(path.with_suffix(".lock")):
            if path.exists() and len(kept := path.read_bytes()) == KEY_BYTES:
                return kept
            path.touch(0o600)
            path.write_bytes(fresh)
    return fresh


def _public_names(layout: Layout) -> list[str]:
    return [*table_shapes(layout), "tokenizer"]


def mask_key(tensors: Mapping[str, Tensor], layout: Layout) -> bytes:
    """Any change in the weights changes the key. Two sets under one mask would show their gap."""
    keyed = hmac.new(_server_secret(), digestmod="sha256")
    for name in [*layout.matrices, *_public_names(layout)]:
        keyed.update(f"{name}{list(tensors[name].shape)}".encode())
        keyed.update(tensors[name].contiguous().numpy().data)
    return keyed.digest()


def setup_name(key: bytes) -> str:
    return hashlib.sha256(b"setup" + key).hexdigest()[:32]


def send_setup(client: Channel, tensors: Mapping[str, Tensor], layout: Layout, key: bytes) -> None:
    for name, mask in masks(key, layout):
        client.send_words(mask.neg_().add_(tensors[name].cpu()))
    for name in _public_names(layout):
        client.send_words(tensors[name])


def _checksum(tensors: Mapping[str, Tensor]) -> Tensor:
    return torch.stack([tensor.sum() for tensor in tensors.values()]).sum(0, keepdim=True)


def fetch_setup(server: Channel, offer: Offer) -> dict[str, Tensor]:
    """From the cache, or else from the server."""
    layout, folder = offer.plan.layout, cache.cache_folder() / "mpc-infer"
    path = folder / f"setup-{offer.setup}.safetensors"
    shapes = layout.matrices | table_shapes(layout) | {"tokenizer": (offer.tokenizer_words,)}
    tensors = cache.recall(path) or {}
    checksum = tensors.pop("checksum", torch.empty(0))
    whole = {name: tensor.shape for name, tensor in tensors.items()} == shapes
    whole = whole and torch.equal(_checksum(tensors), checksum)
    server.send(ChoiceMessage(needs_setup=not whole))
    if not whole:
        tensors = {}
        with progress("Fetching the masked weights (cached afterwards)", len(shapes)) as advance:
            for name, shape in shapes.items():
                tensors[name] = server.receive_words(*shape)
                advance(1)
        cache.remember(path, tensors | {"checksum": _checksum(tensors)})
    with suppress(OSError):
        os.utime(path)
        for old in sorted(folder.glob("setup-*"), key=os.path.getmtime)[:-_KEPT_SETUPS]:
            old.unlink()
    return tensors
