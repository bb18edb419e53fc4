import functools
import re

import pytest
import torch
from support.harness import assert_matches_cpu, assert_same_error, randn
from torch import nn
from torch.nn.utils import rnn

import lazuli.runtime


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


KINDS = [nn.LSTM, nn.GRU, nn.RNN, functools.partial(nn.RNN, nonlinearity="relu")]
LAYOUTS = [
    {},
    {"bias": False, "num_layers": 2},
    {"bidirectional": True, "num_layers": 2, "batch_first": True},
]


def first_state(layer, batch):
    shape = (layer.num_layers * (1 + layer.bidirectional), batch, layer.hidden_size)
    return (randn(*shape), randn(*shape)) if isinstance(layer, nn.LSTM) else randn(*shape)


def run_packed(layer, x, lengths, state=None):
    packed = rnn.pack_padded_sequence(x, lengths, layer.batch_first, enforce_sorted=False)
    output, last = layer(packed, state)
    return rnn.pad_packed_sequence(output, layer.batch_first)[0], last


@pytest.mark.parametrize("options", LAYOUTS)
@pytest.mark.parametrize("kind", KINDS[1:])
def test_the_other_kinds_of_layer(kind, options):
    layer = kind(5, 6, **options)
    assert_matches_cpu(layer, randn(4, 4, 5), first_state(layer, 4))


@pytest.mark.parametrize("options", LAYOUTS)
@pytest.mark.parametrize("kind", KINDS)
def test_packed_sequences(kind, options):
    layer = kind(3, 6, **options)
    assert_matches_cpu(run_packed, layer, randn(5, 5, 3), [2, 4, 1, 4, 2], first_state(layer, 5))


@pytest.mark.parametrize("lengths", [[3, 3], [1, 1], [3, 1]])
def test_packed_sequences_of_few_lengths_with_no_first_state(lengths):
    assert_matches_cpu(run_packed, nn.LSTM(3, 4, bidirectional=True), randn(3, 2, 3), lengths)


@pytest.mark.parametrize("kind", KINDS[:2])
def test_packed_sequences_have_second_derivatives(kind):
    def curvature(layer, x):
        output = run_packed(layer, x, [2, 3])[0]
        return torch.autograd.grad(output.square().sum(), x, create_graph=True)

    assert_matches_cpu(
        curvature, kind(3, 4, bidirectional=True).double(), randn(3, 2, 3, dtype=torch.float64)
    )


def test_the_fused_gru_cell_with_its_biases():
    def step(cell, x, state):
        if not x.is_xla:
            return cell(x, state)
        gates = x.mm(cell.weight_ih.t()), state.mm(cell.weight_hh.t())
        return torch.ops.aten._thnn_fused_gru_cell(*gates, state, cell.bias_ih, cell.bias_hh)[0]

    assert_matches_cpu(step, nn.GRUCell(3, 4), randn(2, 3), randn(2, 4))


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("x", [randn(4, 4), randn(4, 4, 2, 3), randn(4, 4, 2, dtype=torch.int32)])
def test_packing_and_padding(x, batch_first):
    def there_and_back(x):
        packed = rnn.pack_padded_sequence(x, [3, 3, 2, 1], batch_first)
        padded, lengths = rnn.pad_packed_sequence(packed, batch_first, padding_value=-2, total_length=6)
        return packed.data, padded, lengths.tolist()

    assert_matches_cpu(there_and_back, x)


@pytest.mark.parametrize(("sizes", "total_length"), [([2, 1], 1), ([1, 2], 2), ([3, 2], 2), ([], 0)])
def test_padding_refuses_what_the_cpu_refuses(sizes, total_length):
    def pad(rows):
        return torch._pad_packed_sequence(
            rows, torch.tensor(sizes, dtype=torch.int64), False, 0, total_length
        )

    assert_same_error(pad, randn(3, 2))


def test_a_packed_step_computes_elements_in_proportion_to_its_length():
    def elements(longest):
        layer, x = (
            nn.LSTM(4, 4, bidirectional=True).to("xla"),
            randn(longest, 8, 4).to("xla").requires_grad_(),
        )
        packed = rnn.pack_padded_sequence(x, range(longest, 0, -longest // 8))
        rnn.pad_packed_sequence(layer(packed)[0])[0].square().sum().backward()
        text = lazuli.runtime.stablehlo([x.grad, layer.weight_hh_l0.grad])
        return sum(
            int(rows) * int(width) for rows, width in re.findall(r"-> \(tensor<(\d+)x(\d+)xf32>", text)
        )

    assert 0 < elements(32) < 2.3 * elements(16)
