// Preloaded, it makes the kernel seem to have huge pages of the size in the file that SIZE_FILE names.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

FILE* fopen64(const char* path, const char* mode) {
  FILE* (*real)(const char*, const char*) = dlsym(RTLD_NEXT, "fopen64");
  return real(strstr(path, "hpage_pmd_size") ? getenv("SIZE_FILE") : path, mode);
}
