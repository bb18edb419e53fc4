// Environment variables, as people type them and as files of settings keep them. Each is read as it is now.
#ifndef LZ_BASE_SETTINGS_H_
#define LZ_BASE_SETTINGS_H_

#include "base/status.h"

// Interned, without the spaces, line end or quotes around it. NULL if nothing is left.
const char *lz_setting_text(const char *name);
// For a flag that lz_setting_flag has already accepted, where there is nobody to tell of an error.
bool lz_setting_is_on(const char *name);

#endif  // LZ_BASE_SETTINGS_H_
