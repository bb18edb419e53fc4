"""The lines that programs are made of.

In a rule's text:

    {t}       a new name; a rule without it writes into {a}
    {a}       a tensor of one of the rule's kinds and ranks
    {b} {c}   tensors of its shape and dtype
    {m}       a mask of its shape
    {d} {e}   dimensions of it
    {to}      a cast of a weight to its dtype
    {k} {j}   a width; 1 or 2
    {s} {x}   a new seed; a small number
    {dtype}   one of the program's dtypes
"""

import dataclasses

FLOAT, REAL, NUMBER, WHOLE, ANY = "f", "fi", "fic", "ib", "fibc"


@dataclasses.dataclass
class Rule:
    text: str
    kinds: str = ANY  # Of float, integer, bool and complex.
    ranks: tuple = (1, 2, 3, 4)
    is_exact: bool = True  # Equal operands give equal results on any device.
    gain: str = ""  # How much it magnifies an operand's error. `largest` is their largest magnitude.
    gap: str = ""  # How far each element is from where the result jumps.
    gradient_gap: str = ""  # The same, where only the gradient jumps.
    needs: str = "True"  # A further condition on {a}.


def exact(kinds, *texts, **options):
    return [Rule(text, kinds, **options) for text in texts]


def rounded(kinds, *texts, **options):
    return exact(kinds, *texts, is_exact=False, **options)


def _sum_of(count):
    """Between independent errors, which grow with the root, and equal ones, which the margin then covers."""
    return f"({count}) ** 0.75"


ELEMENTWISE = [
    *exact(NUMBER, "{t} = {a} + {b}", "{t} = {a} - {b}", "{t} = {b} + {a}", "{t} = -{a}", "{t} = {a} + 1"),
    *exact(REAL, "{t} = {a} * {b}", "{t} = {a} * {a}", gain="largest"),
    *exact(REAL, "{t} = {a} * {x}", "{t} = {x} - {a}", "{t} = {a} * {m}", "{t} = {a} * (n % 3)"),
    *exact(ANY, "{t} = torch.where({m}, {a}, {b})", "{t} = {a}.masked_fill({m}, 1)", "{t} = {a}.to({dtype})"),
    *exact(REAL, "{t} = {a}.relu()", "{t} = {a}.abs()", gradient_gap="{a}"),
    *exact(REAL, "{t} = torch.maximum({a}, {b})", "{t} = torch.minimum({a}, {b})", gradient_gap="{a} - {b}"),
    *exact(FLOAT, "{t} = {a}.clamp(-1, 1)", gradient_gap="{a}.abs() - 1"),
    *exact(REAL, "{t} = {a} > {b}", "{t} = torch.where({a} <= {b}, {c}, {a})", gap="{a} - {b}"),
    *exact(REAL, "{t} = {a}.sign()", "{t} = {a} != 0", gap="{a}"),
    *exact(REAL, "{t} = {a}.floor()", "{t} = {a}.long()", "{t} = {a}.int()", gap="{a} - {a}.round()"),
    *exact(FLOAT, "{t} = {a} / ({b} * {b} + 1)", gain="largest"),
    *exact(FLOAT, "{t} = {a} + {b}.narrow({d}, 0, 1)", "{t} = {a} + data({s}, {a}.shape[-1:], {dtype})"),
    *exact(FLOAT, "{t} = {a} + weight({s}, {a}.shape[-1:]){to}"),
    *exact(FLOAT, "{t} = {a} * weight({s}, {a}.shape[-1:]){to}", gain="2"),
    *rounded("fc", "{t} = {a} * {b}", "{t} = torch.addcmul({a}, {b}, {c}, value=0.3)", gain="largest"),
    *rounded(FLOAT, "{t} = {a}.tanh()", "{t} = {a}.sigmoid()", "{t} = {a}.sin()", "{t} = {a}.cos()"),
    *rounded(FLOAT, "{t} = {a}.erf()", "{t} = F.gelu({a})", "{t} = F.silu({a})", "{t} = F.softplus({a})"),
    *rounded(FLOAT, "{t} = (-{a} * {a}).exp()", "{t} = ({a} * {a} + 1).log()", "{t} = {a}.atan()"),
    *rounded(FLOAT, "{t} = ({a} * {a} + 1).rsqrt()", "{t} = ({a} * {a} + 1).sqrt()", "{t} = {a} / 3"),
    *rounded(FLOAT, "{t} = torch.lerp({a}, {b}, 0.3)", "{t} = ({a} * {a} + 1) ** 0.3"),
    *exact(WHOLE, "{t} = {a} & {b}", "{t} = {a} ^ {b}", "{t} = ~{a} | {b}", "{t} = {a}.float()"),
    *exact(
        "i",
        "{t} = {a} // 3",
        "{t} = {a} % ({b} % 5 + 1)",
        "{t} = {a} << 1",
        "{t} = {a}.clamp(1, 5)",
        "{t} = {a} == {b}",
    ),
    *exact("c", "{t} = {a}.real + {b}.imag", "{t} = {a}.conj() + {b}"),
]

