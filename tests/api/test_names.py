"""Every name that scripts and libraries of any era use, and the behaviour of the smaller ones."""

import copy
import importlib
import importlib.metadata
import inspect
import operator
import re
import types

import psutil
import pytest
import torch
from support.harness import randn
from torch import nn

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.parallel_loader as pl
import torch_xla.utils.utils as xu
from torch_xla import _devices
from torch_xla._internal import tpu
from torch_xla.experimental import custom_kernel
from torch_xla.experimental.scan import scan
from torch_xla.experimental.scan_layers import scan_layers
from torch_xla.test import test_utils

# By module. Where parameters are given, the function has at least those, in that order.
NAMES = {
    "": """__version__ device(index) devices real_devices device_count sync(wait,reset_scope) step
        compile(f,full_graph,name,max_different_graphs,custom_compile_options)
        launch(fn,args,start_method,debug_single_process) manual_seed(seed,device)
        save_as_stablehlo save_torch_model_as_stablehlo
        version.__version__""",
    "._XLAC": """_xla_metrics_report _xla_get_tensor_id _xla_get_default_device _xla_get_devices
        _xla_real_devices
        _xla_sync_multi _xla_tensors_from_aten _xla_counter_names _xla_counter_value
        _xla_optimization_barrier_
        _xla_set_mat_mul_precision _xla_get_mat_mul_precision _xla_set_use_full_mat_mul_precision
        _xla_runtime_is_initialized _get_xla_tensors_text _get_xla_tensors_hlo _get_xla_sharding_spec
        _get_xla_tensor_dimension_size _get_xla_tensor_shape_type _get_xla_tensor_debug_info _get_git_revs
        _get_executed_fallback_ops _replace_xla_tensor _init_xla_lazy_backend""",
    ".core.xla_model": """xla_device(n,devkind) get_xla_supported_devices(devkind,max_devices)
        xrt_world_size(defval) get_ordinal(defval) get_local_ordinal is_master_ordinal(local)
        master_print(args,fd,local,flush) set_replication(device,devices) mark_step(wait,reset_scope)
        wait_device_ops(devices) add_step_closure(closure,args,run_async)
        optimizer_step(optimizer,barrier,optimizer_args,groups,pin_layout)
        send(value,channel_id) recv(output,channel_id) unlazy(tensors) ToXlaTensorArena(convert_fn,select_fn)
        all_gather_bucketized(input_list,dim,groups,output,pin_layout,bucket_cap_mb)
        reduce_scatter_bucketized(reduce_type,input_list,scale,scatter_dim,shard_count,groups,output)
        all_reduce_bucketized_gradients(gradients,scale,groups,pin_layout,bucket_cap_mb)
        reduce_gradients(optimizer,groups,pin_layout) _fetch_gradients(optimizer)
        all_reduce(reduce_type,inputs,scale,groups,pin_layout)
        REDUCE_SUM REDUCE_MUL REDUCE_MIN REDUCE_MAX REDUCE_AND REDUCE_OR
        all_gather(value,dim,groups,output,pin_layout)
        reduce_scatter(reduce_type,input,scale,scatter_dim,shard_count,groups,output)
        collective_broadcast(tensors,root_ordinal,groups,pin_layout) broadcast_master_param(model)
        rendezvous(tag,payload,replicas) mesh_reduce(tag,data,reduce_fn)
        save(data,file_or_path,master_only,global_master) _maybe_convert_to_cpu(data,convert)
        send_cpu_data_to_device(datas,device,input_sharding) get_rng_state(device) set_rng_state(seed,device)
        get_memory_info(device) RateTracker(smooth_factor) RateTracker.add RateTracker.rate
        RateTracker.global_rate get_stablehlo(tensors) get_stablehlo_bytecode(tensors)
        optimization_barrier_(tensors) fork_rng(device,enabled) xla_rendezvous(payload,ordinals,tag)
        xla_device_kind(device)
        check_view_sharing(obj) xla_device_hw(device) xla_real_devices(devices) is_xla_tensor(tensor)
        all_to_all(value,split_dimension,concat_dimension,split_count,groups,pin_layout)""",
    ".stablehlo": """exported_program_to_stablehlo(exported_model,options)
        save_as_stablehlo(exported_model,stablehlo_dir,options)
        save_torch_model_as_stablehlo(torchmodel,args,path,options)
        StableHLOExportOptions(include_human_readable_text,override_tracing_arguments,override_tracing_kwargs)
        StableHLOGraphModule.evaluate(self,method_name,args) StableHLOGraphModule.load(directory_path)
        StableHLOGraphModule.save(self,directory_path,options)
        StableHLOGraphModule.get_stablehlo_text(self,method_name)
        StableHLOGraphModule.get_stablehlo_bytecode(self,method_name)""",
    ".runtime": """device_type world_size global_ordinal local_ordinal host_index global_runtime_device_count
        using_pjrt use_spmd(auto) initialize_cache(path,readonly) is_spmd get_master_ip
        local_process_count local_device_count addressable_device_count global_device_count
        process_index addressable_runtime_device_count global_runtime_device_attributes
        set_device_type(pjrt_device) runtime_device_attributes(device) get_num_cached_compilation_graph""",
    ".core.functions": """all_gather(value,dim) distributed_mm(w,x,split)
        SyncBatchNorm(num_features,eps,momentum)""",
    ".distributed.zero_redundancy_optimizer": "ZeroRedundancyOptimizer(params,optimizer_class)",
    ".distributed.spmd.debugging": "visualize_sharding visualize_tensor_sharding",
    ".experimental.distributed_checkpoint": """SPMDSavePlanner SPMDLoadPlanner prime_optimizer
        CheckpointManager(path,save_interval,max_to_keep,max_pending_async,num_of_threads,process_group,chkpt_on_preemption)""",
    ".distributed.parallel_loader": """ParallelLoader(cpu_loader,devices,batchdim,batches_per_execution)
        ParallelLoader.per_device_loader PerDeviceLoader(loader,device) MpDeviceLoader(loader,device)""",
    ".distributed.xla_multiprocessing": """spawn(fn,args,nprocs,join,daemon,start_method) MpModelWrapper.to
        MpSerialExecutor.run""",
    ".distributed.data_parallel": "DataParallel(network,device_ids) Context.getattr_or",
    ".utils.utils": """SampleGenerator(data,sample_count)
        FnDataGenerator(func,batch_size,gen_tensor,dims,count)
        getenv_as(name,type,defval) as_list(t) check_env_flag(name,default) eprint null_print
        get_print_fn(debug) timed(fn,msg,printfn) TimedScope(msg,printfn) TmpFolder get_free_tcp_ports(n)
        parallel_work(num_workers,fn) for_each_instance(value,select_fn,fn)
        for_each_instance_rewrite(value,select_fn,fn) DataWrapper.get_tensors DataWrapper.from_tensors""",
    ".utils.serialization": "save(data,path,master_only,global_master) load(path) TensorReference",
    ".utils.dlpack": "to_dlpack(xla_tensor) from_dlpack(ext_tensor)",
    ".backends": "set_mat_mul_precision(precision) get_mat_mul_precision",
    ".debug.metrics_saver": "save_metrics(metrics_file)",
    ".debug.model_comparator": """configure(save_dir) save(name,tensor,step)
        compare(save_dir1,save_dir2,rtol,atol,max_diffs)
        compare_tensors(tensor1,tensor2,rtol,atol,max_diffs)""",
    ".debug.metrics": """metrics_report counter_names counter_value(name) metric_data(name)
        metric_names short_metrics_report clear_all executed_fallback_ops""",
    ".debug.profiler": """start_server(port,only_on_master) Trace(name) StepTrace(name) trace_me(scope)
        trace_detached start_trace(log_dir) stop_trace""",
    ".test.test_utils": """mp_test(func) now get_summary_writer(logdir) close_summary_writer
        write_to_summary(summary_writer,global_step,dict_to_write,write_xla_metrics)
        print_training_update(device,step,loss,rate,global_rate,epoch,summary_writer)
        print_test_update(device,accuracy,epoch,step)""",
    ".amp": "autocast(device,enabled,dtype,cache_enabled) GradScaler syncfree.AdamW",
    ".utils.checkpoint": "checkpoint(function,args,use_reentrant)",
    ".distributed.xla_backend": "ProcessGroupXla",
    ".distributed.fsdp": """XlaFullyShardedDataParallel checkpoint_module
        consolidate_sharded_model_checkpoints
        wrap.size_based_auto_wrap_policy wrap.transformer_auto_wrap_policy
        utils.apply_xla_patch_to_nn_linear(module,patched_function)""",
    ".distributed.spmd": """Mesh(device_ids,mesh_shape,axis_names) mark_sharding(t,mesh,partition_spec)
        HybridMesh(ici_mesh_shape,dcn_mesh_shape,axis_names) apply_backward_optimization_barrier(m)
        ShardingSpec(mesh,partition_spec,minibatch) set_global_mesh get_global_mesh xla_distribute_tensor
        xla_distribute_module auto_policy clear_sharding get_1d_mesh XLAShardedTensor XLAPatchedLinear.apply
        xla_patched_nn_linear_forward(m,input) xla_sharding.apply_xla_patch_to_nn_linear(module)
        shard_as(a,b) Mesh.shape Mesh.get_logical_mesh XLAShard""",
    ".core.dynamo_bridge": "extract_compiled_graph",
    "._internal.tpu": "num_available_devices get_tpu_env",
    ".experimental": "eager_mode(enable) is_eager_mode compile",
    ".experimental.tpu": "version",
    ".experimental.pjrt": "using_pjrt broadcast_master_param device_type",
    ".experimental.scan": "scan(fn,init,xs)",
    ".experimental.scan_layers": "scan_layers(layers,input_data)",
    ".experimental.custom_kernel": """flash_attention(q,k,v,causal)
        repeat_with_fixed_output_size(input,repeats,total_repeat_length)""",
    ".experimental.assume_pure": """assume_pure(fn,add_rng_seed_argument) assume_pure_torch(func,use_cache)
        PureModule(module)""",
    ".experimental.mark_pattern_utils": """StableHLOCompositeBuilder(name,attr)
        StableHLOCompositeBuilder.mark_inputs StableHLOCompositeBuilder.mark_outputs""",
    ".tf_saved_model_integration": """make_tf_function(stablehlo_program) main
        save_stablehlo_graph_as_tf(stablehlo_program,path,serving_key,function_alias)
        save_torch_module_as_tf_saved_model(torch_model,args,saved_model_dir,dynamic_shapes,serving_key)""",
    ".experimental.gradient_accumulation": """
        gradient_accumulation(train_step,iterable_tensors,model,carried_tensors)""",
    ".experimental.fori_loop": """while_loop(cond_fn,body_fn,carried_inputs,additional_inputs)
        fori_loop(lower,upper,body_fun,input_value)""",
    ".experimental.gru": "GRU",
    ".experimental.pjrt_backend": "",
    ".experimental.dynamo_set_buffer_donor": "",
    ".experimental.plugins": """DevicePlugin.library_path register_plugin(name,device_plugin)
        use_dynamic_plugins DevicePlugin.client_create_options""",
    ".experimental.stablehlo_custom_call": "place_to_host(t) place_to_device(t)",
    ".experimental.xla_quantized_matmul": """quantized_matmul(x,w,scaler,zero_point,block_size,int4_weight)
        XlaQuantizedLinear(input_dim,output_dim,is_symmetric,block_size,int4_weight,quantize_activation)
        XlaQuantizedLinear.load_quantized_weight(self,weight,weight_scaler,zero_point)""",
    ".experimental.spmd_fully_sharded_data_parallel": "SpmdFullyShardedDataParallel(module,mesh)",
    ".core.xla_env_vars": "HOST_ORDINAL",
    "_py.xla_model": """
        XlaModel(model,inputs,target,loss_fn,num_cores,devices,loader_prefetch,full_conv_precision)
        XlaModel.train(self,samples_loader,optimizer,batch_size,log_interval,log_fn,metrics_debug)
        XlaModel.test(self,samples_loader,eval_fn,batch_size,log_fn) convert_to_tensors as_list
        update_optimizer_state category_eval_fn(loss_fn) get_log_fn(logdir,custom_log_fn) RateTracker""",
    "_py.utils": """SampleGenerator(data,target,sample_count)
        FnDataGenerator(func,batch_size,gen_tensor,dim,count)""",
}


