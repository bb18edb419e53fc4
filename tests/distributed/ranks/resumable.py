"""A job for torchrun that saves each step and resumes from its last.

resumable.py FOLDER [MISHAP]: rank 1, at the second step of a run that did not resume, does the mishap.
"""

import os
import pathlib
import sys
import time

import torch
from support import jobs

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr


def main(index, folder, mishap=None):
    model = jobs.make_model().to("xla")
    optimizer, start, file = jobs.make_optimizer(model), 0, folder / "checkpoint"
    if file.exists():
        saved = torch.load(file)
        model.load_state_dict(saved["model"]), optimizer.load_state_dict(saved["optimizer"])
        start = saved["step"]
    for step in range(start, jobs.STEPS):
        if (xr.global_ordinal(), start, step) == (1, 0, 1):
            if mishap == "raise":
                raise LookupError("no such sample")
            if mishap == "finish":
                return
            if mishap == "pause":
                (folder / "draft").write_text(str(os.getpid()))
                (folder / "draft").rename(folder / "paused")
                time.sleep(10_000)
        jobs.train(model, jobs.own_batches([step]), xm.optimizer_step, optimizer)
        hosts = xm.mesh_reduce("hosts", (xr.host_index(), xr.local_ordinal(), index), list)
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step + 1}
        xm.save({**state, "start": start, "hosts": hosts}, file, global_master=True)
        xm.rendezvous("saved")


if __name__ == "__main__":
    if sys.argv[2:] != ["leave"] or xr.global_ordinal() != 1:
        torch_xla.launch(main, args=(pathlib.Path(sys.argv[1]), *sys.argv[2:]))
