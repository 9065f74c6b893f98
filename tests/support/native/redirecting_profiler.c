// As memory profilers do, it redirects each loaded library's calls of `free` to a function of its own.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static void (*real_free)(void*);
static void observed_free(void* data) { real_free(data); }

static int redirect(struct dl_phdr_info* library, size_t size, void* count) {
  if (!strstr(library->dlpi_name, "libc10.so") && !strstr(library->dlpi_name, "stepkit/_core")) return 0;
  ElfW(Addr) tables[DT_NUM] = {0};
  for (int i = 0; i < library->dlpi_phnum; ++i) {
    if (library->dlpi_phdr[i].p_type != PT_DYNAMIC) continue;
    for (ElfW(Dyn)* entry = (void*)(library->dlpi_addr + library->dlpi_phdr[i].p_vaddr); entry->d_tag; ++entry)
      if (entry->d_tag < DT_NUM) tables[entry->d_tag] = entry->d_un.d_ptr;
  }
  for (size_t i = 0; i < tables[DT_PLTRELSZ] / sizeof(ElfW(Rela)); ++i) {
    const ElfW(Rela)* import = (ElfW(Rela)*)tables[DT_JMPREL] + i;
    const ElfW(Sym)* symbol = (ElfW(Sym)*)tables[DT_SYMTAB] + ELF64_R_SYM(import->r_info);
    if (strcmp((char*)tables[DT_STRTAB] + symbol->st_name, "free") != 0) continue;
    const ElfW(Addr) slot = library->dlpi_addr + import->r_offset;
    mprotect((void*)(slot - slot % getpagesize()), 1, PROT_READ | PROT_WRITE);
    *(void**)slot = observed_free;
    ++*(int*)count;
  }
  return 0;
}

// Returns how many slots it has changed.
int start(void) {
  int count = 0;
  real_free = dlsym(RTLD_DEFAULT, "free");
  dl_iterate_phdr(redirect, &count);
  return count;
}
