#ifndef LZ_BACKENDS_XLA_PJRT_IMPORTS_H_
#define LZ_BACKENDS_XLA_PJRT_IMPORTS_H_

#include <stdbool.h>

// Makes one loaded ELF library call `replacement` wherever it calls the imported function `name`.
// `library` is from dlopen with RTLD_NOW. Returns whether anything was changed.
bool lz_redirect_import(void *library, const char *name, void *replacement);

#endif  // LZ_BACKENDS_XLA_PJRT_IMPORTS_H_
