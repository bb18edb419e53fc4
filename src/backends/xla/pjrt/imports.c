#include "backends/xla/pjrt/imports.h"

#include <dlfcn.h>
#include <link.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

// ELF gives every address as an integer.
// NOLINTBEGIN(performance-no-int-to-ptr)

typedef struct library_info {
  const struct link_map *map;
  uintptr_t sealed_start, sealed_end;  // Made read-only once it was relocated.
} library_info;

static int find_sealed_range(struct dl_phdr_info *candidate, size_t size, void *context) {
  (void)size;
  library_info *library = context;
  if (candidate->dlpi_addr != library->map->l_addr) return 0;
  for (int i = 0; i < candidate->dlpi_phnum; i++) {
    const Elf64_Phdr *segment = &candidate->dlpi_phdr[i];
    if (segment->p_type != PT_GNU_RELRO) continue;
    library->sealed_start = candidate->dlpi_addr + segment->p_vaddr;
    library->sealed_end = library->sealed_start + segment->p_memsz;
  }
  return 1;
}

static uintptr_t dynamic_entry(const library_info *library, Elf64_Sxword tag) {
  const Elf64_Dyn *entry = library->map->l_ld;
  while (entry->d_tag != DT_NULL && entry->d_tag != tag) entry++;
  return entry->d_tag == tag ? entry->d_un.d_val : 0;
}

// Some loaders relocate these entries and some leave them as offsets.
static const void *dynamic_table(const library_info *library, Elf64_Sxword tag) {
  uintptr_t address = dynamic_entry(library, tag), base = library->map->l_addr;
  return (const void *)(address < base ? address + base : address);
}

static bool overwrite(const library_info *library, uintptr_t slot, void *value) {
  uintptr_t page_bytes = (uintptr_t)sysconf(_SC_PAGESIZE), page = slot / page_bytes * page_bytes;
  bool sealed = slot >= library->sealed_start && page + page_bytes <= library->sealed_end;
  if (sealed && mprotect((void *)page, page_bytes, PROT_READ | PROT_WRITE) != 0) return false;
  *(void *_Atomic *)slot = value;
  if (sealed) mprotect((void *)page, page_bytes, PROT_READ);
  return true;
}

bool lz_redirect_import(void *library, const char *name, void *replacement) {
  library_info info = {0};
  if (dlinfo(library, RTLD_DI_LINKMAP, (void *)&info.map) != 0 ||
      dynamic_entry(&info, DT_PLTREL) != DT_RELA) {
    return false;
  }
  dl_iterate_phdr(find_sealed_range, &info);
  const Elf64_Sym *symbols = dynamic_table(&info, DT_SYMTAB);
  const char *names = dynamic_table(&info, DT_STRTAB);
  const Elf64_Rela *calls = dynamic_table(&info, DT_JMPREL);
  size_t count = dynamic_entry(&info, DT_PLTRELSZ) / sizeof(*calls);
  for (size_t i = 0; i < count; i++) {
    if (strcmp(names + symbols[ELF64_R_SYM(calls[i].r_info)].st_name, name) == 0) {
      return overwrite(&info, info.map->l_addr + calls[i].r_offset, replacement);
    }
  }
  return false;
}

// NOLINTEND(performance-no-int-to-ptr)
