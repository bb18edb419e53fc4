// lz_runtime_find_plugin of lazuli.h. Python has its own search, in lazuli/_plugins.py.
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/names.h"
#include "base/settings.h"
#include "base/text.h"

// From liblazuli's folder: where `cmake --install` puts the CPU plugin, and where pip does.
static const char *const kPlaces[] = {"lazuli/xla_cpu_pjrt.so",
                                      "../../xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so"};

static const char *beside_library(void) {
  Dl_info library;
  char *folder = dladdr(kPlaces, &library) ? realpath(library.dli_fname, NULL) : NULL;
  if (!folder) return NULL;
  *strrchr(folder, '/') = '\0';
  const char *found = NULL;
  for (int i = 0; i < LZ_COUNT_OF(kPlaces) && !found; i++) {
    lz_text path = {0};
    lz_text_add(&path, "%s/%s", folder, kPlaces[i]);
    if (access(path.items, R_OK) == 0) found = lz_name_intern(path.items);
    free(path.items);
  }
  free(folder);
  return found;
}

lz_status lz_runtime_find_plugin(const char **out_path) {
  const char *named = lz_setting_text("PJRT_LIBRARY_PATH");
  *out_path = named ? named : beside_library();
  if (*out_path) return NULL;
  return lz_status_create(
      LZ_UNAVAILABLE,
      "no PJRT plugin was installed with liblazuli. Set PJRT_LIBRARY_PATH to one, such as the "
      "xla_cpu_pjrt.so of `pip install xla-cpu-pjrt`");
}
