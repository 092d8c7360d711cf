#include "memory/headroom.h"

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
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

// The lines of a file of statistics: each one's first word, and its last number.
class Figures {
 public:
  explicit Figures(const std::string& path) {
    std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "re"), std::fclose);
    for (char line[256]; file && std::fgets(line, sizeof line, file.get());) {
      const std::string_view text(line);
      const size_t last_digit = text.find_last_of("0123456789");
      if (last_digit == text.npos) continue;
      const size_t start = text.find_last_not_of("0123456789", last_digit) + 1;
      const std::string name(text.substr(0, std::min(start, text.find_first_of(" :"))));
      numbers_[name] = std::strtoull(line + start, nullptr, 10);
    }
  }

  bool has(const std::string& name) const { return numbers_.count(name) != 0; }
  // Zero if it is missing. A number that stands alone has the empty name.
  uint64_t operator[](const std::string& name) const { return has(name) ? numbers_.at(name) : 0; }

 private:
  std::map<std::string, uint64_t> numbers_;
};

// What the kernel cannot take back from a cgroup. Its usage also has cached files, directory
// entries and inodes, and each kernel has caches of its own, so this adds up the rest.
std::optional<Room> room_in(const CgroupLimit& cgroup) {
  const Figures stat(cgroup.stat_file);
  // Version 1 counts child groups under total_*; version 2 always counts them.
  const std::string all = stat.has("total_active_anon") ? "total_" : "";
  if (!stat.has(all + "active_anon")) return std::nullopt;
  // Shared memory is on these lists too.
  uint64_t held = stat[all + "active_anon"] + stat[all + "inactive_anon"];
  // Version 1 does not show page tables. A worker and the loop each need 8 bytes for a page.
  held += stat.has("pagetables") ? stat["pagetables"] : held / page_size() * 16;
  held += stat[all + "unevictable"] + stat["slab_unreclaimable"] + stat["kernel_stack"];
  held += stat["percpu"] + stat["sock"] + stat["vmalloc"];
  return Room{cgroup.limit_bytes - std::min(held, cgroup.limit_bytes), cgroup.limit_bytes};
}

std::optional<Room> room_in_machine(const Figures& meminfo) {
  if (meminfo["MemTotal"] == 0 || !meminfo.has("MemAvailable")) return std::nullopt;
  uint64_t free_kib = meminfo["MemAvailable"];
  // Linux's estimate has the file cache and reclaimable slab. gVisor only repeats MemFree.
  if (free_kib == meminfo["MemFree"]) {
    free_kib += meminfo["Active(file)"] + meminfo["Inactive(file)"] + meminfo["SReclaimable"];
  }
  // ZFS has a cache of its own, which the kernel counts as used. It shrinks down to c_min.
  const Figures arc("/proc/spl/kstat/zfs/arcstats");
  const uint64_t arc_bytes = arc["size"] - std::min(arc["size"], arc["c_min"]);
  return Room{free_kib * 1024 + arc_bytes, meminfo["MemTotal"] * 1024};
}

// With `generous`, a share of each limit is left for the rest of the program too.
void check(uint64_t bytes, bool generous) {
  ForkLock lock;
  for (const CgroupLimit& cgroup : cgroup_limits) {
    if (cgroup.can_swap && !generous) continue;
    const uint64_t wanted = bytes + kReserve + (generous ? cgroup.limit_bytes / 5 : 0);
    // The usage is quicker to read than the statistics, and mostly settles it.
    if (Figures(cgroup.usage_file)[""] + wanted <= cgroup.limit_bytes) continue;
    if (const std::optional<Room> room = room_in(cgroup); room && room->free_bytes < wanted) {
      throw Shortage(bytes, "the cgroup's memory limit is " + in_mib(room->total_bytes) + " and " +
                                in_mib(room->total_bytes - room->free_bytes) + " are in use");
    }
  }
  const Figures meminfo("/proc/meminfo");
  if (const std::optional<Room> room = room_in_machine(meminfo)) {
    const uint64_t left = room->free_bytes + (generous ? 0 : meminfo["SwapFree"] * 1024);
    if (left < bytes + kReserve + (generous ? room->total_bytes / 10 : 0)) {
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

void set_cgroup_limits(std::vector<CgroupLimit> limits) {
  ForkLock lock;
  cgroup_limits = std::move(limits);
}

std::vector<Room> memory_rooms() {
  ForkLock lock;
  std::vector<Room> rooms;
  if (const auto room = room_in_machine(Figures("/proc/meminfo"))) rooms.push_back(*room);
  for (const CgroupLimit& cgroup : cgroup_limits) {
    if (const auto room = room_in(cgroup)) rooms.push_back(*room);
  }
  return rooms;
}

void require_headroom(uint64_t bytes) {
  if (is_due(unchecked_bytes, bytes)) check(bytes, false);
}

void require_room_to_spare(uint64_t bytes) {
  static std::atomic<uint64_t> unchecked{0};
  if (is_due(unchecked, bytes)) check(bytes, true);
}

}  // namespace shmloader
