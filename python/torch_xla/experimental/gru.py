"""PyTorch/XLA replaces `nn.GRU` with this. Here PyTorch's own runs on the device."""

from torch.nn import GRU

__all__ = ["GRU"]