# Exact, so that a long chain of them is compared bit for bit.
CHAIN = [rule for rule in ELEMENTWISE if rule.is_exact]

VIEWS = [
    *exact(ANY, "{t} = {a}.transpose({d}, {e})", "{t} = {a}.movedim({d}, {e})", "{t} = {a}.detach()"),
    *exact(ANY, "{t} = {a}[1:]", "{t} = {a}[..., :-1]", "{t} = {a}[..., ::2]", "{t} = {a}[n % 2 :][:3]"),
    *exact(ANY, "{t} = {a}.flatten()", "{t} = {a}.chunk(2, {d})[-1]"),
    *exact(ANY, "{t} = {a}.select({d}, -1)", "{t} = {a}.flatten(0, 1)", "{t} = {a}[:, 1:]", ranks=(2, 3, 4)),
    *exact(ANY, "{t} = {a}.diagonal(0, 0, -1)", ranks=(2, 3, 4)),
    *exact(ANY, "{t} = {a}.expand({j}, *{a}.shape)", "{t} = {a}.unsqueeze({d})", ranks=(1, 2, 3)),
    *exact(ANY, "{t} = {a}.unfold({d}, 2, {j})", "{t} = {a}.unflatten(-1, (2, -1))", ranks=(1, 2, 3)),
]

_SOME = "positions({s}, [{a}.shape[{d}] // 2 + 2], {a}.shape[{d}])"
_EACH = "positions({s}, {a}.shape, {a}.shape[{d}])"
_PER_SLICE = "positions({s}, [{a}.shape[{d}]], {a}.shape[{d}])"
_SHUFFLED = "positions({s}, [{a}.shape[{d}]], {a}.shape[{d}], distinct=True)"

MOVES = [
    *exact(ANY, "{t} = {a}.clone()", "{t} = {a}.transpose({d}, {e}).contiguous()", "{t} = {a}.flip({d})"),
    *exact(ANY, "{t} = torch.cat([{a}, {b}], {d})", "{t} = torch.cat([{a}[1:], {b}[:1], {c}[:0]])"),
    *exact(ANY, "{t} = {a}.roll(n, {d})", "{t} = F.pad({a}, (1, {j}))", "{t} = F.pad({a}, (-1, 1), value=1)"),
    *exact(
        ANY, "{t} = torch.stack([{a}, {b}], {d})", "{t} = {a}.repeat(2, *[1] * {a}.dim())", ranks=(1, 2, 3)
    ),
    *exact(ANY, "{t} = {a}.tril()", "{t} = {a}[positions({s}, [n], len({a})), -1]", ranks=(2, 3, 4)),
    *exact(ANY, f"{{t}} = {{a}}.index_select({{d}}, {_SOME})", f"{{t}} = {{a}}.gather({{d}}, {_EACH})"),
    *exact(ANY, "{t} = F.embedding(positions({s}, [2, n], len({a})), {a})", ranks=(2,)),
    *exact(ANY, "{t} = {a}.clone(); {t}[1:] = {b}[:-1]", "{t} = {a}.clone(); {t}[..., :1] = 1"),
    *exact(NUMBER, "{t} = {a} + {b}; {t}[..., ::2] += {c}[..., ::2]"),
    *exact("i", "{t} = F.embedding({a}.long() % 9, weight({s}, [9, {k}]))", ranks=(1, 2)),
    *rounded(REAL, f"{{t}} = {{a}}.scatter_add({{d}}, {_EACH}, {{b}})", gain="4"),
    *rounded(REAL, f"{{t}} = torch.zeros_like({{a}}).index_add_({{d}}, {_PER_SLICE}, {{a}})", gain="4"),
]

