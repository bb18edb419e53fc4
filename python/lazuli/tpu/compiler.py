"""Compiles programs for a TPU that is not there. libtpu runs in a child, so an abort costs one program."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple, Self

from lazuli import _native, _plugins
from lazuli.tpu import variables

# Of one device, by the name that libtpu gives its kind. A v2, v3 or v7 chip is two devices.
_GIB_OF_KIND = {
    **{"TPU v2": 8, "TPU v3": 16, "TPU v4": 32, "TPU v4 lite": 8, "TPU7x": 96},
    **{"TPU v5 lite": 16, "TPU v5e": 16, "TPU v5": 95, "TPU v5p": 95, "TPU v6 lite": 32, "TPU v6e": 32},
}
_LAST_LINES = 8


class CompilerError(RuntimeError):
    """libtpu refused, or ended its process."""


class Memory(NamedTuple):
    """lz_program_memory."""

    inputs: int
    outputs: int
    shared: int
    scratch: int
    code: int

    @property
    def total(self) -> int:
        return self.inputs + self.outputs - self.shared + self.scratch + self.code


class Compiler:
    """A context manager. libtpu is closed and may ask a metadata server, so its process has no network."""

    def __init__(self, topology: str) -> None:
        named = re.fullmatch(r"(?:v|tpu)([0-9]+)\w*:[1-9][0-9]*(x[1-9][0-9]*)+", topology, re.IGNORECASE)
        if not named:
            raise CompilerError(
                f"{topology!r} is no topology. Give a generation and a grid, such as v5e:2x2 or v4:2x2x1."
            )
        core, plugin = _native.folder() / "liblazuli.so", _plugins.find_plugin("TPU")
        self._command = [sys.executable, "-P", "-m", "lazuli.tpu.compiler_process", str(core), str(plugin)]
        self._command += [topology]
        self._environment = {
            **os.environ,
            **variables.for_compiler(int(named[1])),
            "TPU_SKIP_MDS_QUERY": "1",
            "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        }
        self._child: subprocess.Popen[str] | None = None
        self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        try:
            found = self._start()
        except BaseException:
            self.__exit__()
            raise
        self.device_count: int = found["device_count"]
        self.device_kind: str = found["device_kind"]
        self.device_bytes = _GIB_OF_KIND.get(self.device_kind, 0) * 2**30  # 0 if it is unknown.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        self._log.close()

    def compile(self, program: Path) -> Memory:
        if self._child is None:
            self._start()
        assert self._child and self._child.stdin
        self._log.truncate(0)
        with contextlib.suppress(BrokenPipeError):  # The missing answer says more.
            print(json.dumps(str(program.absolute())), file=self._child.stdin, flush=True)
        return Memory(**self._answer())

    def _start(self) -> dict[str, Any]:
        # In its own session, so that Ctrl-C can end a script and leave its programs to be compiled.
        self._child = subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=self._environment,
            text=True,
            start_new_session=True,
        )
        return self._answer()

    def _answer(self) -> dict[str, Any]:
        assert self._child and self._child.stdout
        line = self._child.stdout.readline()
        answer: dict[str, Any] = (
            json.loads(line) if line.endswith("\n") else {"error": self._cause_of_death()}
        )
        if "error" in answer:
            raise CompilerError(answer["error"])
        return answer

    def _cause_of_death(self) -> str:
        assert self._child
        code = self._child.wait()
        self._stop()
        self._log.seek(0)
        # Abseil puts a failed check first, and then a long stack.
        lines = [line.rstrip() for line in self._log if not line.lstrip().startswith("@")]
        how = f"died ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
        return "\n".join([f"the compiler {how}", *lines[-_LAST_LINES:]])

    def _stop(self) -> None:
        child, self._child = self._child, None
        if child:
            with contextlib.suppress(BrokenPipeError), child:
                child.kill()
