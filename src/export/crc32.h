#ifndef LZ_EXPORT_CRC32_H_
#define LZ_EXPORT_CRC32_H_

#include "lazuli.h"

// As zlib computes it, so that any language can write and check an export.
uint32_t lz_crc32(lz_bytes bytes);

#endif  // LZ_EXPORT_CRC32_H_
