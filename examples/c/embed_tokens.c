// Prints a vector for each sentence, with the encoder that export_encoder.py has saved. A sentence is a list
// of token numbers. One export takes any number of sentences, of any length within its bounds.
//
//   embed_tokens encoder 101,7592,102 101,2204,2851,102
#include "common.h"

enum { kDevice = 0 };

static int64_t count_tokens(const char *sentence) {
  int64_t count = 1;
  for (; *sentence; sentence++) count += *sentence == ',';
  return count;
}

static void read_tokens(const char *sentence, int64_t *out_tokens, int64_t *out_mask) {
  char *end = NULL;
  for (const char *at = sentence; !end || *end; at = end + 1) {
    *out_tokens++ = strtoll(at, &end, 10);
    *out_mask++ = 1;
    if (end == at || (*end && *end != ','))
      fail(sentence, "a sentence is whole numbers with commas between them");
  }
}

static lz_outputs embed(lz_model *model, char **sentences, int count) {
  int64_t length = 1;
  for (int i = 0; i < count; i++) {
    if (count_tokens(sentences[i]) > length) length = count_tokens(sentences[i]);
  }
  int64_t sizes[] = {count, length}, strides[] = {length, 1},
          bytes = count * length * (int64_t)sizeof(int64_t);
  int64_t *numbers[] = {allocate(bytes), allocate(bytes)};
  for (int i = 0; i < count; i++) read_tokens(sentences[i], numbers[0] + i * length, numbers[1] + i * length);

  lz_tensor inputs[2];
  for (int i = 0; i < 2; i++) {
    inputs[i] = (lz_tensor){.dtype = LZ_I64, .rank = 2, .sizes = sizes, .strides = strides};
    check(lz_storage_create(kDevice, bytes, &inputs[i].storage));
    check(lz_tensor_upload(&inputs[i], numbers[i], strides));
    free(numbers[i]);
  }
  lz_outputs outputs = {0};
  check(lz_model_run(model, inputs, 2, /*generator=*/NULL, &outputs));
  for (int i = 0; i < 2; i++) lz_storage_release(inputs[i].storage);
  return outputs;
}

// The result has this run's sizes. The model's port has only the example's.
static void print_rows(const lz_output *result) {
  lz_tensor tensor = lz_output_tensor(result);
  float *values = allocate(result->bytes);
  check(lz_tensor_download(&tensor, values, tensor.strides));
  for (int64_t i = 0, width = tensor.sizes[1]; i < tensor.sizes[0] * width; i++)
    printf("%.6g%c", values[i], (i + 1) % width ? ' ' : '\n');
  free(values);
}

int main(int argc, char **argv) {
  if (argc < 3) fail("usage", "embed_tokens EXPORT TOKEN,TOKEN,... ...");
  choose_plugin();
  lz_model *model = NULL;
  check(lz_model_load(argv[1], kDevice, &model));
  const lz_port *port = lz_model_output(model, 0);
  if (!port || port->dtype != LZ_F32 || port->rank != 2 || lz_model_output(model, 1))
    fail(argv[1], "this export does not give a vector for each sentence");

  lz_outputs outputs = embed(model, argv + 2, argc - 2);
  print_rows(&outputs.items[0]);

  lz_storage_release(outputs.items[0].storage);
  lz_outputs_release(&outputs);
  lz_model_release(model);
  lz_runtime_prepare_exit();
  return EXIT_SUCCESS;
}
