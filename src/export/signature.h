// The lines with which an export's program starts. They are part of the format, and must not change.
#ifndef LZ_EXPORT_SIGNATURE_H_
#define LZ_EXPORT_SIGNATURE_H_

#include "base/shape.h"
#include "base/text.h"

// Zero is empty.
typedef struct lz_signature {
  LZ_LIST(lz_type) arguments, results;
} lz_signature;

// Up to the function's body. Argument i is named %v<i>.
void lz_signature_write(const lz_signature *signature, lz_text *text);
void lz_signature_release(lz_signature *signature);

#endif  // LZ_EXPORT_SIGNATURE_H_
