#include "memory/import_slots.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>

#include <cerrno>
#include <cstring>
#include <map>

#include "core/errors.h"
#include "memory/heap.h"

namespace stepkit::memory {
namespace {

#if defined(__x86_64__)
bool is_import(uint64_t type) { return type == R_X86_64_JUMP_SLOT || type == R_X86_64_GLOB_DAT; }
#elif defined(__aarch64__)
bool is_import(uint64_t type) { return type == R_AARCH64_JUMP_SLOT || type == R_AARCH64_GLOB_DAT; }
#else
bool is_import(uint64_t) { return false; }
#endif

class Library {
 public:
  explicit Library(const dl_phdr_info& info) : base_(info.dlpi_addr) {
    for (const Elf64_Phdr* header = info.dlpi_phdr; header < info.dlpi_phdr + info.dlpi_phnum; ++header) {
      const Address begin = base_ + header->p_vaddr, end = begin + header->p_memsz;
      if (header->p_type == PT_LOAD) end_ = std::max(end_, end), segments_.push_back(header);
      if (header->p_type == PT_GNU_RELRO) read_only_ = {page_of(begin), page_of(end)};
      if (header->p_type != PT_DYNAMIC) continue;
      for (auto* entry = reinterpret_cast<const Elf64_Dyn*>(begin); entry->d_tag != DT_NULL; ++entry)
        dynamic_[entry->d_tag] = entry->d_un.d_val;
    }
  }

  bool contains(void* pointer) const {
    return reinterpret_cast<Address>(pointer) >= base_ && reinterpret_cast<Address>(pointer) < end_;
  }

  // The relocations that tell the loader where to write the function's address.
  std::vector<const Elf64_Rela*> imports_of(const char* function) {
    std::vector<const Elf64_Rela*> imports;
    for (const auto& [kind, size] : {std::pair(DT_JMPREL, DT_PLTRELSZ), std::pair(DT_RELA, DT_RELASZ)}) {
      for (size_t i = 0; i < dynamic_[size] / sizeof(Elf64_Rela); ++i) {
        const Elf64_Rela& entry = table<Elf64_Rela>(kind)[i];
        if (!is_import(ELF64_R_TYPE(entry.r_info))) continue;
        const Elf64_Sym& symbol = table<Elf64_Sym>(DT_SYMTAB)[ELF64_R_SYM(entry.r_info)];
        if (std::strcmp(table<char>(DT_STRTAB) + symbol.st_name, function) == 0) imports.push_back(&entry);
      }
    }
    return imports;
  }

  void** slot_of(const Elf64_Rela* import) const {
    return reinterpret_cast<void**>(base_ + import->r_offset);
  }

  // Memory profilers such as memray find slots through their relocations too. One that took over the slot of
  // `free` would hand our blocks to malloc, and crash. The loader is done with the relocation of a filled
  // slot.
  void erase(const Elf64_Rela* import) const {
    const auto field = reinterpret_cast<Address>(&import->r_info);
    for (const Elf64_Phdr* segment : segments_) {
      if (field - (base_ + segment->p_vaddr) >= segment->p_memsz) continue;
      const int usual =
          PROT_READ | (segment->p_flags & PF_W ? PROT_WRITE : 0) | (segment->p_flags & PF_X ? PROT_EXEC : 0);
      void* const page = reinterpret_cast<void*>(page_of(field));
      if (mprotect(page, 1, usual | PROT_WRITE) != 0) return;
      *reinterpret_cast<Elf64_Xword*>(field) = 0;
      mprotect(page, 1, usual);
    }
  }

  // The loader makes some slots read-only once it has filled them.
  bool set_writable(bool writable) const {
    const auto [begin, end] = read_only_;
    return begin == end || mprotect(reinterpret_cast<void*>(begin), end - begin,
                                    PROT_READ | (writable ? PROT_WRITE : 0)) == 0;
  }

 private:
  static Address page_of(Address address) { return address - address % static_cast<Address>(page_bytes()); }

  // glibc has added the library's base to these addresses; other loaders have not.
  template <class Entry>
  const Entry* table(int64_t tag) {
    return reinterpret_cast<const Entry*>(dynamic_[tag] < base_ ? base_ + dynamic_[tag] : dynamic_[tag]);
  }

  Address base_, end_ = 0;
  std::pair<Address, Address> read_only_{};
  std::vector<const Elf64_Phdr*> segments_;
  std::map<int64_t, uint64_t> dynamic_;
};

std::vector<Library> loaded(const std::string& name) {
  std::pair<const std::string&, std::vector<Library>> search{name, {}};
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* state) {
        auto& [wanted, found] = *static_cast<decltype(search)*>(state);
        const std::string path = info->dlpi_name;
        if (path.compare(path.rfind('/') + 1, wanted.size(), wanted) == 0) found.emplace_back(*info);
        return 0;
      },
      &search);
  return std::move(search.second);
}

// Whether the loader could have put `target` in the function's slot. In a program that is not
// position-independent, such as Debian's Python, the function's public address is a stub in the program,
// while slots for calls point into the library that defines it.
bool is_definition(void* target, const char* function) {
  if (target == dlsym(RTLD_DEFAULT, function)) return true;
  Dl_info info;
  void* const owner = dladdr(target, &info) ? dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : nullptr;
  if (!owner) return false;
  const bool is_exported = target == dlsym(owner, function);
  dlclose(owner);
  return is_exported;
}

}  // namespace

std::string redirect_imports(const std::string& name, const std::vector<Redirection>& redirections) {
  std::vector<Library> found = loaded(name);
  if (found.size() != 1) return concat(found.size(), " libraries called ", name, " are loaded; expected one");
  Library& library = found[0];
  std::vector<std::pair<const Elf64_Rela*, void*>> writes;
  for (const auto& [function, replacement] : redirections) {
    const std::vector<const Elf64_Rela*> imports = library.imports_of(function);
    if (imports.empty()) return concat(name, " does not import ", function);
    for (const Elf64_Rela* import : imports) {
      void* const target = *library.slot_of(import);
      // Until its first call, a slot may point into the library itself.
      if (!library.contains(target) && !is_definition(target, function))
        return concat("another tool, perhaps a memory profiler, has redirected ", function, " in ", name);
      writes.emplace_back(import, replacement);
    }
  }
  if (!library.set_writable(true)) return concat("cannot write to ", name, ": ", std::strerror(errno));
  for (const auto& [import, replacement] : writes)
    __atomic_store_n(library.slot_of(import), replacement, __ATOMIC_SEQ_CST);
  for (const auto& write : writes) library.erase(write.first);
  library.set_writable(false);
  return {};
}

}  // namespace stepkit::memory
