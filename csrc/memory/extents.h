// A set of byte ranges, in which neighbours merge. A failed allocation may lose ranges, but
// never adds one.
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <set>

#include "memory/region.h"

namespace shmloader {

class Extents {
 public:
  uint64_t bytes() const { return bytes_; }

  void add(Span span) {
    uint64_t start = span.offset, end = span.end();
    for (auto it = first_reaching(start); it != ends_.end() && it->first <= end; it = erase(it)) {
      start = std::min(start, it->first);
      end = std::max(end, it->second);
    }
    insert(start, end);
  }

  // Returns how many bytes of `span` were in the set.
  uint64_t remove(Span span) {
    const uint64_t before = bytes_;
    auto it = first_reaching(span.offset + 1);
    while (it != ends_.end() && it->first < span.end()) {
      const auto [start, end] = *it;
      it = erase(it);
      if (start < span.offset) insert(start, span.offset);
      if (end > span.end()) insert(span.end(), end);
    }
    return before - bytes_;
  }

  bool contains(Span span) const {
    const auto it = first_reaching(span.offset + 1);
    return it != ends_.end() && it->first <= span.offset && it->second >= span.end();
  }

  // The start of the smallest range that holds `size` bytes; of equals, the lowest.
  std::optional<Span> best_fit(uint64_t size) const {
    const auto it = by_size_.lower_bound({size, 0});
    if (it == by_size_.end()) return std::nullopt;
    return Span{it->second, size};
  }

  template <class Visit>
  void for_each(Visit visit) const {
    for (const auto& [start, end] : ends_) visit(Span{start, end - start});
  }

 private:
  using Iterator = std::map<uint64_t, uint64_t>::const_iterator;

  // The first range that ends at `offset` or later.
  Iterator first_reaching(uint64_t offset) const {
    auto it = ends_.lower_bound(offset);
    if (it != ends_.begin() && std::prev(it)->second >= offset) --it;
    return it;
  }

  void insert(uint64_t start, uint64_t end) {
    // Both nodes are made first, so that a failure leaves the two indexes in agreement.
    decltype(by_size_) sized{{end - start, start}};
    ends_.emplace(start, end);
    by_size_.merge(sized);
    bytes_ += end - start;
  }

  Iterator erase(Iterator it) {
    by_size_.erase({it->second - it->first, it->first});
    bytes_ -= it->second - it->first;
    return ends_.erase(it);
  }

  std::map<uint64_t, uint64_t> ends_;                // start -> end
  std::set<std::pair<uint64_t, uint64_t>> by_size_;  // (size, start)
  uint64_t bytes_ = 0;
};

}  // namespace shmloader
