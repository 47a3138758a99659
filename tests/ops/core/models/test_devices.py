import copy

import pytest
import torch

from pretend_accelerator import plugged_in, products
from tllm.ops.core.errors import InputError
from tllm.ops.core.models import devices
from tllm.ops.core.models.matmul import speed_up

pytestmark = pytest.mark.devices
CPU = torch.device("cpu")


def test_the_pretend_accelerator_keeps_a_gpus_rules():
    x = torch.arange(6.0).view(2, 3)
    with plugged_in() as device:
        before, there = products(), x.to(device)
        assert (copy.deepcopy(there) @ there.T).tolist() == [[5, 14], [14, 50]]
        assert products() == [before[0] + 1, before[1]]
        for other in (x, x.to("sim:1")):
            with pytest.raises(RuntimeError, match="same device"):
                there + other
        with pytest.raises(RuntimeError, match="generator"):
            torch.rand(2, device=device, generator=torch.Generator())
        with pytest.raises(TypeError):
            there.numpy()
        draws = [
            torch.rand(2, device=d, generator=torch.Generator(d).manual_seed(0)).tolist()
            for d in (device, device, CPU)
        ]
        assert draws[0] == draws[1] != draws[2]


def test_auto_is_this_ranks_accelerator(monkeypatch):
    with plugged_in() as device:
        assert devices.choose_device("auto") == devices.choose_device("sim") == device
        assert devices.choose_device("cpu") == CPU
        with pytest.raises(InputError, match="sim:2 is not usable"):
            devices.choose_device("sim:2")
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", "0")
        monkeypatch.setenv("LOCAL_RANK", "1")
        assert devices.choose_device("auto") == torch.device("sim:1")
    assert devices.choose_device("auto") == CPU


def test_a_variable_names_the_default_and_a_flag_wins(monkeypatch):
    with plugged_in() as device, monkeypatch.context() as patch:
        patch.setenv("TLLM_DEVICE", "cpu")
        assert (devices.choose_device("auto"), devices.choose_device("sim")) == (CPU, device)


def test_ranks_do_not_share_mps(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert devices.choose_device("auto") == CPU
    with pytest.raises(InputError, match="Drop torchrun"):
        devices.choose_device("mps")


@pytest.mark.parametrize(
    ("chip", "native"), [("Apple M1", False), ("Apple M1 Max", False), ("Apple M2 Pro", True)]
)
def test_apples_first_chips_only_emulate_bfloat16(monkeypatch, chip, native):
    monkeypatch.setattr(torch.backends.mps, "get_name", lambda: chip)
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda *_: True)
    assert devices.has_bfloat16(torch.device("mps")) == native


@pytest.mark.parametrize("float64", [True, False])
def test_float64_goes_to_the_cpu_only_if_it_must(float64):
    with plugged_in(float64=float64) as device:
        wide = devices.to_float64(torch.ones(1, device=device))
        assert wide.device == devices.float64_device(device) == (device if float64 else CPU)
        assert (wide + 1e-12).item() > 1


@pytest.mark.parametrize("native", [True, False])
def test_emulated_bfloat16_must_be_asked_for(native):
    usual = torch.bfloat16 if native else torch.float32
    with plugged_in(bfloat16=native) as device:
        assert devices.compute_dtype(device, "bfloat16") == usual
        assert devices.compute_dtype(device, "float16") == usual
        assert devices.compute_dtype(device, "float32") == torch.float32
        assert devices.compute_dtype(device, "bfloat16", "bfloat16") == torch.bfloat16
        assert devices.compute_dtype(CPU, "bfloat16", "bfloat16") == torch.float32
        x = torch.eye(2, device=device)
        with devices.autocast(device):
            assert (x @ x).dtype == usual


def test_batches_shrink_to_fit_the_device():
    def work(part):
        return len(torch.empty(len(part), 2**20, dtype=torch.uint8, device=device))

    with plugged_in(memory=2**40) as device:
        held = torch.accelerator.memory_allocated(0)
    with plugged_in(memory=held + 3 * 2**20):
        for index in (0, 1):
            torch.accelerator.reset_peak_memory_stats(index)
        assert devices.Backoff()(work, range(8)) == [2, 2, 2, 2]
        assert devices.peak_device_memory() == held + 2 * 2**20


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("MPS backend out of memory (MPS allocated: 17.96 GiB, max allowed: 18.13 GiB).", True),
        ("Invalid buffer size: 24.00 GiB", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_running_out_of_memory_is_known_by_its_message(message, expected):
    assert devices.is_out_of_memory(RuntimeError(message)) == expected


def test_a_cpu_computes_in_bfloat16_only_on_request(monkeypatch):
    layer, x = torch.nn.Linear(256, 256), torch.ones(16, 256)
    speed_up(layer)
    for asked, usual in (("0", torch.float32), ("1", torch.bfloat16)):
        monkeypatch.setenv("TLLM_CPU_BFLOAT16", asked)
        assert devices.compute_dtype(CPU, "bfloat16") == usual
        assert devices.compute_dtype(CPU, "float32") == torch.float32
        with devices.autocast(CPU):
            assert layer(x).dtype == usual
