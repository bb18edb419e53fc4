#include "backends/cpu/backend.h"

#include <stdlib.h>

#include "backends/cpu/buffer.h"
#include "backends/cpu/executable.h"
#include "backends/cpu/executor.h"
#include "backends/cpu/passes/passes.h"

typedef struct {
  lz_backend base;
  bool is_tuned;
  lz_xla_starter start_xla;
} cpu_backend;

static bool supports(const lz_backend *self, lz_prim prim, lz_dtype dtype) {
  (void)self, (void)prim, (void)dtype;
  return true;
}

static void release_executable(lz_backend *self, lz_executable *executable) {
  (void)self;
  if (!executable) return;
  lz_program_release(executable->program);
  free(executable->instructions.items);
  free(executable->slots.items);
  free(executable);
}

static lz_status create_executable(const lz_program *source, bool is_tuned, lz_executable **out_executable) {
  lz_program *program = NULL;
  LZ_TRY(is_tuned ? lz_place_kernels(source, &program)
                  : lz_program_rewrite(source, lz_expand, NULL, &program));
  lz_executable *executable = *out_executable = lz_alloc(sizeof(lz_executable));
  executable->program = program;
  lz_schedule(executable);
  lz_plan_memory(executable);
  return lz_verify_memory_plan(executable);
}

// As "Kernel::conv" and so on, so that a metrics report shows which path a model takes.
static void count_kernels(const lz_executable *executable) {
  int counts[LZ_CALL_COUNT] = {0};
  for (int i = 0; i < executable->instructions.count; i++) {
    const lz_cpu_instruction *instruction = &executable->instructions.items[i];
    if (instruction->action == LZ_DO_KERNEL) counts[lz_placed_call(instruction->node)]++;
  }
  for (int i = 0; i < LZ_CALL_COUNT; i++) {
    if (counts[i]) lz_counter_add(lz_kernel_calls[i].counter, counts[i]);
  }
}

static lz_status prepare(lz_backend *self, const lz_program *program, lz_prepared *out_prepared) {
  *out_prepared = (lz_prepared){0};
  LZ_TRY(create_executable(program, ((cpu_backend *)self)->is_tuned, &out_prepared->executable));
  const lz_executable *executable = out_prepared->executable;
  count_kernels(executable);
  out_prepared->scratch_bytes = executable->arena_bytes;
  out_prepared->bytes = lz_arena_bytes(&executable->program->graph.arena) +
                        executable->instructions.capacity * (int64_t)sizeof(lz_cpu_instruction) +
                        executable->slots.capacity * (int64_t)sizeof(lz_slot);
  return NULL;
}

lz_status lz_cpu_print(const lz_program *program, char **out_text) {
  lz_executable *executable = NULL;
  lz_status status = create_executable(program, /*is_tuned=*/true, &executable);
  if (!status) *out_text = lz_executable_print(executable);
  release_executable(NULL, executable);
  return status;
}

static lz_status launch(lz_backend *self, lz_run *run) {
  return lz_execute(run, ((cpu_backend *)self)->start_xla);
}

static lz_status finish(lz_backend *self, lz_run *run) {
  (void)self, (void)run;
  return NULL;
}

lz_backend *lz_cpu_backend_create(int device_count, bool is_tuned, lz_xla_starter start_xla) {
  cpu_backend *self = lz_alloc(sizeof(cpu_backend));
  self->base = (lz_backend){.name = is_tuned ? "executor" : "reference",
                            .device_count = device_count,
                            .buffers = &lz_cpu_buffers,
                            .supports = supports,
                            .prepare = prepare,
                            .release_executable = release_executable,
                            .launch = launch,
                            .finish = finish};
  self->is_tuned = is_tuned;
  self->start_xla = start_xla;
  return &self->base;
}
