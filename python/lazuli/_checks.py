"""The child process of `lazuli doctor`. Each check returns what it found, or raises with what to do.

Imports are inside the checks, because any of them may be what is broken.
"""

import importlib.metadata
import importlib.util
import json
import os
import shlex
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from lazuli import _files, _torch_releases

if TYPE_CHECKING:
    import torch

# Tells a finding from whatever else the process prints.
MARKER = "lazuli-finding:"

_SETTING_PREFIXES = ("LAZULI_", "PJRT_", "XLA_", "PT_XLA_", "CPU_NUM_DEVICES", "CUDA_VISIBLE", "TPU_LIBRARY")
_REINSTALL = "`pip install --force-reinstall --no-deps` on Lazuli's wheel, folder or URL"


class Finding(NamedTuple):
    topic: str
    state: Literal["started", "ok", "PROBLEM", "skipped"]
    text: str = ""


def _settings() -> str:
    chosen = (name for name in sorted(os.environ) if name.startswith(_SETTING_PREFIXES))
    return "\n".join(f"{name}={shlex.quote(os.environ[name])}" for name in chosen) or "none are set"


def _torch() -> str:
    try:
        import torch
    except Exception as error:
        raise RuntimeError(
            f"It does not import: {error}\nRun `pip install --force-reinstall torch`."
        ) from None
    _torch_releases.check(torch.__version__)
    is_untested = _torch_releases.advice_if_untested(torch.__version__)
    return f"{torch.__version__} at {Path(torch.__file__).parent}" + (", untested" if is_untested else "")


def _torch_xla() -> str:
    """Without importing it: PyTorch/XLA's would look for a TPU on the network."""
    for other in importlib.metadata.distributions(name="torch_xla"):
        raise RuntimeError(
            f"PyTorch/XLA {other.version} is installed too, and the two overwrite each other's files.\n"
            f"Run `pip uninstall torch_xla`, and then {_REINSTALL}."
        )
    spec = importlib.util.find_spec("torch_xla")
    if spec is None or spec.origin is None:
        raise RuntimeError(f"Its files are gone, as after uninstalling PyTorch/XLA. Run {_REINSTALL}.")
    package = Path(spec.origin).parent
    if package.resolve().parent != Path(__file__).resolve().parents[1]:
        raise RuntimeError(f"{spec.origin} hides Lazuli's. Remove it, or take its folder off PYTHONPATH.")
    return f"Lazuli's, at {package}"


def _is_adapter_built() -> bool:
    from lazuli import _build, _native, _prebuilt

    _native.core()
    try:
        _prebuilt.load(_native.folder())
    except OSError:
        return os.path.exists(_build.cache_folder() / _build.adapter_name(_native.folder()))
    return True


def _compiler() -> str:
    from lazuli import _build

    try:
        command = _build.compiler()
        done = subprocess.run([*command, "--version"], capture_output=True, text=True, errors="replace")
        if done.returncode != 0:
            raise RuntimeError(f"`{shlex.join(command)} --version` fails. Name a C++20 compiler in CXX.")
    except (ImportError, RuntimeError):
        if _is_adapter_built():
            return "none, and none is needed until torch or Lazuli changes"
        raise
    return done.stdout.partition("\n")[0]


def _require_writable(folder: Path, variable: str) -> None:
    if reason := _files.why_unwritable(folder):
        raise RuntimeError(f"{folder} cannot be written: {reason}. Mend that, or name another in {variable}.")


def _adapter_cache() -> str:
    from lazuli import _build

    folder = _build.cache_folder()
    if not _is_adapter_built():
        _require_writable(folder, "LAZULI_CACHE_DIR")
    return str(folder)


def _program_cache() -> str:
    from lazuli import _disk_cache

    folder, most_bytes, is_read_only = _disk_cache.settings()
    if not most_bytes:
        return "off"
    if not is_read_only:
        _require_writable(folder, "XLA_PERSISTENT_CACHE_PATH or LAZULI_CACHE_DIR")
    sizes = [entry.stat().st_size for entry in folder.glob("*.lazuli")]
    use = f"{sum(sizes) / 2**20:.0f} of {most_bytes >> 20} MiB, programs: {len(sizes)}"
    return f"{folder}, {use}" + (", read-only" if is_read_only else "")


def _adapter() -> str:
    from lazuli import _native, _prebuilt

    library = _native.load_adapter()._name
    try:
        _prebuilt.load(_native.folder())
    except OSError as why_not_prebuilt:
        return f"built on this machine: {library}\n{why_not_prebuilt}".rstrip()
    return f"came with the wheel: {library}"


