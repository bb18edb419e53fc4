// An entry is a checksum and then its bytes, in a file named after its key. It is written under another name
// and renamed, so readers need no lock; and the checksum covers what a crash of the machine may leave.
#include "backends/xla/disk.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/memory.h"

#define ENTRY_SUFFIX ".lazuli"

// Listing the folder is slow, so it is trimmed only when a process has written this fraction of its limit.
enum { kSlackDivisor = 16 };
enum { kKeyDigits = 32, kNameBytes = 64 };

typedef struct folder {
  char path[PATH_MAX - kNameBytes];  // Empty if the cache is off.
  int64_t most_bytes;
  bool is_read_only;
} folder;

static struct {
  pthread_mutex_t mutex;
  folder chosen;
  int64_t slack_bytes;  // What may be written before the next trim.
} disk = {PTHREAD_MUTEX_INITIALIZER};

void lz_disk_choose(const char *path, int64_t most_bytes, bool is_read_only) {
  folder chosen = {.most_bytes = most_bytes, .is_read_only = is_read_only};
  if (path && most_bytes > 0 && strlen(path) < sizeof(chosen.path)) memcpy(chosen.path, path, strlen(path));
  pthread_mutex_lock(&disk.mutex);
  disk.chosen = chosen;
  disk.slack_bytes = 0;
  pthread_mutex_unlock(&disk.mutex);
}

static folder chosen_folder(void) {
  pthread_mutex_lock(&disk.mutex);
  folder chosen = disk.chosen;
  pthread_mutex_unlock(&disk.mutex);
  return chosen;
}

bool lz_disk_is_on(void) { return chosen_folder().path[0] != '\0'; }

bool lz_disk_is_writable(void) { return lz_disk_is_on() && !chosen_folder().is_read_only; }

typedef struct entry_path {
  char text[PATH_MAX];
} entry_path;

static entry_path path_of(const folder *cache, lz_hash128 key, const char *ending) {
  entry_path path;
  snprintf(path.text, sizeof(path.text), "%s/%016" PRIx64 "%016" PRIx64 ENTRY_SUFFIX "%.8s", cache->path,
           key.high, key.low, ending);
  return path;
}

// Also true of what a writer that was killed leaves behind. The folder may hold other files of the user's.
static bool is_entry_name(const char *name) {
  return strlen(name) < kNameBytes && strspn(name, "0123456789abcdef") == kKeyDigits &&
         strncmp(name + kKeyDigits, ENTRY_SUFFIX, strlen(ENTRY_SUFFIX)) == 0;
}

// With the key, so that an entry under another's name is refused.
static lz_hash128 checksum(lz_hash128 key, const void *bytes, size_t size) {
  lz_hash128_add_bytes(&key, bytes, size);
  return key;
}

// ---- Reading ----

// An entry is machine code, so it must not be one that another user could have written.
static bool is_trusted(const struct stat *file) {
  return S_ISREG(file->st_mode) && (file->st_uid == geteuid() || file->st_uid == 0) &&
         !(file->st_mode & (S_IWGRP | S_IWOTH));
}

static void *read_checked(FILE *file, lz_hash128 key, size_t *out_size) {
  struct stat status;
  lz_hash128 expected;
  if (fstat(fileno(file), &status) != 0 || !is_trusted(&status) || status.st_size <= (off_t)sizeof(expected))
    return NULL;
  size_t size = *out_size = (size_t)status.st_size - sizeof(expected);
  void *bytes = malloc(size);
  if (bytes && fread(&expected, sizeof(expected), 1, file) == 1 && fread(bytes, size, 1, file) == 1 &&
      lz_hash128_equal(expected, checksum(key, bytes, size))) {
    return bytes;
  }
  free(bytes);
  return NULL;
}

