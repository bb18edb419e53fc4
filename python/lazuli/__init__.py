"""Lazuli runs PyTorch programs on XLA devices. `import torch_xla` attaches it to PyTorch."""

import threading
from collections.abc import Callable

__all__ = ["CompileStormWarning", "FallbackWarning", "RankError", "RankMismatchError", "attach"]
__version__ = "0.1.0"


class CompileStormWarning(UserWarning):
    """One line of the program keeps changing its steps, and each change costs a compile."""


class FallbackWarning(UserWarning):
    """An operator ran on the host, which ends the step and copies its arguments there and back."""


class RankError(RuntimeError):
    """A collective cannot be completed, because of what another rank did."""


class RankMismatchError(RankError):
    """The ranks did not all make the same collective call."""


_attach_lock = threading.RLock()
_is_attached = False
_failure: ImportError | None = None
_after_attach: list[Callable[[], None]] = []


def attach() -> None:
    """Gives PyTorch the `xla` device, without starting the runtime. Raises only ImportError."""
    global _is_attached, _failure
    with _attach_lock:
        if _is_attached:
            return
        if _failure is not None:
            raise _failure
        import torch

        from lazuli import (
            _autocast,
            _binding,
            _callbacks,
            _int4,
            _native,
            _recurrent,
            _sparse,
            _torch_releases,
            patches,
        )
        from lazuli.ranks import jobs

        # Up to here nothing is registered, so a later call can try again.
        adapter = _native.load_adapter()
        try:
            _native.register(adapter)
            _is_attached = True
            _callbacks.install()
            _binding.install()
            _autocast.install()
            _recurrent.install()
            _int4.install()
            _sparse.install()
            patches.install()
            jobs.install()
            for function in _after_attach:
                function()
        except BaseException as error:
            _is_attached = False
            advice = _torch_releases.advice_if_untested(torch.__version__)
            _failure = ImportError(f"Lazuli could not attach to PyTorch: {error}\n{advice}".rstrip())
            if not isinstance(error, Exception):
                raise
            raise _failure from error
