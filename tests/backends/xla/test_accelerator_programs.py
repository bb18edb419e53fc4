"""The programs that a TPU gets, run by the CPU plugin through the mock, which has no CPU kernel."""

import re
import subprocess
import sys

import mock_tpu
import pytest
import torch
import torch.nn.functional as F
from support import TESTS, devices, jobs, workload_runs
from support.harness import assert_matches_cpu, no_fallback, randint, randn, record_fallbacks, special_values
from workloads import WORKLOADS

import lazuli.runtime
import torch_xla
import torch_xla.runtime as xr
from lazuli import device_collectives

pytestmark = pytest.mark.backends("xla")

THIS = sys.modules[__name__]


def wide(*shape):
    """Integers that need both of their words."""
    return randint(-(2**62), 2**62, *shape)


# ---- The text ----


def precisions(tensor):
    return set(re.findall(r"precision (\w+)>", lazuli.runtime.stablehlo([tensor], tpu=True)))


@pytest.mark.parametrize(
    ("setting", "printed"), [("highest", "HIGHEST"), ("high", "HIGH"), ("medium", "DEFAULT")]
)
def test_a_tpu_multiplies_as_precisely_as_torch_asks(request, setting, printed):
    torch_xla.sync()
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision(setting)
    x = randn(2, 2, 3, 3).to("xla")
    assert precisions(x @ x) == precisions(F.conv2d(x, x)) == {printed}
    assert precisions(x.bfloat16() @ x.bfloat16()) == {"DEFAULT"}


@pytest.mark.parametrize(("form", "xlas_own"), [("tpu", []), ("cuda", ["LayoutConstraint"])])
def test_only_the_cpus_form_calls_its_kernels(form, xlas_own):
    x = randn(4, 16, 8, 8).to("xla")
    result = F.conv2d(x, randn(16, 16, 3, 3).to("xla")).relu().flatten(1).softmax(1)
    assert "lazuli_conv" in lazuli.runtime.stablehlo([result], tuned=True)
    text = lazuli.runtime.stablehlo([result], **{form: True})
    assert re.findall(r'call_target_name = "(.*?)"', text) == xlas_own


# ---- What a TPU gets in place of 64-bit ops ----


def check_integer_products():
    assert_matches_cpu(torch.matmul, wide(2, 3, 5), wide(2, 5, 4))
    assert_matches_cpu(torch.mm, wide(3, 0), wide(0, 4))
    assert_matches_cpu(
        torch.pow, torch.tensor([[-3], [-1], [0], [1], [2], [7]]), torch.tensor([0, 1, 5, 39, 63, 70])
    )


def check_windows():
    assert_matches_cpu(lambda x: (x.cumsum(1), x.cumprod(0)), wide(5, 11))
    assert_matches_cpu(lambda x: x.cumsum(1), randn(3, 7, dtype=torch.complex64))
    x = randn(2, 2, 9, 8, dtype=torch.float64)
    assert_matches_cpu(lambda x: (F.max_pool2d(x, 3, 2, 1, 2), F.avg_pool2d(x, (5, 2), 1), x.cummax(2)), x)


def check_sorting():
    ties = torch.tensor([2**32, -1, 1, 2**32 + 1, -(2**63), 2**63 - 1, 1, -(2**32), 2**31, 2**32])
    doubles = torch.cat(
        [special_values(torch.float64), torch.tensor([1 + 1e-15, 1e300, -1e-300], dtype=torch.float64)]
    )
    for keys in torch.cat([ties, wide(20)]), doubles, randn(9):
        assert_matches_cpu(lambda x: (x.sort(stable=True), x.sort(stable=True, descending=True)), keys)


def check_bits():
    doubles = torch.tensor([0.0, -0.0, 1 / 3, -1e308, 3e-308, torch.inf, -torch.inf], dtype=torch.float64)
    assert_matches_cpu(lambda x: (x * 1).view(torch.int64) + 0, doubles, grad=False)
    back = (doubles.view(torch.int64).to("xla") + 0).view(torch.float64) * 1
    assert torch.equal(back.cpu().view(torch.int64), doubles.view(torch.int64))
    assert_matches_cpu(lambda x: (x + 0).view(torch.int16) + 0, wide(3, 2))
    assert_matches_cpu(lambda x: (x + 0).view(torch.int64) + 0, randint(0, 256, 3, 16, dtype=torch.uint8))


def check_float8():
    def casts(x):
        stored = x.to(torch.float8_e4m3fn)
        return stored.view(torch.uint8), stored[[3, 0]].double(), x.float().to(torch.float8_e5m2).half()

    assert_matches_cpu(casts, randn(99, dtype=torch.float64) * 50, grad=False)
    rows = randn(2, 3).to(torch.float8_e5m2)
    sent = [row.to(device) for row, device in zip(rows, torch_xla.devices(), strict=True)]
    assert device_collectives.all_gather(sent)[1].tolist() == rows.tolist()
    assert device_collectives.broadcast(sent, 1)[0].tolist() == rows[1].tolist()


