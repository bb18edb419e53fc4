// Loading, running and damaging the exports that tests/exports/README.md describes.
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "device.h"
#include "export/crc32.h"
#include "export/verify.h"

#define FIXTURE LZ_TEST_EXPORTS "/version1"

enum { kMutations = 30000, kMostRunMutations = 5, kFileCount = 3, kThreads = 3, kRunsEach = 10 };

static lz_export_files whole;

static lz_tensor upload_input(const lz_model *model, int index, const void *data) {
  const lz_port *port = lz_model_input(model, index);
  lz_tensor tensor = {NULL, port->dtype, port->rank, port->sizes, port->strides};
  CHECK_OK(lz_storage_create(1, port->bytes, &tensor.storage));
  CHECK_OK(lz_tensor_upload(&tensor, data, port->strides));
  return tensor;
}

static void check_floats(lz_tensor tensor, const float *expected, int count) {
  float found[6];
  CHECK_OK(lz_tensor_download(&tensor, found, tensor.strides));
  for (int i = 0; i < count; i++) CHECK_THAT(found[i] == expected[i], "%g, not %g", found[i], expected[i]);
}

// Returns how many runs have succeeded, this one included, as the model counts them.
static float run_and_count(lz_model *model) {
  lz_tensor inputs[] = {upload_input(model, 0, (int64_t[]){3, 0, 1}),
                        upload_input(model, 1, (float[]){10, 20})};
  lz_generator generator = {7, 40};
  lz_outputs outputs = {0};
  CHECK_OK(lz_model_run(model, inputs, 2, &generator, &outputs));
  CHECK(outputs.count == 2 && generator.offset > 40);
  float call = read_element(&outputs.items[0], 2);
  check_floats(lz_output_tensor(&outputs.items[0]),
               (float[]){call + 3, call - 3.5F, call, call - 0.5F, call + 1, call - 1.5F}, 6);
  check_floats(inputs[1], (float[]){14 + 3 * call, 14.5F + 3 * call}, 2);
  for (int i = 0; i < 2; i++) {
    lz_storage_release(inputs[i].storage);
    lz_storage_release(outputs.items[i].storage);
  }
  lz_outputs_release(&outputs);
  return call;
}

static void test_runs_keep_their_updates_unless_they_fail(void) {
  lz_model *model = NULL;
  CHECK_OK(lz_model_load(FIXTURE, 1, &model));
  CHECK(strcmp(lz_model_input(model, 0)->name, "tokens") == 0 && lz_model_input(model, 1)->is_updated);
  CHECK(lz_model_output(model, 0)->bytes == 24 && !lz_model_output(model, 2) && !lz_model_input(model, -1));
  CHECK(run_and_count(model) == 1);

  lz_tensor tokens = upload_input(model, 0, (int64_t[]){0, 4, 1}),
            total = upload_input(model, 1, (float[]){5, 6});
  lz_tensor repeated = {total.storage, LZ_F32, 1, total.sizes, (int64_t[]){0}};
  lz_output elsewhere = upload_vector((float[]){0, 0}, 2);
  lz_generator generator = {0};
  lz_outputs none = {0};
  const struct {
    lz_tensor second;
    int count;
    lz_generator *generator;
    lz_code code;
    const char *message;
  } kFailures[] = {
      {total, 2, &generator, LZ_OUT_OF_RANGE, "embedding"},
      {total, 1, &generator, LZ_INVALID_ARGUMENT, "takes 2 inputs"},
      {total, 2, NULL, LZ_INVALID_ARGUMENT, "needs a generator"},
      {tokens, 2, &generator, LZ_INVALID_ARGUMENT, "(total) was exported as float32[2], but is int64[3]"},
      {repeated, 2, &generator, LZ_INVALID_ARGUMENT, "overlap"},
      {lz_output_tensor(&elsewhere), 2, &generator, LZ_INVALID_ARGUMENT, "same device"},
      {{0}, 2, &generator, LZ_INVALID_ARGUMENT, "no storage"},
  };
  for (int i = 0; i < LZ_COUNT_OF(kFailures); i++) {
    lz_tensor inputs[] = {tokens, kFailures[i].second};
    CHECK_FAILS(lz_model_run(model, inputs, kFailures[i].count, kFailures[i].generator, &none),
                kFailures[i].code, kFailures[i].message);
    CHECK(none.count == 0);
  }
  check_floats(total, (float[]){5, 6}, 2);
  CHECK(run_and_count(model) == 2);
  lz_storage_release(tokens.storage);
  lz_storage_release(total.storage);
  lz_storage_release(elsewhere.storage);
  lz_model_release(model);

  CHECK_FAILS(lz_model_load(FIXTURE, 2, &model), LZ_UNAVAILABLE, "no device xla:2");
  CHECK_FAILS(lz_model_load(LZ_TEST_EXPORTS, 0, &model), LZ_UNAVAILABLE, "manifest.json: No such file");
  CHECK(model == NULL);
}

