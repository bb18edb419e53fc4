#ifndef LZ_EXPORT_FOLDER_H_
#define LZ_EXPORT_FOLDER_H_

#include "export/manifest.h"

// Reads an export and verifies it. Both results start as zero, and are released after a failure too.
LZ_MUST_USE lz_status lz_folder_read(const char *path, lz_export_files *out_files, lz_manifest *out_manifest);
// Leaves them empty.
void lz_folder_release(lz_export_files *files);

#endif  // LZ_EXPORT_FOLDER_H_
