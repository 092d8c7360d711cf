#include "memory/region.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <system_error>

#ifdef __linux__
#include <sys/syscall.h>
#endif
#ifdef __APPLE__
#include <mach/vm_inherit.h>
#endif

namespace shmloader {
namespace {

std::atomic<uint64_t> private_mappings{0}, private_bytes{0};

// Address ranges that hold nothing but page tables. Guarded by ForkLock.
constexpr size_t kMostParked = 256;
Span parked[kMostParked];
size_t parked_count = 0;

uint64_t soft_limit(int resource) {
  rlimit limit{};
  if (getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return UINT64_MAX;
  return limit.rlim_cur;
}

[[noreturn]] void throw_errno(const char* what) {
  throw std::system_error(errno, std::generic_category(), what);
}

bool posix_is_forced() {
  const char* choice = std::getenv("SHMLOADER_TRANSPORT");
  if (choice == nullptr || *choice == '\0') return false;
  if (std::string(choice) == "posix") return true;
  throw std::invalid_argument(std::string("SHMLOADER_TRANSPORT must be 'posix' or unset, not '") +
                              choice + "'");
}

// If stderr were closed, shared memory could take its number, and a message would overwrite it.
void fill_standard_descriptors() {
  for (int fd = 0; fd <= STDERR_FILENO; ++fd) {
    if (fcntl(fd, F_GETFD) < 0) open("/dev/null", O_RDWR);
  }
}

Fd open_memfd() {
#ifdef __linux__
  constexpr unsigned kCloseOnExec = 1;
  return Fd(static_cast<int>(syscall(SYS_memfd_create, "shmloader", kCloseOnExec)));
#else
  return Fd();
#endif
}

Fd open_unlinked_shm() {
  static std::atomic<unsigned> counter{0};
  for (;;) {
    // At most 26 characters. macOS allows 31.
    const auto name = "/shml" + std::to_string(getpid()) + "." + std::to_string(counter++);
    Fd fd(shm_open(name.c_str(), O_RDWR | O_CREAT | O_EXCL, 0600));
    if (fd.get() >= 0) {
      shm_unlink(name.c_str());
      return fd;
    }
    if (errno == EMFILE || errno == ENFILE) throw_errno("shmloader cannot create shared memory");
    if (errno != EEXIST) {
      throw_errno("shmloader needs memfd_create or a writable /dev/shm, and has neither");
    }
  }
}

// tmpfs gives ENOSPC when it is full, and also when strict overcommit refuses the pages. The one
// behind memfd_create has no size, so it is never full. It keeps errno.
[[maybe_unused]] bool file_system_has_room(int fd, uint64_t size) {
  const int saved_errno = errno;
  struct statvfs system = {};
  const bool is_known = fstatvfs(fd, &system) == 0;
  errno = saved_errno;
  // Another worker may have freed pages since the call that failed, so only plenty counts.
  return is_known &&
         (system.f_blocks == 0 || system.f_bavail * system.f_frsize >= size + 1024 * kMiB);
}

// Only a hint: some kernels answer that they have done it, and do nothing.
void populate([[maybe_unused]] char* start, [[maybe_unused]] uint64_t size,
              [[maybe_unused]] bool for_writing) {
#ifdef __linux__
  constexpr int kPopulateRead = 22, kPopulateWrite = 23;  // Older headers lack the names.
  madvise(start, size, for_writing ? kPopulateWrite : kPopulateRead);
#endif
}

// Private mappings count against `ulimit -d`, but Linux lets one that replaces another go past
// the limit. Every later allocation of the program would then fail. So ours take at most an eighth
// of the room that the program would have without them.
bool data_limit_has_room(uint64_t size) {
  if (soft_limit(RLIMIT_DATA) == UINT64_MAX) return true;
  const uint64_t wanted = 8 * size + 7 * private_bytes;
  void* probe = mmap(nullptr, wanted, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return probe != MAP_FAILED && munmap(probe, wanted) == 0;
}

}  // namespace

std::string in_mib(uint64_t bytes) {
  char text[32];
  std::snprintf(text, sizeof text, "%.1f MiB", static_cast<double>(bytes) / kMiB);
  return text;
}

Shortage::Shortage(uint64_t needed_bytes, const std::string& cause)
    : std::runtime_error("shmloader needed " + in_mib(needed_bytes) + " more, but " + cause +
                         ". Raise that limit, keep fewer batches, or lower batch_size, "
                         "prefetch_factor or num_workers.") {}

uint64_t page_size() {
  static const auto size = static_cast<uint64_t>(sysconf(_SC_PAGESIZE));
  return size;
}

Span whole_pages(Span span) {
  const uint64_t start = span.offset / page_size() * page_size();
  return {start, round_up(span.end(), page_size()) - start};
}

bool address_space_is_limited() { return soft_limit(RLIMIT_AS) != UINT64_MAX; }

uint64_t largest_file_size() {
  const uint64_t memory = static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * page_size();
  return std::min(4 * memory, soft_limit(RLIMIT_FSIZE)) / page_size() * page_size();
}

Fd::~Fd() {
  if (fd_ >= 0) close(fd_);
}

SharedFile SharedFile::create(uint64_t size) {
  if (const uint64_t limit = soft_limit(RLIMIT_FSIZE); size > limit) {
    throw Shortage(size, "`ulimit -f` caps shared memory files at " + in_mib(limit));
  }
  fill_standard_descriptors();
  SharedFile file(posix_is_forced() ? Fd() : open_memfd());
  file.is_memfd_ = file.fd() >= 0;
  if (!file.is_memfd_) file.fd_ = open_unlinked_shm();
  if (ftruncate(file.fd(), static_cast<off_t>(size)) != 0) {
    throw_errno("shmloader cannot size its shared memory");
  }
  return file;
}

uint64_t SharedFile::size() const {
  struct stat status = {};
  if (fstat(fd(), &status) != 0) throw_errno("shmloader lost its shared memory");
  return static_cast<uint64_t>(status.st_size);
}

bool SharedFile::try_commit([[maybe_unused]] Span span) const {
#ifdef __linux__
  // In steps, because a signal makes older kernels undo the whole call.
  constexpr uint64_t kStep = 4 * kMiB;
  for (uint64_t at = span.offset; at < span.end();) {
    const uint64_t size = std::min(kStep, span.end() - at);
    if (fallocate(fd(), 0, static_cast<off_t>(at), static_cast<off_t>(size)) == 0) {
      at += size;
    } else if (errno == ENOSPC && file_system_has_room(fd(), size)) {
      throw Shortage(span.size, "the system's commit limit is reached (vm.overcommit_memory=2)");
    } else if (errno == ENOSPC || errno == EFBIG || errno == EDQUOT) {
      return false;
    } else if (errno == ENOMEM) {
      throw Shortage(span.size, "the system has no memory left");
    } else if (errno != EINTR) {
      break;  // A sandbox without fallocate: pages come on first touch.
    }
  }
#endif
  return true;
}

void SharedFile::commit(Span span) const {
  if (!try_commit(span)) throw Shortage(span.size, "shared memory (/dev/shm) is full");
}

void SharedFile::punch([[maybe_unused]] Span span) const noexcept {
#ifdef __linux__
  fallocate(fd(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(span.offset),
            static_cast<off_t>(span.size));
#endif
}

#ifdef __linux__

bool SharedFile::write(uint64_t offset, std::string_view bytes) const noexcept {
  while (!bytes.empty()) {
    const ssize_t done = pwrite(fd(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (done < 0 && errno == EINTR) continue;
    if (done <= 0) return false;
    offset += static_cast<uint64_t>(done);
    bytes.remove_prefix(static_cast<size_t>(done));
  }
  return true;
}

void SharedFile::read(Span span, char* to) const {
  for (uint64_t at = 0; at < span.size;) {
    const ssize_t done = pread(fd(), to + at, span.size - at, static_cast<off_t>(span.offset + at));
    if (done < 0 && errno == EINTR) continue;
    if (done <= 0) throw_errno("shmloader cannot read its shared memory");
    at += static_cast<uint64_t>(done);
  }
}

#else  // On macOS, shared memory can be mapped, but neither read nor written.

bool SharedFile::write(uint64_t offset, std::string_view bytes) const noexcept {
  try {
    const Mapping view(*this, whole_pages({offset, bytes.size()}));
    std::memcpy(view.at(offset), bytes.data(), bytes.size());
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

void SharedFile::read(Span span, char* to) const {
  std::memcpy(to, Mapping(*this, whole_pages(span)).at(span.offset), span.size);
}

#endif

Mapping::Mapping(const SharedFile& file, Span span) : span_(span) {
  void* base = mmap(nullptr, span.size, PROT_READ | PROT_WRITE, MAP_SHARED, file.fd(),
                    static_cast<off_t>(span.offset));
  if (base == MAP_FAILED) {
    if (errno != ENOMEM) throw_errno("shmloader cannot map its shared memory");
    throw Shortage(span.size,
                   address_space_is_limited()
                       ? "`ulimit -v` caps the address space at " + in_mib(soft_limit(RLIMIT_AS))
                       : "the process is out of mappings (vm.max_map_count)");
  }
  base_ = static_cast<char*>(base);
}

Mapping::~Mapping() {
  munmap(base_, span_.size);
  if (is_private_) private_bytes -= span_.size;
  private_mappings -= is_private_;
}

uint64_t Mapping::private_count() { return private_mappings; }

void Mapping::prefault(Span span, bool written_before) const noexcept {
  // Read faults map many pages each, and leave shared memory writable all the same.
  populate(at(span.offset), span.size, !written_before);
}

// A remap would clear them page by page, at 40 ms for each GiB. Moving them takes no time.
void Mapping::park_page_tables() noexcept {
#ifdef __linux__
  if (parked_count == kMostParked || span_.size < 48 * kMiB || address_space_is_limited()) return;
  constexpr int kKeepOldMapping = 4;  // MREMAP_DONTUNMAP, which older kernels refuse.
  void* moved = mremap(base_, span_.size, span_.size, MREMAP_MAYMOVE | kKeepOldMapping, nullptr);
  if (moved == MAP_FAILED || moved == base_) return;
  parked[parked_count++] = {reinterpret_cast<uintptr_t>(moved), span_.size};
#endif
}

bool Mapping::has_parked() noexcept { return parked_count != 0; }

bool Mapping::free_some_parked() noexcept {
  if (parked_count == 0) return false;
  Span& last = parked[parked_count - 1];
  const uint64_t size = std::min(last.size, 16 * kMiB);
  last.size -= size;
  munmap(reinterpret_cast<void*>(last.end()), size);
  if (last.size == 0) --parked_count;
  return has_parked();
}

void Mapping::make_private(const SharedFile& file) noexcept {
#ifdef __APPLE__
  // macOS refuses a private mapping of shared memory, but can give a child a copy of a shared one.
  if (minherit(base_, span_.size, VM_INHERIT_COPY) == 0) return;
#endif
  if (is_private_ || !data_limit_has_room(span_.size)) return;
  const auto remap = [&](int sharing) {
    return mmap(base_, span_.size, PROT_READ | PROT_WRITE, sharing | MAP_FIXED, file.fd(),
                static_cast<off_t>(span_.offset)) != MAP_FAILED;
  };
  park_page_tables();
  is_private_ = remap(MAP_PRIVATE | MAP_NORESERVE);
  private_mappings += is_private_;
  if (is_private_) private_bytes += span_.size;
  // A remap that fails may have removed the old mapping. The file still has all that it showed.
  if (!is_private_) remap(MAP_SHARED);
}

void Mapping::copy_pages(Span span) const noexcept {
  populate(at(span.offset), span.size, true);
  constexpr uint64_t kSmallestPage = 4096;  // An emulator's pages may be several of its host's.
  for (uint64_t offset = span.offset; offset < span.end(); offset += kSmallestPage) {
    // A store that changes nothing, even if another thread is writing the same byte.
    volatile char* byte = at(offset);
    char seen = *byte;
    __atomic_compare_exchange_n(byte, &seen, seen, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  }
}

void Mapping::discard(Span span) const noexcept {
  madvise(at(span.offset), span.size, MADV_DONTNEED);
}

void Mapping::shrink_to(Span span) noexcept {
  if (span.end() < span_.end()) munmap(at(span.end()), span_.end() - span.end());
  if (span.offset > span_.offset) munmap(base_, span.offset - span_.offset);
  if (is_private_) private_bytes -= span_.size - span.size;
  base_ = at(span.offset);
  span_ = span;
}

}  // namespace shmloader
