"""The process that loads libtpu with no TPU. It answers each program's path with a line of JSON."""

import contextlib
import ctypes
import fcntl
import json
import os
import resource
import socket
import struct
import sys
from pathlib import Path

from lazuli import _c_api

# From Linux's headers.
_CLONE_NEWUSER, _CLONE_NEWNET, _SIOCSIFFLAGS, _IFF_UP = 0x10000000, 0x40000000, 0x8914, 1


def _leave_network() -> bool:
    """Moves into a network namespace that has only loopback, if the system allows that."""
    unshare, user, group = ctypes.CDLL(None).unshare, os.geteuid(), os.getegid()
    if unshare(_CLONE_NEWNET) != 0:
        if unshare(_CLONE_NEWUSER | _CLONE_NEWNET) != 0:
            return False
        with contextlib.suppress(OSError):
            for name, text in (
                ("setgroups", "deny"),
                ("uid_map", f"{user} {user} 1"),
                ("gid_map", f"{group} {group} 1"),
            ):
                Path("/proc/self", name).write_text(text)
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    return True


def _serve(library: str, plugin: str, name: str) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # libtpu may print.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    def answer(**fields: object) -> None:
        print(json.dumps(fields), file=answers)

    if not _leave_network():
        answer(
            error="libtpu is loaded only in a network namespace of its own, which this system refuses. "
            "Run where `unshare --user --net true` succeeds; in Docker, add --cap-add SYS_ADMIN."
        )
        return
    core, topology, compiler = _c_api.declare(ctypes.CDLL(library)), _c_api.Topology(), ctypes.c_void_p()
    try:
        arguments = os.fsencode(plugin), os.fsencode(name), topology, ctypes.byref(compiler)
        core.lz_offline_compiler_create(*arguments)
    except RuntimeError as error:
        answer(error=str(error))
        return
    answer(device_count=topology.device_count, device_kind=topology.device_kind.decode(errors="replace"))
    for line in sys.stdin:
        memory = _c_api.ProgramMemory()
        try:
            core.lz_offline_compile(compiler, Path(json.loads(line)).read_bytes(), memory)
        except (OSError, RuntimeError) as error:
            answer(error=str(error))
        else:
            answer(**{field[0]: getattr(memory, field[0]) for field in memory._fields_})


if __name__ == "__main__":
    _serve(*sys.argv[1:])
    os._exit(0)  # Without libtpu's destructors.
