"""The xla device as PyTorch sees it: what is bound, and each place where torch treats XLA specially."""

import copy
import io
import pickle
import re
import threading

import pytest
import torch
import torch.nn.functional as F
from support.harness import assert_matches_cpu, assert_same_error, no_fallback, randn
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from lazuli import _binding, metrics, runtime
from lazuli._binding import Form


def xla(*shape, **options):
    return randn(*shape, **options).to("xla")


def assert_equal(actual, expected):
    assert actual.is_xla
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0)


def autograd_nodes(tensor):
    pending, names = [tensor.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None:
            names.add(node.name())
            pending += [child for child, _ in node.next_functions]
    return names


# ---- The operator table ----

# The oldest supported torch lacks these.
NEWER_OPERATORS = {"_upsample_inter_area2d", "_upsample_lanczos2d_aa", "_upsample_lanczos2d_aa_backward"}


def test_every_named_overload_exists_once_and_keeps_its_autograd():
    named = [(row.name, overload) for row in _binding.rows() for overload in row.overloads]
    assert len(named) == len(set(named)) > 50
    if torch.__version__ < "2.16":
        named = [(name, overload) for name, overload in named if name not in NEWER_OPERATORS]
    assert [pair for pair in named if pair[1] not in _binding.schemas(pair[0])] == []
    names = [_binding.full_name(_binding.schemas(name)[overload]) for name, overload in named]
    assert [name for name in names if _binding.would_lose_autograd(name)] == []
    assert _binding.would_lose_autograd("linear")


@pytest.mark.parametrize("transposed", [False, True])
def test_the_factors_that_solve_saves_are_those_that_this_torchs_derivative_expects(transposed):
    matrix = torch.tensor([[1.0, 5], [-2, 3]], dtype=torch.float64)
    arguments = matrix.T if transposed else matrix, randn(2, 3).double()
    assert_matches_cpu(torch.linalg.solve, *arguments, fallback=True)


@pytest.mark.parametrize(
    ("name", "row", "form"),
    [
        ("add.Tensor", "add", Form.FUNCTIONAL),
        ("add_.Scalar", "add", Form.IN_PLACE),
        ("add.out", "add", Form.OUT),
        ("pow_.Scalar", "pow", Form.IN_PLACE),
        ("max.dim_max", "max", Form.OUT),
        ("fill_.Scalar", "fill_", Form.IN_PLACE),
        ("arange.start_out", "arange", Form.OUT),
        ("_foreach_add.List", "add", Form.FOREACH),
        ("_foreach_addcdiv_.ScalarList", "addcdiv", Form.FOREACH_IN_PLACE),
    ],
)
def test_forms_are_derived(name, row, form):
    binding = _binding.bindings()[name]
    assert (binding.row.name, binding.form) == (row, form)


def test_out_is_resized_and_laid_out_like_the_result():
    assert_matches_cpu(torch.add, randn(3, 4).t(), 2, out=torch.empty(0))
    assert_matches_cpu(torch.add, randn(3, 4), 2, out=torch.empty(4, 3, dtype=torch.float64).t())
    with pytest.warns(UserWarning, match="was resized"):
        torch.neg(xla(3), out=xla(2))


def test_numbers_and_cpu_scalars_promote_as_on_the_cpu():
    half, scalar = randn(3, dtype=torch.float16), torch.tensor(3, dtype=torch.int16)
    assert_matches_cpu(lambda x: (1 - x, x * 2.5, x + True, scalar * x), half, grad=False)
    assert_matches_cpu(lambda x: (x + scalar, x + 3, x / 2), torch.tensor(5, dtype=torch.int8))


def test_integers_promote_to_the_default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        assert (xla(3, dtype=torch.int32) / 2).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_cpu_indices_are_moved():
    rows = torch.tensor([2, 0])
    assert_matches_cpu(lambda x: x[:, rows], randn(2, 3))


def test_foreach_takes_long_lists_and_several_devices():
    assert_matches_cpu(torch._foreach_mul, [randn(1) for _ in range(200)], 2.0, grad=False)
    on_xla, on_cpu = torch._foreach_add([torch.ones(2).to("xla"), torch.ones(2)], 1)
    assert (on_xla.device.type, on_cpu.device.type) == ("xla", "cpu")
    assert on_xla.tolist() == on_cpu.tolist() == [2, 2]


def test_writing_a_list_is_seen_by_autograd():
    result = xla(3).requires_grad_().exp()
    with torch.no_grad():
        torch._foreach_mul_([result], 2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: xla(3).sum(2), IndexError, "range"),
        (lambda: xla(3) + xla(2), RuntimeError, "add"),
        (lambda: xla(3).to(torch.float4_e2m1fn_x2), NotImplementedError, "dtype Float4_e2m1fn_x2"),
        (lambda: xla(3).view(torch.complex32).neg(), NotImplementedError, "dtype ComplexHalf"),
        (lambda: torch.eye(2).to_sparse().to("xla").tanh(), NotImplementedError, "sparse"),
        (lambda: torch.empty(2, 2, layout=torch.sparse_csr, device="xla"), NotImplementedError, "sparse"),
        (lambda: torch.quantize_per_tensor(xla(3), 1, 0, torch.qint8), NotImplementedError, "dtype QInt8"),
        (lambda: xla(1).view([1] * 17).neg(), RuntimeError, "up to 16 dimensions"),
        (lambda: torch.ones(1, device="xla:99"), RuntimeError, "no device xla:99"),
        (lambda: xla(3).copy_(torch.ones(2)), RuntimeError, "must match"),
        (lambda: xla(1).expand(3).copy_(torch.ones(3)), RuntimeError, "single memory location"),
        (lambda: xla(3).set_(torch.ones(3).untyped_storage()), RuntimeError, "different device"),
        (lambda: xla(3).resize_(-1), RuntimeError, "negative"),
        (lambda: runtime.stablehlo([torch.ones(1)]), RuntimeError, "expected xla tensors"),
    ],
)
@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
def test_errors_name_their_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


