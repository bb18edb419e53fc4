#include "backends/xla/stablehlo/writer.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

void lz_write_type(lz_writer *writer, const lz_type *type) {
  LZ_WRITE(writer, "tensor<");
  for (int i = 0; i < type->shape.rank; i++) LZ_WRITE(writer, "%" PRId64 "x", type->shape.dims[i]);
  LZ_WRITE(writer, "%s>", lz_dtypes[type->dtype].hlo_name);
}

void lz_write_argument(lz_writer *writer, const lz_ssa *argument) {
  LZ_WRITE(writer, "%%v%d: ", argument->id);
  lz_write_type(writer, &argument->type);
}

void lz_write_array(lz_writer *writer, const char *name, const int64_t *values, int count) {
  LZ_WRITE(writer, "%s = array<i64%s", name, count ? ": " : "");
  lz_text_add_ints(&writer->text, values, count);
  LZ_WRITE(writer, ">");
}

static void write_names(lz_writer *writer, const lz_ssa *values, int count) {
  for (int i = 0; i < count; i++) LZ_WRITE(writer, "%s%%v%d", i ? ", " : "", values[i].id);
}

static void write_types(lz_writer *writer, const lz_ssa *values, int count) {
  LZ_WRITE(writer, "(");
  for (int i = 0; i < count; i++) {
    if (i) LZ_WRITE(writer, ", ");
    lz_write_type(writer, &values[i].type);
  }
  LZ_WRITE(writer, ")");
}

void lz_write_begin(lz_writer *writer, const lz_hlo_op *op) {
  LZ_WRITE(writer, "%*s", writer->indent, "");
  write_names(writer, op->results, op->result_count);
  LZ_WRITE(writer, "%s\"%s\"(", op->result_count ? " = " : "", op->name);
  write_names(writer, op->operands, op->operand_count);
  LZ_WRITE(writer, ")");
}

// From "train.py:12", which " via " and a library's line may follow.
static void write_location(lz_writer *writer, const char *line) {
  const char *via = strstr(line, " via ");
  const char *colon = memrchr(line, ':', via ? (size_t)(via - line) : strlen(line));
  if (!colon) return;
  LZ_WRITE(writer, " loc(\"");
  for (const char *at = line; at < colon; at++) {
    const unsigned char byte = (unsigned char)*at;
    LZ_WRITE(writer, byte < ' ' || byte > '~' || byte == '"' || byte == '\\' ? "\\%02X" : "%c", byte);
  }
  LZ_WRITE(writer, "\":%u:0)", (unsigned)strtoul(colon + 1, NULL, 10));
}

void lz_write_end(lz_writer *writer, const lz_hlo_op *op) {
  LZ_WRITE(writer, " : ");
  write_types(writer, op->operands, op->operand_count);
  LZ_WRITE(writer, " -> ");
  write_types(writer, op->results, op->result_count);
  if (writer->line) write_location(writer, writer->line);
  LZ_WRITE(writer, "\n");
}

void lz_write_op(lz_writer *writer, const lz_hlo_op *op) {
  lz_write_begin(writer, op);
  lz_write_end(writer, op);
}

void lz_write_region_begin(lz_writer *writer, const lz_ssa *arguments, int count) {
  LZ_WRITE(writer, " ({\n%*s^bb0(", writer->indent, "");
  for (int i = 0; i < count; i++) {
    if (i) LZ_WRITE(writer, ", ");
    lz_write_argument(writer, &arguments[i]);
  }
  LZ_WRITE(writer, "):\n");
  writer->indent += 2;
}

void lz_write_region_end(lz_writer *writer, const lz_ssa *returned, int count) {
  lz_write_op(writer, &(lz_hlo_op){"stablehlo.return", returned, count});
  writer->indent -= 2;
  LZ_WRITE(writer, "%*s})", writer->indent, "");
}

// As raw bytes, which are exact for every type and need no syntax for NaN.
void lz_write_constant(lz_writer *writer, lz_ssa result, lz_bits bits) {
  lz_hlo_op op = {"stablehlo.constant", NULL, 0, &result, 1};
  lz_write_begin(writer, &op);
  if (result.type.dtype == LZ_BOOL) {
    LZ_WRITE(writer, " {value = dense<%s> : ", bits.words[0] ? "true" : "false");
  } else {
    LZ_WRITE(writer, " {value = dense<\"0x");
    for (int i = 0; i < lz_dtype_bytes(result.type.dtype); i++)
      LZ_WRITE(writer, "%02X", ((const uint8_t *)&bits)[i]);
    LZ_WRITE(writer, "\"> : ");
  }
  lz_write_type(writer, &result.type);
  LZ_WRITE(writer, "}");
  lz_write_end(writer, &op);
}

