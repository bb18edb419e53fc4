"""TensorFlow's SavedModel. Its names raise when they are used."""

from torch_xla import _refusals

_refusals.refuse(
    globals(),
    "make_tf_function save_stablehlo_graph_as_tf save_torch_module_as_tf_saved_model",
    "it needs TensorFlow. torch_xla.save_torch_model_as_stablehlo saves a model for Python, C or JAX to run",
)
