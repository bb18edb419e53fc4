"""Finding or building the adapter. A one-line adapter stands in for the real one, which takes seconds."""

import ctypes
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.programs import run_python

from lazuli import _build, _checks, _native, _plugins, _prebuilt

pytestmark = pytest.mark.backends("executor")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LAZULI_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def native(tmp_path, cache):
    folder = tmp_path / "native folder"
    (folder / "adapter").mkdir(parents=True)
    shutil.copy(_native.folder() / "lazuli.h", folder)
    (folder / "liblazuli.so").symlink_to(_native.folder() / "liblazuli.so")
    write_adapter(folder, "42")
    return folder


def write_adapter(native, answer):
    source = f'#include "lazuli.h"\nextern "C" LZ_API int answer() {{ return {answer}; }}\n'
    (native / "adapter" / "answer.cpp").write_text(source)


def test_racing_imports_build_once_and_later_ones_need_no_compiler(native, cache, capsys, monkeypatch):
    with ThreadPoolExecutor(3) as pool:
        [library] = set(pool.map(_build.adapter_library, [native] * 3))
    assert library.parent == cache and ctypes.CDLL(library).answer() == 42
    monkeypatch.setenv("PATH", "")
    assert _build.adapter_library(native) == library
    assert capsys.readouterr().err.count("building the adapter") == 1


def test_another_source_or_torch_is_built_again(native, monkeypatch):
    first = _build.adapter_library(native)
    write_adapter(native, "43")
    second = _build.adapter_library(native)
    assert ctypes.CDLL(second).answer() == 43
    monkeypatch.setattr(torch.version, "git_version", "another")
    assert len({first, second, _build.adapter_library(native)}) == 3


def test_a_failed_build_shows_the_error_and_leaves_no_library(native, cache):
    write_adapter(native, "undeclared_name")
    with pytest.raises(ImportError, match=r"(?s)did not compile.*undeclared_name"):
        _build.adapter_library(native)
    assert [file.suffix for file in cache.iterdir()] == [".lock"]


@pytest.mark.parametrize(("variable", "value"), [("PATH", ""), ("CXX", "no-such-compiler")])
def test_a_missing_compiler_says_what_to_install(native, monkeypatch, variable, value):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv(variable, value)
    with pytest.raises(ImportError, match=r"apt install g\+\+"):
        _build.adapter_library(native)


def test_an_unusable_cache_folder_says_how_to_choose_another(native, cache):
    cache.write_text("a file")
    with pytest.raises(ImportError, match="LAZULI_CACHE_DIR"):
        _build.adapter_library(native)


def test_a_failed_build_on_a_newer_torch_names_the_release_that_was_tested(native, monkeypatch):
    write_adapter(native, "removed_from_torch")
    monkeypatch.setattr(torch, "__version__", "3.0.0")
    with pytest.raises(ImportError, match=r'against torch 3.0.0.*pip install "torch==2\.\d+\.\*"'):
        _build.adapter_library(native)


def test_what_a_killed_build_left_is_removed(native, cache):
    cache.mkdir()
    (cache / _build.adapter_name(native)).with_suffix(".0123abcd.partial").write_text("half")
    assert ctypes.CDLL(_build.adapter_library(native)).answer() == 42
    assert sorted(file.suffix for file in cache.iterdir()) == [".lock", ".so"]


