"""`xm.send` and `xm.recv`, whose channel names the rank at its other end."""

from torch import Tensor

from lazuli.ranks import place
from torch_xla.distributed.xla_backend import ProcessGroupXla


def _route(name: str, tensor: Tensor, channel_id: int) -> tuple[ProcessGroupXla, int]:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} takes a tensor, but got {type(tensor).__name__}")
    here = place.current()
    if place.replica.place is not None:
        raise NotImplementedError(
            f"{name} is not implemented among DataParallel's threads: use collective_permute"
        )
    # Some scripts give both ends the same number. That says where to go only if there is one other rank.
    peer = 1 - here.rank if here.size == 2 else channel_id
    if peer == here.rank or peer not in range(here.size):
        raise ValueError(
            f"{name}: channel_id must be the rank at the other end, but is {channel_id} on rank {here.rank} "
            f"of {here.size}"
        )
    return ProcessGroupXla(here.rank, range(here.size)), peer


def send(value: Tensor, channel_id: int) -> Tensor:
    """Sends `value` to the rank `channel_id`, which calls `recv`, and returns it without waiting for that."""
    everyone, target = _route("send", value, channel_id)
    everyone.send([value.detach()], target)
    return value


def recv(output: Tensor, channel_id: int) -> Tensor:
    """Fills `output` with what the rank `channel_id` sends, and returns it."""
    everyone, source = _route("recv", output, channel_id)
    everyone.recv([output.detach()], source).wait()
    return output
