// Numbered entries in a shared file, which any process may add and read. Their bytes never change.
//
// There is no lock. A writer claims room, fills it, and only then points the entry's slot at it, so
// one that is killed leaves nothing but that room unused.
#pragma once

#include <atomic>
#include <optional>
#include <string_view>
#include <vector>

#include "memory/region.h"

namespace shmloader {

class SampleStore {
 public:
  // The start of the file. A slot for each entry follows, and then their bytes.
  struct Header {
    uint64_t slot_count;
    std::atomic<bool> is_full;    // An entry has been turned away.
    std::atomic<bool> is_closed;  // Smaller ones are not worth trying either.
    std::atomic<uint64_t> used_bytes, entry_count;
    alignas(64) std::atomic<uint64_t> hits, misses;
  };

  // A sparse file, whose pages are committed as entries fill them.
  static SharedFile create_file(uint64_t slot_count, uint64_t max_bytes);
  explicit SampleStore(SharedFile file);

  int fd() const { return file_.fd(); }
  const Header& header() const { return header_; }

  void count_read(bool is_hit) { (is_hit ? header_.hits : header_.misses).fetch_add(1); }
  std::optional<std::string_view> find(uint64_t slot) const;
  // Joins the pieces. Does nothing if there is no room, or if the slot is taken and is not to be
  // replaced. Returns false if there was no room.
  bool add(uint64_t slot, const std::vector<std::string_view>& pieces, bool replaces = false);

 private:
  std::atomic<uint64_t>& slot_at(uint64_t slot) const;
  bool write(uint64_t offset, uint64_t size, const std::vector<std::string_view>& pieces);

  const SharedFile file_;
  const Mapping mapping_;
  Header& header_;
  const uint64_t data_start_;
};

}  // namespace shmloader