@pytest.mark.parametrize("suffix", NAMES)
def test_names_and_parameters(suffix):
    module = importlib.import_module(f"torch_xla{suffix}")
    for name, listed in re.findall(r"([\w.]+)(?:\((.*?)\))?", NAMES[suffix]):
        found, parameters = operator.attrgetter(name)(module), listed.split(",")
        assert not listed or list(inspect.signature(found).parameters)[: len(parameters)] == parameters, name


# By module and by a word of the advice.
REFUSED = {
    (".core.xla_builder", "PyTorch's operators"): "Op Shape create_builder mkparam tensor_shape call_jax",
    (".core.xla_op_registry", "PyTorch's operators"): "Op register",
    (".experimental.triton", "PyTorch's operators"): "triton_call",
    (".experimental.stablehlo_custom_call", "PyTorch's operators"): "stablehlo_custom_call",
    (".experimental.assume_pure", "dlpack"): "j2t_autograd",
    (".experimental.custom_kernel", "Pallas"): "paged_attention gmm make_kernel_from_pallas jax_import_guard",
    (".experimental.splash_attention", "Pallas"): "splash_attention SplashAttentionConfig",
    (".distributed.spmd", "mark_sharding"): "enable_manual_sharding disable_manual_sharding",
    ("._XLAC", "PyTorch's operators"): "lowering.LoweringContext _xla_gpu_custom_call _xla_tpu_custom_call",
    ("._XLAC", "dlpack"): "_unsafe_buffer_pointer",
}


