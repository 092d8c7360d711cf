#include "worker/open_files.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <memory>
#include <string>

#include "memory/region.h"

namespace shmloader {
namespace {

constexpr size_t kMostKeptForLocks = 32;

}  // namespace

std::vector<OpenFile> find_open_files() {
  std::vector<OpenFile> found;
  const std::unique_ptr<DIR, int (*)(DIR*)> folder(opendir("/proc/self/fdinfo"), closedir);
  while (const dirent* entry = folder ? readdir(folder.get()) : nullptr) {
    const int fd = std::atoi(entry->d_name), flags = fcntl(fd, F_GETFL);
    struct stat status = {};
    if (fd <= STDERR_FILENO || flags < 0 || (flags & O_ACCMODE) != O_RDONLY ||
        fstat(fd, &status) != 0 || !S_ISREG(status.st_mode)) {
      continue;
    }
    const Fd description(openat(dirfd(folder.get()), entry->d_name, O_RDONLY | O_CLOEXEC));
    char text[4096];
    const ssize_t size = read(description.get(), text, sizeof text);
    const off_t offset = lseek(fd, 0, SEEK_CUR);
    if (size < 0 || offset < 0) continue;
    const std::string_view locks(text, static_cast<size_t>(size));
    // Nothing could lead an F_OFD_SETLK to the opening that holds the lock.
    if (locks.find("OFDLCK") != locks.npos) continue;
    found.push_back({fd, flags, status.st_ino, offset, locks.find("FLOCK") != locks.npos});
  }
  return found;
}

std::vector<std::pair<int, int>> reopen_files(const std::vector<OpenFile>& files) {
  std::vector<std::pair<int, int>> inherited;
  const Fd folder(open("/proc/self/fd", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  for (const OpenFile& file : files) {
    struct stat status = {};
    if (fstat(file.fd, &status) != 0 || status.st_ino != file.inode) continue;
    const int flags = (file.flags & ~O_NOFOLLOW) | O_CLOEXEC;
    const Fd own(openat(folder.get(), std::to_string(file.fd).c_str(), flags));
    // A file that cannot be opened again stays shared.
    if (own.get() < 0 || (file.offset != 0 && lseek(own.get(), file.offset, SEEK_SET) < 0))
      continue;
    if (file.is_locked || inherited.size() < kMostKeptForLocks) {
      const int kept = fcntl(file.fd, F_DUPFD_CLOEXEC, 0);
      if (kept < 0) continue;
      inherited.emplace_back(file.fd, kept);
    }
    const int descriptor_flags = fcntl(file.fd, F_GETFD);
    dup2(own.get(), file.fd);
    fcntl(file.fd, F_SETFD, descriptor_flags);
  }
  return inherited;
}

}  // namespace shmloader
