"""An export's files, as bytes."""

import hashlib
import json
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

FORMAT = "lazuli-export"
VERSION = 2  # LZ_EXPORT_VERSION
MANIFEST = "manifest.json"
# Named for their contents, so that a new export never overwrites a file that the old manifest needs.
NAMED_FILE = re.compile(
    r"program-[0-9a-f]{12}\.mlir|calls-[0-9a-f]{12}\.json|weights-[0-9a-f]{12}\.safetensors"
)


@dataclass
class Port:
    name: str
    dtype: torch.dtype
    shape: list[int]
    is_updated: bool = False
    bounds: list[tuple[int, int | None]] = field(default_factory=list)  # The least and the greatest sizes.


class Program(NamedTuple):
    text: str
    tpu_text: str
    tpu_refusal: str  # Why that is empty, if it is.
    random_draws: int
    checks: list[tuple[str, bool]]  # The message, and whether it is about an index.


@dataclass
class Trace:
    program: Program
    weights: list[Port]
    values: list[Tensor]  # Of the weights.
    inputs: list[Port]
    outputs: list[Port]
    # The leaves of a call: a Port for each tensor, and the constant for anything else.
    arguments: list[Any]
    results: list[Any]
    calls: bytes = b""


class Files(NamedTuple):
    """lz_export_files."""

    manifest: bytes
    program: bytes
    weights: bytes
    tpu_program: bytes
    calls: bytes

    def described(self) -> dict[str, Any]:
        manifest: dict[str, Any] = json.loads(self.manifest.decode("utf-8-sig", errors="replace"))
        return manifest

    def without_weights(self) -> "Files":
        return self._replace(manifest=_dump({**self.described(), "weights_file": None}), weights=b"")

    def with_program(
        self,
        program: Program,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        is_updated: Sequence[bool],
    ) -> "Files":
        """For just these shapes. `is_updated` is about the weights and then the inputs."""
        manifest = self.described() | _describe_program(program)
        for entry, tensor in zip(manifest["inputs"] + manifest["outputs"], [*inputs, *outputs], strict=True):
            entry["shape"] = list(tensor.shape)
            entry.pop("bounds", None)
        for entry, flag in zip(manifest["weights"] + manifest["inputs"], is_updated, strict=True):
            entry.pop("is_updated", None)
            entry |= {"is_updated": True} if flag else {}
        return self._replace(
            manifest=_dump(manifest), program=program.text.encode(), tpu_program=program.tpu_text.encode()
        )


def memory_of(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _dump(manifest: dict[str, Any]) -> bytes:
    """With a line for each tensor, check and call."""

    def show(value: Any) -> str:
        if not isinstance(value, list) or not value or not isinstance(value[0], dict):
            return json.dumps(value)
        return "[\n" + ",\n".join(f"    {json.dumps(entry)}" for entry in value) + "\n  ]"

    return (
        "{\n" + ",\n".join(f"  {json.dumps(key)}: {show(value)}" for key, value in manifest.items()) + "\n}\n"
    ).encode()


def _digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:12]


def _describe_file(kind: str, suffix: str, contents: bytes) -> dict[str, Any]:
    return {
        f"{kind}_file": f"{kind}-{_digest(contents)}{suffix}",
        f"{kind}_bytes": len(contents),
        f"{kind}_crc32": zlib.crc32(contents),
    }


def _describe_program(program: Program) -> dict[str, Any]:
    plain, for_tpu = (
        _describe_file("program", ".mlir", text.encode()) for text in (program.text, program.tpu_text)
    )
    return {
        **plain,
        "tpu": for_tpu if program.tpu_text else {"refusal": program.tpu_refusal},
        "random_draws": program.random_draws,
        "checks": [
            {"kind": "index" if is_index else "value", "message": text} for text, is_index in program.checks
        ],
    }


def encode_calls(calls: list[dict[str, Any]], outputs: list[int]) -> bytes:
    is_wide = torch.get_default_dtype() == torch.float64
    return _dump({"float64_by_default": is_wide, "calls": calls, "outputs": outputs})


def _entry(port: Port) -> dict[str, Any]:
    entry = {"name": port.name, "dtype": dtype_name(port.dtype), "shape": port.shape}
    if any(least != most for least, most in port.bounds):
        entry["bounds"] = port.bounds
    return {**entry, "is_updated": True} if port.is_updated else entry


def _on_host(name: str, value: Tensor) -> Tensor:
    """A row-major copy, since safetensors refuses tensors that share memory."""
    if value.untyped_storage().device.type == "meta":
        raise ValueError(f"the weight {name} has no values. To leave weights out, pass export_weights=False.")
    if value.dtype == torch.complex128:
        raise NotImplementedError(f"cannot export the weight {name}: safetensors has no complex128")
    return torch.empty(value.shape, dtype=value.dtype, device="cpu").copy_(value.detach())


def _pack(trace: Trace) -> tuple[bytes, list[int]]:
    """The safetensors file, and each weight's checksum."""
    import safetensors.torch  # Only an export needs it.

    tensors = {
        port.name: _on_host(port.name, value) for port, value in zip(trace.weights, trace.values, strict=True)
    }
    checksums = [zlib.crc32(tensor.view(-1).view(torch.uint8).numpy().data) for tensor in tensors.values()]
    return safetensors.torch.save(tensors), checksums


def encode(trace: Trace, python: dict[str, Any], with_weights: bool) -> Files:
    entries = list(map(_entry, trace.weights))
    weights, checksums = _pack(trace) if with_weights else (b"", [])
    for entry, checksum in zip(entries, checksums, strict=with_weights):
        entry["crc32"] = checksum
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        **_describe_program(trace.program),
        **(_describe_file("calls", ".json", trace.calls) if trace.calls else {}),
        "weights_file": f"weights-{_digest(weights)}.safetensors" if with_weights else None,
        "weights": entries,
        "inputs": list(map(_entry, trace.inputs)),
        "outputs": list(map(_entry, trace.outputs)),
        "python": python,
    }
    return Files(
        _dump(manifest), trace.program.text.encode(), weights, trace.program.tpu_text.encode(), trace.calls
    )