@pytest.mark.parametrize(("suffix", "advice"), REFUSED)
def test_a_refused_name_imports_and_says_what_to_use(suffix, advice):
    for name in REFUSED[suffix, advice].split():
        refused = operator.attrgetter(name)(importlib.import_module(f"torch_xla{suffix}"))
        with pytest.raises(NotImplementedError, match=f"{name} is not implemented.*{advice}"):
            refused()
        with pytest.raises(AttributeError, match=advice):
            refused.tuple()
        with pytest.raises(NotImplementedError, match=advice):
            types.new_class("Derived", (refused,))


def test_its_metadata_is_found_only_by_name():
    assert importlib.metadata.version("torch_xla") == importlib.metadata.version("torch-xla") == "2.9.0"
    assert "torch_xla" not in {found.name for found in importlib.metadata.distributions()}


def test_a_tpu_means_the_configured_device_with_one_notice(capsys):
    _devices._notice_once.cache_clear()
    assert xm.xla_device(devkind="CPU") == _devices.resolve(":0") and not capsys.readouterr().err
    assert xm.xla_device(devkind="TPU") == _devices.resolve("TPU:0") == torch.device("xla:0")
    assert (xm.xla_real_devices(["TPU:0"]), xm.xla_device_hw("xla")) == (["CPU:0"], "CPU")
    assert capsys.readouterr().err.count("runs on the configured one, CPU") == 1


