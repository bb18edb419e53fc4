import pytest
import torch
from support.harness import assert_matches_cpu, randn

REAL, COMPLEX = randn(3, 4, 2, 5), randn(3, 4, 2, 5, dtype=torch.complex64)

ROWS = {
    "fft of a real signal": (torch.fft.fft, REAL, {"dim": 1}),
    "ifft": (torch.fft.ifft, COMPLEX, {"norm": "forward"}),
    "fftn over four dimensions": (torch.fft.fftn, COMPLEX, {"norm": "ortho"}),
    "rfft2 with dimensions out of order": (torch.fft.rfft2, REAL, {"dim": (3, 0)}),
    "irfft to an odd length": (torch.fft.irfft, COMPLEX, {"n": 7}),
    "irfft2": (torch.fft.irfft2, COMPLEX, {"dim": (0, 1), "norm": "ortho"}),
    "empty batch": (torch.fft.rfft, randn(0, 4), {}),
    "hfft": (torch.fft.hfft, COMPLEX, {}),
}


# The CPU's strides depend on the FFT library that PyTorch was built with.
@pytest.mark.parametrize(("fn", "x", "kwargs"), ROWS.values(), ids=ROWS)
def test_matches_cpu(fn, x, kwargs):
    assert_matches_cpu(fn, x, strides=torch.backends.mkl.is_available(), **kwargs)
