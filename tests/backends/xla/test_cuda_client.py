"""The real CUDA plugin's client, on the stand-in driver. No kernel runs, so no computed value is checked."""

import functools
import os

import null_cuda
import pytest
import torch
from null_cuda import host

import lazuli.runtime
import lazuli.sharding
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.distributed.spmd as xs
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr
from torch_xla.utils import dlpack

pytestmark = [pytest.mark.cuda_plugin, pytest.mark.xdist_group("null_cuda")]

MIB = 2**20


def on_the_stand_in(**variables):
    """Makes a test of a function that runs there, and during which nothing may be printed."""

    def decorate(function):
        @functools.wraps(function)
        def test():
            if "NULL_CUDA_GPUS" in os.environ:
                function()
            else:
                assert host.call(test, **variables).printed == ""

        return test

    return decorate


def counter(name):
    return met.counter_value(name) or 0


def copied_by(action, *arguments):
    before = null_cuda.copied_bytes()
    result = action(*arguments)
    torch_xla.sync(wait=True)
    return result, {way: size - before[way] for way, size in null_cuda.copied_bytes().items()}


def random_bytes(*shape, dtype):
    bits = torch.randint(2 if dtype == torch.bool else 64, (*shape, dtype.itemsize), dtype=torch.uint8)
    return bits.view(dtype).squeeze(-1)


# ---- Start-up and transfers ----


def devices():
    return torch_xla.real_devices(), str(lazuli.runtime.gpu_of()), xm.get_memory_info()


def test_the_gpu_is_chosen_and_its_memory_is_not_taken_at_once():
    (names, gpu, memory), printed = host.call(devices, PJRT_DEVICE="", PJRT_ALLOCATOR_FRACTION=0.5)
    assert (names, gpu, memory["bytes_used"], memory["bytes_limit"]) == (["CUDA:0"], "cuda:0", 0, 4096 * MIB)
    assert printed == "lazuli: running on the GPU. PJRT_DEVICE=CPU would choose the CPU.\n"


@on_the_stand_in(PJRT_ALLOCATOR_FRACTION=0.5)
def test_the_device_module_describes_the_gpu():
    x, properties = torch.ones(MIB).to("xla"), torch.xla.get_device_properties()
    assert properties.total_memory == 4096 * MIB and properties.multi_processor_count > 0
    assert (
        properties.name and properties.major >= 8 and torch.xla.is_bf16_supported(including_emulation=False)
    )
    assert torch.xla.mem_get_info() == (4096 * MIB - x.nbytes, 4096 * MIB)
    assert torch.xla.max_memory_allocated() == torch.xla.memory_allocated() == x.nbytes
    del x
    assert torch.xla.memory_reserved() >= 4 * MIB and torch.xla.memory_allocated() == 0


DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
]


@on_the_stand_in()
def test_each_dtype_and_layout_comes_back_as_it_went():
    for dtype in DTYPES:
        images = random_bytes(2, 3, 4, 5, dtype=dtype)
        sources = [random_bytes(*shape, dtype=dtype) for shape in [(), (0,), (3, 0, 2), (5, 7)]]
        sources += [images, images.mT, images.contiguous(memory_format=torch.channels_last), images[:, ::2]]
        for source in sources:
            back, copied = copied_by(lambda sent: sent.to("xla").cpu(), source)
            assert torch.equal(back, source), (dtype, source.shape, source.stride())
            assert source.nbytes <= 16 or copied == {"up": source.nbytes, "down": source.nbytes, "within": 0}
    source = torch.arange(2.0**22)
    uploaded = source.to("xla")
    source.zero_()
    assert torch.equal(uploaded.cpu(), torch.arange(2.0**22))


@on_the_stand_in()
def test_copies_between_cuda_and_xla_stay_on_the_gpu():
    source = torch.arange(4096.0).view(64, 64)
    on_cuda = source.cuda()
    there, copied = copied_by(on_cuda.to, "xla")
    assert copied == {"up": 0, "down": 0, "within": source.nbytes}
    for way_back in (torch.Tensor.cuda, dlpack.from_xla_cuda_to_cuda, torch.from_dlpack):
        back, copied = copied_by(way_back, there)
        assert copied["up"] == copied["down"] == 0 and back.is_cuda and torch.equal(back.cpu(), source)
    on_cuda.copy_(torch.zeros(64, 64))
    assert torch.equal(there.cpu(), source)
    del on_cuda, there, back
    assert torch.cuda.memory_allocated() == 0