void *lz_disk_read(lz_hash128 key, size_t *out_size) {
  folder cache = chosen_folder();
  // Without blocking, in case it is a pipe.
  int descriptor = *cache.path ? open(path_of(&cache, key, "").text, O_RDONLY | O_CLOEXEC | O_NONBLOCK) : -1;
  FILE *file = descriptor >= 0 ? fdopen(descriptor, "r") : NULL;
  if (!file) {
    if (descriptor >= 0) close(descriptor);
    return NULL;
  }
  void *bytes = read_checked(file, key, out_size);
  if (bytes && !cache.is_read_only) futimens(descriptor, NULL);  // Its date says when it was last used.
  fclose(file);
  return bytes;
}

// ---- Trimming ----

typedef struct listed_entry {
  int64_t used_ns, bytes;
  char name[kNameBytes];
} listed_entry;

static int compare_newest_first(const void *a, const void *b) {
  int64_t a_used = ((const listed_entry *)a)->used_ns, b_used = ((const listed_entry *)b)->used_ns;
  return (a_used < b_used) - (a_used > b_used);
}

static void trim(const folder *cache, int64_t most_bytes) {
  DIR *listing = opendir(cache->path);
  if (!listing) return;
  LZ_LIST(listed_entry) entries = {0};
  for (const struct dirent *found; (found = readdir(listing));) {
    struct stat file;
    if (!is_entry_name(found->d_name) || fstatat(dirfd(listing), found->d_name, &file, 0) != 0) continue;
    listed_entry entry = {file.st_mtim.tv_sec * 1000000000 + file.st_mtim.tv_nsec, file.st_size};
    memcpy(entry.name, found->d_name, strlen(found->d_name));
    LZ_PUSH(entries, entry);
  }
  if (entries.count) qsort(entries.items, (size_t)entries.count, sizeof(listed_entry), compare_newest_first);
  for (int i = 0; i < entries.count; i++) {
    most_bytes -= entries.items[i].bytes;
    if (most_bytes < 0) unlinkat(dirfd(listing), entries.items[i].name, 0);
  }
  free(entries.items);
  closedir(listing);
}

static void make_room(const folder *cache, int64_t bytes) {
  int64_t room = lz_max64(bytes, cache->most_bytes / kSlackDivisor);
  pthread_mutex_lock(&disk.mutex);
  bool is_short = disk.slack_bytes < bytes;
  disk.slack_bytes = (is_short ? room : disk.slack_bytes) - bytes;
  pthread_mutex_unlock(&disk.mutex);
  if (is_short) trim(cache, cache->most_bytes - room);
}

// ---- Writing ----

static void make_folders(folder cache) {
  for (char *slash = cache.path; (slash = strchr(slash + 1, '/'));) {
    *slash = '\0';
    mkdir(cache.path, S_IRWXU);
    *slash = '/';
  }
  mkdir(cache.path, S_IRWXU);
}

static bool write_all(int descriptor, const char *bytes, size_t size) {
  for (ssize_t written = 0; size; bytes += written, size -= (size_t)written) {
    written = write(descriptor, bytes, size);
    if (written <= 0) return false;
  }
  return true;
}

bool lz_disk_write(lz_hash128 key, const void *bytes, size_t size) {
  folder cache = chosen_folder();
  lz_hash128 sum = checksum(key, bytes, size);
  int64_t file_bytes = (int64_t)(sizeof(sum) + size);
  if (!*cache.path || cache.is_read_only || file_bytes > cache.most_bytes) return false;
  make_folders(cache);
  make_room(&cache, file_bytes);
  entry_path partial = path_of(&cache, key, ".XXXXXX");
  int descriptor = mkostemp(partial.text, O_CLOEXEC);
  if (descriptor < 0) return false;
  bool is_whole =
      write_all(descriptor, (const char *)&sum, sizeof(sum)) && write_all(descriptor, bytes, size);
  is_whole &= close(descriptor) == 0;
  if (is_whole && rename(partial.text, path_of(&cache, key, "").text) == 0) return true;
  unlink(partial.text);
  return false;
}