static void *run_often(void *model) {
  for (int i = 0; i < kRunsEach; i++) run_and_count(model);
  return NULL;
}

static void test_threads_share_a_model_and_lose_no_update(void) {
  lz_model *model = NULL;
  CHECK_OK(lz_model_create(&whole, 1, &model));
  pthread_t threads[kThreads];
  for (int i = 0; i < kThreads; i++) CHECK(pthread_create(&threads[i], NULL, run_often, model) == 0);
  for (int i = 0; i < kThreads; i++) pthread_join(threads[i], NULL);
  CHECK(run_and_count(model) == kThreads * kRunsEach + 1);
  lz_model_release(model);
}

// Runs the export of format 2 on so many zeros.
static lz_status run_calls(const lz_export_files *files, int64_t count, float *out_last_pair) {
  lz_model *model = NULL;
  LZ_TRY(lz_model_create(files, 1, &model));
  lz_tensor inputs[] = {{NULL, LZ_I64, 1, &count, (int64_t[]){1}}, upload_input(model, 1, (float[]){0, 0})};
  CHECK_OK(lz_storage_create(1, 8 * count, &inputs[0].storage));
  lz_outputs outputs = {0};
  lz_status status = lz_model_run(model, inputs, 2, &(lz_generator){0}, &outputs);
  const lz_port *port = lz_model_input(model, 0);
  CHECK(port->sizes[0] == 4 && port->min_sizes[0] == 2 && port->max_sizes[0] == 16);
  if (!status) *out_last_pair = read_element(&outputs.items[2], count - 1);
  for (int i = 0; i < outputs.count; i++) lz_storage_release(outputs.items[i].storage);
  for (int i = 0; i < 2; i++) lz_storage_release(inputs[i].storage);
  lz_outputs_release(&outputs);
  lz_model_release(model);
  return status;
}

static void test_a_dynamic_export(void) {
  lz_export_files files;
  CHECK_OK(lz_export_read(LZ_TEST_EXPORTS "/version2", &files));
  float last = 0;
  CHECK_OK(run_calls(&files, 16, &last));
  CHECK(last == 15.125F);
  CHECK_FAILS(run_calls(&files, 18, &last), LZ_INVALID_ARGUMENT, "must be at most 16, but is 18");
  CHECK_FAILS(run_calls(&files, 5, &last), LZ_INVALID_ARGUMENT, "tokens.shape[0] to be 2*n");
  lz_export_files without = files;
  without.calls = (lz_bytes){0};
  CHECK_FAILS(run_calls(&without, 4, &last), LZ_INVALID_ARGUMENT, "dynamic, but lacks calls-");
  lz_export_files_release(&files);
}

static lz_status export_chain(int length) {
  lz_output x = {NULL, LZ_F32, 1, 8, {2}, {1}};
  CHECK_OK(lz_capture_begin_export(0));
  CHECK_OK(lz_storage_create(0, x.bytes, &x.storage));
  lz_tensor input = lz_output_tensor(&x);
  CHECK_OK(lz_capture_declare_inputs(&input, 1));
  for (int i = 0; i < length; i++) call_in_place("mul", tensor_arg(&x), tensor_arg(&x));
  lz_export_program program;
  lz_status status = lz_capture_export(&input, 1, NULL, 0, &program);
  CHECK(status ? !program.text : program.is_updated[0]);
  lz_export_program_release(&program);
  lz_capture_end();
  lz_storage_release(x.storage);
  return status;
}