WRITES = [
    *exact(
        NUMBER,
        "{a}.add_({b})",
        "{a}.sub_({b})",
        "{a}.neg_()",
        "{a}.add_(1)",
        "{a}[1:].add_({b}[:-1].clone())",
    ),
    *exact(REAL, "{a}.mul_({b})", "{a}[0].mul_({a}[-1].clone())", gain="largest"),
    *exact(REAL, "{a}.relu_()", "{a}.clamp_(0, 1)", "{a}.copy_({b} * 2 - {a})"),
    *exact(
        ANY, "{a}.copy_({b})", "{a}[..., -1] = 1", "{a}[n % len({a})] = {b}[0]", "{a}.masked_fill_({m}, 0)"
    ),
    *exact(ANY, "{a}[1:] = {a}[:-1].clone()", "{a}[..., :-1] = {a}[..., 1:].clone()", "{a}[::2].zero_()"),
    *exact(ANY, "{a}.copy_({a}.flip({d}))", "{a}.copy_({a}.roll(1, {d}))", "{a}[:1] = {a}[-1:].flip(-1)"),
    *exact(NUMBER, "{a}.add_({a}.flip({d}))", "{a}.sub_({a}.narrow({d}, 0, 1).clone())"),
    *exact(NUMBER, "{a}.add_({a}.transpose({d}, {e}).clone())", "torch.add({b}, {c}, out={a})"),
    *exact(NUMBER, "{a}.copy_({a}.transpose({d}, {e}).reshape({a}.shape) + 1)"),
    *exact(
        ANY, f"{{a}}.index_copy_({{d}}, {_SHUFFLED}, {{a}}.clone())", f"{{a}}.index_fill_({{d}}, {_SOME}, 1)"
    ),
    *exact(ANY, "{a}.index_put_((positions({s}, [2], len({a}), distinct=True),), {b}[:2].clone())"),
    *rounded(REAL, f"{{a}}.index_add_({{d}}, {_PER_SLICE}, {{a}}.clone())", gain="4"),
    *rounded(REAL, "{a}.index_put_((positions({s}, [len({a})], len({a})),), {b}.clone(), True)", gain="4"),
    *rounded(FLOAT, "{a}.lerp_({b}, 0.1)", "{a}.tanh_()", "{a}.add_({b}, alpha=0.3)"),
    *rounded(FLOAT, "{a}.sub_({a}.mean({d}, keepdim=True))", "{a}.copy_({a}.softmax({d}))"),
    *rounded(
        FLOAT,
        "{a}.copy_({a} @ data({s}, {a}.shape[-1:] * 2, {a}.dtype) * {a}.shape[-1] ** -0.5)",
        "{a}.add_({a} @ data({s}, {a}.shape[-1:] * 2, {a}.dtype).div({a}.shape[-1] ** 0.5))",
        gain="2",
    ),
]

_ALONG = _sum_of("{a}.shape[{d}]")

