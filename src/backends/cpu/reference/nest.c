#include "backends/cpu/reference/nest.h"

#include "backends/cpu/reference/loops.h"

// A shorter run is moved sooner element by element than by a call.
enum { SHORT_RUN = 8 };

LZ_SPECIALIZED void copy_plane(int bytes, lz_extent rows, lz_extent cols, const char *restrict from,
                               char *restrict to) {
  for (int64_t i = 0; i < rows.size; i++) {
    const char *source = from + i * rows.from * bytes;
    char *target = to + i * rows.to * bytes;
    if (cols.from == 0 && cols.to == 1) {
      char element[16];
      memcpy(element, source, (size_t)bytes);
#pragma GCC unroll 4
      for (int64_t j = 0; j < cols.size; j++) memcpy(target + j * bytes, element, (size_t)bytes);
    } else if (cols.from == -1 && cols.to == 1) {
      for (int64_t j = 0; j < cols.size; j++) memcpy(target + j * bytes, source - j * bytes, (size_t)bytes);
    } else {
#pragma GCC unroll 4
      for (int64_t j = 0; j < cols.size; j++)
        memcpy(target + j * cols.to * bytes, source + j * cols.from * bytes, (size_t)bytes);
    }
  }
}

void lz_copy_plane(int bytes, lz_extent rows, lz_extent cols, const void *from, void *to) {
  if (cols.size < SHORT_RUN && rows.size > cols.size) {
    const lz_extent longer = rows;
    rows = cols;
    cols = longer;
  }
  if (cols.from == 1 && cols.to == 1 && cols.size >= SHORT_RUN) {
    for (int64_t i = 0; i < rows.size; i++) {
      memcpy((char *)to + i * rows.to * bytes, (const char *)from + i * rows.from * bytes,
             (size_t)(cols.size * bytes));
    }
    return;
  }
#define COPY(size) copy_plane(size, rows, cols, from, to)
  LZ_WITH_SIZE(bytes, COPY)
#undef COPY
}

void lz_nest_add(lz_nest *nest, int64_t size, int64_t from, int64_t to) {
  if (size == 1) return;
  nest->count *= size;
  if (nest->rank > 0) {
    const lz_extent last = nest->loops[nest->rank - 1];
    if (last.from == size * from && last.to == size * to) {
      size *= last.size;
      nest->rank--;
    }
  }
  nest->loops[nest->rank++] = (lz_extent){size, from, to};
}

lz_offsets lz_nest_locate(const lz_nest *nest, int64_t index) {
  lz_offsets offsets = {0, 0};
  for (int i = nest->rank - 1; i >= 0 && index; i--) {
    const lz_extent loop = nest->loops[i];
    const int64_t outer = index < loop.size ? 0 : index / loop.size, position = index - outer * loop.size;
    offsets.from += position * loop.from;
    offsets.to += position * loop.to;
    index = outer;
  }
  return offsets;
}

const int64_t *lz_strides_of(const lz_shape *shape, const int64_t *strides, int64_t *storage) {
  if (strides) return strides;
  int64_t stride = 1;
  for (int i = shape->rank - 1; i >= 0; i--) {
    storage[i] = stride;
    stride *= shape->dims[i];
  }
  return storage;
}

void lz_nest_of(lz_nest *nest, const lz_type *type, const int64_t *strides) {
  lz_nest_init(nest, type->dtype);
  if (!strides) lz_nest_add(nest, type->count, 1, 0);
  for (int i = 0; strides && i < type->shape.rank; i++) lz_nest_add(nest, type->shape.dims[i], strides[i], 0);
}

// Between the strided array and a run of its own dtype, a plane of the two innermost loops at a time.
static void move(const lz_nest *nest, char *data, int64_t first, int64_t count, char *run, bool writes) {
  const lz_extent rows = lz_nest_loop(nest, 1), cols = lz_nest_loop(nest, 0);
  const int bytes = lz_dtype_bytes(nest->dtype);
  while (count > 0) {
    const lz_offsets at = lz_nest_locate(nest, first);
    const int64_t width = lz_min64(count, cols.size - first % cols.size);
    const int64_t height =
        width < cols.size ? 1 : lz_min64(count / width, rows.size - first / width % rows.size);
    if (writes) {
      lz_copy_plane(bytes, (lz_extent){height, width, rows.to}, (lz_extent){width, 1, cols.to}, run,
                    data + at.to * bytes);
    } else {
      lz_copy_plane(bytes, (lz_extent){height, rows.from, width}, (lz_extent){width, cols.from, 1},
                    data + at.from * bytes, run);
    }
    first += height * width;
    count -= height * width;
    run += height * width * bytes;
  }
}

static bool is_one_run(const lz_nest *nest, int64_t first, int64_t count, bool writes) {
  const lz_extent cols = lz_nest_loop(nest, 0);
  if (count == 1) return true;
  return (writes ? cols.to : cols.from) == 1 && (nest->rank == 1 || first % cols.size + count <= cols.size);
}

const void *lz_nest_load(const lz_nest *nest, const void *data, int64_t first, int64_t count, lz_dtype dtype,
                         void *buffer) {
  if (is_one_run(nest, first, count, false)) {
    const void *run = lz_at(data, nest->dtype, lz_nest_locate(nest, first).from);
    if (dtype == nest->dtype) return run;
    lz_convert_run(nest->dtype, dtype, count, run, buffer);
  } else if (dtype == nest->dtype) {
    move(nest, (char *)data, first, count, buffer, false);
  } else {
    lz_block block;
    for (int64_t done = 0, step = lz_block_count(nest->dtype, nest->dtype); done < count; done += step) {
      const int64_t part = lz_min64(step, count - done);
      move(nest, (char *)data, first + done, part, block.bytes, false);
      lz_convert_run(nest->dtype, dtype, part, &block, lz_at(buffer, dtype, done));
    }
  }
  return buffer;
}

void lz_nest_read(const lz_nest *nest, const void *data, int64_t first, int64_t count, lz_dtype dtype,
                  void *run) {
  const void *loaded = lz_nest_load(nest, data, first, count, dtype, run);
  if (loaded != run) memcpy(run, loaded, (size_t)(count * lz_dtype_bytes(dtype)));
}

void lz_nest_write(const lz_nest *nest, void *data, int64_t first, int64_t count, lz_dtype dtype,
                   const void *run) {
  if (is_one_run(nest, first, count, true)) {
    lz_convert_run(dtype, nest->dtype, count, run, lz_at(data, nest->dtype, lz_nest_locate(nest, first).to));
  } else if (dtype == nest->dtype) {
    move(nest, data, first, count, (char *)run, true);
  } else {
    lz_block block;
    for (int64_t done = 0, step = lz_block_count(nest->dtype, nest->dtype); done < count; done += step) {
      const int64_t part = lz_min64(step, count - done);
      lz_convert_run(dtype, nest->dtype, part, lz_at(run, dtype, done), &block);
      move(nest, data, first + done, part, block.bytes, true);
    }
  }
}
