#include "backends/xla/pjrt/options.h"

#include <stdlib.h>
#include <string.h>

#include "backends/xla/pjrt/api.h"

// Field numbers of compile_options.proto and xla_data.proto.
enum { kTupledParameters = 2, kBuildOptions = 3, kPortableExecutable = 4, kFlagOverrides = 7 };
enum { kDeviceOrdinal = 1, kReplicaCount = 4, kPartitionCount = 5, kDeviceAssignment = 9 };
enum { kUsePartitioner = 6, kPropagateToOutputs = 12, kUseShardy = 19 };
enum { kAssignedReplicas = 1, kAssignedPartitions = 2, kPartitionDevices = 3, kReplicaDeviceIds = 1 };
enum { kMapKey = 1, kMapValue = 2 };
enum { kTextOverride = 1, kBoolOverride = 2, kNumberOverride = 3 };

// A TPU takes a longer list only as one tuple, which the plugin builds.
enum { kMostTpuParameters = 2000 };

// Sending the DebugOptions message instead would reset every flag that it leaves out.
static void override(lz_message *options, const char *name, lz_message value) {
  const char *users_flags = getenv("XLA_FLAGS");
  if (users_flags && strstr(users_flags, name)) {
    free(value.items);
    return;
  }
  lz_message entry = {0};
  lz_message_add_text(&entry, kMapKey, name);
  lz_message_add_part(&entry, kMapValue, value);
  lz_message_add_part(options, kFlagOverrides, entry);
}

static void override_number(lz_message *options, const char *name, unsigned kind, uint64_t number) {
  lz_message value = {0};
  lz_message_add_number(&value, kind, number);
  override(options, name, value);
}

static void override_flag(lz_message *options, const char *name, bool on) {
  override_number(options, name, kBoolOverride, on);
}

static void override_text(lz_message *options, const char *name, const char *text) {
  lz_message value = {0};
  lz_message_add_text(&value, kTextOverride, text);
  override(options, name, value);
}

static void add_cuda_flags(lz_message *options, const lz_client *client, const lz_build_options *asked) {
  if (client->cuda_folder) override_text(options, "xla_gpu_cuda_data_dir", client->cuda_folder);
  if (asked->is_deterministic) override_flag(options, "xla_gpu_deterministic_ops", true);
  // Processes compile different steps at different times, so none may wait for another's share of the tuning.
  if (client->process_count) override_flag(options, "xla_gpu_shard_autotuning", false);
  // CUB's sort would ask the GPU how much scratch space it needs.
  if (!client->handle) override_text(options, "xla_gpu_deviceless_cub_mode", "DEVICELESS_CUB_DISABLED");
  // Triton's kernels divide approximately, and trying them takes most of a compile.
  override_flag(options, "xla_gpu_enable_triton_gemm", false);
  if (asked->is_cautious) return;
  // On a real GPU, this would try Triton for each fusion too.
  override_flag(options, "xla_gpu_experimental_enable_fusion_autotuner", false);
  // The whole step as one CUDA graph.
  override_text(options, "xla_gpu_enable_command_buffer",
                "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONVOLUTION");
  override_number(options, "xla_gpu_graph_min_graph_size", kNumberOverride, 1);
}

static lz_message assign_devices(const lz_client *client, const lz_device_assignment *assignment,
                                 int replicas, int partitions) {
  lz_message proto = {0};
  lz_message_add_number(&proto, kAssignedReplicas, (uint64_t)replicas);
  lz_message_add_number(&proto, kAssignedPartitions, (uint64_t)partitions);
  for (int partition = 0; partition < partitions; partition++) {
    lz_message ids = {0}, devices = {0};
    for (int replica = 0; replica < replicas; replica++)
      lz_message_add_varint(
          &ids, (uint64_t)lz_client_member_id(client, assignment, replica * partitions + partition));
    lz_message_add_part(&devices, kReplicaDeviceIds, ids);
    lz_message_add_part(&proto, kPartitionDevices, devices);
  }
  return proto;
}

lz_message lz_compile_options(const lz_client *client, const lz_build_options *asked) {
  const lz_device_assignment *assignment = &asked->assignment;
  lz_message build = {0}, options = {0};
  int partitions = assignment->is_partitioned ? assignment->count : 1,
      replicas = assignment->count ? assignment->count / partitions : 1;
  lz_message_add_number(&build, kReplicaCount, (uint64_t)replicas);
  lz_message_add_number(&build, kPartitionCount, (uint64_t)partitions);
  // With no device there, nothing is to be chosen at run time.
  bool is_portable = assignment->count == 0 && client->handle;
  // Left out, it would mean device 0, which may be another process's.
  if (assignment->count || lz_client_is_cuda(client) || (is_portable && lz_client_is_tpu(client)))
    lz_message_add_number(&build, kDeviceOrdinal, (uint64_t)-1);
  if (assignment->count)
    lz_message_add_part(&build, kDeviceAssignment, assign_devices(client, assignment, replicas, partitions));
  if (assignment->is_partitioned) {
    lz_message open = {0};
    for (int i = 0; i < asked->output_count; i++) lz_message_add_varint(&open, !asked->is_pinned[i]);
    lz_message_add_number(&build, kUsePartitioner, true);
    lz_message_add_number(&build, kUseShardy, true);
    lz_message_add_part(&build, kPropagateToOutputs, open);
  }
  lz_message_add_part(&options, kBuildOptions, build);
  lz_message_add_number(&options, kPortableExecutable, is_portable);
  if (lz_client_is_tpu(client) && asked->parameter_count > kMostTpuParameters)
    lz_message_add_number(&options, kTupledParameters, true);
  // A cast to bfloat16 and back must round, and a maximum must not drop NaN.
  override_flag(&options, "xla_allow_excess_precision", false);
  if (lz_client_is_cpu(client)) override_flag(&options, "xla_cpu_enable_fast_min_max", false);
  if (lz_client_is_cuda(client)) add_cuda_flags(&options, client, asked);
  return options;
}
