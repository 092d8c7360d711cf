#include "ipc/ring.h"

#include <pthread.h>

#include <cerrno>
#include <set>
#include <thread>

#include "memory/fork_lock.h"
#include "memory/quiet_thread.h"

namespace shmloader {
namespace {

// Less than this can wait until a loader is next used.
constexpr uint64_t kLeastBytesToWatch = 32 * kMiB;

// Guarded by ForkLock.
auto& all_rings = *new std::set<Ring*>;
uint64_t inherited_bytes = 0;  // In the inherited_ of all rings.
bool is_tidying = false;

// A range of fork numbers as one key.
constexpr uint64_t kForEver = UINT64_MAX;
uint64_t forks_key(uint64_t first, uint64_t end) { return first << 32 | end; }

uint64_t address_of(const char* data) { return reinterpret_cast<uintptr_t>(data); }

}  // namespace

class Ring::SpanLease final : public Lease {
 public:
  SpanLease(std::shared_ptr<Ring> owner, std::shared_ptr<Mapping> mapping, Span where)
      : Lease(mapping->at(where.offset), where.size),
        ring(std::move(owner)),
        view(std::move(mapping)),
        span(where),
        first_fork(ring->fork_count_) {}

  std::shared_ptr<Ring> ring;  // Null once detached or ended.
  std::shared_ptr<Mapping> view;
  Tally tally;
  const Span span;
  const uint64_t first_fork;  // The number of the first fork that it can meet.

