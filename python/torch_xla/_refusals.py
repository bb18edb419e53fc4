"""Names that can be imported, and that raise when they are used."""

from typing import Any, NoReturn

PALLAS = "it needs Pallas. Write it with PyTorch's operators, such as F.scaled_dot_product_attention"
JAX = "it needs JAX. Write it with PyTorch's operators, or pass tensors through torch_xla.utils.dlpack"
BUILDER = (
    "it needs PyTorch/XLA's builder. Write it with PyTorch's operators, which are recorded into the step; "
    "torch_xla.experimental has loops, and xm.get_stablehlo shows the program"
)


class Refused:
    """Stands for a function or a class."""

    def __init__(self, name: str, reason: str) -> None:
        self._message = f"{name} is not implemented: {reason}."

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(self._message)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name if name.startswith("_") else self._message)

    def __mro_entries__(self, bases: object) -> NoReturn:
        self()


def refuse(module: dict[str, Any], names: str, reason: str) -> None:
    """Adds each of the names to a module's `globals()`."""
    module.update({name: Refused(f"{module['__name__']}.{name}", reason) for name in names.split()})