static void test_a_chain_too_long_for_xla_is_refused(void) {
  CHECK_OK(export_chain(9990));
  CHECK_FAILS(export_chain(10001), LZ_UNIMPLEMENTED, "may chain 10000 operations");
}

// Last, since SPMD cannot be turned off.
static void test_spmd_is_refused(void) {
  lz_model *model = NULL;
  CHECK_OK(lz_runtime_use_spmd());
  CHECK_FAILS(lz_model_create(&whole, 0, &model), LZ_UNIMPLEMENTED, "under SPMD");
}

static void test_json(void) {
  static const char kGood[] =
      "{\"a\": 1, \"b\": [-1.5e+3, null], \"a\": \"\\\"\\n\\u00e9\\u20AC\\ud83d\\ude00\"}";
  static const char *const kBad[] = {"[1,]",        "01",      "1.",   "{\"a\" 1}", "\"\\ud83d\"",
                                     "\"\\u0000\"", "\"\\x\"", "\"\\", "1 1"};
  lz_arena arena = {0};
  const lz_json *root = NULL;
  CHECK_OK(lz_json_parse((lz_bytes){kGood, strlen(kGood)}, &arena, &root));
  CHECK(strcmp(lz_json_get(root, "a")->string, "\"\né€😀") == 0);
  CHECK(lz_json_get(root, "b")->first->kind == LZ_JSON_NUMBER &&
        lz_json_get(root, "c")->kind == LZ_JSON_ABSENT);
  for (int i = 0; i < LZ_COUNT_OF(kBad); i++)
    CHECK_FAILS(lz_json_parse((lz_bytes){kBad[i], strlen(kBad[i])}, &arena, &root), LZ_INVALID_ARGUMENT,
                "JSON");
  char deep[600];
  memset(deep, '[', 300);
  memset(deep + 300, ']', 300);
  CHECK_FAILS(lz_json_parse((lz_bytes){deep, sizeof(deep)}, &arena, &root), LZ_INVALID_ARGUMENT, "JSON");
  lz_arena_release(&arena);
  CHECK(lz_crc32((lz_bytes){"123456789", 9}) == 0xCBF43926U);
}

// ---- Damage ----

static uint64_t below(uint64_t limit) {
  static uint64_t state = 1;
  state = state * 6364136223846793005U + 1442695040888963407U;
  return (state >> 33) % limit;
}

// In memory of just its size, so that the sanitizer sees any read past it.
static lz_bytes spliced(lz_bytes source, size_t at, size_t removed, lz_bytes added) {
  size_t rest = source.size - at - removed, size = at + added.size + rest;
  char *data = lz_alloc(size);
  memcpy(data, source.data, at);
  memcpy(data + at, added.data, added.size);
  memcpy(data + at + added.size, source.data + at + removed, rest);
  return (lz_bytes){data, size};
}

static lz_bytes mutated(lz_bytes source) {
  static const char *const kWords[] = {"0",
                                       "9",
                                       "-1",
                                       "281474976710656",
                                       "99999999999999999999",
                                       "null",
                                       "true",
                                       "[",
                                       "]",
                                       "{}",
                                       ",",
                                       "\"",
                                       "\\",
                                       "\\ud800",
                                       "../",
                                       "float64",
                                       "\xFF\xFF\xFF\xFF"};
  size_t at = below(source.size), from = below(source.size);
  size_t few = (size_t)lz_min64((int64_t)below(12), (int64_t)(source.size - at));
  const char *word = kWords[below(LZ_COUNT_OF(kWords))];
  char flipped = (char)(source.data[at] ^ 1 << below(8));
  switch (below(4)) {
    case 0: return spliced(source, at, 1, (lz_bytes){&flipped, 1});
    case 1: return spliced(source, at, below(2) ? few : 0, (lz_bytes){word, strlen(word)});
    case 2: return spliced(source, at, few, (lz_bytes){source.data + from, below(source.size - from) % 80});
    default: return spliced(source, at, 1, (lz_bytes){"", 0});
  }
}

static lz_bytes *file_of(lz_export_files *files, uint64_t index) {
  return (lz_bytes *[kFileCount]){&files->manifest, &files->program, &files->weights}[index];
}

