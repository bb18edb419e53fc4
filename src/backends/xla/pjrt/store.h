// The key-value callbacks through which a plugin finds the other processes of its job.
#ifndef LZ_BACKENDS_XLA_PJRT_STORE_H_
#define LZ_BACKENDS_XLA_PJRT_STORE_H_

#include "backends/xla/pjrt/api.h"

// The store must last as long as the client.
void lz_store_offer(lz_store *store, PJRT_Client_Create_Args *out_args);

#endif  // LZ_BACKENDS_XLA_PJRT_STORE_H_
