#include "export/signature.h"

#include <inttypes.h>
#include <stdlib.h>

static void write_type(const lz_type *type, lz_text *text) {
  lz_text_add(text, "tensor<");
  for (int i = 0; i < type->shape.rank; i++) lz_text_add(text, "%" PRId64 "x", type->shape.dims[i]);
  lz_text_add(text, "%s>", lz_dtypes[type->dtype].hlo_name);
}

void lz_signature_write(const lz_signature *signature, lz_text *text) {
  lz_text_add(text, "func.func @main(");
  for (int i = 0; i < signature->arguments.count; i++) {
    lz_text_add(text, "%s\n    %%v%d: ", i ? "," : "", i);
    write_type(&signature->arguments.items[i], text);
  }
  lz_text_add(text, ") -> (");
  for (int i = 0; i < signature->results.count; i++) {
    if (i) lz_text_add(text, ", ");
    write_type(&signature->results.items[i], text);
  }
  lz_text_add(text, ") {\n");
}

void lz_signature_release(lz_signature *signature) {
  free(signature->arguments.items);
  free(signature->results.items);
}
