import pytest
import torch
from support.harness import assert_matches_cpu, randn
from torch import nn


@pytest.mark.parametrize(
    "options",
    [{}, {"bias": False, "num_layers": 3}, {"bidirectional": True, "num_layers": 2, "batch_first": True}],
)
def test_lstm_with_and_without_a_first_state(options):
    lstm = nn.LSTM(5, 6, **options)
    state = (lstm.num_layers * (1 + lstm.bidirectional), 4, 6)
    assert_matches_cpu(lstm, randn(4, 4, 5), grad=True)
    assert_matches_cpu(lstm, randn(4, 4, 5), (randn(*state), randn(*state)), grad=True)


def test_lstm_has_second_and_forward_derivatives():
    x, tangent = randn(3, 2, 4, dtype=torch.float64), randn(3, 2, 4, dtype=torch.float64)

    def derivatives(device):
        torch.manual_seed(0)
        lstm, point = nn.LSTM(4, 5).to(device, x.dtype), x.to(device).requires_grad_()
        (slope,) = torch.autograd.grad(lstm(point)[1][1].square().sum(), point, create_graph=True)
        second = torch.autograd.grad(slope.square().sum(), list(lstm.parameters()))
        return second, torch.func.jvp(lambda x: lstm(x)[0], (point.detach(),), (tangent.to(device),))

    torch.testing.assert_close(derivatives("xla"), derivatives("cpu"), check_device=False)


def test_lstm_drops_out_between_layers_and_only_in_training():
    lstm, x = nn.LSTM(4, 16, 2, dropout=0.5).to("xla"), randn(3, 2, 4).to("xla")
    (first, (first_hidden, _)), (second, (second_hidden, _)) = lstm(x), lstm(x)
    assert first.all() and not torch.equal(first, second) and torch.equal(first_hidden[0], second_hidden[0])
    with torch.inference_mode():
        assert torch.equal(lstm.eval()(x)[0], lstm(x)[0])
