"""Ways to train on several ranks. Each script in ranks/ runs once for each size, and each check is a test."""

import functools

import pytest
import torch
from support import TESTS, jobs
from support.harness import randn
from torch import nn

import torch_xla.core.functions as xf
import torch_xla.core.xla_model as xm

SCRIPTS = TESTS / "distributed/ranks"
many_processes, slow = pytest.mark.jobs, pytest.mark.slow


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    @functools.cache
    def run(script, kind, size, checks):
        variables = {"CPU_NUM_DEVICES": size, "PJRT_DEVICE": "CPU", "CHECKS": checks, "HF_HUB_OFFLINE": 1}
        return jobs.run_script(SCRIPTS / script, tmp_path_factory.mktemp("job"), kind, **variables)

    return run


def cases(script, size, mark, kind="", checks=""):
    label = "-".join(filter(None, (script.removesuffix(".py"), kind, str(size))))
    marks = [pytest.mark.xdist_group(label), mark]
    return [
        pytest.param(script, kind, size, checks, name, marks=marks, id=f"{label}-{name}")
        for name in jobs.checks_in(SCRIPTS / script)
        if checks in name and not ("torch" in kind and "wrappers" in name)
    ]


TRAINS = "trainer_trains_saves_and_resumes"
CASES = [
    *cases("layers.py", 2, many_processes),
    *cases("zero.py", 2, many_processes),
    *cases("hugging_face.py", 2, many_processes, "xla"),
    *cases("hugging_face.py", 2, many_processes, "spmd", TRAINS),
    *cases("hugging_face.py", 2, many_processes, "torch2", TRAINS),
    *cases("layers.py", 4, slow),
    *(case for size in (1, 4) for case in cases("zero.py", size, slow)),
    *cases("hugging_face.py", 1, slow, "xla"),
    *cases("hugging_face.py", 2, slow, "torch1"),
    *(
        case
        for kind in ("xla", "spmd", "torch1", "torch2")
        for case in cases("hugging_face.py", 4, slow, kind)
    ),
]


@pytest.mark.parametrize(("script", "kind", "size", "checks", "name"), CASES)
def test_on_every_rank(run, script, kind, size, checks, name):
    jobs.assert_passed(run(script, kind, size, checks), name, 1 if kind == "spmd" else size)


@pytest.mark.parametrize("norm", [nn.SyncBatchNorm, xf.SyncBatchNorm])
def test_a_lone_sync_batch_norm_compiles_whole(norm):
    layer, oracle, x = norm(3).to("xla"), nn.BatchNorm1d(3), randn(4, 3)
    y = torch.compile(layer, backend="openxla", fullgraph=True)(x.to("xla"))
    torch.testing.assert_close([y, layer.running_var], [oracle(x), oracle.running_var], check_device=False)


def test_an_arena_converts_the_chosen_tensors_in_one_call():
    calls, host, device = [], torch.ones(1), torch.ones(2, device="xla") * 2

    def convert(tensors):
        calls.append(len(tensors))
        xm.unlazy(tensors)
        return [tensor.tolist() for tensor in tensors]

    result = xm.ToXlaTensorArena(convert, xm.is_xla_tensor).transform({0: [device, host], 1: device + 1})
    assert result == {0: [[2, 2], host], 1: [3, 3]} and calls == [2]
