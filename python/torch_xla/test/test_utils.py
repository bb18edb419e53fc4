"""Isolated tests, progress lines, and TensorBoard summaries."""

import datetime
import functools
import multiprocessing
from collections.abc import Callable, Mapping
from typing import Any

from torch_xla import runtime
from torch_xla._devices import Device
from torch_xla.debug import metrics


def mp_test(func: Callable[..., object]) -> Callable[..., None]:
    """Runs a test in a forked process, which can use the device only if this one has not."""

    @functools.wraps(func)
    def isolated(*args: Any, **kwargs: Any) -> None:
        process = multiprocessing.get_context("fork").Process(target=func, args=args, kwargs=kwargs)
        process.start()
        process.join()
        if process.exitcode:
            raise AssertionError(f"the process of {func.__name__} ended with the status {process.exitcode}")

    return isolated


def now(format: str = "%H:%M:%S") -> str:
    return datetime.datetime.now().strftime(format)


def get_summary_writer(logdir: str | None) -> Any:
    """A TensorBoard writer, or without a folder None, which the other functions accept."""
    if not logdir:
        return None
    from torch.utils.tensorboard.writer import SummaryWriter

    return SummaryWriter(logdir)


def close_summary_writer(summary_writer: Any) -> None:
    if summary_writer is not None:
        summary_writer.close()


def write_to_summary(
    summary_writer: Any,
    global_step: int | None = None,
    dict_to_write: Mapping[str, Any] | None = None,
    write_xla_metrics: bool = False,
) -> None:
    if summary_writer is None:
        return
    scalars = dict(dict_to_write or {})
    if write_xla_metrics:
        scalars |= {f"{name}__Value": metrics.counter_value(name) for name in metrics.counter_names()}
        for name in metrics.metric_names():
            count, total, _ = metrics.metric_data(name) or (0, 0, ())
            scalars |= {f"{name}__TotalSamples": count, f"{name}__Accumulator_sec": total / 1e9}
    for name, value in scalars.items():
        summary_writer.add_scalar(name, value, global_step)


def _print_update(kind: str, device: Device, **fields: object) -> None:
    words = (f"{name}={value}" for name, value in fields.items() if value is not None)
    print(f"| {kind} Device={device}/{runtime.global_ordinal()}", *words, f"Time={now()}", flush=True)


def print_training_update(
    device: Device,
    step: int,
    loss: float,
    rate: float,
    global_rate: float,
    epoch: int | None = None,
    summary_writer: Any = None,
) -> None:
    rates = {"Rate": f"{rate:.2f}", "GlobalRate": f"{global_rate:.2f}"}
    _print_update("Training", device, Epoch=epoch, Step=step, Loss=f"{loss:.5f}", **rates)
    write_to_summary(summary_writer, step, {"examples/sec": rate, "average_examples/sec": global_rate})


def print_test_update(
    device: Device, accuracy: float | None, epoch: int | None = None, step: int | None = None
) -> None:
    shown = None if accuracy is None else f"{accuracy:.2f}"
    _print_update("Test", device, Step=step, Epoch=epoch, Accuracy=shown)
