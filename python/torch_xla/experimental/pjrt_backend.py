"""Importing this adds "pjrt://", the name that "xla://" had before 2.1, to `torch.distributed`."""

from torch.distributed.rendezvous import register_rendezvous_handler

from torch_xla.distributed import xla_backend

register_rendezvous_handler("pjrt", xla_backend._rendezvous)  # type: ignore[no-untyped-call]
