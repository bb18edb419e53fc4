"""The process group of the backend "xla"."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lazuli import _sparse
from lazuli._untraced import untraced
from lazuli.device_collectives import Collective, Kind
from lazuli.ranks import collectives
from lazuli.ranks.calls import DEVICE_LANE, Call, Group, describe
from lazuli.ranks.collectives import Started
from torch_xla.distributed._work import Work

_REDUCTIONS = {
    "SUM": "sum",
    "AVG": "sum",
    "PREMUL_SUM": "sum",
    "PRODUCT": "mul",
    "MIN": "min",
    "MAX": "max",
    "BAND": "and",
    "BOR": "or",
}
_GATHER, _SWAP = Collective(Kind.ALL_GATHER), Collective(Kind.ALL_TO_ALL)
_Deliver = Callable[[list[Tensor]], object]


def _fill(outputs: Sequence[Tensor], values: Any) -> None:
    for output, value in zip(outputs, values, strict=True):
        # As with torch's own backends, autograd does not count the write.
        output.data.copy_(value.reshape(output.shape))


def _fill_with_means(outputs: Sequence[Tensor], count: int, sums: Sequence[Tensor]) -> None:
    _fill(
        outputs,
        [total.div(count, rounding_mode=None if total.is_floating_point() else "trunc") for total in sums],
    )


def _drop(_results: Sequence[Tensor]) -> None:
    pass


def _padded_rows(parts: Sequence[Tensor], length: int) -> Tensor:
    return torch.stack(
        [torch.nn.functional.pad(part.detach().reshape(-1), (0, length - part.numel())) for part in parts]
    )


def _check_count(name: str, whole: Tensor, part: Tensor, size: int) -> None:
    if whole.numel() != size * part.numel():
        raise ValueError(
            f"{name}: a tensor of shape {list(whole.shape)} does not hold {size} of shape {list(part.shape)}"
        )


def _check_list(name: str, tensors: Sequence[Tensor], size: int) -> None:
    if len(tensors) != size:
        raise ValueError(f"{name} needs a list of {size} tensors, one for each rank, but got {len(tensors)}")


class ProcessGroupXla(dist.ProcessGroup):
    """Takes xla tensors, and CPU tensors too.

    As with "cpu:gloo,cuda:nccl", the two kinds travel apart, so a checkpoint can be saved during training.
    """

    def __init__(self, rank: int, ranks: Sequence[int]) -> None:
        super().__init__(rank, len(ranks))
        self._ranks = tuple(ranks)
        self._name = self._description = ""

    def getBackendName(self) -> str:
        return "xla"

    # The base class keeps all of this in its backends, and this group has none.
    def _set_group_name(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    def _set_group_desc(self, desc: str) -> None:
        self._description = desc

    def getGroupDesc(self) -> str:
        return self._description

    group_name, group_desc = property(getGroupName), property(getGroupDesc)

    @property
    def _device_types(self) -> list[torch.device]:
        """None while torch sets the group up, or it would give the backends a flight recorder."""
        is_set_up = self in dist.distributed_c10d._world.pg_map
        return [torch.device("cpu"), torch.device("xla")] if is_set_up else []

    def _get_backend(self, device: torch.device) -> Any:
        return types.SimpleNamespace(
            name=self.getBackendName, supports_coalescing=False, supports_splitting=False
        )

    def _start_coalescing(self, device: torch.device) -> None:
        raise NotImplementedError("the xla backend coalesces only without a `device`")

    # ---- What the collectives share ----

    def _describe(self, name: str, tensors: Sequence[Tensor] = (), **options: Any) -> Call:
        return describe(f"dist.{name}", tensors, self._name, **options)

    def _group_for(self, tensors: Sequence[Tensor]) -> Group:
        is_on_host = bool(tensors) and not any(tensor.device.type == "xla" for tensor in tensors)
        lane = f"host of group {self._name}" if is_on_host else DEVICE_LANE
        return Group(tuple(sorted(self._ranks)), self._ranks, lane)

    def _start(
        self,
        call: Call,
        collective: Collective,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        opts: Any,
        deliver: _Deliver | None = None,
        scale: float = 1,
    ) -> Work:
        """Without `deliver`, each input's result goes into its output."""
        shapes = None if deliver else [output.shape for output in outputs]
        started = collectives.start(call, collective, inputs, self._group_for(inputs), scale, shapes)
        work = Work(started, deliver or (lambda results: _fill(outputs, results)), outputs)
        # A call that is waited for changes nothing unless the ranks agree.
        work.deliver() if started.is_lazy and getattr(opts, "asyncOp", True) else work.wait()
        return work

    def _reduce(
        self,
        name: str,
        kind: Kind,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        opts: Any,
        root: int | None = None,
    ) -> Work:
        op: Any = dist.ReduceOp(dist.ReduceOp.SUM) if opts is None else getattr(opts, "reduceOp", opts)
        op_name = getattr(op, "op", op).name
        if op_name not in _REDUCTIONS:
            raise NotImplementedError(f"the xla backend does not implement ReduceOp.{op_name}")
        if any(tensor.is_sparse for tensor in inputs):
            return self._sum_sparse(name, op_name, inputs, opts)
        collectives.check_reduction(_REDUCTIONS[op_name], inputs)
        if op_name == "PREMUL_SUM":
            inputs = [tensor.detach() * op.__getstate__()[1] for tensor in inputs]
        scale = 1.0
        deliver: _Deliver | None = None
        if root is not None and root != self.rank():
            deliver = _drop
        elif op_name == "AVG" and all(t.is_floating_point() or t.is_complex() for t in inputs):
            scale = 1 / self.size()
        elif op_name == "AVG":
            deliver = functools.partial(_fill_with_means, outputs, self.size())
        call, collective = (
            self._describe(name, inputs, op=op_name, dst=root),
            Collective(kind, _REDUCTIONS[op_name]),
        )
        return self._start(call, collective, inputs, outputs, opts, deliver, scale)

    def _sum_sparse(self, name: str, op_name: str, tensors: Sequence[Tensor], opts: Any) -> Work:
        """What DDP asks for an embedding's gradient."""
        if (name, op_name, len(tensors)) != ("all_reduce", "SUM", 1):
            raise NotImplementedError("the xla backend takes a sparse tensor only alone, in all_reduce's sum")
        parts = _sparse.spread(tensors[0])

        def deliver(sums: list[Tensor]) -> None:
            tensors[0].copy_(_sparse.collect(*map(Tensor.reshape_as, sums, parts)))

        call = self._describe(name, parts, op=op_name)
        return self._start(call, Collective(Kind.ALL_REDUCE, "sum"), parts, tensors, opts, deliver)

    # ---- The collectives ----

    @untraced
    def barrier(self, opts: Any = None) -> Any:
        collectives.exchange(self._describe("barrier"), self._group_for(()))
        return Work(Started(list), _drop, [])

    @untraced
    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        self.barrier()

    @untraced
    def allreduce(self, tensors: list[Tensor] | Tensor, opts: Any = None) -> Any:  # type: ignore[override]
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        return self._reduce("all_reduce", Kind.ALL_REDUCE, tensors, tensors, opts)

    @untraced
    def reduce(self, tensors: list[Tensor], opts: Any) -> Any:  # type: ignore[override]
        return self._reduce("reduce", Kind.ALL_REDUCE, tensors, tensors, opts, opts.rootRank)

    @untraced
    def broadcast(self, tensors: list[Tensor], opts: Any) -> Any:  # type: ignore[override]
        call = self._describe("broadcast", tensors, src=opts.rootRank)
        return self._start(
            call, Collective(Kind.BROADCAST, positions=[opts.rootRank]), tensors, tensors, opts
        )

    @untraced
    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Any:  # type: ignore[override]
        """The ranks' tensors may differ in size, as the outputs do."""
        for targets, tensor in zip(outputs, inputs, strict=True):
            _check_list("all_gather", targets, self.size())
            _check_count("all_gather", targets[self.rank()], tensor, 1)
        counts = [[target.numel() for target in targets] for targets in outputs]
        sent = [
            tensor if min(each) == max(each) else _padded_rows([tensor], max(each))
            for tensor, each in zip(inputs, counts, strict=True)
        ]

        def deliver(gathered: list[Tensor]) -> None:
            for targets, rows in zip(outputs, gathered, strict=True):
                _fill(targets, [row.view(-1)[: t.numel()] for row, t in zip(rows, targets, strict=True)])

        uneven = [each for each in counts if min(each) < max(each)] or None
        call, everything = (
            self._describe("all_gather", sent, sizes=uneven),
            [t for each in outputs for t in each],
        )
        return self._start(call, _GATHER, sent, everything, opts, deliver)

    @untraced
    def allgather_coalesced(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Any:
        return self.allgather([list(targets) for targets in zip(*outputs, strict=True)], inputs, opts)

    @untraced
    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Any:
        for output, input in zip(outputs, inputs, strict=True):
            _check_count("all_gather", output, input, self.size())
        return self._start(self._describe("all_gather", inputs), _GATHER, inputs, outputs, opts)

    @untraced
    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Any:
        return self.all_gather_single_coalesced([output], [input], opts)

    @untraced
    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Any:  # type: ignore[override]
        targets = outputs[0] if self.rank() == opts.rootRank else []
        if self.rank() == opts.rootRank:
            _check_list("gather", targets, self.size())
        call = self._describe("gather", inputs, dst=opts.rootRank)
        return self._start(
            call, _GATHER, inputs, targets, opts, (lambda rows: _fill(targets, rows[0])) if targets else _drop
        )

    @untraced
    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Any:
        if self.rank() != opts.rootRank:
            return self.gather([], [input], opts)
        _check_count("gather", output, input, self.size())
        return self.gather([list(output.data.view(self.size(), *input.shape))], [input], opts)

    @untraced
    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Any:  # type: ignore[override]
        rows = outputs[0].new_zeros(self.size(), *outputs[0].shape)
        if self.rank() == opts.rootRank:
            _check_list("scatter", inputs[0], self.size())
            _fill([rows], [torch.stack([part.detach() for part in inputs[0]])])
        call = self._describe("scatter", outputs, src=opts.rootRank)
        collective = Collective(Kind.BROADCAST, positions=[opts.rootRank])
        return self._start(
            call, collective, [rows], outputs, opts, lambda sent: _fill(outputs, [sent[0][self.rank()]])
        )

    @untraced
    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> Any:  # type: ignore[override]
        stacked = [torch.stack([part.detach() for part in parts]) for parts in inputs]
        return self.reduce_scatter_single_coalesced(outputs, stacked, opts)

    @untraced
    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Any:
        for output, input in zip(outputs, inputs, strict=True):
            _check_count("reduce_scatter", input, output, self.size())
        rows = [
            input.reshape(self.size(), *output.shape) for output, input in zip(outputs, inputs, strict=True)
        ]
        return self._reduce("reduce_scatter", Kind.REDUCE_SCATTER, rows, outputs, opts)

    @untraced
    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Any:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    @untraced
    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Any:
        """The parts may differ in size, so the ranks first tell each other theirs."""
        _check_list("all_to_all", inputs, self.size())
        _check_list("all_to_all", outputs, self.size())
        counts = torch.tensor([[part.numel() for part in parts] for parts in (inputs, outputs)], device="cpu")
        group = self._group_for(inputs)
        group = group._replace(lane=f"sizes of {group.lane}")  # The device's data may still be on its way.
        call = self._describe("all_to_all", dtype=inputs[0].dtype)
        sent, expected = collectives.run(call, _GATHER, [counts], group)[0].unbind(1)
        if not torch.equal(sent, expected.t()):
            raise ValueError(
                f"all_to_all: the ranks send {sent.tolist()} elements, but expect {expected.tolist()}"
            )
        rows = _padded_rows(inputs, int(sent.max()))

        def deliver(swapped: list[Tensor]) -> None:
            _fill(outputs, [row[: output.numel()] for row, output in zip(swapped[0], outputs, strict=True)])

        return self._start(self._describe("all_to_all", [rows]), _SWAP, [rows], outputs, opts, deliver)

    @untraced
    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_sizes: list[int], input_sizes: list[int], opts: Any = None
    ) -> Any:
        def parts(tensor: Tensor, sizes: list[int]) -> list[Tensor]:
            return list(tensor.data.split_with_sizes(sizes or [len(tensor) // self.size()] * self.size()))

        if output_sizes or input_sizes:
            return self.alltoall(parts(output, output_sizes), parts(input, input_sizes), opts)
        _check_count("all_to_all", output, input, 1)
        if len(input) % self.size():
            raise ValueError(f"all_to_all: {len(input)} rows do not divide among {self.size()} ranks")
        rows = input.reshape(self.size(), input.numel() // self.size())
        return self._start(self._describe("all_to_all", [input]), _SWAP, [rows], [output], opts)

    # ---- Between two ranks ----

    def _pass(self, tensors: list[Tensor], source: int, target: int, tag: int) -> Work:
        if source == target or not {source, target} <= set(range(self.size())):
            raise ValueError(f"cannot send from rank {source} to rank {target} in a group of {self.size()}")
        ends = self._ranks[source], self._ranks[target]
        [tensor] = tensors
        # As with torch's own backends, the two shapes may differ.
        elements = torch.empty(tensor.numel(), dtype=tensor.dtype, device="meta")
        call = describe("dist.send/recv", [elements], src=ends[0], dst=ends[1], tag=tag)
        started = collectives.start_message(call, tensor, *ends)
        return Work(
            started, functools.partial(_fill, tensors) if target == self.rank() else _drop, tensors, source
        )

    @untraced
    def send(self, tensors: list[Tensor], dstRank: int, tag: int = 0) -> Any:
        return self._pass(tensors, self.rank(), dstRank, tag)

    @untraced
    def recv(self, tensors: list[Tensor], srcRank: int, tag: int = 0) -> Any:
        return self._pass(tensors, srcRank, self.rank(), tag)

    @untraced
    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Any:
        raise NotImplementedError("the xla backend does not implement recv without `src`")

    # Other releases of torch call them by these names.
    allreduce_coalesced = allreduce
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced  # type: ignore[assignment]
    _reduce_scatter_base = reduce_scatter_single  # type: ignore[assignment]
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced  # type: ignore[assignment]
    alltoall_base = all_to_all_single  # type: ignore[assignment]
