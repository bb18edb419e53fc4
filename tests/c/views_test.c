// Copies between random strided views of a few storages, against the same copies in host memory.
#include <string.h>

#include "base/hash.h"
#include "device.h"
#include "tensor/layout.h"

enum { kStorages = 3, kBytes = 240, kCopiesPerRound = 12 };

#ifdef __SANITIZE_THREAD__
enum { kRounds = 4 };  // Compiling is slow under it, and every round uses the threads in the same way.
#else
enum { kRounds = 40 };
#endif

static lz_storage *storages[kStorages];
static uint8_t expected[kStorages][kBytes];

static int64_t draw(int64_t limit) {
  static uint64_t state;
  state = lz_hash64_add(state, 1);
  return (int64_t)((state >> 16) % (uint64_t)limit);
}

typedef struct view {
  int storage;
  int64_t offset, strides[3];
} view;

// A target never overlaps itself; a source may.
static view draw_view(const lz_shape *shape, lz_dtype dtype, bool is_target) {
  for (;;) {
    view drawn = {(int)draw(kStorages)};
    int64_t extent = 1, first = draw(shape->rank), last = 0;
    bool is_dense = draw(2);
    for (int i = 0; i < shape->rank; i++) {
      int64_t dim = (first + shape->rank - i) % shape->rank;
      drawn.strides[dim] = is_dense               ? extent
                           : is_target || draw(2) ? extent * (1 + draw(2)) + draw(2)
                                                  : draw(5);
      extent = drawn.strides[dim] * shape->dims[dim];
      last += drawn.strides[dim] * (shape->dims[dim] - 1);
    }
    int64_t room = kBytes / lz_dtype_bytes(dtype) - last;
    if (room <= 0) continue;
    drawn.offset = draw(room);
    return drawn;
  }
}

static lz_tensor tensor_of(const view *drawn, const lz_shape *shape, lz_dtype dtype) {
  return (lz_tensor){storages[drawn->storage], dtype,        shape->rank, shape->dims,
                     drawn->strides,           drawn->offset};
}

static uint8_t *element(const view *drawn, const lz_shape *shape, lz_dtype dtype, int64_t index) {
  int64_t at = drawn->offset;
  for (int i = shape->rank - 1; i >= 0; index /= shape->dims[i--])
    at += index % shape->dims[i] * drawn->strides[i];
  return &expected[drawn->storage][at * lz_dtype_bytes(dtype)];
}

static void copy_on_device(lz_tensor target, lz_tensor source) {
  lz_outputs outputs = {0};
  CHECK_OK(lz_op_call(lz_op_find("clone", "default"),
                      &(lz_request){&(lz_arg){LZ_ARG_TENSOR, .tensor = source}, 1}, &outputs));
  lz_output copy = outputs.items[0];
  lz_arg args[] = {{LZ_ARG_TENSOR, .tensor = target}, tensor_arg(&copy)};
  CHECK_OK(lz_op_call(lz_op_find("copy_", "default"), &(lz_request){args, 2, LZ_FORM_IN_PLACE}, &outputs));
  lz_storage_release(copy.storage);
  lz_outputs_release(&outputs);
}

static void copy_once(lz_dtype dtype) {
  lz_shape shape = {1 + (int)draw(3), {1 + draw(3), 1 + draw(3), 1 + draw(3)}};
  view source = draw_view(&shape, dtype, false), target = draw_view(&shape, dtype, true);
  lz_tensor from = tensor_of(&source, &shape, dtype), to = tensor_of(&target, &shape, dtype);
  size_t bytes = (size_t)lz_dtype_bytes(dtype);
  uint8_t values[27 * sizeof(int32_t)], downloaded[sizeof(values)];
  for (int64_t i = 0; i < lz_shape_count(shape); i++)
    memcpy(&values[i * bytes], element(&source, &shape, dtype, i), bytes);
  for (int64_t i = 0; i < lz_shape_count(shape); i++)
    memcpy(element(&target, &shape, dtype, i), &values[i * bytes], bytes);
  if (draw(6)) {
    copy_on_device(to, from);
    return;
  }
  int64_t strides[3];
  lz_contiguous_strides(&shape, strides);
  CHECK_OK(lz_tensor_download(&from, downloaded, strides));
  CHECK(memcmp(downloaded, values, (size_t)lz_shape_count(shape) * bytes) == 0);
  CHECK_OK(lz_tensor_upload(&to, values, strides));
}

static lz_tensor whole(int storage, lz_dtype dtype) {
  static const int64_t kOne = 1, kCounts[] = {[1] = kBytes, [4] = kBytes / 4};
  return (lz_tensor){storages[storage], dtype, 1, &kCounts[lz_dtype_bytes(dtype)], &kOne};
}

static void run_round(bool mixes_dtypes) {
  memset(expected, 0, sizeof(expected));
  for (int i = 0; i < kStorages; i++) {
    CHECK_OK(lz_storage_create(0, kBytes, &storages[i]));
    if (i == 0) continue;  // One starts unwritten.
    for (int j = 0; j < kBytes; j++) expected[i][j] = (uint8_t)draw(256);
    lz_tensor tensor = whole(i, LZ_I32);
    CHECK_OK(lz_tensor_upload(&tensor, expected[i], tensor.strides));
  }
  for (int i = 0; i < kCopiesPerRound; i++)
    copy_once(mixes_dtypes ? (lz_dtype[]){LZ_U8, LZ_I16, LZ_I32}[draw(3)] : LZ_I32);
  for (int i = 0; i < kStorages; i++) {
    uint8_t actual[kBytes];
    lz_tensor tensor = whole(i, LZ_U8);
    CHECK_OK(lz_tensor_download(&tensor, actual, tensor.strides));
    CHECK(memcmp(actual, expected[i], kBytes) == 0);
    lz_storage_release(storages[i]);
  }
}

int main(void) {
  configure_runtime();
  for (int round = 0; round < kRounds; round++) run_round(round % 2);
  return 0;
}
