// The backend that prints a program as StableHLO, and has a PJRT plugin compile and run it.
#ifndef LZ_BACKENDS_XLA_BACKEND_H_
#define LZ_BACKENDS_XLA_BACKEND_H_

#include "backends/xla/pjrt/client.h"
#include "ir/backend.h"

lz_backend *lz_xla_backend_create(lz_client *client);
lz_client *lz_xla_client(const lz_backend *backend);

// Compiles portable StableHLO for any one device, with no donation and no disk cache.
LZ_MUST_USE lz_status lz_xla_prepare_text(lz_backend *backend, const char *text, int parameter_count,
                                          lz_prepared *out_prepared);

#endif  // LZ_BACKENDS_XLA_BACKEND_H_