REDUCTIONS = [
    *rounded(ANY, "{t} = {a}.sum({d}, keepdim=True)", "{t} = {a}.cumsum({d})", gain=_ALONG),
    *rounded(ANY, "{t} = {a}.sum({d})", ranks=(2, 3, 4), gain=_ALONG),
    *rounded(ANY, "{t} = {a}.sum().view(1)", gain=_sum_of("{a}.numel()")),
    *rounded("fc", "{t} = {a}.mean({d}, keepdim=True)", "{t} = {a} - {b}.mean()"),
    *rounded(FLOAT, "{t} = {a}.mean((0, -1))", ranks=(3, 4)),
    *rounded(FLOAT, "{t} = {a}.var({d}, correction=0, keepdim=True)", gain="largest"),
    *rounded(FLOAT, "{t} = {a}.softmax({d})", "{t} = {a}.softmax(-1)"),
    *rounded(FLOAT, "{t} = {a}.log_softmax({d})", "{t} = {a}.logsumexp({d}, keepdim=True)", gain="2"),
    *rounded(
        FLOAT,
        "{t} = F.cross_entropy({a}, positions({s}, [len({a})], {a}.shape[1])).view(1)",
        ranks=(2,),
        gain="2",
    ),
    *exact(
        REAL,
        "{t} = {a}.amax({d}, keepdim=True)",
        "{t} = {a}.max({d}, True)[0]",
        gradient_gap="lead({a}, {d})",
    ),
    *exact(REAL, "{t} = {a}.argmax({d}, keepdim=True)", gap="lead({a}, {d})"),
    *exact(REAL, "{t} = {a}.sort(dim={d}, stable=True)[0]", gradient_gap="gaps_in_order({a}, {d})"),
    *exact(REAL, "{t} = {a}.argsort(dim={d}, descending=True, stable=True)", gap="gaps_in_order({a}, {d})"),
    *exact(REAL, "{t} = {a}.detach().topk({j}, {d})[0]", "{t} = {a}.detach().cummax({d})[0]"),
    *exact(WHOLE, "{t} = {a}.any({d}, keepdim=True)", "{t} = {a}.all({d}, keepdim=True)"),
]

_MATRIX = "weight({s}, [{k}, {a}.shape[-1]], {a}.shape[-1]){to}"
_BIAS = "weight({s} + 1, [{k}]){to}"
_STATISTICS = "*statistics({s} + 2, {a})"
_TAPS = "weight({s}, [{k}, {a}.shape[1], 3], 3 * {a}.shape[1]){to}"
_SCALE_AND_SHIFT = "weight({s}, [{a}.shape[%d]]){to}, weight({s} + 1, [{a}.shape[%d]]){to}"

LAYERS = [
    *rounded(FLOAT, f"{{t}} = F.linear({{a}}, {_MATRIX}, {_BIAS})", f"{{t}} = {{a}} @ {_MATRIX}.t()") * 2,
    *rounded(FLOAT, "{t} = {b} + {a} @ weight({s}, {a}.shape[-1:] * 2, {a}.shape[-1]){to}"),
    *rounded(NUMBER, "{t} = {a} @ {b}.mT", ranks=(2, 3, 4), gain=f"largest * {_sum_of('{a}.shape[-1]')}"),
    *rounded(NUMBER, "{t} = {a}.mT @ {b}", ranks=(2, 3, 4), gain=f"largest * {_sum_of('{a}.shape[-2]')}"),
    # A large eps, or a row of nearly equal values would magnify any error.
    *rounded(
        FLOAT, f"{{t}} = F.layer_norm({{a}}, {{a}}.shape[-1:], {_SCALE_AND_SHIFT % (-1, -1)}, 0.5)", gain="2"
    ),
    *rounded(FLOAT, "{t} = F.rms_norm({a}, {a}.shape[-1:], eps=0.5)", gain="2"),
    *rounded(
        FLOAT,
        f"{{t}} = F.batch_norm({{a}}, {_STATISTICS}, {_SCALE_AND_SHIFT % (1, 1)}, True, eps=0.5)",
        f"{{t}} = F.batch_norm({{a}}, {_STATISTICS}, {_SCALE_AND_SHIFT % (1, 1)}, eps=0.5)",
        f"{{t}} = F.group_norm({{a}}, {{j}}, {_SCALE_AND_SHIFT % (1, 1)}, 0.5)",
        ranks=(2, 3, 4),
        gain="2",
    ),
    *rounded(
        FLOAT,
        "{t} = F.scaled_dot_product_attention({a}, {b}, {c}, is_causal={j} == 1)",
        "{t} = F.scaled_dot_product_attention({a}[:, :, -3:], {b}, {c}, like({s}, {a}[0, 0].t()[:1]))",
        ranks=(4,),
        gain="largest ** 2",
        needs="{a}.shape[-1] > 1",  # With heads of width 1, the CPU's gradient through a batch norm is wrong.
    ),
    *rounded(
        FLOAT,
        f"{{t}} = F.conv1d({{a}}, {_TAPS}, {_BIAS}, {{j}}, 1)",
        ranks=(3,),
    ),
    *rounded(FLOAT, "{t} = torch.fft.fft({a}, dim={d}, norm='ortho')", gain="{a}.shape[{d}] ** 0.25"),
]