def test_lightning_is_told_of_devices_only_on_request(monkeypatch):
    monkeypatch.delenv("PJRT_DEVICE", raising=False), monkeypatch.setenv("CPU_NUM_DEVICES", "3")
    assert tpu.num_available_devices() == 0
    monkeypatch.setenv("PJRT_DEVICE", "CPU"), monkeypatch.setenv("TPU_ACCELERATOR_TYPE", "v5litepod-8")
    assert (tpu.num_available_devices(), tpu.version()) == (3, 5)
    monkeypatch.delenv("TPU_ACCELERATOR_TYPE")
    with pytest.raises(OSError, match="no TPU"):
        tpu.version()


def test_a_devices_kind_is_its_name():
    assert xm.xla_device_kind() == xm.xla_device_kind("CPU:0") == torch.xla.get_device_name(0) != ""


def test_tensor_ids_follow_storages():
    x, identify = torch.ones(4, device="xla"), torch_xla._XLAC._xla_get_tensor_id
    copied = x.clone()
    assert identify(x) == identify(x.detach()[1:]) != identify(copied)
    with pytest.raises(AttributeError, match="does not implement"):
        torch_xla._XLAC._xla_anything_else()


def test_memory_info_is_that_of_the_process():
    found, used, total = (
        xm.get_memory_info("xla"),
        psutil.Process().memory_info().rss,
        psutil.virtual_memory().total,
    )
    assert (found["bytes_used"], found["kb_free"] * 1024) == pytest.approx((used, total - used), rel=0.05)
    assert (
        found["bytes_used"]
        <= found["peak_bytes_used"]
        < found["bytes_limit"]
        == found["kb_total"] * 1024
        == total
    )


