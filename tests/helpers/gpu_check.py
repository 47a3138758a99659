"""`make gpu-check`: compare a GPU's results with the CPU's, then time a large edit on it."""

import argparse
import os
import sys
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import torch
import transformers

import edit_timing
from agreement import CASES, COARSE, LANGUAGE, ON_CPU, SERVICES, differences, run
from every_command import Inputs
from support import ROOT
from tllm.ops.core.errors import InputError
from tllm.ops.core.models import devices
from tllm.ops.core.secure_random import SecureRandom
from tllm.ops.mpc_infer.protocol.kernels import Keys, best_kernels
from tllm.ops.mpc_infer.protocol.native import load_kernels

CPU = torch.device("cpu")
PARTS = ["commands", "kernels", "edit"]
_PRIVATE = {"mpc-infer", "mpc-infer query"}  # on a GPU only when --device names it


def report(name, wrong):
    """Print one line of the table, with what went wrong beneath it."""
    print(f"{'FAILED' if wrong else 'ok':8}{name}", *wrong, sep="\n" + " " * 10, flush=True)
    return not wrong


def _agrees(case, inputs, folder, device, *flags, rounded=False):
    if case not in ON_CPU or case in _PRIVATE:
        flags += ("--device", device.type if "--device-map" in flags else str(device))
    # Training would use mixed precision, whose rounding could hide a fault.
    exact = mock.patch.object(devices, "has_bfloat16", return_value=False)
    try:
        wanted = run(case, inputs, folder, "--device", "cpu")
        with nullcontext() if rounded else exact:
            found = run(case, inputs, folder, *flags)
        return differences(wanted, found, rounded=rounded or case in COARSE)
    except Exception as error:  # the other commands should still be tried
        return [repr(error)]


def check_commands(device, scratch, cases=CASES):
    language = [case for case in cases if case in LANGUAGE]
    rounds = [("float32", [case for case in cases if case not in SERVICES], {}, [])]
    if devices.has_bfloat16(device):
        rounds.append(("bfloat16", language, {"dtype": torch.bfloat16}, []))
    if torch.accelerator.device_count() > 1:
        rounds.append(
            ("spread", language, {"family": "llama", "depth": 3}, ["--device-map", "auto"])
        )
    passed = []
    for name, chosen, models, flags in rounds:
        (scratch / name).mkdir()
        inputs, rounded = Inputs(scratch / name, **models), name == "bfloat16"
        for case in chosen:
            wrong = _agrees(case, inputs, scratch / "run", device, *flags, rounded=rounded)
            passed.append(report(f"{case} ({name})", wrong))
    return all(passed)


def _kernel_results(kernels):
    """Every operator of csrc/, on sizes that fill no warp or block exactly."""

    def words(seed, *shape):
        return SecureRandom(str(seed)).words(*shape).to(kernels.device)

    for rows, columns, inner in [(1, 1, 1), (5, 37, 21), (27, 131, 3001)]:
        left, right = words(0, 2, rows, inner), words(1, 2, columns, inner)
        yield f"ring_product of {rows} by {columns}", kernels.product(left, right)
    count = 301
    points, roots = words(2, count), [words(3, count, 2), words(4, count, 2)]
    for bits, payload in [(3, 0), (19, 0), (64, 0), (8, 1), (8, 4)]:
        corrections = kernels.generate(points, roots, words(5, count, payload), bits)
        yield f"generate_keys of {bits} bits and {payload} words", corrections
        for party in (0, 1):
            keys, which = Keys(corrections, roots[party], bits, payload, party), f"party {party}"
            yield (
                f"compare of {bits} bits, {payload} words, {which}",
                kernels.compare(keys, words(6, count, 7)),
            )
            if payload:
                found = kernels.look_up(
                    keys, words(7, count), words(8, count), words(9, 3, 97, payload)
                )
                yield f"look_up of {payload} words, {which}", found


def kernel_differences(kernels):
    """They compute on integers, so they must equal the CPU's exactly."""
    wanted = dict(_kernel_results(best_kernels(CPU)))
    return [name for name, x in _kernel_results(kernels) if not torch.equal(x.cpu(), wanted[name])]


def check_kernels(device):
    if device.type != "cuda":
        print(f"skipped the CUDA kernels, as {device} is not a CUDA device")
        return True
    if failure := load_kernels("mpc.cpp") or load_kernels("mpc.cu"):
        return report("CUDA kernels", [f"They did not build ({failure}). They need nvcc and c++."])
    try:
        return report("CUDA kernels", kernel_differences(best_kernels(device)))
    except RuntimeError as error:
        return report("CUDA kernels", [repr(error)])


def check_edit(device, scratch):
    try:
        print(*edit_timing.measure(device, scratch), sep="\n")
    except edit_timing.NotTimedError as error:
        return report("timed edit", [str(error)])
    return True


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--only", choices=PARTS, help="run one part")
    parser.add_argument("--scratch", type=Path, default=ROOT / "out", help="where to keep models")
    given = parser.parse_args(arguments)
    try:
        device = devices.choose_device(given.device)
    except InputError as error:
        sys.exit(f"error: {error}")
    if device == CPU:
        sys.exit(f"error: torch {torch.__version__} finds no GPU here, so nothing was checked.")
    print(f"{edit_timing.name_of(device)}, torch {torch.__version__}", flush=True)
    transformers.logging.disable_progress_bar()
    given.scratch.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix="gpu-check-", dir=given.scratch.resolve()) as made:
        scratch, threads, passed = Path(made), torch.get_num_threads(), True
        # The user's own cache, ledgers and keys stay as they are.
        with mock.patch.dict(os.environ, TLLM_CACHE=f"{made}/cache", TLLM_STATE=f"{made}/state"):
            if given.only in {None, "kernels"}:
                passed &= check_kernels(device)
            if given.only in {None, "commands"}:
                torch.set_num_threads(1)  # more only slow tiny models down
                passed &= check_commands(device, scratch)
                torch.set_num_threads(threads)
            if given.only in {None, "edit"}:
                passed &= check_edit(device, scratch)
    sys.exit(0 if passed else "error: the lines marked FAILED did not pass.")


if __name__ == "__main__":
    main()
