// Gives a forked worker its own offset in each file that it inherits for reading. A fork shares
// offsets, so workers that seek and read in one file would get each other's bytes.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

namespace shmloader {

struct OpenFile {
  int fd, flags;
  uint64_t inode;
  int64_t offset;
  bool is_locked;  // By flock.
};

// The regular files that this process has open read-only. Empty without /proc.
std::vector<OpenFile> find_open_files();

// In a new worker. The parent may have moved on in these files, but our buffers have not. A lock
// belongs to an opening, so this keeps the inherited one of each file that is locked, and of a few
// more. It returns each such descriptor, with that of its inherited opening.
std::vector<std::pair<int, int>> reopen_files(const std::vector<OpenFile>& files);

}  // namespace shmloader
