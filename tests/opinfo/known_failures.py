"""The entries that do not match the CPU, each with its reason. An entry that passes must leave the list."""


def samples_for(dtype):
    """The sample limit of the run that this list describes."""
    return 16 if dtype == "float32" else 4


# These may pass, since what the CPU gives depends on the width of its vectors.
DEPEND_ON_THE_PROCESSOR = (
    "nn.functional.scaled_dot_product_attention",
    "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu",
)

INFINITE_MEAN = "a mean that includes an infinity is infinite; the CPU's is mostly NaN"
EMPTY_OUT = "an empty `out=` tensor is resized; the CPU raises"
NARROW_POSITIONS = "positions are computed in float32; the CPU rounds them to 16 bits"

# (entries, dtypes or "all", reason), with spaces between names.
KNOWN_FAILURES = (
    ("sparse.sampled_addmm sparse.mm.reduce", "all", "compressed sparse layouts are not supported"),
    ("chalf", "all", "complex32 is not supported"),
    ("complex polar view_as_complex", "float16", "complex32 is not supported"),
    ("topk kthvalue", "int64 uint8", "the index chosen among equal elements is unspecified"),
    (
        " ".join(DEPEND_ON_THE_PROCESSOR),
        "all",
        "a NaN query gives NaN; the CPU gives 0 when there are fewer keys than fill a vector",
    ),
    ("native_group_norm", "all", INFINITE_MEAN),
    ("std_mean var_mean", "float32", INFINITE_MEAN),
    ("normal", "all", EMPTY_OUT),
    ("normal.number_mean", "float32", EMPTY_OUT),
    ("grid_sampler_3d", "bfloat16", NARROW_POSITIONS),
    ("nn.functional.grid_sample", "bfloat16 float16", NARROW_POSITIONS),
    (
        "nn.functional.linear_cross_entropy.chunked_none",
        "bfloat16 float16",
        "PyTorch accumulates in float32 by default only on the CPU",
    ),
)


def reason_for(entry, dtype):
    for entries, dtypes, reason in KNOWN_FAILURES:
        if entry in entries.split() and (dtypes == "all" or dtype in dtypes.split()):
            return reason
    return None
