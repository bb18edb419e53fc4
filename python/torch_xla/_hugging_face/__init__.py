"""Lets Hugging Face's libraries train, save and resume sharded models. See docs/contributing/patches.md."""

from torch_xla._hugging_face import accelerator, models, trainer


def install() -> None:
    for module in (accelerator, models, trainer):
        module.install()
