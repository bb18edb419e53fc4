"""Compiles, syncs and fallbacks are explained, at the user's lines.

Programs and their lines are remembered for the whole process, so each test has shapes of its own.
"""

import warnings

import pytest
import torch
from support.harness import count_compiles, randn
from support.source_lines import line_of

import lazuli
import lazuli.runtime
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
from lazuli import _lines, metrics

pytestmark = pytest.mark.backends("xla")


@pytest.fixture(autouse=True)
def _cleared(monkeypatch):
    monkeypatch.delenv("PT_XLA_DEBUG", raising=False)
    torch_xla.sync(wait=True)
    met.clear_all()


def xla(*shape, dtype=torch.float32):
    return randn(*shape, dtype=dtype).to("xla")


def sites(kind):
    return [site for site in metrics.sites() if site.kind == kind]


def run(step, *arguments):
    result = step(*arguments)
    torch_xla.sync()
    return result


def explain(step, *calls):
    """The one compile of the last call."""
    for arguments in calls:
        met.clear_counters()
        run(step, *arguments)
    (site,) = sites("compile")
    assert site.count == 1
    return site


# ---- Compiles ----


def test_a_new_shape_is_blamed_on_the_line_that_reads_it():
    def step(fixed, varying):
        y = fixed.sinh()
        return y, varying.cosh()

    site = explain(step, (xla(211), xla(3, 211)), (xla(211), xla(4, 211)))
    assert (site.name, site.line) == ("shape", line_of(step, "cosh"))
    assert "aten::cosh reads float32[4, 211], which was float32[3, 211]" in site.explanation
    assert site.advice.startswith("Nothing: if it goes on changing")


def test_a_padded_program_says_how_far_it_reaches():
    def step(x):
        return x.cosh().sum()

    site = explain(step, *([xla(size, 211)] for size in (3, 4, 5)))
    assert (site.name, site.line) == ("padding", line_of(step, "cosh"))
    assert "float32[5, 211] padded to [256, 211]" in site.explanation and site.advice.startswith("Nothing")


def test_an_operator_that_cannot_be_padded_is_named_with_its_line():
    def step(x):
        y = x.cosh()
        z = torch.fft.rfft(y)
        return z.abs()

    site = explain(step, *([xla(2, size)] for size in range(20, 29)))
    assert (site.name, site.line) == ("exact", line_of(step, "rfft"))
    assert "keeps its exact sizes, because aten::_fft_r2c cannot be padded" in site.explanation