@pytest.fixture
def spare(native, tmp_path, monkeypatch):
    """The folder that stands in for the default one, which not even root can make."""
    monkeypatch.delenv("LAZULI_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(native / "lazuli.h"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return tmp_path / f"lazuli-{os.geteuid()}"


def test_without_a_writable_home_the_adapter_is_built_in_a_private_folder(native, spare):
    assert _build.adapter_library(native).parent == spare and spare.stat().st_mode & 0o777 == 0o700


def test_a_user_with_no_home_gets_the_private_folder(spare, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setattr("os.path.expanduser", lambda path: path)
    assert _build.cache_folder() == spare


@pytest.mark.parametrize("fault", ["shared", "link", "owner"])
def test_a_stand_in_that_another_user_could_fill_is_refused(native, spare, monkeypatch, fault):
    spare.mkdir(mode=0o700)
    if fault == "shared":
        spare.chmod(0o777)
    elif fault == "link":
        spare.symlink_to(spare.rename(spare.with_name("elsewhere")))
    else:
        spare.rename(spare.with_name("lazuli-54321"))
        monkeypatch.setattr("os.geteuid", lambda: 54321)
    with pytest.raises(ImportError, match=r"only you can use.*LAZULI_CACHE_DIR"):
        _build.adapter_library(native)


# ---- The adapters that a wheel carries ----


@pytest.fixture
def wheel(native, cache, monkeypatch):
    """Its adapter, with an empty cache and no compiler."""
    _prebuilt.add(native)
    shutil.rmtree(cache)
    monkeypatch.setattr(_native, "folder", lambda: native)
    monkeypatch.setenv("CXX", "no-such-compiler")
    return _prebuilt.path(native)


def set_build_options(monkeypatch, folder, change):
    """Gives torch another copy of the header that its build configured."""
    header = _build._prefix_with(_prebuilt._BUILD_OPTIONS) / _prebuilt._BUILD_OPTIONS
    touch(folder / _prebuilt._BUILD_OPTIONS).write_text(change(header.read_text()))
    monkeypatch.setattr(_build, "PREFIXES", (folder, *_build.PREFIXES))


def test_a_wheels_adapter_needs_no_compiler_and_no_cache(wheel, cache):
    cache.write_text("a file")
    adapter = _native.load_adapter()
    assert adapter._name == str(wheel) and adapter.answer() == 42


def test_the_cpu_and_cuda_builds_of_a_release_share_an_adapter(wheel, monkeypatch):
    monkeypatch.setattr(torch, "__version__", f"{torch.__version__.partition('+')[0]}+another")
    monkeypatch.setattr(torch.version, "cuda", None)
    assert _native.load_adapter()._name == str(wheel)


def test_builds_that_name_no_commit_share_none(native, monkeypatch):
    monkeypatch.setattr(torch.version, "git_version", "Unknown")
    first = _prebuilt.path(native)
    monkeypatch.setattr(torch, "__version__", f"{torch.__version__.partition('+')[0]}+another")
    assert _prebuilt.path(native) != first


def test_a_wheels_adapter_serves_no_other_torch_or_source(wheel, native, tmp_path, monkeypatch):
    release = torch.__version__.partition("+")[0]
    changes = [
        lambda patch: patch.setattr(torch, "__version__", f"{release}1"),
        lambda patch: patch.setattr(torch, "__version__", f"{release}.dev20270101+cpu"),
        lambda patch: patch.setattr(torch.version, "git_version", "another"),
        lambda patch: patch.setattr(torch.version, "debug", not torch.version.debug),
        lambda patch: patch.setattr(_build, "_FLAGS", (*_build._FLAGS, "-D_GLIBCXX_USE_CXX11_ABI=0")),
        lambda patch: set_build_options(patch, tmp_path, lambda text: f"{text}\n#define C10_USE_GLOG\n"),
        lambda patch: write_adapter(native, "43"),
    ]
    for change in changes:
        with monkeypatch.context() as patch:
            change(patch)
            with pytest.raises(ImportError, match=rf"(?s)apt install g\+\+.*own builds of {release}\.$"):
                _native.load_adapter()
    monkeypatch.delenv("CXX")
    assert _native.load_adapter().answer() == 43


def test_a_wheels_adapter_that_does_not_load_is_built_again(native, cache, monkeypatch):
    write_adapter(native, "[] { int absent(); return absent(); }()")
    with pytest.raises(OSError, match="undefined symbol"):
        _prebuilt.add(native)  # So a wheel's build would fail on this system.
    for_a_newer_system = _prebuilt.path(native)
    write_adapter(native, "42")
    for_a_newer_system.rename(_prebuilt.path(native))
    monkeypatch.setattr(_native, "folder", lambda: native)
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(ImportError, match=r"(?s)apt install g\+\+.*does not load here.*absent"):
        _native.load_adapter()
    with pytest.raises(ImportError, match="apt install"):
        _checks._compiler()
    monkeypatch.delenv("CXX")
    assert _native.load_adapter().answer() == 42
    assert f"built on this machine: {cache}" in _checks._adapter() and "absent" in _checks._adapter()


# ---- Finding the plugin. Nothing here loads one. ----


@pytest.fixture
def site(tmp_path, monkeypatch):
    """An empty site-packages, and an environment that chooses nothing."""
    monkeypatch.setattr("sys.path", [str(tmp_path)])
    for variable in ("PJRT_DEVICE", "PJRT_LIBRARY_PATH", "TPU_LIBRARY_PATH", "CPU_NUM_DEVICES"):
        monkeypatch.delenv(variable, raising=False)
    return tmp_path


def touch(file):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.touch()
    return file


@pytest.mark.parametrize(
    ("device", "package", "library"),
    [
        ("", "xla-cpu-pjrt", "xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so"),
        ("cuda", r'"lazuli-xla\[cuda]"', "jax_plugins/xla_cuda13/xla_cuda_plugin.so"),
        ("TPU", r'"lazuli-xla\[tpu]"', "libtpu/libtpu.so"),
    ],
)
def test_each_device_has_its_own_plugin(site, monkeypatch, device, package, library):
    monkeypatch.setenv("PJRT_DEVICE", device)
    with pytest.raises(RuntimeError, match=f"pip install {package}"):
        _plugins.find_plugin()
    assert touch(site / library) == _plugins.find_plugin()


@pytest.mark.backends("executor")
def test_the_executor_needs_no_plugin():
    done = run_python(
        """
        import torch, lazuli._plugins, lazuli.runtime, torch_xla
        lazuli._plugins._installed = lambda platform: None
        print((torch.ones(2).to("xla") * 3).tolist(), flush=True)
        lazuli.runtime.set_cpu_backend("xla")
    """,
        exit_code=1,
    )
    assert done.stdout == "[3.0, 3.0]\n" and "pip install xla-cpu-pjrt" in done.stderr


def test_a_path_names_any_other_plugin(site, monkeypatch):
    monkeypatch.setenv("PJRT_DEVICE", "NEURON")
    with pytest.raises(RuntimeError, match="PJRT_DEVICE is NEURON"):
        _plugins.find_plugin()
    monkeypatch.setenv("PJRT_LIBRARY_PATH", os.fspath(site / "plugin.so"))
    with pytest.raises(RuntimeError, match="not a file"):
        _plugins.find_plugin()
    assert touch(site / "plugin.so") == _plugins.find_plugin()


@pytest.mark.parametrize("count", ["0", "-1", "two", "128"])
def test_a_wrong_device_count_is_refused(monkeypatch, count):
    monkeypatch.setenv("CPU_NUM_DEVICES", count)
    with pytest.raises(RuntimeError, match="CPU_NUM_DEVICES"):
        _plugins.cpu_device_count()
