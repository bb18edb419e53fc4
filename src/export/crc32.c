#include "export/crc32.h"

#include <pthread.h>

enum { kStride = 8 };

// Row n has what each byte adds once n more bytes have followed it.
static uint32_t tables[kStride][256];

static uint32_t add_byte(uint32_t crc, uint8_t byte) { return crc >> 8 ^ tables[0][(uint8_t)crc ^ byte]; }

static void fill_tables(void) {
  for (uint32_t byte = 0; byte < 256; byte++) {
    uint32_t crc = byte;
    for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320U : 0);
    tables[0][byte] = crc;
  }
  for (int row = 1; row < kStride; row++) {
    for (int byte = 0; byte < 256; byte++) tables[row][byte] = add_byte(tables[row - 1][byte], 0);
  }
}

uint32_t lz_crc32(lz_bytes bytes) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, fill_tables);
  const uint8_t *data = (const uint8_t *)bytes.data;
  uint32_t crc = UINT32_MAX;
  size_t at = 0;
  for (; bytes.size - at >= kStride; at += kStride) {
    uint64_t earlier = crc;
    crc = 0;
    for (int i = 0; i < kStride; i++)
      crc ^= tables[kStride - 1 - i][data[at + i] ^ (uint8_t)(earlier >> 8 * i)];
  }
  for (; at < bytes.size; at++) crc = add_byte(crc, data[at]);
  return ~crc;
}
