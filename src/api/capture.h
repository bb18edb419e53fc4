#ifndef LZ_API_CAPTURE_H_
#define LZ_API_CAPTURE_H_

#include "api/runtime.h"

// Where the storages of captures live.
lz_device *lz_capture_device(void);

#endif  // LZ_API_CAPTURE_H_
