#include "memory/import_table.h"

#include <cstring>  // Defines __GLIBC__.

#if defined(__linux__) && defined(__GLIBC__) && (defined(__x86_64__) || defined(__aarch64__))

#include <link.h>
#include <sys/mman.h>

#include "memory/region.h"

namespace shmloader {
namespace {

#ifdef __x86_64__
constexpr uint64_t kCallSlot = R_X86_64_JUMP_SLOT, kAddressSlot = R_X86_64_GLOB_DAT;
#else
constexpr uint64_t kCallSlot = R_AARCH64_JUMP_SLOT, kAddressSlot = R_AARCH64_GLOB_DAT;
#endif

struct Request {
  const char *library_name, *name;
  void* replacement;
  bool found = false, failed = false;
};

// The loader has made the whole pages of `sealed` read-only.
bool write_slot(uintptr_t slot, void* value, Span sealed) {
  const uintptr_t page = slot / page_size() * page_size();
  const bool is_sealed = slot >= sealed.offset && page + page_size() <= sealed.end();
  void* start = reinterpret_cast<void*>(page);
  if (is_sealed && mprotect(start, page_size(), PROT_READ | PROT_WRITE) != 0) return false;
  __atomic_store_n(reinterpret_cast<void**>(slot), value, __ATOMIC_SEQ_CST);
  if (is_sealed) mprotect(start, page_size(), PROT_READ);
  return true;
}

int visit(dl_phdr_info* library, size_t, void* context) {
  Request& request = *static_cast<Request*>(context);
  const char* slash = std::strrchr(library->dlpi_name, '/');
  if (slash == nullptr || std::strcmp(slash + 1, request.library_name) != 0) return 0;

  uint64_t tags[DT_NUM] = {};
  Span sealed;
  for (int i = 0; i < library->dlpi_phnum; ++i) {
    const Elf64_Phdr& part = library->dlpi_phdr[i];
    const uintptr_t address = library->dlpi_addr + part.p_vaddr;
    if (part.p_type == PT_GNU_RELRO) sealed = {address, part.p_memsz};
    if (part.p_type != PT_DYNAMIC) continue;
    for (auto* entry = reinterpret_cast<const Elf64_Dyn*>(address); entry->d_tag; ++entry) {
      if (entry->d_tag > 0 && entry->d_tag < DT_NUM) tags[entry->d_tag] = entry->d_un.d_val;
    }
  }
  // glibc has added the library's address to these, unless their section is read-only.
  const auto table = [&](int tag) {
    return tags[tag] + (tags[tag] < library->dlpi_addr ? library->dlpi_addr : 0);
  };
  const auto* symbols = reinterpret_cast<const Elf64_Sym*>(table(DT_SYMTAB));
  const auto* names = reinterpret_cast<const char*>(table(DT_STRTAB));
  for (const auto& [start, size] : {std::pair(DT_JMPREL, DT_PLTRELSZ), {DT_RELA, DT_RELASZ}}) {
    const auto* entry = reinterpret_cast<const Elf64_Rela*>(table(start));
    for (uint64_t left = tags[size] / sizeof *entry; left > 0; --left, ++entry) {
      const uint64_t kind = ELF64_R_TYPE(entry->r_info);
      if ((kind != kCallSlot && kind != kAddressSlot) ||
          std::strcmp(names + symbols[ELF64_R_SYM(entry->r_info)].st_name, request.name) != 0) {
        continue;
      }
      request.found = true;
      request.failed |=
          !write_slot(library->dlpi_addr + entry->r_offset, request.replacement, sealed);
    }
  }
  return 1;
}

}  // namespace

bool reroute_import(const char* library_name, const char* name, void* replacement) {
  Request request{library_name, name, replacement};
  dl_iterate_phdr(visit, &request);
  return request.found && !request.failed;
}

}  // namespace shmloader

#else

bool shmloader::reroute_import(const char*, const char*, void*) { return false; }

#endif
