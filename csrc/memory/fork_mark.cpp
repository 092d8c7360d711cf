#include "memory/fork_mark.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <cstdio>

namespace shmloader {

#ifdef __linux__

namespace {

struct flock lock_on(short kind, uint64_t first, uint64_t end) {
  struct flock lock = {};
  lock.l_type = kind;
  lock.l_whence = SEEK_SET;
  lock.l_start = static_cast<off_t>(first);
  lock.l_len = static_cast<off_t>(end - first);
  return lock;
}

}  // namespace

bool ForkMark::place(const SharedFile& file, uint64_t number) noexcept {
  {
    // The lock belongs to this opening of the file, which lasts as long as a mapping of it does.
    char path[32];
    std::snprintf(path, sizeof path, "/proc/self/fd/%d", file.fd());
    const Fd opened(open(path, O_RDONLY | O_CLOEXEC));
    struct flock lock = lock_on(F_RDLCK, number, number + 1);
    if (fcntl(opened.get(), F_OFD_SETLK, &lock) != 0) return false;
    void* mapping = mmap(nullptr, page_size(), PROT_NONE, MAP_SHARED, opened.get(), 0);
    if (mapping == MAP_FAILED) return false;
    mapping_ = mapping;
  }
  return any_held(file, number, number + 1);  // An emulator may end the lock with the descriptor.
}

bool ForkMark::any_held(const SharedFile& file, uint64_t first, uint64_t end) noexcept {
  struct flock lock = lock_on(F_WRLCK, first, end);
  return fcntl(file.fd(), F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

#else

bool ForkMark::place(const SharedFile&, uint64_t) noexcept { return false; }
bool ForkMark::any_held(const SharedFile&, uint64_t, uint64_t) noexcept { return false; }

#endif

void ForkMark::drop() noexcept {
  if (mapping_ != nullptr) munmap(std::exchange(mapping_, nullptr), page_size());
}

}  // namespace shmloader