void lz_write_iota(lz_writer *writer, lz_ssa result, int dim) {
  lz_hlo_op op = {"stablehlo.iota", NULL, 0, &result, 1};
  lz_write_begin(writer, &op);
  LZ_WRITE(writer, " {iota_dimension = %d : i64}", dim);
  lz_write_end(writer, &op);
}

void lz_write_broadcast(lz_writer *writer, lz_ssa result, lz_ssa x, const int64_t *places) {
  lz_hlo_op op = {"stablehlo.broadcast_in_dim", &x, 1, &result, 1};
  lz_write_begin(writer, &op);
  lz_write_array(writer, " {broadcast_dimensions", places, x.type.shape.rank);
  LZ_WRITE(writer, "}");
  lz_write_end(writer, &op);
}

void lz_write_compare(lz_writer *writer, lz_ssa result, lz_comparison comparison, bool total_order, lz_ssa a,
                      lz_ssa b) {
  static const char *const kNames[] = {
      [LZ_EQ] = "EQ", [LZ_NE] = "NE", [LZ_LT] = "LT", [LZ_LE] = "LE", [LZ_GT] = "GT", [LZ_GE] = "GE"};
  lz_hlo_op op = {"stablehlo.compare", LZ_SSAS(a, b), &result, 1};
  lz_write_begin(writer, &op);
  LZ_WRITE(writer, " {comparison_direction = #stablehlo<comparison_direction %s>%s}", kNames[comparison],
           total_order ? ", compare_type = #stablehlo<comparison_type TOTALORDER>" : "");
  lz_write_end(writer, &op);
}

void lz_write_pad(lz_writer *writer, lz_ssa result, lz_ssa x, lz_ssa fill, const lz_padding *padding) {
  int rank = x.type.shape.rank;
  int64_t low[LZ_MAX_RANK], high[LZ_MAX_RANK], interior[LZ_MAX_RANK];
  for (int i = 0; i < rank; i++) {
    low[i] = padding[i].low;
    high[i] = padding[i].high;
    interior[i] = padding[i].interior;
  }
  lz_hlo_op op = {"stablehlo.pad", LZ_SSAS(x, fill), &result, 1};
  lz_write_begin(writer, &op);
  lz_write_array(writer, " {edge_padding_low", low, rank);
  lz_write_array(writer, ", edge_padding_high", high, rank);
  lz_write_array(writer, ", interior_padding", interior, rank);
  LZ_WRITE(writer, "}");
  lz_write_end(writer, &op);
}

lz_ssa lz_write_scalar(lz_writer *writer, lz_dtype dtype, lz_scalar value) {
  lz_ssa result = lz_ssa_new(writer, dtype, LZ_SCALAR_SHAPE);
  lz_write_constant(writer, result, lz_scalar_to_bits(value, dtype));
  return result;
}

lz_ssa lz_write_spread(lz_writer *writer, lz_ssa x, lz_shape shape) {
  if (x.type.shape.rank == shape.rank) return x;
  lz_ssa result = lz_ssa_new(writer, x.type.dtype, shape);
  lz_write_broadcast(writer, result, x, NULL);
  return result;
}

void lz_write_slides(lz_writer *writer, const lz_slide *slides, int count, const char *dilation_name) {
  int64_t strides[LZ_MAX_RANK], dilations[LZ_MAX_RANK];
  LZ_WRITE(writer, "padding = dense<%s", count ? "[" : "");
  for (int i = 0; i < count; i++) {
    LZ_WRITE(writer, "%s[%" PRId64 ", %" PRId64 "]", i ? ", " : "", slides[i].pad_low, slides[i].pad_high);
    strides[i] = slides[i].stride;
    dilations[i] = slides[i].dilation;
  }
  LZ_WRITE(writer, "%s> : tensor<%dx2xi64>", count ? "]" : "", count);
  lz_write_array(writer, ", window_strides", strides, count);
  LZ_WRITE(writer, ", ");
  lz_write_array(writer, dilation_name, dilations, count);
}

void lz_write_row_major_layouts(lz_writer *writer, const char *name, const lz_ssa *values, int count) {
  LZ_WRITE(writer, ", %s = [", name);
  for (int i = 0; i < count; i++) {
    lz_shape minor_to_major = values[i].type.shape;
    for (int j = 0; j < minor_to_major.rank; j++) minor_to_major.dims[j] = minor_to_major.rank - 1 - j;
    LZ_WRITE(writer, "%sdense<%s> : tensor<%dxindex>", i ? ", " : "",
             minor_to_major.rank ? LZ_SHOW(minor_to_major) : "", minor_to_major.rank);
  }
  LZ_WRITE(writer, "]");
}
