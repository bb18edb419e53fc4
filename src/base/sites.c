#include "base/sites.h"

#include <stdio.h>
#include <string.h>

#include "base/debug.h"
#include "base/host.h"
#include "base/memory.h"
#include "base/names.h"
#include "base/trace.h"

static LZ_LIST(lz_site) sites;

static lz_site *find_or_add(lz_site_kind kind, const char *name, const char *line) {
  for (int i = sites.count - 1; i >= 0; i--) {
    lz_site *site = &sites.items[i];
    if (site->line == line && site->kind == kind && strcmp(site->name, name) == 0) return site;
  }
  LZ_PUSH(sites, (lz_site){kind, name, line});
  return &sites.items[sites.count - 1];
}

int64_t lz_site_add(lz_site_kind kind, const char *name, const char *line, int64_t ns, const char *detail) {
  lz_metrics_lock();
  lz_site *site = find_or_add(kind, name, line);
  int64_t count = ++site->count;
  site->total_ns += ns;
  if (detail) snprintf(site->detail, sizeof(site->detail), "%s", detail);
  lz_metrics_unlock();
  return count;
}

bool lz_site_at(int index, lz_site *out_site) {
  lz_metrics_lock();
  bool exists = index >= 0 && index < sites.count;
  if (exists) *out_site = sites.items[index];
  lz_metrics_unlock();
  return exists;
}

void lz_sites_clear(void) {
  lz_metrics_lock();
  sites.count = 0;
  lz_metrics_unlock();
}

void lz_fallback_add(const char *op, int64_t start_ns) {
  int64_t end_ns = lz_now_ns();
  const char *name = lz_name_intern(op), *line = lz_host_user_line();
  lz_counter_add(name, 1);
  lz_trace_add((lz_trace_event){LZ_TRACE_FALLBACK, .name = name, line, .start_ns = start_ns, end_ns});
  if (lz_site_add(LZ_SITE_FALLBACK, name, line, end_ns - start_ns, NULL) == 1 && lz_debug_is_on())
    lz_debug_print("lazuli: %s runs on the host, at %s\n", name, lz_line_or_unknown(line));
}
