// Numbered entries in a shared file, which any process may add and read. None is ever changed.
//
// There is no lock. A writer claims room, fills it, and only then points the entry's slot at it, so
// one that is killed leaves nothing but that room unused.
#pragma once

#include <atomic>
#include <optional>
#include <string_view>

#include "memory/region.h"

namespace shmloader {

class SampleStore {
 public:
  // The start of the file. A slot for each entry follows, and then their bytes.
  struct Header {
    uint64_t slot_count;
    std::atomic<bool> is_full;
    std::atomic<uint64_t> used_bytes, entry_count;
    alignas(64) std::atomic<uint64_t> hits, misses;
  };

  // A sparse file, whose pages are committed as entries fill them.
  static SharedFile create_file(uint64_t slot_count, uint64_t max_bytes);
  explicit SampleStore(SharedFile file);

  int fd() const { return file_.fd(); }
  const Header& header() const { return header_; }

  // Counts a hit or a miss.
  std::optional<std::string_view> find(uint64_t slot);
  // Does nothing if the slot is taken, or there is no room. Returns whether it is taken now.
  bool add(uint64_t slot, std::string_view bytes);

 private:
  std::atomic<uint64_t>& slot_at(uint64_t slot) const;
  bool commit(Span span);

  const SharedFile file_;
  const Mapping mapping_;
  Header& header_;
  const uint64_t data_start_;
};

}  // namespace shmloader
