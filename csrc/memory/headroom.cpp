#include "memory/headroom.h"

#include <atomic>
#include <cinttypes>
#include <cstdio>
#include <cstring>
#include <memory>
#include <optional>

#include "memory/fork_lock.h"
#include "memory/region.h"

namespace shmloader {
namespace {

constexpr uint64_t kCheckEvery = 4 * kMiB;
// Left for what other processes take between two checks, and for raising the error.
constexpr uint64_t kReserve = 48 * kMiB;

std::atomic<uint64_t> unchecked_bytes{0};
auto& cgroup_limits = *new std::vector<CgroupLimit>;  // Guarded by ForkLock.

// The number after `key` on the first line that starts with it.
std::optional<uint64_t> read_number(const std::string& path, const char* key) {
  std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "re"), std::fclose);
  const size_t key_size = std::strlen(key);
  char line[256];
  while (file && std::fgets(line, sizeof line, file.get())) {
    uint64_t number;
    if (std::strncmp(line, key, key_size) == 0 &&
        std::sscanf(line + key_size, "%" SCNu64, &number) == 1) {
      return number;
    }
  }
  return std::nullopt;
}

uint64_t reclaimable_cache(const std::string& stat_file) {
  uint64_t bytes = 0;
  for (const std::string key : {"inactive_file ", "active_file "}) {
    // Version 1 counts child groups under total_*; version 2 always counts them.
    const auto total = read_number(stat_file, ("total_" + key).c_str());
    bytes += total ? *total : read_number(stat_file, key.c_str()).value_or(0);
  }
  return bytes;
}

}  // namespace

void set_cgroup_limits(std::vector<CgroupLimit> limits) {
  ForkLock lock;
  cgroup_limits = std::move(limits);
}

namespace {

// With `generous`, a share of each limit is left for the rest of the program too.
void check(uint64_t bytes, bool generous) {
  ForkLock lock;
  for (const CgroupLimit& cgroup : cgroup_limits) {
    const uint64_t used = read_number(cgroup.usage_file, "").value_or(0);
    const uint64_t wanted = used + bytes + kReserve + (generous ? cgroup.limit_bytes / 5 : 0);
    if (wanted > cgroup.limit_bytes &&
        wanted > cgroup.limit_bytes + reclaimable_cache(cgroup.stat_file)) {
      throw Shortage(bytes, "the cgroup's memory limit is " + in_mib(cgroup.limit_bytes) + " and " +
                                in_mib(used) + " are in use");
    }
  }
  const uint64_t total_kib = generous ? read_number("/proc/meminfo", "MemTotal:").value_or(0) : 0;
  const uint64_t wanted = bytes + kReserve + total_kib * 1024 / 10;
  const auto free_kib = read_number("/proc/meminfo", "MemAvailable:");
  if (free_kib && *free_kib * 1024 < wanted) {
    const uint64_t swap_kib = generous ? 0 : read_number("/proc/meminfo", "SwapFree:").value_or(0);
    if (const uint64_t left = (*free_kib + swap_kib) * 1024; left < wanted) {
      throw Shortage(bytes, "the system has " + in_mib(left) + " of memory left");
    }
  }
}

bool is_due(std::atomic<uint64_t>& unchecked, uint64_t bytes) {
  if (unchecked.fetch_add(bytes) + bytes < kCheckEvery) return false;
  unchecked = 0;
  return true;
}

}  // namespace

void require_headroom(uint64_t bytes) {
  if (is_due(unchecked_bytes, bytes)) check(bytes, false);
}

void require_room_to_spare(uint64_t bytes) {
  static std::atomic<uint64_t> unchecked{0};
  if (is_due(unchecked, bytes)) check(bytes, true);
}

}  // namespace shmloader