# ---- Copies, strides and storages ----


@pytest.mark.parametrize(
    "source",
    [
        randn(3, 4).t(),
        randn(4, 6).t()[::2],
        randn(1, 3).expand(2, 3),
        randn(2, 3, 2, 2).to(memory_format=torch.channels_last),
        randn(3, dtype=torch.complex64).conj(),
        randn(3, dtype=torch.complex64).conj().imag,
        randn(3, dtype=torch.bool),
        randn(0, 2),
        randn(),
    ],
)
def test_copies_keep_values_and_strides(source):
    moved = source.to("xla")
    assert moved.stride() == moved.cpu().stride() == source.clone().stride()
    assert_equal(moved, source)


def test_copies_cast_broadcast_and_honour_lazy_bits():
    row, complex_row = randn(3, dtype=torch.float64), randn(3, dtype=torch.complex64)
    assert_equal(xla(2, 3).copy_(row), row.float().expand(2, 3))
    assert torch.equal(torch.empty(2, 3).copy_(row.to("xla")), row.float().expand(2, 3))
    target = xla(3, dtype=torch.complex64)
    target.conj().copy_(complex_row)
    assert_equal(target, complex_row.conj())
    assert torch.equal(target.conj().cpu(), complex_row)
    assert target.conj()[1].item() == complex_row[1].item()
    assert xla(2).to("meta").is_meta


def test_casts_keep_strides():
    assert_matches_cpu(lambda x: (x.double(), x[::2].half(), torch.zeros_like(x[::2])), randn(3, 4).t())


def write_through_view(x):
    base = x.t() * 2
    base[1:].mul_(3)
    return base


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.clone().transpose_(0, 1).unsqueeze_(0),
        write_through_view,
        lambda x: x.detach().unfold(1, 2, 2) + 1,
        lambda x: torch.view_as_real(torch.view_as_complex(x.view(3, 2, 2))),
        lambda x: torch.select_scatter(x, x[0] * 2, 0, 1),
    ],
)
def test_views_are_pytorchs_own(change):
    assert_matches_cpu(change, randn(3, 4))


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_function_transforms_work():
    def transform(x):
        gradients = torch.func.vmap(torch.func.grad(lambda row: row.sin().sum()))(x)
        return gradients, torch.func.jvp(lambda y: y * x, (x,), (x + 1,))

    assert_matches_cpu(transform, randn(2, 3), grad=False)


