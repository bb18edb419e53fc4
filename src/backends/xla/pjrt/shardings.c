// Asks XLA how it has split a program's outputs. The plugin says so only inside the optimized program.
#include <stdlib.h>
#include <string.h>

#include "backends/xla/pjrt/api.h"
#include "backends/xla/pjrt/proto.h"

// Field numbers of hlo.proto and xla_data.proto.
enum { kModuleOfConfigured = 1, kOutputSharding = 12 };
enum { kType = 1, kGrid = 3, kDevices = 4, kElements = 5, kLastDimReplicates = 6, kLastDimKinds = 8 };
enum { kIotaShape = 9, kIotaOrder = 10 };
// OpSharding.Type.
enum { kReplicated = 0, kTuple = 2, kTiled = 3 };

typedef struct numbers {
  int count;
  int64_t items[LZ_MAX_DEVICES];
} numbers;

// The lists of a sharding hold no number above the count of devices.
static numbers read_list(lz_reader message, uint64_t id) {
  numbers list = {0};
  for (lz_field field; lz_read_field(&message, &field);) {
    for (uint64_t value;
         field.id == id && list.count < LZ_MAX_DEVICES && lz_read_varint(&field.bytes, &value);)
      list.items[list.count++] = value > LZ_MAX_DEVICES ? 0 : (int64_t)value;
  }
  return list;
}

// The devices are listed, or else are 0, 1, 2... reshaped and then transposed.
static numbers read_devices(lz_reader message, int count) {
  numbers devices = read_list(message, kDevices), shape = read_list(message, kIotaShape),
          order = read_list(message, kIotaOrder);
  if (devices.count || shape.count != order.count) return devices;
  for (; devices.count < count; devices.count++) {
    int64_t rest = devices.count;
    for (int i = order.count - 1; i >= 0; i--) {
      int64_t dim = order.items[i], size = dim < shape.count ? shape.items[dim] : 0, stride = 1;
      if (size == 0) return (numbers){0};
      for (int64_t inner = dim + 1; inner < shape.count; inner++) stride *= shape.items[inner];
      devices.items[devices.count] += rest % size * stride;
      rest /= size;
    }
  }
  return devices;
}

static lz_status fail_unknown(void) {
  return lz_status_create(
      LZ_INTERNAL,
      "the plugin does not say how it split the results of a step, or says so in an unknown form");
}

static lz_status read_sharding(lz_reader message, int device_count, const lz_sharding **out_sharding) {
  uint64_t type = lz_find_field(message, kType).number;
  *out_sharding = NULL;
  if (type == kReplicated) return NULL;
  numbers grid = read_list(message, kGrid), devices = read_devices(message, device_count);
  int rank = grid.count - (int)lz_find_field(message, kLastDimReplicates).number -
             read_list(message, kLastDimKinds).count;
  if (type != kTiled || rank < 0 || rank > LZ_MAX_RANK || devices.count != device_count)
    return fail_unknown();
  lz_sharding sharding = {rank, device_count};
  memcpy(sharding.parts, grid.items, (size_t)rank * sizeof(int64_t));
  for (int i = 0; i < device_count; i++) {
    if (devices.items[i] >= device_count) return fail_unknown();
    sharding.tile_of[devices.items[i]] = i * lz_sharding_tile_count(&sharding) / device_count;
  }
  LZ_TRY(lz_sharding_check(&sharding));
  *out_sharding = lz_sharding_intern(&sharding);
  return NULL;
}

static lz_status read_outputs(const PJRT_Program *program, int device_count, int count,
                              const lz_sharding **out_shardings) {
  lz_reader module = {program->code, program->code + program->code_size};
  if (memmem(program->format, program->format_size, "config", strlen("config")))
    module = lz_find_field(module, kModuleOfConfigured).bytes;
  lz_field root = lz_find_field(module, kOutputSharding);
  if (!root.id) return fail_unknown();
  int found = 0;
  if (lz_find_field(root.bytes, kType).number == kTuple) {
    for (lz_field field; found < count && lz_read_field(&root.bytes, &field);) {
      if (field.id == kElements) LZ_TRY(read_sharding(field.bytes, device_count, &out_shardings[found++]));
    }
  } else {  // One for all.
    while (found < count) LZ_TRY(read_sharding(root.bytes, device_count, &out_shardings[found++]));
  }
  return found == count ? NULL : fail_unknown();
}

lz_status lz_executable_shardings(lz_client *client, lz_pjrt_executable *executable, int device_count,
                                  int output_count, const lz_sharding **out_shardings) {
  LZ_PJRT_ARGS(PJRT_LoadedExecutable_GetExecutable_Args, get);
  LZ_PJRT_ARGS(PJRT_Executable_OptimizedProgram_Args, optimized);
  LZ_PJRT_ARGS(PJRT_Executable_Destroy_Args, destroy);
  LZ_PJRT_ARGS(PJRT_Program, program);
  get->loaded_executable = executable;
  LZ_TRY(LZ_PJRT_CALL(client, PJRT_LoadedExecutable_GetExecutable, get));
  optimized->executable = destroy->executable = get->executable;
  optimized->program = program;
  // The first call gives the size.
  lz_status status = LZ_PJRT_CALL(client, PJRT_Executable_OptimizedProgram, optimized);
  if (!status) {
    program->code = lz_alloc(program->code_size);
    status = LZ_PJRT_CALL(client, PJRT_Executable_OptimizedProgram, optimized);
  }
  if (!status) status = read_outputs(program, device_count, output_count, out_shardings);
  free(program->code);
  lz_status_release(LZ_PJRT_CALL(client, PJRT_Executable_Destroy, destroy));
  return status;
}
