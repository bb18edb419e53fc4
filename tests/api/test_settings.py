"""Environment variables are read as people type them."""

import os
import subprocess
import sys

import pytest

import torch_xla.utils.utils as xu
from lazuli import _disk_cache, _plugins, _settings

NAME = "XLA_USE_BF16"


def dressed(text):
    return [text, text.upper(), f"{text}\r", f" {text}\t", f'"{text}"', f"'{text}'\r\n"]


@pytest.mark.parametrize(
    ("words", "is_on"), [("1 true t yes y on", True), ("0 False f no n off None", False), ("", False)]
)
def test_words_for_on_and_off(words, is_on, monkeypatch):
    for text in (text for word in words.split(" ") for text in dressed(word)):
        monkeypatch.setenv(NAME, text)
        assert _settings.flag(NAME) is xu.getenv_as(NAME, bool) is is_on, repr(text)


@pytest.mark.parametrize("text", ["2", "bfloat16", "0 # off", "o n", '"1', "\N{FULLWIDTH DIGIT ONE}"])
def test_other_text_is_an_error_that_names_the_variable(text, monkeypatch):
    monkeypatch.setenv(NAME, text)
    with pytest.raises(RuntimeError, match=f"{NAME} is '{text}', which is neither on nor off"):
        _settings.flag(NAME)


@pytest.mark.parametrize("form", range(len(dressed(""))))
def test_numbers_names_and_paths(form, monkeypatch):
    typed = {"PJRT_DEVICE": "cpu", "CPU_NUM_DEVICES": "3", "LAZULI_DISK_CACHE_MIB": "2"}
    typed |= {"XLA_PERSISTENT_CACHE_PATH": "/A FOLDER", "XLA_PERSISTENT_CACHE_READ_ONLY": "n"}
    for name, text in typed.items():
        monkeypatch.setenv(name, dressed(text)[form])
    assert (_plugins.platform(), _plugins.cpu_device_count()) == ("CPU", 3)
    folder, most_bytes, is_read_only = _disk_cache.settings()
    assert (str(folder), most_bytes, is_read_only) == ("/A FOLDER", 2 << 20, False)


STARTS = """
import os, pytest, torch, torch_xla
names = "XLA_USE_BF16 XLA_DOWNCAST_BF16 XLA_USE_SPMD PT_XLA_DEBUG LAZULI_CPU_KERNELS"
for name in (*names.split(), "XLA_PERSISTENT_CACHE_READ_ONLY"):
    os.environ[name] = "maybe"
    with pytest.raises(RuntimeError, match=name):
        torch.ones(1, device="xla")
    os.environ[name] = "0\\r"
assert torch.tensor([1.001]).to("xla").item() == torch.tensor(1.001).item()
"""


def test_each_flag_is_checked_at_the_start_and_can_be_corrected():
    done = subprocess.run([sys.executable, "-c", STARTS], capture_output=True, text=True, env=os.environ)
    assert done.returncode == 0, done.stderr