def _filters(outputs, inputs, side):
    return f"weight({{s}}, [{outputs}, {inputs}, {side}, {side}], {side * side} * {inputs}){{to}}"


_CHANNELS = "{a}.shape[1]"
_WINDOWS = "F.pad({a}, [%d] * 4, value=-1e4).unfold(2, %d, 2).unfold(3, %d, 2).flatten(4)"

IMAGES = [
    *rounded(
        FLOAT,
        f"{{t}} = F.conv2d({{a}}, {_filters('{k}', _CHANNELS, 3)}, {_BIAS}, {{j}}, 1)",
        f"{{t}} = F.conv2d({{a}}, {_filters(_CHANNELS, _CHANNELS, 3)}, padding=1)",
        f"{{t}} = F.conv2d({{a}}, {_filters(_CHANNELS, _CHANNELS, 3)}, None, 1, {{j}}, {{j}}) + {{b}}",
        f"{{t}} = F.conv2d({{a}}, {_filters('{k}', _CHANNELS, 1)}, {_BIAS})",
        f"{{t}} = F.conv2d({{a}}, {_filters(_CHANNELS, 1, 3)}, None, {{j}}, 1, groups={_CHANNELS})",
        f"{{t}} = F.conv2d({{a}}, {_filters(4, _CHANNELS + ' // 2', 2)}, groups=2)",
        f"{{t}} = F.conv_transpose2d({{a}}, {_filters(_CHANNELS, 3, 3)}, None, {{j}}, 1)",
        ranks=(4,),
        gain="2",
    ),
    *exact(FLOAT, "{t} = F.max_pool2d({a}, 2)", ranks=(4,), gradient_gap=f"lead({_WINDOWS % (0, 2, 2)}, 4)"),
    *exact(
        FLOAT, "{t} = F.max_pool2d({a}, 3, 2, 1)", ranks=(4,), gradient_gap=f"lead({_WINDOWS % (1, 3, 3)}, 4)"
    ),
    *exact(FLOAT, "{t} = F.interpolate({a}, scale_factor=(1, 2))", ranks=(4,)),
    *exact(FLOAT, "{t} = {a}.contiguous(memory_format=torch.channels_last)", ranks=(4,)),
    *rounded(
        FLOAT, "{t} = F.avg_pool2d({a}, 3, {j}, 1)", "{t} = F.adaptive_avg_pool2d({a}, {j})", ranks=(4,)
    ),
    *rounded(FLOAT, "{t} = F.interpolate({a}, scale_factor=(2, 1), mode='bilinear')", ranks=(4,)),
]

# What often follows a layer, and so may be folded into it.
EPILOGUES = [
    *exact(FLOAT, "{t} = {a}.relu()", gradient_gap="{a}") * 4,
    *exact(FLOAT, "{t} = {a} + {b}") * 2,
    *[rule for rule in LAYERS if "batch_norm" in rule.text],
]