# ---- Steps ----


def train(steps):
    layers = [torch.nn.Conv2d(3, 8, 3, bias=False), torch.nn.Flatten(), torch.nn.Linear(288, 64, bias=False)]
    model = torch.nn.Sequential(*layers).to("xla")
    for _ in range(steps):
        model.zero_grad()
        model(torch.randn(64, 3, 8, 8).to("xla")).square().sum().backward()
        torch_xla.sync(wait=True)


@on_the_stand_in()
def test_a_step_with_cudnn_and_cublas_is_launched_as_one_graph():
    train(5)
    assert (counter("UncachedCompile"), counter("PortableRecompile")) == (1, 0)
    assert (null_cuda.calls("cuGraphInstantiateWithFlags"), null_cuda.calls("cuGraphLaunch")) == (1, 5)
    assert null_cuda.calls("cudnnBackendExecute") and null_cuda.calls("cublasLtMatmul")
    assert null_cuda.calls("cuLaunchKernel") == null_cuda.calls("cuLaunchKernelEx") == 0


@on_the_stand_in()
def test_attention_runs_on_cudnn_in_a_step_that_is_one_graph():
    x = torch.randn(2, 4, 128, 64).bfloat16().to("xla").requires_grad_()
    torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True).sum().backward()
    torch_xla.sync(wait=True)
    assert null_cuda.calls("cudnnBackendExecute") >= 2 and null_cuda.calls("cuGraphLaunch") == 1


@on_the_stand_in()
def test_an_update_takes_its_inputs_memory_unless_that_is_still_needed():
    source = torch.arange(4.0 * MIB)
    weight = source.to("xla")
    for _ in range(3):
        weight.neg_()
        torch_xla.sync(wait=True)
    assert xm.get_memory_info()["peak_bytes_used"] < 1.1 * source.nbytes
    assert torch.equal(weight.cpu(), source)  # No kernel ran, so this is the memory that was uploaded.
    earlier = weight.clone()
    weight.neg_()
    torch_xla.sync(wait=True)
    assert xm.get_memory_info()["bytes_used"] >= 2 * source.nbytes and torch.equal(earlier.cpu(), source)
    del weight, earlier
    assert xm.get_memory_info()["bytes_used"] < MIB


@on_the_stand_in()
def test_making_room_for_a_step_costs_no_memory_and_is_not_repeated():
    weight, events, kept = torch.ones(MIB).to("xla"), [], []
    for _ in range(4):
        before, doubled = null_cuda.calls("cuEventRecord"), weight.neg_() * 2
        kept.append(weight[:2].exp())
        torch_xla.sync(wait=True)
        events.append(null_cuda.calls("cuEventRecord") - before)
        del doubled
    assert events[0] > events[1] == events[2] == events[3] == 2
    assert 2 * weight.nbytes <= xm.get_memory_info()["peak_bytes_used"] < 2.1 * weight.nbytes


# ---- The disk cache ----


def cache_counters(is_training):
    if is_training:
        train(2)
        assert null_cuda.calls("cuGraphLaunch") == 2
    else:
        torch.ones(8).to("xla").exp().cpu()
    return [
        counter(f"PersistentCache{name}") for name in ("Hit", "Miss", "SaveFailure", "DeserializeFailure")
    ]


LOADED, COMPILED = ([1, 0, 0, 0], ""), ([0, 1, 0, 0], "")


def test_a_second_process_loads_a_step_with_cudnn_and_cublas(tmp_path):
    cache = {"LAZULI_DISK_CACHE_MIB": 64, "XLA_PERSISTENT_CACHE_PATH": tmp_path}
    assert [host.call(cache_counters, True, **cache) for _ in range(2)] == [COMPILED, LOADED]


def test_another_driver_library_or_card_compiles_again(tmp_path):
    run = functools.partial(
        host.call, cache_counters, False, LAZULI_DISK_CACHE_MIB=64, XLA_PERSISTENT_CACHE_PATH=tmp_path
    )
    changes = {
        "DRIVER": 999,
        "VERSION": 13990,
        "CUDNN": 91201,
        "CUBLAS": 139900,
        "CAPABILITY": 80,
        "MULTIPROCESSORS": 114,
        "MEMORY_MIB": 4096,
    }
    assert run() == COMPILED
    found = {name: run(**{f"NULL_CUDA_{name}": value}) for name, value in changes.items()}
    assert found == dict.fromkeys(changes, COMPILED)
    assert run(CUDA_VISIBLE_DEVICES=1) == LOADED


