"""Every change to the Python code of torch and of the libraries beside it. See docs/contributing/patches.md.

Each goes through `registry`, and leaves what is not on the xla device as it was.
"""


def install() -> None:
    from lazuli.patches import (
        adam,
        backward,
        checkpoints,
        compiler,
        copies,
        devices,
        hugging_face,
        loops,
        meshes,
        optimizer_recovery,
        optimizer_steps,
        profiler,
        seeds,
        torchao,
        weight_guards,
    )

    optimizers = (adam, optimizer_recovery, optimizer_steps)
    for module in (
        devices,
        seeds,
        copies,
        backward,
        *optimizers,
        checkpoints,
        compiler,
        loops,
        weight_guards,
        profiler,
        hugging_face,
        meshes,
        torchao,
    ):
        module.install()
