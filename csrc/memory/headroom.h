// Foresees the memory limits that kill a process instead of refusing it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace shmloader {

struct CgroupLimit {
  uint64_t limit_bytes;
  std::string usage_file;
  std::string stat_file;
  bool can_swap;  // Then a process that passes the limit is only slowed down.
};

void set_cgroup_limits(std::vector<CgroupLimit> limits);

struct Room {
  uint64_t free_bytes;  // With the caches that the kernel would drop to make room.
  uint64_t total_bytes;
};

// Of the machine and of each cgroup, as far as the system gives their figures.
std::vector<Room> memory_rooms();

// Call before taking `bytes` of new memory; throws Shortage if the system or a cgroup cannot give
// it. Small requests add up, and are checked every few MiB.
void require_headroom(uint64_t bytes);
// The same for memory that we could do without. It leaves the rest of the program a fifth of each
// cgroup's limit and a tenth of the machine's memory, and counts on no swap.
void require_room_to_spare(uint64_t bytes);

}  // namespace shmloader