# ---- Lack of memory. The plugin waits ten seconds for some before it gives up. ----


def assert_goes_on(kept, source):
    launches = null_cuda.calls("cuGraphLaunch")
    assert torch.equal(kept.cpu(), source) and (kept * 2).cpu().shape == source.shape
    assert null_cuda.calls("cuGraphLaunch") == launches + 1


@on_the_stand_in(NULL_CUDA_MEMORY_MIB=64)
def test_an_upload_that_does_not_fit_raises_and_the_program_goes_on():
    source = torch.arange(1000.0)
    kept = source.to("xla")
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(32 * MIB).to("xla")[0].item()
    assert_goes_on(kept, source)


def run_out_in_a_step():
    source = torch.arange(1000.0)
    weight = source.to("xla")
    large = weight.view(-1, 1) * torch.arange(50000, device="xla")
    weight.neg_()
    with pytest.raises(torch.OutOfMemoryError):
        torch_xla.sync(wait=True)
    with pytest.raises(torch.OutOfMemoryError):
        large.cpu()
    loads = counter("PersistentCacheHit")
    assert_goes_on(weight, source)
    return loads


@pytest.mark.parametrize("runs", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_step_that_does_not_fit_beside_other_processes_loses_no_weight(runs, tmp_path):
    variables = {
        "NULL_CUDA_TAKEN_MIB": 8128,
        "LAZULI_DISK_CACHE_MIB": 8,
        "XLA_PERSISTENT_CACHE_PATH": tmp_path,
    }
    for loads in range(runs):
        assert host.call(run_out_in_a_step, **variables) == (loads, "")


# ---- Several GPUs ----


@on_the_stand_in(CUDA_VISIBLE_DEVICES="0,1")
def test_two_devices():
    source = torch.arange(1024.0)
    second = source.to("xla:0").to("xla:1")
    assert torch.equal(second.cpu(), source)
    assert torch.equal(second.to("cuda:1").cpu(), source) and lazuli.runtime.gpu_of(1).index == 1
    results = [torch.cat([second, second]).exp() for _ in range(8)]
    lazuli.runtime.end_step(wait=True, index=1)
    used = [xm.get_memory_info(torch.device("xla", index))["bytes_used"] for index in range(2)]
    assert used[1] - used[0] >= sum(result.nbytes for result in results)


@on_the_stand_in(CUDA_VISIBLE_DEVICES="0,1,2,3")
def test_spmd_divides_tensors_and_steps_among_four():
    xr.use_spmd()
    mesh, source = xs.Mesh(range(4), (2, 2), ("a", "b")), torch.arange(128.0).view(8, 16)
    for spec in ("a", None), ("b", "a"), (("a", "b"), None):
        x = source.to("xla")
        xs.mark_sharding(x, mesh, spec)
        torch_xla.sync(wait=True)
        launches, y = null_cuda.calls("cuGraphLaunch"), x.tanh()
        torch_xla.sync(wait=True)
        assert null_cuda.calls("cuGraphLaunch") == launches + 4 and y.cpu().shape == x.shape
        assert lazuli.sharding.sharding_of(y) == lazuli.sharding.sharding_of(x)
    assert counter("PortableRecompile") == 0


def rank_main(rank, gpus):
    source = torch.arange(4.0) + 10 * rank
    mine = source.to("xla")
    assert lazuli.runtime.gpu_of().index == rank % gpus and torch.equal(mine.cpu(), source)
    assert lazuli.ranks.jobs.of_process().has_joined_devices == (gpus == 2)
    if gpus == 1:
        assert xm.all_reduce("sum", mine).tolist() == [10, 12, 14, 16]  # Summed on the host.
    elif rank == 1:  # A rank compiles and runs alone, while the other waits.
        mine.exp().cpu()
        assert null_cuda.calls("cuGraphLaunch") == 1
    xm.rendezvous("done")


def two_ranks(gpus):
    assert lazuli._plugins.rank_count() == gpus
    xmp.spawn(rank_main, (gpus,), nprocs=2, start_method="fork")
    assert null_cuda.calls("cuInit") == 0


@pytest.mark.parametrize("visible", ["0,1", "0"], ids=["joined", "sharing"])
def test_two_forked_ranks(visible):
    assert host.call(two_ranks, len(visible.split(",")), CUDA_VISIBLE_DEVICES=visible).printed == ""
