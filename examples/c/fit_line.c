// Builds and runs a graph through lazuli.h: fits a line to points, by gradient descent.
//
//   fit_line 0,1 1,3 2,5
#include <math.h>
#include <string.h>

#include "common.h"

enum { kDevice = 0, kSteps = 500, kMostPoints = 1000 };

// A tensor only points at its sizes and strides, so a matrix is kept as an lz_output, which has them.
static lz_output upload(const float *values, int64_t rows, int64_t columns) {
  lz_output matrix = {.dtype = LZ_F32,
                      .rank = 2,
                      .bytes = rows * columns * (int64_t)sizeof(float),
                      .sizes = {rows, columns},
                      .strides = {columns, 1}};
  check(lz_storage_create(kDevice, matrix.bytes, &matrix.storage));
  lz_tensor tensor = lz_output_tensor(&matrix);
  check(lz_tensor_upload(&tensor, values, matrix.strides));
  return matrix;
}

// A view: it shares the storage, and nothing is recorded.
static lz_output transposed(const lz_output *matrix) {
  lz_output view = *matrix;
  for (int i = 0; i < 2; i++) {
    view.sizes[i] = matrix->sizes[1 - i];
    view.strides[i] = matrix->strides[1 - i];
  }
  return view;
}

static lz_arg tensor(const lz_output *matrix) {
  return (lz_arg){.kind = LZ_ARG_TENSOR, .tensor = lz_output_tensor(matrix)};
}

static lz_arg number(double value) {
  return (lz_arg){.kind = LZ_ARG_SCALAR, .scalar = {.dtype = LZ_F64, .real = value}};
}

// Records beta * sum + alpha * (left @ right). The arguments are those of aten::addmm, in its order.
static lz_output addmm(const lz_output *sum, const lz_output *left, const lz_output *right, double beta,
                       double alpha) {
  lz_arg args[] = {tensor(sum), tensor(left), tensor(right), number(beta), number(alpha)};
  lz_outputs outputs = {0};
  check(lz_op_call(lz_op_find("addmm", "default"), &(lz_request){.args = args, .arg_count = 5}, &outputs));
  lz_output result = outputs.items[0];
  lz_outputs_release(&outputs);
  return result;
}

// Records line -= rate * xs.T @ (xs @ line - ys), and starts it as one program.
static void descend(lz_output *line, const lz_output *xs, const lz_output *ys, double rate) {
  lz_output errors = addmm(ys, xs, line, -1, 1), columns = transposed(xs);
  lz_output better = addmm(line, &columns, &errors, 1, -rate);
  // A step computes only what some storage still holds.
  lz_storage_release(errors.storage);
  lz_storage_release(line->storage);
  *line = better;
  check(lz_device_end_step(kDevice));
}

static int64_t count_compiles(void) {
  static lz_metric metric;
  for (int i = 0; lz_metric_at(i, &metric); i++) {
    if (strcmp(metric.name, "CompileTime") == 0) return metric.count;
  }
  return 0;
}

static void parse_point(const char *text, float *out_x, float *out_y) {
  char rest = 0;
  if (sscanf(text, "%f,%f%c", out_x, out_y, &rest) != 2 || !isfinite(*out_x) || !isfinite(*out_y))
    fail(text, "a point is two numbers with a comma between them");
}

int main(int argc, char **argv) {
  int count = argc - 1;
  if (count < 2 || count > kMostPoints) fail("usage", "fit_line X,Y X,Y ..., with 2 to 1000 points");
  static float x_rows[kMostPoints][2], y_rows[kMostPoints];
  double squares = 0;  // No eigenvalue of xs.T @ xs is larger, so its inverse is a rate that converges.
  for (int i = 0; i < count; i++) {
    parse_point(argv[i + 1], &x_rows[i][0], &y_rows[i]);
    x_rows[i][1] = 1;
    squares += (double)x_rows[i][0] * x_rows[i][0] + 1;
  }

  choose_plugin();
  float fitted[2] = {0};
  lz_output xs = upload(x_rows[0], count, 2), ys = upload(y_rows, count, 1), line = upload(fitted, 2, 1);
  for (int step = 0; step < kSteps; step++) descend(&line, &xs, &ys, 1 / squares);
  lz_tensor result = lz_output_tensor(&line);
  check(lz_tensor_download(&result, fitted, result.strides));
  printf("slope %.6g\nintercept %.6g\nsteps %d\ncompiles %d\n", fitted[0], fitted[1], kSteps,
         (int)count_compiles());

  lz_storage_release(xs.storage);
  lz_storage_release(ys.storage);
  lz_storage_release(line.storage);
  lz_runtime_prepare_exit();
  return EXIT_SUCCESS;
}
