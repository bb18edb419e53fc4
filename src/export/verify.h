// Whether an export's files are whole and belong together. Needs no plugin.
#ifndef LZ_EXPORT_VERIFY_H_
#define LZ_EXPORT_VERIFY_H_

#include "export/manifest.h"
#include "export/signature.h"

// The program's arguments and results, as the manifest implies them.
lz_signature lz_manifest_signature(const lz_manifest *manifest);
// Checks the programs, and any calls and weights, against the manifest, whose weights then point into the
// files.
LZ_MUST_USE lz_status lz_export_verify(const lz_export_files *files, lz_manifest *manifest);

#endif  // LZ_EXPORT_VERIFY_H_
