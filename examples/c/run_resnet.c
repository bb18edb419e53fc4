// Says what is in a picture, with the ResNet that export_resnet.py has saved. Needs no Python or PyTorch.
//
//   run_resnet resnet picture.ppm
#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "common.h"

enum { kDevice = 0, kGuesses = 5 };

static void check_ports(const lz_model *model, const char *folder) {
  const lz_port *picture = lz_model_input(model, 0), *chances = lz_model_output(model, 0);
  if (!picture || picture->dtype != LZ_U8 || picture->rank != 3 || picture->sizes[2] != 3 || !chances ||
      chances->dtype != LZ_F32 || chances->rank != 1 || chances->sizes[0] < kGuesses) {
    fail(folder, "this export does not take a picture and give a chance for each class");
  }
}

// The next number of a PPM's header, and the space after it. A comment runs from # to the end of its line.
static int64_t read_number(FILE *file) {
  int next = getc(file);
  for (bool in_comment = false; next != EOF && (in_comment || isspace(next) || next == '#');
       next = getc(file))
    in_comment = next == '#' || (in_comment && next != '\n');
  int64_t number = 0;
  for (; isdigit(next) && number <= INT32_MAX; next = getc(file)) number = number * 10 + (next - '0');
  return isspace(next) ? number : -1;
}

static uint8_t *read_picture(const char *path, const lz_port *port) {
  FILE *file = fopen(path, "rb");
  if (!file) fail(path, strerror(errno));
  char magic[2];
  if (fread(magic, 2, 1, file) != 1 || memcmp(magic, "P6", 2) != 0) fail(path, "it is not a binary PPM");
  int64_t width = read_number(file), height = read_number(file), brightest = read_number(file);
  if (height != port->sizes[0] || width != port->sizes[1] || brightest != UINT8_MAX) {
    char message[128];
    snprintf(message, sizeof(message), "the model takes %" PRId64 " by %" PRId64 " pixels, of 8 bits a color",
             port->sizes[1], port->sizes[0]);
    fail(path, message);
  }
  uint8_t *pixels = allocate(port->bytes);
  if (fread(pixels, (size_t)port->bytes, 1, file) != 1) fail(path, "it is cut short");
  fclose(file);
  return pixels;
}

static float *classify(lz_model *model, const uint8_t *pixels) {
  const lz_port *port = lz_model_input(model, 0);
  lz_tensor picture = {
      .dtype = port->dtype, .rank = port->rank, .sizes = port->sizes, .strides = port->strides};
  check(lz_storage_create(kDevice, port->bytes, &picture.storage));
  check(lz_tensor_upload(&picture, pixels, port->strides));

  lz_outputs outputs = {0};
  check(lz_model_run(model, &picture, 1, /*generator=*/NULL, &outputs));

  lz_tensor result = lz_output_tensor(&outputs.items[0]);
  float *chances = allocate(outputs.items[0].bytes);
  check(lz_tensor_download(&result, chances, result.strides));

  lz_storage_release(picture.storage);
  for (int i = 0; i < outputs.count; i++) lz_storage_release(outputs.items[i].storage);
  lz_outputs_release(&outputs);
  return chances;
}

// Crosses each out as it goes.
static void print_guesses(float *chances, int64_t count) {
  for (int guess = 0; guess < kGuesses; guess++) {
    int64_t best = 0;
    for (int64_t i = 1; i < count; i++) best = chances[i] > chances[best] ? i : best;
    printf("class %" PRId64 " %.6g\n", best, chances[best]);
    chances[best] = -INFINITY;
  }
}

int main(int argc, char **argv) {
  if (argc != 3) fail("usage", "run_resnet EXPORT PICTURE.ppm");
  choose_plugin();
  lz_model *model = NULL;
  check(lz_model_load(argv[1], kDevice, &model));
  check_ports(model, argv[1]);

  uint8_t *pixels = read_picture(argv[2], lz_model_input(model, 0));
  float *chances = classify(model, pixels);
  print_guesses(chances, lz_model_output(model, 0)->sizes[0]);

  free(chances);
  free(pixels);
  lz_model_release(model);
  lz_runtime_prepare_exit();
  return EXIT_SUCCESS;
}
