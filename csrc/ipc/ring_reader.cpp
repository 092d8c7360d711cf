#include "ipc/ring_reader.h"

#include "memory/fork_lock.h"
#include "memory/headroom.h"

namespace shmloader {
namespace {

constexpr uint64_t kLeastWarmBytes = 4 * kMiB;
constexpr uint64_t kMostRegrownBatches = 16;
constexpr size_t kMostLoneViews = 1024;
constexpr uint64_t kBatchesInRun = 8;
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

int RingReader::fd() const {
  ForkLock lock;
  return file().fd();
}

RingReader::Usage RingReader::usage() {
  ForkLock lock;
  reclaim_inherited();
  return {warm_.bytes() + stash_bytes_, batch_count_};
}

Extents RingReader::cold_spans() const {
  Extents cold;
  for (const Span segment : segments()) cold.add(segment);
  for (const Span span : spans_in_use()) cold.remove(span);
  warm_.for_each([&](Span span) { cold.remove(span); });
  return cold;
}

void RingReader::return_span(Span span, bool warm) {
  if (!returns_) return;
  returns_->flush();
  returns_->post(bytes_of(ReturnedSpan{span, warm}));
}

uint64_t RingReader::attach(uint64_t depth, Tally tally) {
  ForkLock lock;
  if (closed_ || !is_open() || returns_) throw std::logic_error("this ring cannot take a writer");
  reclaim_inherited();
  header().returns.written = header().returns.read = 0;
  header().stashes_read = stashes_read_ = 0;
  unread_stashes_.clear();
  free_stash_.add(stash_zone());
  returns_.emplace(returns());
  depth_ = depth;
  tally_ = std::move(tally);
  warm_.for_each([&](Span span) { return_span(span, true); });
  cold_spans().for_each([&](Span span) { return_span(span, false); });
  return ++attachment_;
}

void RingReader::detach() noexcept {
  ForkLock lock;
  returns_.reset();
  ++attachment_;
  if (!is_open()) return;
  reclaim_inherited();  // The writer was a child too.
  punch_stash();
  if (address_space_is_limited()) drop_views();
  try {
    cold_spans().for_each([&](Span span) { file().punch(span); });
  } catch (const std::bad_alloc&) {
    // Their pages stay until they are reused, or the file goes.
  }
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
    // A lease keeps the address space of its whole view. Under `ulimit -v`, a loop that keeps its
    // batches may drop most of them later and need the room.
    const bool alone = leased_bytes() > warm_limit() && lease_count() < kMostLoneViews &&
                       address_space_is_limited();
    return lease(span, alone ? std::make_shared<Mapping>(file(), span) : view_of(span), tally_);
  } catch (const Shortage&) {
    take_back(span);
    throw;
  }
}

void RingReader::note_batch(uint64_t bytes) {
  ForkLock lock;
  if (batch_count_++ % kBatchesInRun == 0) peak_bytes_[1] = std::exchange(peak_bytes_[0], 0);
  peak_bytes_[0] = std::max(peak_bytes_[0], bytes);
  is_shrunk_ = false;
  if (!is_open() || !returns_) return;
  reclaim_inherited();
  if (warm_.bytes() > 2 * warm_limit()) shrink();  // A spike of large batches has passed.
  returns_->flush();
}

void RingReader::begin_epoch() {
  ForkLock lock;
  punched_bytes_ = 0;
}

void RingReader::forget_read_stashes() {
  for (const uint64_t read = header().stashes_read; stashes_read_ < read; ++stashes_read_) {
    free_stash_.add(unread_stashes_.front());
    unread_stashes_.pop_front();
  }
}

std::optional<Span> RingReader::stash(std::string_view bytes) {
  ForkLock lock;
  if (!is_open() || !returns_) return std::nullopt;
  forget_read_stashes();
  const std::optional<Span> span = free_stash_.best_fit(bytes.size());
  if (!span || !file().write(span->offset, bytes)) return std::nullopt;
  free_stash_.remove(*span);
  unread_stashes_.push_back(*span);
  stash_bytes_ = std::max(stash_bytes_, span->end() - stash_zone().offset);
  return span;
}

void RingReader::punch_stash() noexcept {
  if (std::exchange(stash_bytes_, 0) != 0) file().punch(stash_zone());
}

void RingReader::shrink() {
  ForkLock lock;
  if (!is_open()) return;
  if (returns_) {
    // Only the writer knows which of them it has filled since.
    return_span({}, false);
    forget_read_stashes();
    if (unread_stashes_.empty()) punch_stash();
  } else {
    warm_.for_each([&](Span span) { file().punch(span); });
  }
  warm_ = Extents();
  regrown_bytes_ = 0;
  is_shrunk_ = true;
}

uint64_t RingReader::warm_limit() {
  const uint64_t batch_bytes = std::max(peak_bytes_[0], peak_bytes_[1]);
  regrown_bytes_ = std::min(regrown_bytes_, kMostRegrownBatches * batch_bytes);
  return std::max({initial_bytes_, kLeastWarmBytes, depth_ * batch_bytes}) + regrown_bytes_;
}

void RingReader::take_back(Span span) {
  const bool warm = !closed_ && !is_shrunk_ && warm_.bytes() + span.size <= warm_limit();
  if (warm) {
    warm_.add(span);
  } else {
    file().punch(span);
    punched_bytes_ += span.size;
  }
  return_span(span, warm);
}

void RingReader::last_lease_ended() noexcept {
  if (closed_) close_file();
}

void RingReader::close() noexcept {
  ForkLock lock;
  if (closed_ || !is_open()) return;
  closed_ = true;
  warm_ = Extents();
  detach();
  drop_views();
  if (leased_bytes() <= kMostDetachedAtClose) detach_leases();
  if (leased_bytes() == 0) close_file();
}

}  // namespace shmloader