 private:
  void end() noexcept override {
    ForkLock lock;
    if (tally) *tally -= span.size;
    if (view->is_private()) view->discard(span);
    if (const std::shared_ptr<Ring> owner = std::move(ring)) {
      owner->release(*this);
    } else {
      delete this;
    }
  }
};

Ring::Ring(SharedFile file) : file_(std::move(file)) {
  ForkLock::mutex();  // First, so that its handlers come before ours in a child.
  static const int registered =
      pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
  if (registered != 0) throw std::bad_alloc();
  const uint64_t size = file_.size();
  const uint64_t stash_size = size < 1024 * kMiB ? 0 : round_up(size / 8, page_size());
  stash_zone_ = {size - stash_size, stash_size};
  const Span span{0, round_up(sizeof(RingHeader), page_size())};
  file_.commit(span);
  ForkLock lock;
  header_ = std::make_unique<Mapping>(file_, span);
  all_rings.insert(this);
}

Ring::~Ring() {
  ForkLock lock;
  close_file();
  all_rings.erase(this);
}

void Ring::before_fork() {
  ForkLock::mutex().lock();  // Its own handler comes later, and the rings must not change between.
  // Detaching may drop the last reference to that ring, and so change the set.
  for (auto it = all_rings.begin(); it != all_rings.end();) (*it++)->share_with_child();
}

void Ring::after_fork_in_parent() {
  const int forks_errno = errno;
  for (Ring* ring : all_rings) ring->mark_.drop();
  tidy_later();
  ForkLock::mutex().unlock();
  errno = forks_errno;
}

void Ring::after_fork_in_child() {
  is_tidying = false;
  while (Mapping::free_some_parked()) {
  }
  for (Ring* ring : all_rings) {
    ring->mark_.inherit();
    ring->close_file();
  }
}

void Ring::tidy_later() noexcept {
  static const auto has_work = [] {
    return Mapping::has_parked() || inherited_bytes >= kLeastBytesToWatch;
  };
  if (is_tidying || !has_work()) return;
  is_tidying = 0 == start_quiet_thread([](void*) -> void* {
                 for (bool hurry = false;;) {
                   std::this_thread::sleep_for(std::chrono::milliseconds(hurry ? 1 : 200));
                   ForkLock lock;
                   hurry = Mapping::free_some_parked();
                   reclaim_inherited();
                   if (!(is_tidying = has_work())) return nullptr;
                 }
               });
}

void Ring::share_with_child() noexcept {
  if (!is_open() || leases_.empty()) return;
  const auto keep_alive = shared_from_this();
  if (!prepare_fork() || leases_.empty()) return;
  make_views_private();
  if (mark_.place(file_, fork_count_++)) return;
  // We will not learn when this child ends, so it gets pages that do not show the file.
  for (const auto& [address, lease] : leases_) {
    if (lease->view->is_private()) {
      lease->view->copy_pages(lease->span);
    } else {
      unguarded_forks_ = fork_count_;
    }
  }
}

void Ring::make_views_private() noexcept {
  // The leases of one view are neighbours in the map.
  for (auto it = leases_.begin(); it != leases_.end();) {
    const std::shared_ptr<Mapping>& view = it->second->view;
    const Span first = it->second->span;
    it = leases_.lower_bound(address_of(view->at(view->span().end())));
    const Span last = std::prev(it)->second->span;
    // Later leases need the file's own pages, and so get a new view.
    const auto cached = views_.find(view->span().end());
    if (cached != views_.end() && cached->second == view) views_.erase(cached);
    view->shrink_to({first.offset, last.end() - first.offset});
    view->make_private(file_);
  }
}

void Ring::detach_leases() noexcept {
  if (leases_.empty()) return;
  const auto keep_alive = shared_from_this();
  make_views_private();
  for (auto it = leases_.begin(); it != leases_.end();) {
    SpanLease& lease = *(it++)->second;
    if (!lease.view->is_private()) continue;
    const bool is_inherited = lease.first_fork < unguarded_forks_ ||
                              (lease.first_fork < fork_count_ &&
                               ForkMark::any_held(file_, lease.first_fork, fork_count_));
    lease.view->copy_pages(lease.span);
    lease.ring.reset();
    forget(lease);
    if (!is_inherited) try_take_back(lease.span);
  }
}

Ring::Leases::node_type Ring::forget(SpanLease& lease) noexcept {
  leased_bytes_ -= lease.span.size;
  return leases_.extract(address_of(lease.data()));
}

void Ring::release(SpanLease& lease) noexcept {
  Leases::node_type node = forget(lease);
  if (is_open() && lease.first_fork < fork_count_) {
    lease.view.reset();
    node.key() =
        lease.first_fork < unguarded_forks_ ? kForEver : forks_key(lease.first_fork, fork_count_);
    inherited_.insert(std::move(node));
    inherited_bytes += lease.span.size;
    reclaim();
    tidy_later();
  } else {
    if (is_open()) try_take_back(lease.span);
    delete &lease;
  }
  if (leases_.empty()) last_lease_ended();
}

void Ring::try_take_back(Span span) noexcept {
  try {
    take_back(span);
  } catch (const std::bad_alloc&) {
    // The span is in nobody's books. The next writer is offered all such spans.
  }
}

void Ring::reclaim() noexcept {
  for (auto it = inherited_.begin(); it != inherited_.end() && it->first != kForEver;) {
    const auto next = inherited_.upper_bound(it->first);
    if (!ForkMark::any_held(file_, it->first >> 32, it->first & UINT32_MAX)) {
      for (; it != next; it = inherited_.erase(it)) {
        try_take_back(it->second->span);
        inherited_bytes -= it->second->span.size;
        delete it->second;
      }
    }
    it = next;
  }
}

void Ring::reclaim_inherited() noexcept {
  for (auto it = all_rings.begin(); it != all_rings.end();) {
    Ring* ring = *it++;
    if (ring->inherited_.empty()) continue;
    // Another thread may be destroying it, and waiting for the lock.
    if (const auto alive = ring->weak_from_this().lock()) ring->reclaim();
  }
}

void Ring::close_file() noexcept {
  // The children's mappings keep these pages, and free them.
  for (const auto& [forks, lease] : inherited_) {
    inherited_bytes -= lease->span.size;
    delete lease;
  }
  inherited_.clear();
  views_.clear();
  header_.reset();
  file_ = SharedFile();
}

Channel Ring::returns() const {
  return {&header().returns, header().return_buffer, sizeof header().return_buffer};
}

std::vector<Span> Ring::segments() const {
  return {header().segments, header().segments + header().segment_count};
}

std::vector<Span> Ring::spans_in_use() const {
  std::vector<Span> spans;
  for (const auto& [address, lease] : leases_) spans.push_back(lease->span);
  for (const auto& [forks, lease] : inherited_) spans.push_back(lease->span);
  return spans;
}

bool Ring::add_segment(uint64_t size) {
  const uint32_t count = header().segment_count;
  const Span last = count == 0 ? header_->span() : header().segments[count - 1];
  // The gap keeps free spans of two segments from merging.
  const Span segment{last.end() + page_size(), round_up(size, page_size())};
  if (count == RingHeader::kMaxSegments || segment.end() > stash_zone_.offset) return false;
  views_.emplace(segment.end(), std::make_shared<Mapping>(file_, segment));
  header().segments[count] = segment;
  header().segment_count = count + 1;
  return true;
}

std::shared_ptr<Mapping> Ring::view_of(Span span) {
  const auto mapped = views_.lower_bound(span.end());
  if (mapped != views_.end() && mapped->second->span().offset <= span.offset) return mapped->second;
  for (const Span segment : segments()) {
    if (segment.offset <= span.offset && span.end() <= segment.end()) {
      try {
        auto view = std::make_shared<Mapping>(file_, segment);
        return views_[segment.end()] = std::move(view);
      } catch (const Shortage&) {
        drop_views();
        return std::make_shared<Mapping>(file_, span);
      }
    }
  }
  throw std::logic_error("shmloader was handed a span outside its ring");
}

bool Ring::drop_views() noexcept {
  const size_t before = views_.size();
  for (auto it = views_.begin(); it != views_.end();) {
    it = it->second.use_count() == 1 ? views_.erase(it) : std::next(it);
  }
  return views_.size() < before;
}

LeaseRef Ring::lease(Span span, std::shared_ptr<Mapping> view, Tally tally) {
  auto lease = std::make_unique<SpanLease>(shared_from_this(), std::move(view), span);
  leases_.emplace(address_of(lease->data()), lease.get());
  leased_bytes_ += span.size;
  if (tally) *tally += span.size;
  lease->tally = std::move(tally);
  return LeaseRef(lease.release());
}

LeaseRef Ring::find_lease(const char* data) const {
  const auto it = leases_.find(address_of(data));
  if (it == leases_.end() || it->second->first_fork < fork_count_) return {};
  return it->second->try_retain() ? LeaseRef(it->second) : LeaseRef();
}

Span Ring::surrender(LeaseRef reference) {
  const std::unique_ptr<SpanLease> lease(static_cast<SpanLease*>(reference.leak()));
  forget(*lease);
  return lease->span;
}

}  // namespace shmloader
