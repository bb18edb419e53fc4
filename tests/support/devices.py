"""Runs checks that need several devices, whose count is fixed when the runtime starts.

Each run has a process of its own. Importing torch is slow, so all are forked from one that has done that.
"""

import importlib
import multiprocessing
import os
import traceback
from concurrent.futures import ProcessPoolExecutor

import torch

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["pytest", "torch_xla", "torch._dynamo"])  # Optimizers import the last.


def checks_of(module):
    return [name for name in vars(module) if name.startswith("check_")]


def run_checks(module, device_count, names, **environment):
    """For each name, the function's traceback, or "" if it passed."""
    environment = {**os.environ, "CPU_NUM_DEVICES": str(device_count), **environment}
    with ProcessPoolExecutor(1, _CONTEXT) as child:
        return child.submit(_run, module.__name__, names, environment).result()


def _run(module_name, names, environment):
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    module, outcomes = importlib.import_module(module_name), {}
    for name in names:
        torch.manual_seed(0)
        try:
            getattr(module, name)()
            outcomes[name] = ""
        except BaseException:  # pytest's failures are no Exception.
            outcomes[name] = traceback.format_exc()
    return outcomes
