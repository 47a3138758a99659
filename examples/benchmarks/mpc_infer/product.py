"""The ring product on each instruction set, against torch's int64 product: mpc_infer.product"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from timeit import repeat

import torch

from tables import markdown
from tllm.ops.core.secure_random import SecureRandom
from tllm.ops.mpc_infer.protocol.kernels import PATHS, best_kernels

ROWS, INNER, COLUMNS = 64, 768, 3072


def rate(product: Callable[[], torch.Tensor]) -> float:
    return ROWS * INNER * COLUMNS / min(repeat(product, number=1, repeat=50)) / 1e9


def main() -> None:
    left, right = SecureRandom().words(ROWS, INNER), SecureRandom().words(COLUMNS, INNER)
    kernels, table = best_kernels(torch.device("cpu")), []
    for threads in (1, 2):
        torch.set_num_threads(threads)
        stock = max(rate(partial(torch.mm, left, b)) for b in (right.T, right.T.contiguous()))
        row = {"threads": f"{threads}", "torch": f"{stock:.2f}"}
        for path in range(kernels.path + 1):
            ours = rate(partial(replace(kernels, path=path).product, left, right))
            row[PATHS[path]] = f"{ours:.1f} ({ours / stock:.1f} times)"
        table.append(row)
    print(markdown(table))


if __name__ == "__main__":
    main()
