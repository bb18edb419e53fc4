"""Jobs on one host. Each script in ranks/ runs once for each size, and each of its checks is a test."""

import functools
import socket

import pytest
import torch
from support import TESTS, jobs

import torch_xla.core.functions as xf
import torch_xla.core.xla_model as xm
from lazuli import runtime
from torch_xla.distributed import fsdp

SCRIPTS = TESTS / "distributed/ranks"
TRAINS = "trains_as_one_cpu"
many_processes, slow = pytest.mark.jobs, pytest.mark.slow


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    cache = tmp_path_factory.mktemp("programs")

    @functools.cache
    def run(script, way, size, checks="", **variables):
        variables |= {"XLA_PERSISTENT_CACHE_PATH": cache, "LAZULI_DISK_CACHE_MIB": 100, "CHECKS": checks}
        launcher = torchrun(size) if way == "launch" else ()
        argument = way or tmp_path_factory.mktemp("job")
        return jobs.run_script(
            SCRIPTS / script, argument, launcher=launcher, CPU_NUM_DEVICES=size, **variables
        )

    return run


def torchrun(size):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={size}",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]


def cases(script, way, size, mark=None, checks=""):
    names = [name for name in jobs.checks_in(SCRIPTS / script) if checks in name]
    label = f"{script.removesuffix('.py')}-{way or 'job'}-{size}"
    marks = [pytest.mark.xdist_group(label), *([mark] if mark else [])]
    return [
        pytest.param(script, way, size, checks, name, marks=marks, id=f"{label}-{name}") for name in names
    ]


WAYS = [
    ("collectives.py", "spawn"),
    ("collectives.py", "launch"),
    ("process_group.py", ""),
    ("sharded.py", ""),
    ("replicas.py", ""),
]
CASES = [
    *cases("collectives.py", "fork", 2),
    *cases("replicas.py", "", 2),
    *cases("lifecycle.py", "", 1, many_processes),
    *(case for way in ("fork", "threads") for case in cases("collectives.py", way, 3, many_processes)),
    *(case for script, way in WAYS[:4] for case in cases(script, way, 2, many_processes, TRAINS)),
    *(case for script, way in WAYS[:2] for case in cases(script, way, 3, many_processes, TRAINS)),
    *(case for script, way in WAYS[2:] for case in cases(script, way, 3, many_processes)),
    *cases("overlap.py", "", 2),
    *cases("overlap.py", "", 3, slow),
    *(case for size in (2, 4) for case in cases("torch_tools.py", "", size, many_processes)),
    *(case for way in ("fork", "threads") for case in cases("collectives.py", way, 8, slow)),
    *(case for script, way in WAYS for case in cases(script, way, 8, slow, TRAINS)),
]


@pytest.mark.parametrize(("script", "way", "size", "checks", "name"), CASES)
def test_on_every_rank(run, script, way, size, checks, name):
    reporters = 1 if script in ("replicas.py", "lifecycle.py") else size
    finished = run(script, way, size, checks)
    jobs.assert_passed(finished, name, reporters)
    if name == [found for found in jobs.checks_in(SCRIPTS / script) if checks in found][-1]:
        assert finished.returncode == 0, finished.stderr


@pytest.mark.parametrize("name", jobs.checks_in(SCRIPTS / "frameworks.py"))
@pytest.mark.parametrize("size", [pytest.param(1, marks=slow), pytest.param(2, marks=many_processes)])
@pytest.mark.xdist_group("frameworks")
def test_frameworks(run, size, name):
    jobs.assert_passed(run("frameworks.py", "", size, PJRT_DEVICE="CPU"), name, 1)


@many_processes
def test_lightning_stays_on_the_cpu_unless_asked(run):
    jobs.assert_passed(run("frameworks.py", "", 1, "lightning", PJRT_DEVICE=""), "lightning", 1)


@slow
def test_a_rank_that_is_a_minute_late_is_waited_for(run):
    jobs.assert_passed(
        run("lifecycle.py", "", 1, "late_rank", LATE_SECONDS=61), "a_late_rank_is_waited_for", 1
    )


@many_processes
@pytest.mark.parametrize(
    ("mishap", "message"),
    [
        ("raise", "LookupError: no such sample"),
        ("finish", "but rank 1 finished without making that call"),
        ("leave", "but rank 1 finished without making that call"),
    ],
)
def test_a_mishap_ends_a_torchrun_job(mishap, message, tmp_path):
    finished = jobs.run_script(SCRIPTS / "resumable.py", tmp_path, mishap, launcher=torchrun(2))
    assert finished.returncode != 0 and message in finished.stderr, finished.stderr


def test_a_rank_that_is_alone_ends_no_step():
    x, before = torch.arange(4.0).view(2, 2).to("xla") + 1, runtime.step_count()
    results = [
        xm.all_reduce("sum", x, 2) / 2,
        xm.all_gather(x, 1),
        xm.reduce_scatter("max", x, 1, 0, 1),
        xm.all_to_all(x, 0, 1, 1),
        xm.collective_permute(x, [[0, 0]]),
        xf.all_gather(x),
    ]
    xm.collective_broadcast([x[0].expand(2, 2)]), xm.all_reduce("sum", [x[0].expand(2, 2)])
    x.zero_()
    assert xm.rendezvous("alone", b"me") == [b"me"] and runtime.step_count() == before
    assert [result.tolist() for result in results] == [[[1, 2], [3, 4]]] * len(results)


def write_shards(folder, ranks=(0, 1), **changes):
    """Format 1, which every later release must read."""
    for rank in ranks:
        model = {
            "_fsdp_wrapped_module.0._fsdp_wrapped_module.weight": torch.tensor([[1.0, 2], [3, 0]])[rank],
            "_fsdp_wrapped_module.count": torch.tensor(7 + rank),
        }
        metadata = {"format": 1, "rank": rank, "world_size": 2, "shapes": {next(iter(model)): [3, 1]}}
        torch.save({"model": model, "shard_metadata": metadata | changes}, folder / f"run-{rank}.pth")


def test_sharded_checkpoints_consolidate_again_and_again(tmp_path):
    write_shards(tmp_path)
    for _ in range(2):
        _, file = fsdp.consolidate_sharded_model_checkpoints(f"{tmp_path}/run")
        state = {name: value.tolist() for name, value in torch.load(file)["model"].items()}
        assert state == {"0.weight": [[1], [2], [3]], "count": 7}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "run-1.pth").unlink(), "those of rank 0 of 2$"),
        (lambda folder: (folder / "run-1.pth").write_bytes(b"PK"), r"cannot read .*run-1\.pth"),
        (lambda folder: torch.save({}, folder / "run-2.pth"), r"run-2\.pth is no rank's"),
        (lambda folder: write_shards(folder, [1], world_size=3), "rank 1 of 3"),
        (lambda folder: write_shards(folder, format=99), "format 99"),
        (lambda folder: write_shards(folder, shapes={"other": [2]}), "lacks its 1 elements of other"),
    ],
)
def test_bad_sharded_checkpoints_are_named_and_write_nothing(spoil, message, tmp_path):
    write_shards(tmp_path), spoil(tmp_path)
    with pytest.raises(ValueError, match=message):
        fsdp.consolidate_sharded_model_checkpoints(f"{tmp_path}/run")
    assert not (tmp_path / "run_consolidated.pth").exists()
