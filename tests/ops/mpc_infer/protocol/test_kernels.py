import shutil
import subprocess
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.cpp_extension import include_paths

from support import command, spawn
from tllm.ops.core.secure_random import SecureRandom
from tllm.ops.mpc_infer.protocol import plain_kernels
from tllm.ops.mpc_infer.protocol.kernels import PATHS, Kernels, Keys, best_kernels, key_words
from tllm.ops.mpc_infer.protocol.native import CUDA_FLAGS, sources

CPU = torch.device("cpu")
PLAIN = Kernels(plain_kernels, CPU)


@pytest.fixture(scope="module", params=["pytorch", *PATHS, "cuda"])
def kernels(request):
    if request.param == "pytorch":
        return PLAIN
    if not shutil.which("c++") or (request.param == "cuda" and not torch.cuda.is_available()):
        pytest.skip("no compiler, or no GPU")
    best = best_kernels(torch.device("cuda" if request.param == "cuda" else "cpu"))
    if request.param in PATHS:
        if PATHS.index(request.param) > best.path and best.name != "pytorch":
            pytest.skip("not on this processor")
        best = replace(best, path=PATHS.index(request.param))
    assert best.name == request.param
    return best


def words(kernels, seed, *shape):
    return SecureRandom(str(seed)).words(*shape).to(kernels.device)


def both_keys(kernels, points, payload, bits):
    roots = [words(kernels, party, len(points), 2) for party in (0, 1)]
    corrections = kernels.generate(points.to(kernels.device), roots, payload, bits)
    assert corrections.shape[1] == key_words(bits, payload.shape[1])
    return [Keys(corrections, roots[party], bits, payload.shape[1], party) for party in (0, 1)]


@given(st.integers(1, 3), st.integers(1, 9), st.integers(1, 37), st.integers(1, 21))
def test_product_equals_python_integers(kernels, batches, rows, columns, inner):
    left = words(kernels, "left", batches, rows, inner)
    right = words(kernels, "right", batches, columns, inner)
    wanted = [
        sum(map(int.__mul__, row, column)) % 2**64
        for a, b in zip(left.tolist(), right.tolist(), strict=True)
        for row in a
        for column in b
    ]
    assert [x % 2**64 for x in kernels.product(left, right).flatten().tolist()] == wanted


def test_large_product_equals_torch(kernels):
    left, right = words(kernels, 0, 27, 3001), words(kernels, 1, 131, 3001)
    assert torch.equal(kernels.product(left, right).cpu(), left.cpu() @ right.cpu().T)


def test_the_hash_is_aes_by_the_fips_197_vector():
    block, cipher = (
        torch.frombuffer(bytearray.fromhex(text), dtype=torch.int64)
        for text in ("00112233445566778899aabbccddeeff", "69c4e0d86a7b0430d8cdb78070b4c55a")
    )
    assert torch.equal(plain_kernels._hash(block, 0), block ^ cipher)


@pytest.mark.parametrize("payload", range(5))
def test_keys_are_the_same_words_on_every_path(kernels, payload):
    found = [
        both_keys(k, words(k, 2, 50), words(k, 3, 50, payload), 19)[0].corrections.cpu()
        for k in (kernels, PLAIN)
    ]
    assert torch.equal(*found)


@pytest.mark.parametrize(("bits", "payload"), [(8, 0), (8, 1), (8, 4), (3, 0), (7, 0), (1, 2)])
def test_comparison_exhaustively(kernels, bits, payload):
    domain = torch.arange(2**bits, device=kernels.device)
    keys = both_keys(kernels, domain, words(kernels, 2, len(domain), payload), bits)
    zero, one = (kernels.compare(key, domain.expand(len(domain), -1)) for key in keys)
    assert torch.equal(zero ^ one, (domain[:, None] <= domain).long())


@given(st.integers(8, 64), st.integers(0, 99))
def test_comparison_beside_the_point(kernels, bits, seed):
    points = words(kernels, seed, 20)
    asked = points[:, None] + torch.tensor([-(2**40), -128, -1, 0, 1, 64, 2**62]).to(points)
    keys = both_keys(kernels, points, words(kernels, 2, 20, 0), bits)
    zero, one = (kernels.compare(key, asked) for key in keys)
    pairs = zip(points.tolist(), asked.tolist(), strict=True)
    assert (zero ^ one).tolist() == [[a % 2**bits <= x % 2**bits for x in row] for a, row in pairs]


@pytest.mark.parametrize(("window", "payload"), [(256, 1), (1, 2), (33, 3), (18, 4), (97, 1)])
def test_look_up_exhaustively(kernels, window, payload):
    domain = torch.arange(256, device=kernels.device)
    points, starts = torch.cartesian_prod(domain, torch.tensor([-3, 0, 101, 255]).to(domain)).T
    table, load = words(kernels, 4, 3, window, payload), words(kernels, 5, len(points), payload)
    rows, place = points % 3, (points - starts) % 256
    keys = both_keys(kernels, points, load, 8)
    found = sum(kernels.look_up(key, starts, rows, table) for key in keys)
    assert torch.equal(found, (table[rows, place % window] * load).sum(1) * (place < window))


@given(st.integers(1, 64), st.integers(1, 70))
def test_packing_equals_one_long_integer(kernels, bits, count):
    values = words(kernels, bits, count)
    low = [x % 2**bits for x in values.tolist()]
    packed = kernels.pack(values, bits)
    whole = int.from_bytes(packed.numpy().tobytes(), "little")
    assert whole == sum(x << bits * i for i, x in enumerate(low))
    assert [x % 2**64 for x in kernels.unpack(packed, values.shape, bits).tolist()] == low


def test_compiled_kernels_refuse_shapes_that_do_not_match(kernels):
    with pytest.raises(RuntimeError):
        kernels.product(words(kernels, 0, 2, 8), words(kernels, 1, 2, 7))


def test_without_a_compiler_pytorch_takes_over_with_a_warning(tmp_path):
    script = (
        "import logging, torch; logging.basicConfig();"
        "from tllm.ops.mpc_infer.protocol.kernels import best_kernels;"
        "print(best_kernels(torch.device('cpu')).name)"
    )
    ran = spawn([command()[0], "-c", script], CXX=str(tmp_path / "none"), TLLM_CACHE=str(tmp_path))
    assert ran.stdout == "pytorch\n"
    assert "Install a C++20 compiler" in ran.stderr


@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
def test_the_cuda_kernels_compile(tmp_path):
    flags = [
        *CUDA_FLAGS,
        *(f"-I{path}" for path in include_paths()),
        "-Werror=cross-execution-space-call",
    ]
    out = tmp_path / "mpc.o"
    subprocess.run(["nvcc", *flags, "-c", sources() / "mpc.cu", "-o", out], check=True)
    assert b"product_kernel" in out.read_bytes()