def test_data_pointers_tell_aliases_apart():
    x, y = xla(4), xla(4)
    assert x[1:].data_ptr() == x.data_ptr() + 4
    assert abs(x.data_ptr() - y.data_ptr()) >= 16
    assert x.is_set_to(x.view(4)) and not x.is_set_to(y)


def test_resize_and_set_share_and_keep_data():
    def reshape(x):
        view, other = x[:2], x.new_empty(0).set_(x.untyped_storage(), 1, (2,), (2,))
        x.resize_(2, 4)[1].fill_(7)
        other.add_(1)
        return view, other, x.clone().set_()

    assert_matches_cpu(reshape, randn(4), grad=False)


def test_a_storage_can_be_freed_refilled_and_cloned():
    values = randn(4)
    x = values.to("xla")
    saved = copy.deepcopy(x.untyped_storage())
    assert x.untyped_storage().resize_(0).nbytes() == 0
    for use in (torch.neg, torch.Tensor.cpu, lambda x: x.copy_(values)):
        with pytest.raises(RuntimeError, match="storage"):
            use(x)
    x.untyped_storage().resize_(16).copy_(saved)
    assert_equal(x, values)


def test_saving_loading_pickling_and_printing():
    values = randn(2, 3)
    x = values.to("xla")
    for saved, map_location, device in [(x, None, "xla"), (x, "cpu", "cpu"), (values, "xla", "xla")]:
        file = io.BytesIO()
        torch.save({"x": saved}, file)
        file.seek(0)
        loaded = torch.load(file, map_location=map_location)["x"]
        assert loaded.device.type == device and torch.equal(loaded.cpu(), values)
    assert_equal(pickle.loads(pickle.dumps(x)), values)
    duplicate = copy.deepcopy(x)
    x.zero_()
    assert_equal(duplicate, values)
    assert repr(torch.tensor([1.5, 2.0], device="xla")) == "tensor([1.5000, 2.0000], device='xla:0')"


# ---- Modules and optimizers ----


@pytest.mark.parametrize("source", ["cpu", "xla"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64])
def test_type_takes_the_name_that_it_gives(source, dtype):
    x, name = torch.arange(3.0), torch.empty(1, dtype=dtype, device="xla").type()
    y = x.to(source).type(name)
    assert y.type() == name and y.type(dtype=name, non_blocking=True) is y
    assert torch.equal(y.cpu(), x.to(dtype))


def test_type_works_on_modules_subclasses_and_under_dynamo():
    class Subclass(torch.Tensor):
        pass

    name, x = "torch.xla.DoubleTensor", torch.ones(2, requires_grad=True)
    assert nn.Linear(2, 2).type(name).weight.type() == name
    for wanted in name, "torch.DoubleTensor":
        y = x.as_subclass(Subclass).type(wanted)
        assert (type(y), y.type(), y.requires_grad) == (Subclass, wanted, True)
        convert = torch.compile(lambda a, b: a.type(b.type()) + b, backend="eager", fullgraph=True)
        assert convert(x, x.type(wanted)).type() == wanted
    with pytest.raises(ValueError, match=r"invalid type: 'torch\.xla\.Tensors'"):
        x.type("torch.xla.Tensors")


def test_moving_a_module_keeps_its_parameters():
    net = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.LazyLinear(2))
    net[1].weight = weight = net[0].weight
    before = weight.detach().clone()
    optimizer = torch.optim.SGD([weight], lr=1)
    net.to("xla")(xla(2, 3)).sum().backward()
    optimizer.step()
    assert net[0].weight is net[1].weight is weight and net[2].weight.is_xla
    torch.testing.assert_close(weight.cpu(), before - weight.grad.cpu())
    assert net.cpu()[0].weight is weight and weight.is_cpu


class OperatorLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.add(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("options", "operator"),
    [({}, "_fused_adam_"), ({"capturable": True}, "_foreach_lerp_"), ({"fused": True}, "_fused_adam_")],
)
def test_optimizers_update_all_parameters_at_once(options, operator):
    start = randn(3)
    parameter = nn.Parameter(start.to("xla"))
    parameter.grad = torch.ones_like(parameter)
    with OperatorLog() as log:
        torch.optim.Adam([parameter], lr=0.5, **options).step()
    assert operator in log.names
    torch.testing.assert_close(parameter.cpu(), start - 0.5, rtol=0, atol=1e-4)


def steps_per_iteration(optimizer_count, device="xla", after_update=lambda: None):
    parameters = [nn.Parameter(torch.ones(2, device=device)) for _ in range(optimizer_count)]
    optimizers = [torch.optim.SGD([parameter], lr=0.1) for parameter in parameters]
    counts = []
    for _ in range(4):
        before = runtime.step_count()
        for parameter, optimizer in zip(parameters, optimizers, strict=True):
            parameter.grad = parameter.detach() * 2
            optimizer.step()
        after_update()
        counts.append(runtime.step_count() - before)
    return counts


def test_an_optimizer_ends_the_step_only_if_nothing_else_does():
    assert steps_per_iteration(1) == steps_per_iteration(2) == [0, 1, 1, 1]
    assert steps_per_iteration(2, after_update=runtime.end_step) == [1, 1, 1, 1]
    pending = xla(2) + 1
    assert steps_per_iteration(1, device="cpu") == [0, 0, 0, 0]
    del pending


def test_backward_stays_on_the_calling_thread():
    x, threads = xla(3).requires_grad_(), []
    x.register_hook(lambda _: threads.append(threading.current_thread()))
    result, gradient = x * 2, xla(3)
    worker = threading.Thread(target=result.backward, args=(gradient,))
    worker.start()
    worker.join()
    x.sum().backward()
    assert threads == [worker, threading.current_thread()]


# ---- Composites that are rerouted ----


def test_convolution_is_reached_from_every_entry():
    assert_matches_cpu(F.conv2d, randn(1, 2, 4, 4), randn(3, 2, 2, 2))
    rest = (None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1, False, False, False, False)
    assert_matches_cpu(torch._convolution, randn(1, 2, 4, 4), randn(3, 2, 2, 2), *rest)


@pytest.mark.parametrize(
    ("shape", "options", "is_whole"),
    [
        ((1, 2, 3, 4), {"is_causal": True, "scale": 0.3}, True),
        ((1, 2, 3, 4), {"attn_mask": torch.tensor([[0, 0, 0], [1, 0, 1], [1, 1, 1]]).bool()}, True),
        ((2, 3, 4), {"attn_mask": randn(2, 3, 3)}, None),  # Whole only in newer versions of torch.
        ((3, 4), {}, False),
    ],
)
def test_attention_is_one_operator_where_that_is_valid(shape, options, is_whole):
    def attend(query, key, value, **options):
        result = F.scaled_dot_product_attention(query, key, value, **options)
        assert is_whole in (None, "ScaledDotProductFlashAttentionForCpuBackward0" in autograd_nodes(result))
        return result

    assert_matches_cpu(attend, *(randn(*shape).requires_grad_() for _ in range(3)), **options)


def test_attention_refuses_what_the_cpu_does():
    attend, x = F.scaled_dot_product_attention, randn(1, 2, 3, 4)
    assert_same_error(attend, x, x, x.double())
    assert_same_error(attend, x, x, x, randn(3, 3, dtype=torch.int64))
    assert_same_error(attend, x, x[0, 0, 0], x)


