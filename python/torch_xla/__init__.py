"""PyTorch/XLA's API, served by Lazuli. Importing it adds the `xla` device to torch and starts nothing."""

import lazuli
from torch_xla import _XLAC, _distribution, _hugging_face, _sync_batch_norm, experimental, runtime
from torch_xla._compile import compile, step
from torch_xla._devices import device, device_count, devices, real_devices
from torch_xla._fastai import patches as _fastai_patches
from torch_xla._random import manual_seed
from torch_xla._steps import sync
from torch_xla.core import xla_model as _xla_model  # noqa: F401  Scripts reach both without importing them.
from torch_xla.debug import metrics as _metrics  # noqa: F401
from torch_xla.distributed import xla_backend as _xla_backend  # noqa: F401  Registers "xla" and "xla://".
from torch_xla.distributed.xla_multiprocessing import launch
from torch_xla.experimental import dynamo_mark_sharding as _operators  # noqa: F401  Defines torch.ops.xla.
from torch_xla.stablehlo import save_as_stablehlo, save_torch_model_as_stablehlo
from torch_xla.version import __version__

__all__ = [
    "_XLAC",
    "compile",
    "device",
    "device_count",
    "devices",
    "experimental",
    "launch",
    "manual_seed",
    "real_devices",
    "runtime",
    "save_as_stablehlo",
    "save_torch_model_as_stablehlo",
    "step",
    "sync",
]

lazuli.attach()
_distribution.install(__version__)
_sync_batch_norm.install()
_hugging_face.install()
_fastai_patches.install()