static bool is_accepted(const lz_export_files *files, lz_manifest *out_manifest) {
  lz_status status = lz_manifest_parse(files->manifest, out_manifest);
  if (!status) status = lz_export_verify(files, out_manifest);
  bool accepted = !status;
  lz_status_release(status);
  return accepted;
}

static void test_every_truncation_is_refused(void) {
  for (int i = 0; i < kFileCount; i++) {
    lz_bytes source = *file_of(&whole, i);
    // The manifest can do without its last newline.
    for (size_t size = 0; size < source.size - (i == 0); size++) {
      lz_export_files files = whole;
      *file_of(&files, i) = spliced(source, size, source.size - size, (lz_bytes){"", 0});
      lz_model *model = NULL;
      CHECK_FAILS(lz_model_create(&files, 0, &model), LZ_INVALID_ARGUMENT, size || i ? "cut short" : "empty");
      free((void *)file_of(&files, i)->data);
    }
  }
}

// What is accepted, such as another name for an input, must give the plugin just what the whole export does.
static void test_mutations_are_refused_or_harmless(void) {
  lz_manifest original = {0};
  CHECK(is_accepted(&whole, &original));
  int accepted_count = 0;
  for (int i = 0; i < kMutations; i++) {
    lz_export_files files = whole;
    lz_bytes *file = file_of(&files, below(kFileCount));
    *file = mutated(*file);
    for (uint64_t more = below(3); more; more--) {
      lz_bytes earlier = *file;
      *file = mutated(earlier);
      free((void *)earlier.data);
    }
    lz_manifest found = {0};
    if (is_accepted(&files, &found) && found.weights_file) {
      CHECK(files.program.size == whole.program.size &&
            !memcmp(files.program.data, whole.program.data, whole.program.size));
      CHECK(found.weights.count == original.weights.count);
      for (int j = 0; j < found.weights.count; j++) {
        const lz_manifest_tensor *got = &found.weights.items[j], *wanted = &original.weights.items[j];
        CHECK(lz_type_equal(&got->type, &wanted->type) &&
              !memcmp(got->data, wanted->data, (size_t)got->port.bytes));
      }
      if (accepted_count++ < kMostRunMutations) {
        lz_model *model = NULL;
        CHECK_OK(lz_model_create(&files, 1, &model));
        CHECK(run_and_count(model) == 1);
        lz_model_release(model);
      }
    }
    lz_manifest_release(&found);
    free((void *)file->data);
  }
  CHECK_THAT(accepted_count > kMostRunMutations && accepted_count < kMutations / 4, "%d were accepted",
             accepted_count);
  lz_manifest_release(&original);
}

static void test_a_tpus_program_is_checked_too(void) {
  lz_export_files stored;
  CHECK_OK(lz_export_read(FIXTURE "-tpu", &stored));
  CHECK(stored.tpu_program.size > stored.program.size && !whole.tpu_program.data);
  for (int i = 0; i < kMutations / 10; i++) {
    lz_export_files files = stored;
    lz_bytes *file = i % 2 ? &files.manifest : &files.tpu_program;
    *file = mutated(*file);
    lz_manifest found = {0};
    if (is_accepted(&files, &found) && found.tpu_program.file) {
      CHECK(files.tpu_program.size == stored.tpu_program.size &&
            !memcmp(files.tpu_program.data, stored.tpu_program.data, stored.tpu_program.size));
    }
    lz_manifest_release(&found);
    free((void *)file->data);
  }
  lz_export_files_release(&stored);
}

int main(void) {
  CHECK_OK(lz_export_read(FIXTURE, &whole));
  test_json();
  test_every_truncation_is_refused();
  test_a_tpus_program_is_checked_too();
  CHECK(!lz_runtime_is_started());
  configure_runtime();
  test_runs_keep_their_updates_unless_they_fail();
  test_threads_share_a_model_and_lose_no_update();
  test_a_dynamic_export();
  test_a_chain_too_long_for_xla_is_refused();
  test_mutations_are_refused_or_harmless();
  test_spmd_is_refused();
  lz_export_files_release(&whole);
  return 0;
}
