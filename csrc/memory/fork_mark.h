// Tells whether any process that descends from a fork still has the memory that it inherited.
#pragma once

#include "memory/region.h"

namespace shmloader {

// A lock on byte `number` of a file, held by nothing but a mapping. A child inherits the mapping,
// and so keeps the lock until it exits or execs, whatever descriptors it closes. Its own children
// do the same. The parent drops its copy after the fork, and needs no descriptor to ask.
class ForkMark {
 public:
  // Returns false where the system cannot do it: without /proc or a free descriptor, or off Linux.
  bool place(const SharedFile& file, uint64_t number) noexcept;
  // Gives up this process's share of the mark.
  void drop() noexcept;
  // In the child: keeps the mark for good.
  void inherit() noexcept { mapping_ = nullptr; }

  // Whether any mark with a number in [first, end) is held. True if that cannot be told.
  static bool any_held(const SharedFile& file, uint64_t first, uint64_t end) noexcept;

 private:
  void* mapping_ = nullptr;
};

}  // namespace shmloader
