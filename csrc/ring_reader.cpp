#include "ring_reader.h"

#include "fork_lock.h"
#include "headroom.h"

namespace shmloader {
namespace {

constexpr uint64_t kLeastWarmBytes = 4 * kMiB;
constexpr uint64_t kMostRegrownBatches = 16;
// A ring with leases needs its descriptor at a fork. At close we pay a copy of up to this much to
// be rid of it; above, the descriptor stays until the user drops those batches.
constexpr uint64_t kMostDetachedAtClose = 64 * kMiB;

}  // namespace

RingReader::RingReader(uint64_t initial_bytes)
    : Ring(SharedFile::create(std::max<uint64_t>(largest_file_size(), kMiB / 8))),
      lends_spans_(file().is_memfd()),
      initial_bytes_(round_up(initial_bytes, page_size())) {
  if (initial_bytes == 0) return;
  require_headroom(initial_bytes);
  ForkLock lock;
  if (!add_segment(initial_bytes)) {
    throw Shortage(initial_bytes,
                   "`ulimit -f` or the memory caps a ring at " + in_mib(file().size()));
  }
  file().commit(segments().back());
  warm_.add(segments().back());
}

RingReader::Usage RingReader::usage() const {
  ForkLock lock;
  return {warm_.bytes() + leased_bytes(), leased_bytes()};
}

Extents RingReader::cold_spans() const {
  Extents cold;
  for (const Span segment : segments()) cold.add(segment);
  for (const Span span : leased_spans()) cold.remove(span);
  warm_.for_each([&](Span span) { cold.remove(span); });
  return cold;
}

void RingReader::return_span(Span span, bool warm) {
  if (!returns_) return;
  returns_->flush();
  returns_->post(bytes_of(ReturnedSpan{span, warm}));
}

uint64_t RingReader::attach(uint64_t depth) {
  ForkLock lock;
  if (closed_ || !is_open() || returns_) throw std::logic_error("this ring cannot take a writer");
  header().returns.written = header().returns.read = 0;
  returns_.emplace(returns());
  depth_ = depth;
  warm_.for_each([&](Span span) { return_span(span, true); });
  cold_spans().for_each([&](Span span) { return_span(span, false); });
  return ++attachment_;
}

void RingReader::detach() {
  ForkLock lock;
  returns_.reset();
  ++attachment_;
  if (is_open()) cold_spans().for_each([&](Span span) { file().punch(span); });
}

LeaseRef RingReader::accept(Span span, uint64_t attachment) {
  ForkLock lock;
  if (!is_open() || attachment != attachment_) {
    throw std::runtime_error("this DataLoader worker has been stopped");
  }
  const uint64_t regrown = std::min(span.size - warm_.remove(span), punched_bytes_);
  punched_bytes_ -= regrown;
  regrown_bytes_ += regrown;
  try {
    return lease(span);
  } catch (const Shortage&) {
    take_back(span);
    throw;
  }
}

void RingReader::note_batch(uint64_t bytes) {
  ForkLock lock;
  batch_bytes_ = std::max(bytes, batch_bytes_ - batch_bytes_ / 64);  // A peak that fades.
  if (is_open() && returns_) returns_->flush();
}

void RingReader::begin_epoch() {
  ForkLock lock;
  punched_bytes_ = 0;
}

void RingReader::take_back(Span span) noexcept {
  regrown_bytes_ = std::min(regrown_bytes_, kMostRegrownBatches * batch_bytes_);
  const uint64_t limit =
      std::max({initial_bytes_, kLeastWarmBytes, depth_ * batch_bytes_}) + regrown_bytes_;
  const bool warm = !closed_ && warm_.bytes() + span.size <= limit;
  if (warm) {
    warm_.add(span);
  } else {
    file().punch(span);
    punched_bytes_ += span.size;
  }
  return_span(span, warm);
  if (closed_ && leased_bytes() == 0) close_file();
}

void RingReader::close() {
  ForkLock lock;
  if (closed_ || !is_open()) return;
  closed_ = true;
  warm_ = Extents();
  detach();
  drop_views();
  if (leased_bytes() <= kMostDetachedAtClose) {
    detach_leases();
    close_file();
  }
}

}  // namespace shmloader