def test_fake_data_and_a_fixed_batch_size():
    pairs = xu.FnDataGenerator(lambda x: x * 2, 3, torch.ones, [2], count=2)
    assert [y.tolist() for _ in range(2) for _, y in pairs] == [[[2, 2]] * 3] * 4 and xu.as_list(1) == [1]
    batches = [(torch.zeros(size), "name") for size in (3, 3, 2, 3)]
    for loader in (
        pl.ParallelLoader(batches, ["xla"], 0, True),
        pl.ParallelLoader(batches, ["xla"], fixed_batch_size=True),
    ):
        assert len(list(loader.per_device_loader("xla"))) == 2


def test_progress_lines_and_summaries(capsys):
    class Writer(dict):
        def add_scalar(self, name, value, step):
            self[name] = (value, step)

    writer = Writer()
    test_utils.print_training_update("xla:0", 7, torch.tensor(0.5).to("xla"), 10, 20, 1, writer)
    test_utils.print_test_update("xla:0", 91.256, epoch=1)
    assert re.sub(r"\d\d:\d\d:\d\d", "now", capsys.readouterr().out).splitlines() == [
        "| Training Device=xla:0/0 Epoch=1 Step=7 Loss=0.50000 Rate=10.00 GlobalRate=20.00 Time=now",
        "| Test Device=xla:0/0 Epoch=1 Accuracy=91.26 Time=now",
    ]
    torch_xla.sync(), test_utils.write_to_summary(writer, 8, {"accuracy": 3}, write_xla_metrics=True)
    assert (writer["examples/sec"], writer["accuracy"]) == ((10, 7), (3, 8)) and writer["MarkStep__Value"][
        0
    ] > 0


def test_scan_with_a_body_that_writes_in_place():
    def body(carry, row):
        total, same = carry
        total.mul_(2).add_(row.neg_())
        return (total, total), (total, same)

    start, rows = torch.ones(1, device="xla"), torch.tensor([[1.0], [3.0], [4.0]], device="xla")
    (last, _), (totals, earlier) = scan(body, (start, start), rows)
    assert (last.item(), totals.flatten().tolist(), earlier.flatten().tolist()) == (
        -6,
        [1, -1, -6],
        [1, 1, -1],
    )
    assert (start.item(), rows.flatten().tolist()) == (1, [1, 3, 4])


def test_scan_layers_unpacks_a_tuple_and_nothing_else():
    assert scan_layers([lambda a, b: (b, a + b)] * 4, (0, 1)) == (3, 5)
    assert scan_layers([lambda pair: pair[::-1]] * 3, [0, 1]) == [1, 0]


def test_scan_and_scan_layers():
    xs = torch.tensor([1.0, 2, 3]).to("xla").requires_grad_()
    carry, ys = scan(lambda carry, x: (carry * x["a"], (carry, None)), torch.tensor(2.0).to("xla"), {"a": xs})
    carry.backward()
    assert (carry.item(), ys[0].tolist(), ys[1], xs.grad.tolist()) == (12, [2, 2, 4], None, [12, 6, 4])
    with pytest.raises(ValueError, match=r"\[2, 3\]"):
        scan(print, 0, (xs, xs[1:]))
    layers, x = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), randn(2)
    torch.testing.assert_close(scan_layers(copy.deepcopy(layers).to("xla"), x.to("xla")).cpu(), layers(x))


@pytest.mark.parametrize("is_masked", [False, True])
def test_flash_attention(is_masked):
    (q, k, v), bias, segments = (
        randn(3, 1, 2, 4, 8),
        randn(1, 2, 4, 4) * is_masked,
        torch.tensor([[0, 0, 1, 1]]) * is_masked,
    )
    is_seen = (segments.t() == segments).tril()
    expected = ((q @ k.mT + bias) * 0.5).masked_fill(~is_seen, -torch.inf).softmax(-1) @ v
    extras = {"ab": bias, "q_segment_ids": segments, "kv_segment_ids": segments} if is_masked else {}
    extras = {name: tensor.to("xla") for name, tensor in extras.items()}
    actual = custom_kernel.flash_attention(
        q.to("xla"), k.to("xla"), v.to("xla"), True, sm_scale=0.5, **extras
    )
    torch.testing.assert_close(actual.cpu(), expected)
    if not is_masked:
        actual = torch.ops.xla.flash_attention(q.to("xla") / 2, k.to("xla"), v.to("xla"), True)
        torch.testing.assert_close(actual.cpu(), expected)
