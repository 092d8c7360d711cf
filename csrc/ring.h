// A ring is one sparse shared file from which a worker (RingWriter) hands spans to the consumer
// (RingReader), which hands them back in any order. This is the part that both sides have.
//
// A span has one owner at a time. The two sides share only the segment table and the channel of
// returned spans; each keeps its own books, so a writer's death loses nothing.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "channel.h"
#include "lease.h"
#include "region.h"

namespace shmloader {

// Leaves below this size are copied out on arrival. It bounds the waste of page-sized spans.
inline uint64_t small_leaf_limit() { return 8 * page_size(); }

// The start of the file. Segments follow, each mapped on its own when first used, so that a ring
// reserves no address space in advance and grows without passing a descriptor.
struct RingHeader {
  static constexpr uint32_t kMaxSegments = 256;
  std::atomic<uint32_t> segment_count;  // Its store publishes the entry before it.
  Span segments[kMaxSegments];
  ChannelState returns;
  char return_buffer[24 * 1024];
};

// Reader to writer: this span is yours. A cold one has no pages behind it.
struct ReturnedSpan {
  Span span;
  uint64_t warm;
};

// ForkLock guards all of a ring's state, and any thread may call any method.
//
// Before a fork, every live lease is detached: its pages become private memory at the same address
// and its span goes back to the ring. Parent and child then see ordinary copy-on-write memory.
class Ring : public std::enable_shared_from_this<Ring> {
 public:
  Ring(const Ring&) = delete;
  Ring& operator=(const Ring&) = delete;

 protected:
  explicit Ring(SharedFile file);
  virtual ~Ring();

  class SpanLease;

  // This process is done with `span`.
  virtual void take_back(Span span) noexcept = 0;

  LeaseRef lease(Span span);
  // The live lease that starts at `data`, if any.
  LeaseRef find_lease(const char* data) const;
  // Ends the last reference to one of our leases without calling take_back.
  Span surrender(LeaseRef lease);
  void detach_leases() noexcept;
  // Maps and publishes a new segment, unless the file is too small for it.
  bool add_segment(uint64_t size);
  const std::shared_ptr<Mapping>& view_of(Span span);
  // Unmaps the segments that no lease uses.
  void drop_views() { views_.clear(); }
  void close_file();

  // False after close_file, and in a forked child.
  bool is_open() const { return header_ != nullptr; }
  const SharedFile& file() const { return file_; }
  RingHeader& header() const { return *reinterpret_cast<RingHeader*>(header_->at(0)); }
  Channel returns() const;
  std::vector<Span> segments() const;
  std::vector<Span> leased_spans() const;
  uint64_t leased_bytes() const { return leased_bytes_; }

 private:
  static void before_fork();
  static void after_fork_in_child();
  void forget(SpanLease& lease);

  SharedFile file_;
  std::unique_ptr<Mapping> header_;
  std::map<uint64_t, std::shared_ptr<Mapping>> views_;  // By the segment's end.
  std::map<const char*, SpanLease*> leases_;            // By address.
  uint64_t leased_bytes_ = 0;
  // Spans that could not be made private at a fork. A child may read them, so none is reused.
  std::vector<Span> stranded_;
};

}  // namespace shmloader
