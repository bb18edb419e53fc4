"""Lets Hugging Face's libraries train, save and resume sharded models. docs/patches.md has the reasons."""

from torch_xla._hugging_face import accelerator, models, trainer


def install() -> None:
    for module in (accelerator, models, trainer):
        module.install()