def test_a_pooling_window_that_changes_is_named_with_its_line():
    def step(x):
        y = x.cosh()
        return torch.nn.functional.avg_pool1d(y, x.shape[1] // 2)

    site = explain(step, *([xla(2, size)] for size in range(20, 29, 2)))
    assert (site.name, site.line) == ("exact", line_of(step, "avg_pool1d"))
    assert "the window of aten::avg_pool2d changes too" in site.explanation


def test_many_sizes_that_change_apart_get_advice_about_batches():
    def step(*parts):
        return [part.cosh() for part in parts]

    sizes = [(3, 5, 7, 9), (11, 4, 6, 15), (5, 13, 19, 4)]
    assert "one batch" in explain(step, *([xla(size) for size in row] for row in sizes)).advice


def test_operators_that_change_with_the_size_get_advice_about_loops():
    def step(x):
        return torch.stack([row.cosh() for row in x])

    site = explain(step, *([xla(size, 211)] for size in (3, 4, 5, 6)))
    assert "loop" in site.advice and "drop_last" not in site.advice


def test_a_new_dtype():
    def step(x):
        return x.tan().floor()

    site = explain(step, [xla(212)], [xla(212, dtype=torch.float64)])
    assert (site.name, site.line) == ("dtype", line_of(step, "tan"))
    assert "reads float64[212], which was float32[212]" in site.explanation
    assert "one dtype" in site.advice


def test_another_operator():
    def step(x, branch):
        y = x.sin().abs()
        if branch:
            y = y.ceil()
        else:
            y.floor_()
        return y.cos()

    site = explain(step, (xla(213), False), (xla(213), True))
    assert (site.name, site.line) == ("operator", line_of(step, "ceil"))
    assert f"aten::ceil in place of aten::floor_ (from {line_of(step, 'floor')})" in site.explanation
    assert "torch.where" in site.advice


def test_a_step_that_a_read_cuts_short_is_blamed_on_the_read():
    def step(x, read):
        y = x.tanh().neg().exp()
        if read:
            y.cpu()
            return None
        return y.sqrt()

    site = explain(step, (xla(214), False), (xla(214), True))
    assert (site.name, site.line) == ("length", line_of(step, "cpu"))
    assert "it ends before aten::sqrt" in site.explanation


def test_the_nearest_program_is_compared_and_not_the_latest():
    def step(x, training):
        return x.atan().neg().sign() if training else x.exp().log().abs().sum()

    site = explain(step, (xla(215), True), (xla(216), False), (xla(217), True))
    assert "aten::atan reads float32[217], which was float32[215]" in site.explanation


def test_a_slice_that_begins_to_move_needs_no_fix():
    def step(x, start):
        return x[start : start + 5].asinh()

    site = explain(step, (xla(218), 3), (xla(218), 9))
    assert (site.name, site.line) == ("motion", line_of(step, "asinh"))
    assert "[3:8] of float32[218]" in site.explanation and site.advice.startswith("Nothing")


def test_a_write_that_begins_to_move_needs_no_fix():
    def step(buffer, index, x):
        buffer[index] = x.log1p()

    buffer = xla(8, 224)
    site = explain(step, (buffer, 2, xla(224)), (buffer, 5, xla(224)))
    assert (site.name, site.line) == ("motion", line_of(step, "log1p"))


def test_a_slice_of_a_new_size_is_shown():
    def step(x, end):
        return x[:, 1:end].amax()

    site = explain(step, *((xla(2, 225), end) for end in (5, 11)))
    assert (site.name, site.line) == ("window", line_of(step, "amax"))
    assert "reads [:, 1:11] of float32[2, 225], which was [:, 1:" in site.explanation


def test_state_that_starts_as_zeros_needs_no_fix():
    def step(state, x):
        state.lerp_(x, 0.25)

    state = torch.zeros(219, device="xla")
    site = explain(step, (state, xla(219)), (state, xla(219)))
    assert (site.name, site.line) == ("state", line_of(step, "lerp_"))
    assert "no longer holds one number" in site.explanation and site.advice.startswith("Nothing")


def test_a_line_inside_an_installed_library_follows_the_users():
    library = {"__name__": "nets"}
    exec(compile("def forward(x):\n  return x.acos()", "/env/site-packages/nets/small.py", "exec"), library)

    def step(x):
        return library["forward"](x)

    site = explain(step, [xla(220)], [xla(221)])
    assert site.line == f"{line_of(step, 'forward')} via nets/small.py:2"


def test_debug_prints_each_compile_once_and_only_when_asked(monkeypatch, capfd):
    def step(x):
        return x.erf().trunc()

    run(step, xla(222))
    assert capfd.readouterr().err == ""
    monkeypatch.setenv("PT_XLA_DEBUG", "1")
    for _ in range(3):
        run(step, xla(223))
    title, what, where, ended, advice = capfd.readouterr().err.splitlines()
    assert title.startswith("lazuli: compiled program ") and title.endswith(": shape")
    assert what.endswith("aten::erf reads float32[223], which was float32[222].")
    assert where == f"  where: {line_of(step, 'erf')}"
    assert ended == f"  ended: by a marker or an optimizer, at {line_of(run, 'sync')}"
    assert advice.startswith("  to do: Nothing: if it goes on changing")


def test_a_storm_gives_one_warning_and_a_warm_up_none():
    def step(x):
        return torch.fft.rfft(x)

    for _ in range(101):  # Any storm of an earlier test is over after these.
        run(step, xla(230))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for size in range(231, 236):
            run(step, xla(size))
        assert not caught
        for size in range(236, 254):
            run(step, xla(size))
    (warning,) = caught
    assert warning.category is lazuli.CompileStormWarning and warning.filename == __file__
    for part in line_of(step, "rfft"), "aten::_fft_r2c reads float32[", "a few fixed sizes", "PT_XLA_DEBUG=1":
        assert part in str(warning.message)


@pytest.mark.filterwarnings("error::lazuli.CompileStormWarning")
def test_compiles_for_new_buckets_are_no_storm():
    with count_compiles() as compiles:
        for power in range(24):
            run(torch.frac, xla(2, int(40_000 * 1.2**power) | 1))
    assert compiles.count > 10


# ---- Syncs and fallbacks ----


def test_syncs_and_fallbacks_are_counted_by_line(monkeypatch, capfd):
    def step(x, matrix):
        x.sum().item()
        torch.linalg.eigvals(matrix)

    monkeypatch.setenv("PT_XLA_DEBUG", "1")
    for _ in range(3):
        step(xla(260), xla(2, 2))
    (read,), (fallback,) = sites("sync"), sites("fallback")
    assert (read.name, read.line, read.count) == ("read", line_of(step, "item"), 3)
    assert ([fallback.name], fallback.count) == (met.executed_fallback_ops(), 3)
    assert fallback.line == line_of(step, "eigvals")
    printed = capfd.readouterr().err
    assert printed.count(f"the host stops for the device at {read.line} (a read)") == 1
    assert printed.count(f"{fallback.name} runs on the host, at {fallback.line}") == 1
    met.clear_counters()
    assert metrics.sites() == []


def test_a_steady_step_reads_the_stack_only_where_it_syncs(monkeypatch):
    model = torch.nn.Sequential(torch.nn.Linear(261, 3), torch.nn.Tanh()).to("xla")
    lookups, search = [], _lines._search_current
    monkeypatch.setattr(_lines, "_search_current", lambda: lookups.append(1) or search())

    def count_lookups(steps, end):
        lookups.clear()
        for _ in range(steps):
            model.zero_grad()
            loss = model(xla(2, 261)).square().mean()
            loss.backward()
            for parameter in model.parameters():
                parameter.data.sub_(parameter.grad, alpha=0.1)
            end(loss)
        return len(lookups)

    assert count_lookups(4, lambda loss: torch_xla.sync()) > 0
    with count_compiles() as compiles:
        assert count_lookups(10, lambda loss: torch_xla.sync()) == 0
        assert count_lookups(10, lambda loss: loss.item()) in range(9, 11)
    assert compiles.count == 0


# ---- The program behind a tensor ----


def test_the_stablehlo_of_a_tensor_has_only_what_it_needs():
    x = xla(4, 262)
    wanted, other = x.tanh(), x.exp()
    text = xm.get_stablehlo([wanted])
    assert "stablehlo.tanh" in text and "stablehlo.exponential" not in text
    assert xm.get_stablehlo(wanted) == text
    assert "stablehlo.exponential" in xm.get_stablehlo([wanted, other])
    assert "tensor<262x2xf32>" in xm.get_stablehlo([wanted[1:3].t()])
    assert met.metric_data("ExecuteTime") is None
    torch_xla.sync()
    computed = xm.get_stablehlo([wanted])
    assert "tensor<4x262xf32>" in computed and "stablehlo.tanh" not in computed


def test_get_stablehlo_refuses_what_it_cannot_show():
    with pytest.raises(RuntimeError, match="expected xla tensors"):
        xm.get_stablehlo([torch.ones(1)])


@pytest.mark.backends("executor", "xla")
def test_get_stablehlo_without_tensors_shows_all_that_is_pending():
    x = torch.arange(3.0).to("xla")
    torch_xla.sync()
    assert "func.func" in xm.get_stablehlo() and "stablehlo." not in xm.get_stablehlo()
    assert xm.get_stablehlo_bytecode().startswith(b"ML\xefR")
    kept = x.tanh()
    x.sin()
    x[1:].exp_()
    steps = lazuli.runtime.step_count()
    text = xm.get_stablehlo()
    assert "stablehlo.tanh" in text and "stablehlo.exponential" in text and "stablehlo.sine" not in text
    assert xm.get_stablehlo([]) == text and lazuli.runtime.step_count() == steps
    torch.testing.assert_close(kept.cpu(), torch.arange(3.0).tanh())
