// Fuzzes an export's calls: reading them, recording them and running them. README.md says how.
#include <stdlib.h>
#include <string.h>

#include "api/capture.h"
#include "api/replay.h"
#include "base/text.h"
#include "tensor/layout.h"

// More would only take long, as it may in any model.
static const double kMostWork = 1e6;

// ---- Mutating. Most changes of bytes are no JSON, so this mostly swaps whole terms. ----

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t capacity);

// clang-format off
static const char *const kTerms[] = {
    "null", "true", "false", "0", "1", "2", "3", "5", "17", "-1", "-2", "65536", "2147483648", "281474976710656",
    "9223372036854775807", "-9223372036854775808", "\"sum\"", "[\"real\", \"nan\"]", "[\"real\", \"-1e300\"]",
    "[\"real\", \"0.5\"]", "[\"complex\", \"1\", \"inf\"]", "[\"tensor\", 0]", "[\"tensor\", 1]", "[\"size\", 0, 0]",
    "[\"ints\"]", "[\"ints\", 0]", "[\"ints\", 1, 1]", "[\"list\"]", "[\"list\", null]", "[\"list\", 1, 2]",
    "[\"list\", [\"tensor\", 0]]", "[\"generator\"]", "[\"dtype\", \"bool\"]", "[\"dtype\", \"complex128\"]",
    "[\"dtype\", \"int64\"]", "[\"dtype\", \"float16\"]", "[\"pow\", 3, 40]", "[\"mod\", -7, [\"size\", 0, 0]]"};
static const char *const kForms[] = {"functional", "in_place", "out", "foreach", "foreach_in_place"};
// clang-format on

static size_t below(unsigned *seed, size_t end) { return (size_t)rand_r(seed) % end; }

// Some entry of a list, or some value of an object.
static lz_bytes pick_term(lz_bytes text, unsigned *seed) {
  const char *end = text.data + text.size, *start = text.data + below(seed, text.size);
  while (start < end && *start++ != ' ') continue;
  const char *at = start;
  for (int depth = 0; at < end && (depth || !strchr(",]}", *at)); at++)
    depth += (*at == '[' || *at == '{') - (*at == ']' || *at == '}');
  return (lz_bytes){start, (size_t)(at - start)};
}

static void write_replacement(lz_bytes text, lz_bytes term, unsigned *seed, lz_text *out_text) {
  size_t choice = below(seed, 8);
  if (term.size > 4 && memcmp(term.data, "\"res", 4) == 0) {
    lz_text_add(out_text, "\"results\": %zu, \"form\": \"%s\"", choice % 4,
                kForms[below(seed, LZ_COUNT_OF(kForms))]);
  } else if (term.size && *term.data == '"' && memchr(term.data, '.', term.size)) {
    const lz_op *op = NULL;
    while (!op) op = lz_op_at((int)below(seed, 1024));
    lz_text_add(out_text, "\"%s.%.*s\"", lz_op_name(op), (int)strcspn(lz_op_overloads(op), " "),
                lz_op_overloads(op));
  } else if (choice == 0 && term.data + term.size < text.data + text.size && term.data[term.size] == ',') {
    lz_text_add(out_text, "null]");  // Ends the list early, and keeps the rest under a key that nobody reads.
    lz_text_add(out_text, ", \"rest\": [null");
  } else if (choice < 2) {
    lz_bytes other = pick_term(text, seed);
    lz_text_add(out_text, "%.*s", (int)other.size, other.data);
  } else {
    if (choice == 2) lz_text_add(out_text, "%.*s, ", (int)term.size, term.data);
    lz_text_add(out_text, "%s", kTerms[below(seed, LZ_COUNT_OF(kTerms))]);
  }
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t capacity, unsigned seed) {
  const char *all = (const char *)data, *calls = memchr(all, '\0', size);
  if (!calls || below(&seed, 8) == 0) return LLVMFuzzerMutate(data, size, capacity);
  lz_bytes text = below(&seed, 8) ? (lz_bytes){calls, (size_t)(all + size - calls)} : (lz_bytes){all, size};
  lz_bytes term = pick_term(text, &seed);
  lz_text added = {0};
  write_replacement(text, term, &seed, &added);
  size_t before = (size_t)(term.data - all), after = size - before - term.size, count = (size_t)added.count;
  if (count && before + count + after <= capacity) {
    memmove(data + before + count, term.data + term.size, after);
    memcpy(data + before, added.items, count);
    size = before + count + after;
  }
  free(added.items);
  return size;
}

// ---- Running ----

static bool succeeds(lz_status status) {
  bool is_ok = !status;
  lz_status_release(status);
  return is_ok;
}

// With values, or else as the inputs of a capture.
static lz_tensor make_argument(const lz_port *port) {
  lz_tensor tensor = {NULL, port->dtype, port->rank, port->sizes, port->strides};
  LZ_INVARIANT(succeeds(lz_storage_create(0, port->bytes, &tensor.storage)));
  if (lz_capture_generator()) {
    succeeds(lz_capture_declare_inputs(&tensor, 1));
  } else {
    char *zeros = lz_alloc((size_t)port->bytes);
    LZ_INVARIANT(succeeds(lz_tensor_upload(&tensor, zeros, port->strides)));
    free(zeros);
  }
  return tensor;
}

static bool is_small(const lz_graph *graph) {
  double work = 0;
  for (int i = 0; i < graph->nodes.count; i++) {
    const lz_node *node = graph->nodes.items[i];
    work += lz_node_work(node);
    for (int j = 0; j < node->result_count; j++) work += (double)node->results[j].type->count;
  }
  return work < kMostWork;
}

static bool record(const lz_replay *replay) {
  const lz_manifest *manifest = replay->manifest;
  LZ_LIST(lz_tensor) arguments = {0};
  LZ_RESERVE(arguments, 1);
  for (int i = 0; i < manifest->weights.count; i++)
    LZ_PUSH(arguments, make_argument(&manifest->weights.items[i].port));
  for (int i = 0; i < manifest->inputs.count; i++)
    LZ_PUSH(arguments, make_argument(&manifest->inputs.items[i].port));
  lz_outputs outputs = {0};
  bool is_recorded = succeeds(lz_replay_record(replay, 0, arguments.items, NULL, &outputs));
  if (!lz_capture_generator()) succeeds(lz_device_end_step_and_wait(0));
  for (int i = 0; i < outputs.count; i++) lz_storage_release(outputs.items[i].storage);
  for (int i = 0; i < arguments.count; i++) lz_storage_release(arguments.items[i].storage);
  lz_outputs_release(&outputs);
  free(arguments.items);
  return is_recorded;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  const char *all = (const char *)data, *end = memchr(all, '\0', size);
  if (!end) return 0;
  lz_runtime_expect("cpu", NULL);
  lz_bytes calls = {end + 1, (size_t)(all + size - end - 1)};
  lz_manifest manifest = {0};
  lz_replay replay = {0};
  if (succeeds(lz_manifest_parse((lz_bytes){all, (size_t)(end - all)}, &manifest)) && manifest.calls.file &&
      succeeds(lz_replay_init(&replay, calls, &manifest))) {
    LZ_INVARIANT(succeeds(lz_capture_begin(0)));
    bool may_run = record(&replay) && is_small(&lz_capture_device()->recording.graph);
    lz_capture_end();
    if (may_run) record(&replay);
  }
  lz_replay_release(&replay);
  lz_manifest_release(&manifest);
  return 0;
}
