"""StableHLO's portable artifacts. Only MLIR can write one, so this borrows jaxlib's."""

import importlib


def from_text(text: str) -> bytes:
    try:
        stablehlo = importlib.import_module("jaxlib.mlir.dialects.stablehlo")
        xla = importlib.import_module("jaxlib._jax")
    except ImportError as error:
        raise ImportError(
            "StableHLO bytecode needs jaxlib: pip install jaxlib. The text does not."
        ) from error
    # A plugin may be older than jaxlib.
    version = stablehlo.get_version_from_compatibility_requirement(
        stablehlo.StablehloCompatibilityRequirement.WEEK_12
    )
    # Unlike StableHLO's own writer, this first expands CHLO operations such as `erf`.
    return bytes(xla.mlir.serialize_portable_artifact(text, version))
