#include "base/limits.h"

#include <limits.h>
#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/settings.h"

// One of the numbers on a file's first line. Infinite if it is absent, "max" or negative.
static double number_in(const char *folder, const char *name, int index) {
  char path[PATH_MAX + 64], line[128] = "";
  snprintf(path, sizeof(path), "%s/%s", folder, name);
  FILE *file = fopen(path, "re");
  if (!file) return INFINITY;
  char *next = fgets(line, sizeof(line), file);
  fclose(file);
  long long number = -1;
  for (int i = 0; next && i <= index; i++) number = strtoll(next, &next, 10);
  return number > 0 ? (double)number : INFINITY;
}

// Each reads a cgroup of either version.
static double cores_of(const char *folder) {
  double quota = number_in(folder, "cpu.max", 0);
  if (isfinite(quota)) return quota / number_in(folder, "cpu.max", 1);
  quota = number_in(folder, "cpu.cfs_quota_us", 0);
  return isfinite(quota) ? quota / number_in(folder, "cpu.cfs_period_us", 0) : INFINITY;
}

static double bytes_of(const char *folder) {
  return fmin(number_in(folder, "memory.max", 0), number_in(folder, "memory.limit_in_bytes", 0));
}

// The tightest limit among the process's cgroups and their ancestors.
static double cgroup_limit(const char *controller, double (*limit_of)(const char *folder)) {
  FILE *groups = fopen("/proc/self/cgroup", "re");
  double least = INFINITY;
  char line[PATH_MAX / 2], folder[PATH_MAX];
  while (groups && fgets(line, sizeof(line), groups)) {
    char *rest = line;  // "4:cpu,cpuacct:/path", or "0::/path".
    strsep(&rest, ":");
    const char *controllers = strsep(&rest, ":"), *path = strsep(&rest, "\n");
    if (!path || (*controllers && !strstr(controllers, controller))) continue;
    snprintf(folder, sizeof(folder), "/sys/fs/cgroup/%s%s/", controllers, path);
    for (char *slash; (slash = strrchr(folder, '/')) >= folder + strlen("/sys/fs/cgroup");) {
      *slash = '\0';
      least = fmin(least, limit_of(folder));
    }
  }
  if (groups) fclose(groups);
  return least;
}

int lz_usable_cores(void) {
  cpu_set_t mask;
  double cores = sched_getaffinity(0, sizeof(mask), &mask) == 0 ? CPU_COUNT(&mask) : get_nprocs();
  const char *share = lz_setting_text("PJRT_NPROC");
  long asked = share ? strtol(share, NULL, 10) : 0;
  if (asked > 0) cores = fmin(cores, (double)asked);
  return (int)fmax(1, fmin(cores, ceil(cgroup_limit("cpu", cores_of))));
}

int64_t lz_memory_capacity(void) {
  const double machine = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
  return (int64_t)fmin(machine, cgroup_limit("memory", bytes_of));
}

int64_t lz_memory_headroom(void) {
  struct sysinfo machine;
  if (sysinfo(&machine) != 0) return INT64_MAX;
  // Pages of files can be dropped, so they do not count as held.
  double pages = number_in("/proc/self", "statm", 1) - number_in("/proc/self", "statm", 2);
  double held = isfinite(pages) ? pages * (double)sysconf(_SC_PAGESIZE) : 0;
  return (int64_t)((double)lz_memory_capacity() + (double)machine.totalswap * machine.mem_unit - held);
}
