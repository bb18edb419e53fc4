"""Every change to the Python code of torch and of the libraries beside it. See docs/contributing/patches.md.

Each goes through `registry`, and leaves what is not on the xla device as it was.
"""


def install() -> None:
    from lazuli.patches import (
        accelerator,
        adam,
        backward,
        checkpoints,
        compiler,
        copies,
        devices,
        flex_attention,
        hugging_face,
        loops,
        meshes,
        optimizer_recovery,
        optimizer_startup,
        optimizer_steps,
        profiler,
        seeds,
        sparse_optimizers,
        storages,
        torchao,
        weight_guards,
    )

    optimizers = (adam, optimizer_recovery, optimizer_startup, optimizer_steps)
    for module in (
        devices,
        accelerator,
        flex_attention,
        sparse_optimizers,
        seeds,
        storages,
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
