"""Finds the line of the user's code that a stack stands for. Imports nothing of PyTorch."""

import functools
import os
import re
import sys
import sysconfig
from types import FrameType

_FRAMEWORKS = frozenset({"torch", "torch_xla", "torch_xla_py", "lazuli"})
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/(.*)")
VIA = " via "


@functools.lru_cache(maxsize=4096)
def _classify(file: str, module: str) -> tuple[bool, str] | None:
    """(whether the file is the user's own, the name to show), or None if it is never to blame."""
    if module.partition(".")[0] in _FRAMEWORKS:
        return None
    name = os.fsencode(file).decode(errors="replace")
    if installed := _INSTALLED.match(name):
        return False, installed[1]
    return None if file.startswith(_STANDARD_LIBRARY) else (True, name)


def is_users(frame: FrameType) -> bool:
    """Whether it runs the user's own code, and not an installed library's."""
    found = _classify(frame.f_code.co_filename, str(frame.f_globals.get("__name__")))
    return found is not None and found[0]


def number(frame: FrameType) -> int:
    """Some jumps have no line of their own, and get the one before."""
    if frame.f_lineno:
        return frame.f_lineno
    earlier = [line for start, _, line in frame.f_code.co_lines() if line and start <= frame.f_lasti]
    return earlier[-1] if earlier else frame.f_code.co_firstlineno


def _search(frame: FrameType | None) -> tuple[FrameType | None, str]:
    library, library_line = None, ""
    while frame:
        if found := _classify(frame.f_code.co_filename, str(frame.f_globals.get("__name__"))):
            is_own, name = found
            if is_own:
                return frame, f"{name}:{number(frame)}{VIA if library else ''}{library_line}"
            if library is None:
                library, library_line = frame, f"{name}:{number(frame)}"
        frame = frame.f_back
    return library, library_line


def _is_in_backward(frame: FrameType | None) -> bool:
    while frame and frame.f_code.co_name != "_engine_run_backward":
        frame = frame.f_back
    return frame is not None


def _search_current() -> tuple[FrameType | None, str]:
    found = _search(sys._getframe())
    if found[0] is None:
        # One of autograd's own threads works for whoever waits in backward().
        waiting = [frame for frame in sys._current_frames().values() if _is_in_backward(frame)]
        if len(waiting) == 1:
            return _search(waiting[0])
    return found


def of(frame: FrameType) -> str:
    """Such as "train.py:12", or "train.py:12 via timm/models/resnet.py:80" inside an installed library."""
    return _search(frame)[1]


def current() -> str:
    return _search_current()[1]


def current_frame() -> FrameType | None:
    return _search_current()[0]


def calling_package() -> str:
    """The package of the innermost frame that is not PyTorch's or Lazuli's."""
    frame: FrameType | None = sys._getframe()
    while frame and not _classify(frame.f_code.co_filename, str(frame.f_globals.get("__name__"))):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).partition(".")[0] if frame else ""
