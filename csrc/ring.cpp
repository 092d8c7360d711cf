#include "ring.h"

#include <pthread.h>

#include <set>

#include "fork_lock.h"

namespace shmloader {
namespace {

auto& all_rings = *new std::set<Ring*>;

}  // namespace

class Ring::SpanLease final : public Lease {
 public:
  SpanLease(std::shared_ptr<Ring> owner, std::shared_ptr<Mapping> mapping, Span where)
      : Lease(mapping->at(where.offset), where.size),
        ring(std::move(owner)),
        view(std::move(mapping)),
        span(where) {}

  std::shared_ptr<Ring> ring;  // Null once detached.
  const std::shared_ptr<Mapping> view;
  const Span span;

 private:
  void end() noexcept override {
    ForkLock lock;
    if (ring) {
      ring->forget(*this);
      ring->take_back(span);
    } else {
      view->discard(span);
    }
    delete this;
  }
};

Ring::Ring(SharedFile file) : file_(std::move(file)) {
  static const int registered =
      pthread_atfork(before_fork, [] { ForkLock::mutex().unlock(); }, after_fork_in_child);
  if (registered != 0) throw std::bad_alloc();
  const Span span{0, round_up(sizeof(RingHeader), page_size())};
  file_.commit(span);
  ForkLock lock;
  header_ = std::make_unique<Mapping>(file_, span);
  all_rings.insert(this);
}

Ring::~Ring() {
  ForkLock lock;
  all_rings.erase(this);
}

void Ring::before_fork() {
  ForkLock::mutex().lock();
  // Detaching may drop the last reference to that ring, and so change the set.
  for (auto it = all_rings.begin(); it != all_rings.end();) (*it++)->detach_leases();
}

void Ring::after_fork_in_child() {
  new (&ForkLock::mutex()) std::recursive_mutex;  // Its owner was a thread of the parent.
  for (Ring* ring : all_rings) ring->close_file();
}

void Ring::close_file() {
  drop_views();
  header_.reset();
  file_ = SharedFile();
}

Channel Ring::returns() const {
  return {&header().returns, header().return_buffer, sizeof header().return_buffer};
}

std::vector<Span> Ring::segments() const {
  return {header().segments, header().segments + header().segment_count};
}

std::vector<Span> Ring::leased_spans() const {
  std::vector<Span> spans = stranded_;
  for (const auto& entry : leases_) spans.push_back(entry.second->span);
  return spans;
}

bool Ring::add_segment(uint64_t size) {
  const uint32_t count = header().segment_count;
  const Span last = count == 0 ? header_->span() : header().segments[count - 1];
  // The gap keeps free spans of two segments from merging.
  const Span segment{last.end() + page_size(), round_up(size, page_size())};
  if (count == RingHeader::kMaxSegments || segment.end() > file_.size()) return false;
  views_[segment.end()] = std::make_shared<Mapping>(file_, segment);
  header().segments[count] = segment;
  header().segment_count = count + 1;
  return true;
}

const std::shared_ptr<Mapping>& Ring::view_of(Span span) {
  const auto mapped = views_.lower_bound(span.end());
  if (mapped != views_.end() && mapped->second->span().offset <= span.offset) return mapped->second;
  for (const Span segment : segments()) {
    if (segment.offset <= span.offset && span.end() <= segment.end()) {
      auto view = std::make_shared<Mapping>(file_, segment);
      return views_[segment.end()] = std::move(view);
    }
  }
  throw std::logic_error("shmloader was handed a span outside its ring");
}

LeaseRef Ring::lease(Span span) {
  auto lease = std::make_unique<SpanLease>(shared_from_this(), view_of(span), span);
  leases_.emplace(lease->data(), lease.get());
  leased_bytes_ += span.size;
  return LeaseRef(lease.release());
}

LeaseRef Ring::find_lease(const char* data) const {
  const auto it = leases_.find(data);
  return it != leases_.end() && it->second->try_retain() ? LeaseRef(it->second) : LeaseRef();
}

void Ring::forget(SpanLease& lease) {
  leases_.erase(lease.data());
  leased_bytes_ -= lease.span.size;
}

Span Ring::surrender(LeaseRef reference) {
  const std::unique_ptr<SpanLease> lease(static_cast<SpanLease*>(reference.leak()));
  forget(*lease);
  return lease->span;
}

void Ring::detach_leases() noexcept {
  if (leases_.empty()) return;
  const auto keep_alive = shared_from_this();
  while (!leases_.empty()) {
    // The leases of one view are neighbours in the map.
    const std::shared_ptr<Mapping> view = leases_.begin()->second->view;
    const Span first = leases_.begin()->second->span;
    const Span last = std::prev(leases_.lower_bound(view->at(view->span().end())))->second->span;
    views_.erase(view->span().end());
    view->shrink_to({first.offset, last.end() - first.offset});
    const bool is_private = view->make_private(file_);
    while (!leases_.empty() && leases_.begin()->second->view == view) {
      SpanLease& lease = *leases_.begin()->second;
      if (is_private) view->copy_pages(lease.span);
      lease.ring.reset();
      forget(lease);
      if (is_private) {
        take_back(lease.span);
      } else {
        stranded_.push_back(lease.span);
      }
    }
  }
}

}  // namespace shmloader
