// XLA's compile options.
#ifndef LZ_BACKENDS_XLA_PJRT_OPTIONS_H_
#define LZ_BACKENDS_XLA_PJRT_OPTIONS_H_

#include "backends/xla/pjrt/client.h"
#include "backends/xla/pjrt/proto.h"

// A CompileOptionsProto.
lz_message lz_compile_options(const lz_client *client, const lz_build_options *asked);

#endif  // LZ_BACKENDS_XLA_PJRT_OPTIONS_H_