def check_float64_that_has_no_form_runs_on_the_host():
    x = randn(8, dtype=torch.float64)
    with record_fallbacks() as names:
        assert_matches_cpu(lambda x: (torch.fft.rfft(x), x.nextafter(-x)), x, grad=False, fallback=True)
    assert names == {"aten::_fft_r2c", "aten::nextafter"}
    assert_matches_cpu(torch.fft.rfft, x.float())


def check_collectives():
    for rows in wide(2, 2, 3), randn(2, 2, 3, dtype=torch.float64), randn(2, 2, 3, dtype=torch.complex128):
        sent, total = (
            [row.to(device) for row, device in zip(rows, torch_xla.devices(), strict=True)],
            rows.sum(0),
        )
        for results, expected in [
            (device_collectives.all_reduce(sent, "sum"), torch.stack([total, total])),
            (device_collectives.reduce_scatter(sent, "sum"), total),
            (device_collectives.all_gather(sent), torch.stack([rows, rows])),
            (device_collectives.all_to_all(sent), rows.transpose(0, 1)),
            (device_collectives.permute(sent, [(0, 1), (1, 0)]), rows.flip(0)),
            (device_collectives.broadcast(sent, 1), rows[[1, 1]]),
        ]:
            assert torch.equal(torch.stack([result.cpu() for result in results]), expected)


def check_more_parameters_than_a_tpu_takes_singly():
    numbers = torch.arange(2001.0)
    assert torch.equal(torch.cat([part.to("xla") for part in numbers.split(1)]).cpu(), numbers)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    variables = mock_tpu.host_variables(tmp_path_factory.mktemp("tpu"), 2)
    return devices.run_checks(THIS, 1, ["find_tpu", *devices.checks_of(THIS)], **variables)


def find_tpu():
    mock_tpu.use_chips()
    assert lazuli.runtime.platform() == "tpu"


@pytest.mark.xdist_group("tpu-forms")
@pytest.mark.parametrize("name", devices.checks_of(THIS))
def test_on_a_tpu(outcomes, name):
    assert not outcomes["find_tpu"] + outcomes[name], outcomes["find_tpu"] + outcomes[name]


def _draws():
    torch_xla.manual_seed(5)
    return torch.rand(5, dtype=torch.float64, device="xla"), torch.randint(2**60, (5,), device="xla")


def save_draws():
    torch.save([draw.cpu() for draw in _draws()], mock_tpu.own_folder() / "draws")


def test_a_tpu_draws_the_cpus_64_bit_numbers(tmp_path):
    variables = mock_tpu.host_variables(tmp_path, 1)
    assert not any(devices.run_checks(THIS, 1, ["find_tpu", "save_draws"], **variables).values())
    assert [draw.tolist() for draw in torch.load(tmp_path / "draws")] == [draw.tolist() for draw in _draws()]


# ---- Whole steps and OpInfo ----


def train_workload():
    mock_tpu.use_chips()
    name = (mock_tpu.own_folder() / "workload").read_text()
    with no_fallback():
        assert workload_runs.mismatches(name, workload_runs.Run(name, "xla"), steps=1) == {}
    (mock_tpu.own_folder() / "platform").write_text(xr.device_type())


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name == "mnist" else pytest.mark.slow) for name in WORKLOADS]
)
def test_workloads_match_the_cpu(tmp_path, name):
    (tmp_path / "workload").write_text(name)
    (failure,) = devices.run_checks(
        THIS, 1, ["train_workload"], **mock_tpu.host_variables(tmp_path, 1)
    ).values()
    assert not failure, failure
    assert ((tmp_path / "platform").read_text(), mock_tpu.refusals(tmp_path)) == ("TPU", [])


@pytest.mark.parametrize(
    "part", [pytest.param(15, marks=pytest.mark.heavy), pytest.param(150, marks=pytest.mark.slow)]
)
def test_a_seeded_part_of_opinfo_matches_the_cpu(tmp_path, part):
    options = ["--dtypes", "all", "--part", str(part), "--samples", "2", "--seed", "3"]
    command, environment = (
        [sys.executable, TESTS / "opinfo", *options],
        jobs.environment(**mock_tpu.host_variables(tmp_path, 1)),
    )
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0 and f"{part} run:" in run.stdout, run.stdout + run.stderr
    assert mock_tpu.starts(tmp_path)
    assert mock_tpu.refusals(tmp_path) == []