def _plugins_installed() -> str:
    """Only looks for the files."""
    from lazuli import _plugins

    return "\n".join(
        f"{name}: {_plugins._installed(platform) or f'not installed (pip install {platform.package})'}"
        for name, platform in _plugins._PLATFORMS.items()
    )


def _plugin_chosen() -> str:
    from lazuli import _cuda, _plugins

    chosen = f"{_plugins.platform()}, from {_plugins.find_plugin()}"
    is_gpu_idle = _plugins.platform() == "CPU" and _cuda.gpu_count()
    return chosen + ("\nThis machine has a GPU, which PJRT_DEVICE=CUDA would use." if is_gpu_idle else "")


def _devices() -> str:
    os.environ["LAZULI_DISK_CACHE_MIB"] = "0"  # So that the program is compiled, and leaves nothing behind.
    import torch_xla
    from lazuli import _cuda, _plugins, runtime

    found = f"{', '.join(map(str, torch_xla.devices()))} ({runtime.platform()})"
    gpus = _cuda.start_driver(_plugins.find_plugin()) if _plugins.platform() == "CUDA" else []
    return "\n".join([found, *(f"{gpu.name}, sm{gpu.compute_capability}" for gpu in gpus)])


def _compare(compute: Callable[[str], "torch.Tensor"], tolerance: float) -> None:
    found, expected = compute("xla"), compute("cpu")
    if not found.allclose(expected, rtol=0, atol=tolerance):
        ours, theirs = (result.flatten()[:8].tolist() for result in (found, expected))
        raise RuntimeError(
            f"The device gave {ours} first, and PyTorch {theirs}. "
            f"They differ by up to {(found - expected).abs().max():g}.\n"
            "Do not train on it. Try without XLA_FLAGS, or with LAZULI_CPU_KERNELS=0, and report this."
        )


def _program() -> str:
    import torch

    def gradient(device: str) -> torch.Tensor:
        # Small whole numbers, which every device and precision computes exactly.
        inputs = (torch.arange(32.0).view(8, 4) % 3).to(device)
        weight = (torch.arange(16.0).view(4, 4) % 5 - 2).to(device).requires_grad_()
        return torch.autograd.grad((inputs @ weight).relu().sum(), weight)[0].cpu()

    _compare(gradient, tolerance=0)
    return "a layer's gradient compiles, runs and equals PyTorch's"


def _convolution() -> str:
    import torch

    def output_and_gradients(device: str) -> torch.Tensor:
        images = (torch.arange(50.0).view(1, 2, 5, 5) % 3).to(device).requires_grad_()
        weight = (torch.arange(36.0).view(2, 2, 3, 3) % 5 - 2).to(device).requires_grad_()
        output = torch.nn.functional.conv2d(images, weight)
        gradients = torch.autograd.grad(output, (images, weight), output.detach().clamp(-2, 2))
        return torch.cat([result.detach().flatten() for result in (output, *gradients)]).cpu()

    # The results are whole numbers, but cuDNN may choose a transform that rounds.
    _compare(output_and_gradients, tolerance=0.25)
    return "it and its gradients compile, run and agree with PyTorch's"


# With the checks that each depends on.
_CHECKS: dict[str, tuple[Callable[[], str], tuple[str, ...]]] = {
    "settings": (_settings, ()),
    "torch": (_torch, ()),
    "torch_xla": (_torch_xla, ()),
    "compiler": (_compiler, ("torch",)),
    "adapter cache": (_adapter_cache, ("torch",)),
    "program cache": (_program_cache, ("torch",)),
    "plugins": (_plugins_installed, ("torch",)),
    "plugin in use": (_plugin_chosen, ("torch",)),
    "adapter": (_adapter, ("torch",)),
    "devices": (_devices, ("torch_xla", "adapter", "plugin in use")),
    "program": (_program, ("devices",)),
    "convolution": (_convolution, ("devices",)),
}


def _tell(finding: Finding) -> None:
    print(MARKER + json.dumps(finding), flush=True)


def main() -> None:
    passed = set()
    for topic, (check, needs) in _CHECKS.items():
        if unmet := [need for need in needs if need not in passed]:
            _tell(Finding(topic, "skipped", f"needs: {', '.join(unmet)}"))
            continue
        _tell(Finding(topic, "started"))
        try:
            _tell(Finding(topic, "ok", check()))
            passed.add(topic)
        except Exception as error:
            _tell(Finding(topic, "PROBLEM", str(error) or repr(error)))


if __name__ == "__main__":
    main()