def test_dropout_is_one_operator():
    x = torch.ones(64, device="xla", requires_grad=True)
    result = F.dropout(x, 0.5)
    assert result.grad_fn.name() == "NativeDropoutBackward0"
    result.sum().backward()
    assert set(result.tolist()) == {0, 2} and x.grad.tolist() == result.tolist()
    assert F.dropout(x, 0.5, training=False) is x
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        torch.dropout(x, 1.5, True)


# ---- Autocast ----


def test_autocast_casts_what_cuda_does():
    cast_by = torch._C._dispatch_get_registrations_for_dispatch_key
    left_out = set(cast_by("AutocastCUDA")) - set(cast_by("AutocastXLA"))
    # Only older versions of torch have overloads that take the names of dimensions.
    assert {name for name in left_out if not re.search(r"^(?!aten::)|cudnn|\..*name", name)} == set()
    assert len(cast_by("AutocastXLA")) > 100


@pytest.mark.parametrize("lower", [torch.bfloat16, torch.float16])
def test_autocast_policies(lower):
    x, weight = xla(2, 2), xla(2, 2).requires_grad_()
    with torch.autocast("xla", **({} if lower == torch.bfloat16 else {"dtype": lower})):
        low = F.linear(x, weight)
        assert low.dtype == low.relu().dtype == torch.einsum("ij,jk", x, x).dtype == lower
        assert low.exp().dtype == low.softmax(0).dtype == low.norm().dtype == torch.float32
        assert low.sum(dtype=lower).dtype == torch.dot(low[0], low[1]).dtype == lower
        assert torch.dot(low[0], x[0]).dtype == torch.float32
        assert (x.double() @ x.double()).dtype == torch.float64
        assert (torch.ones(1, 1) @ torch.ones(1, 1)).dtype == torch.float32
    low.sum().backward()
    assert weight.grad.dtype == torch.float32


# ---- Random state ----


def draw(generator=None):
    return torch.rand(8, device="xla", generator=generator).tolist()


def test_torch_seeds_the_device():
    def two_draws(seed):
        torch.manual_seed(seed)
        return draw(), draw()

    first, second = two_draws(-19)
    assert first != second
    assert two_draws(-19) == (first, second) != two_draws(20)
    assert torch.seed() == runtime.default_generator().initial_seed()


def test_generators_save_their_state_and_leave_the_others_alone():
    generator = torch.Generator("xla").manual_seed(5)
    assert generator.device == torch.device("xla:0")
    draw(generator)
    state, twin = generator.get_state(), copy.deepcopy(generator)
    others = torch.xla.get_rng_state(), torch.get_rng_state()
    expected = draw(generator)
    assert draw(generator) != expected == draw(generator.set_state(state)) == draw(twin)
    assert torch.equal(others[0], torch.xla.get_rng_state()) and torch.equal(others[1], torch.get_rng_state())
    with pytest.raises(RuntimeError, match="16 bytes"):
        generator.set_state(torch.get_rng_state())


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpoint_replays_dropout(use_reentrant):
    x = torch.ones(64, device="xla", requires_grad=True)
    result = checkpoint(F.dropout, x, use_reentrant=use_reentrant)
    result.sum().backward()
    assert x.grad.tolist() == result.tolist()


# ---- Python's view of the core ----


def test_runtime_calls_pass_unseen_under_modes():
    with OperatorLog() as log, torch.inference_mode(), no_fallback():
        x = torch.ones(7, 1, 5, device="xla").tan()
        runtime.end_step(wait=True)
        assert x[0, 0, 0].item() == pytest.approx(1.5574077)
    assert not log.names & {"end_step", "wait", "user_line", "check_signals"}


def test_stablehlo_runs_nothing():
    before = runtime.step_count()
    assert "stablehlo.tanh" in runtime.stablehlo([xla(3).tanh()])
    assert runtime.step_count() == before


def test_metrics_leave_out_zeros():
    metrics.clear()
    assert metrics.counters() == metrics.samples() == {}
    (xla(3) + 1).cpu()
    runtime.wait()
    executions = metrics.samples()["ExecuteTime"]
    assert executions.count == len(executions.samples) >= 1
    assert executions.total == pytest.approx(sum(value for _, value in executions.samples))
