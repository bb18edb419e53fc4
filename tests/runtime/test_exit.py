"""An error that only a run finds fails the process, even if nothing reads it."""

import multiprocessing
import sys

import pytest
import torch
from test_lifecycle import run_program

import torch_xla

pytestmark = pytest.mark.jobs

BAD = """
import torch_xla, torch_xla.core.xla_model as xm
print("last words")
# Large enough that a marker does not run it on the spot, and raise.
y = torch.nn.Embedding(4, 2**22).to("xla")(torch.tensor([9]).to("xla")).cumsum(1)

def end_step_elsewhere():
    # On a busy machine this thread's own marker might find the step done, and raise.
    (thread := threading.Thread(target=torch_xla.sync)).start(), thread.join()
"""


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("torch_xla.sync()", 1),
        ("del y; sys.exit(0)", 1),
        ("end_step_elsewhere(); import time; time.sleep(1); sys.exit(3)", 3),
    ],
)
def test_an_unread_error_is_printed(ending, status):
    done = run_program(BAD + ending, exit_code=status)
    assert done.stdout == "last words\n" and done.stderr.count("out of range") == 1


def test_an_error_that_was_caught_is_not_reported_again():
    done = run_program(
        BAD
        + "pytest.raises(IndexError, y.cpu)\npending = torch.ones(2).to('xla')[torch.tensor([0]).to('xla')]"
    )
    assert "out of range" not in done.stderr


def test_an_error_of_a_background_closure():
    script = "import torch_xla.core.xla_model as xm, time\n"
    script += "xm.add_step_closure(lambda: time.sleep(0.5) or 1 / 0, run_async=True); xm.mark_step()"
    assert "ZeroDivisionError" in run_program(script, exit_code=1).stderr


def index_badly(*_):
    torch.ones(2, device="xla")[torch.tensor([9], device="xla")]


def spawn_badly():
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match="out of range"):
        torch_xla.distributed.xla_multiprocessing.spawn(index_badly, nprocs=2, start_method="fork")
    sys.exit(7)


@pytest.mark.parametrize(("target", "status"), [(index_badly, 1), (spawn_badly, 7)])
def test_children_and_ranks(target, status):
    context = multiprocessing.get_context("forkserver")
    (child := context.Process(target=target)).start()
    child.join(120)
    assert child.exitcode == status
