#include "ipc/ring_writer.h"

#include "memory/fork_lock.h"
#include "memory/headroom.h"

namespace shmloader {

LeaseRef RingWriter::allocate(uint64_t size) {
  ForkLock lock;
  if (!is_open()) return {};
  size = round_up(size, page_size());
  collect_returns();
  std::optional<Span> span = warm_.best_fit(size);
  const bool warm = span.has_value();
  if (!span) span = free_.best_fit(size);
  if (!span && grow(size)) span = free_.best_fit(size);
  if (!span) return {};
  std::shared_ptr<Mapping> view = view_of(*span);
  if (!ready_.contains(*span)) {
    if (!warm && !commit(*span)) return {};
    view->prefault(*span, warm);
    ready_.add(*span);
  }
  LeaseRef leased = lease(*span, std::move(view));
  free_.remove(*span);
  warm_.remove(*span);
  return leased;
}

LeaseRef RingWriter::find(const char* data) const {
  ForkLock lock;
  return find_lease(data);
}

bool RingWriter::can_publish(const LeaseRef& lease) const {
  return lease->is_unique() && find(lease->data()).get() == lease.get();
}

Span RingWriter::publish(LeaseRef lease) {
  ForkLock lock;
  return surrender(std::move(lease));
}

void RingWriter::take_back(Span span) {
  free_.add(span);
  warm_.add(span);
}

bool RingWriter::prepare_fork() noexcept {
  // The reader reuses our spans when we exit, and knows nothing of our children.
  detach_leases();
  return true;
}

void RingWriter::collect_returns() {
  ForkLock lock;
  while (is_open() && (returns_.pull(), returns_.peek())) {
    ReturnedSpan returned;
    std::memcpy(&returned, returns_.take().data(), sizeof returned);
    if (returned.span.size == 0) {
      ready_ = Extents();
      std::exchange(warm_, Extents()).for_each([&](Span span) { file().punch(span); });
      continue;
    }
    if (!returned.warm) ready_.remove(returned.span);
    free_.add(returned.span);
    if (returned.warm) warm_.add(returned.span);
  }
}

void RingWriter::unstash(Span span, char* to) {
  ForkLock lock;
  file().read(span, to);
  ++header().stashes_read;
}

bool RingWriter::grow(uint64_t size) {
  uint64_t total = 0;
  for (const Span segment : segments()) total += segment.size;
  // Growing by a share of the total keeps the mappings logarithmic in what the user keeps. Slack
  // costs only address space, which under `ulimit -v` the consumer may be short of.
  uint64_t wanted = address_space_is_limited()
                        ? std::max({size, total / 8, 2 * kMiB})
                        : std::max({size + std::min(7 * size, 512 * kMiB), total / 2, 64 * kMiB});
  if (address_space_is_limited()) drop_views();  // They are full of what the loop has kept.
  for (;; wanted = std::max(size, wanted / 2)) {
    try {
      if (add_segment(wanted)) break;
      if (wanted == size) return false;
    } catch (const Shortage&) {
      if (wanted == size && !drop_views()) throw;
    }
  }
  free_.add(segments().back());
  return true;
}

bool RingWriter::commit(Span span) {
  // The reader counts on warm pages staying, so a failure gives back only those that were cold.
  const auto undo = [&] {
    Extents cold;
    cold.add(span);
    warm_.for_each([&](Span part) { cold.remove(part); });
    cold.for_each([&](Span part) { file().punch(part); });
  };
  // In steps, so that each check sees what other workers have taken meanwhile.
  constexpr uint64_t kStep = 8 * kMiB;
  for (uint64_t at = span.offset; at < span.end(); at += kStep) {
    try {
      require_headroom(span.end() - at);
      if (file().try_commit({at, std::min(kStep, span.end() - at)})) continue;
    } catch (const Shortage&) {
      undo();
      throw;
    }
    undo();
    return false;
  }
  return true;
}

}  // namespace shmloader
