"""A pretend accelerator: devices `sim:0` and `sim:1`, whose memory is the host's.

Values, autograd and autocast are real, and mixing devices raises as it does on CUDA. Inside
`plugged_in()` it is torch's accelerator, so `--device auto` finds it. Outside, torch looks like
a build for a GPU on a machine that has none. A process cannot unload it, so mark its tests
`devices`: they run apart from the rest.
"""

import hashlib
import subprocess
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import torch
from filelock import FileLock
from torch.utils.cpp_extension import get_default_build_root

DEVICES = [0, 1]


def _built():
    """The library, which is compiled once for each version of its source and of torch."""
    source, inside = Path(__file__).with_suffix(".cpp"), Path(torch.__file__).parent
    version = hashlib.sha256(source.read_bytes() + f"{inside}{torch.__version__}".encode())
    library = Path(get_default_build_root()) / f"tllm_sim_{version.hexdigest()[:16]}.so"
    library.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            partial = library.with_suffix(".partial")
            compiler = ["c++", "-std=c++20", "-shared", "-fPIC", f"-I{inside}/include"]
            linker = [f"-L{inside}/lib", f"-Wl,-rpath,{inside}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run([*compiler, source, "-o", partial, *linker], check=True)
            partial.rename(library)
    return library


class _Backend:
    """`torch.sim`: what torch asks of a backend, as `torch.cuda` gives it."""

    present, native_bfloat16 = False, True

    def is_available(self):
        return self.present

    def device_count(self):
        return len(DEVICES) * self.present

    def is_bf16_supported(self, including_emulation=True):
        return self.native_bfloat16 or including_emulation

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def get_device_properties(self, device):
        return SimpleNamespace(name="Pretend accelerator", uuid=f"pretend-{device.index}")

    def current_device(self):
        return torch.accelerator.current_device_index()

    def device(self, device):
        return nullcontext()

    def _is_in_bad_fork(self):
        return False

    # Draws with no generator of their own come from the CPU's.
    def manual_seed_all(self, seed):
        pass

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        pass


def _convolve(x, weight, bias, *settings):
    (device,) = {x.device, weight.device}
    bias = None if bias is None else bias.cpu()
    return torch.convolution(x.cpu(), weight.cpu(), bias, *settings).to(device)


def _convolve_backward(gradient, x, weight, *settings):
    given = gradient.cpu(), x.cpu(), weight.cpu(), [gradient.shape[1]]
    found = torch.ops.aten.convolution_backward(*given, *settings)
    return tuple(None if part is None else part.to(x.device) for part in found)


def _histogram(x, *settings):
    """A GPU counts integers too, and mixtures of experts rely on that."""
    return x.cpu().double().histc(*settings).to(x.dtype).to(x.device)


@cache
def _install():
    torch.ops.load_library(_built())
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", _Backend())
    # The CPU has no such kernels to fall back on.
    operators = torch.library.Library("aten", "IMPL")
    operators.impl("convolution_overrideable", _convolve, "PrivateUse1")
    operators.impl("convolution_backward_overrideable", _convolve_backward, "PrivateUse1")
    operators.impl("histc", _histogram, "PrivateUse1")
    return operators  # they last as long as this object


@contextmanager
def plugged_in(*, float64=True, bfloat16=True, memory=2**31):
    """Gives `sim:0`. Without `float64` it refuses that type, as Apple's MPS does.

    Without `bfloat16` it only emulates that type. `memory` is each device's, in bytes.
    """
    _install()
    torch.ops.sim.configure(float64, memory)
    torch.sim.present, torch.sim.native_bfloat16 = True, bfloat16
    try:
        # Autograd makes its threads once, for the devices that it knows by then.
        with torch.autograd.set_multithreading_enabled(False):
            yield torch.device("sim", 0)
    finally:
        torch.sim.present = False


def products():
    """How many matrix products each device has computed so far."""
    _install()
    return [torch.ops.sim.products(device) for device in DEVICES]
