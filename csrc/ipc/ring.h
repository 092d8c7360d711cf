// A ring is one sparse shared file from which a worker (RingWriter) hands spans to the consumer
// (RingReader), which hands them back in any order. This is the part that both sides have.
//
// A span has one owner at a time. The two sides share only the segment table and the channel of
// returned spans; each keeps its own books, so a writer's death loses nothing.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "ipc/channel.h"
#include "memory/fork_mark.h"
#include "memory/lease.h"
#include "memory/region.h"

namespace shmloader {

// Leaves below this size are copied out on arrival. It bounds the waste of page-sized spans.
inline uint64_t small_leaf_limit() { return 8 * page_size(); }

// The start of the file. Segments follow, each mapped on its own when first used, so that a ring
// reserves no address space in advance and grows without passing a descriptor.
struct RingHeader {
  static constexpr uint32_t kMaxSegments = 256;
  std::atomic<uint32_t> segment_count;  // Its store publishes the entry before it.
  Span segments[kMaxSegments];
  std::atomic<uint64_t> stashes_read;  // Writer: how many stashed tasks it is done with.
  ChannelState returns;
  char return_buffer[24 * 1024];
};

// Reader to writer: this span is yours. A cold one has no pages behind it. An empty span means:
// give the pages of all your free spans back to the OS.
struct ReturnedSpan {
  Span span;
  uint64_t warm;
};

// Counts the bytes that one loader's batches hold, in whichever ring.
using Tally = std::shared_ptr<std::atomic<uint64_t>>;

// ForkLock guards all of a ring's state, and any thread may call any method.
//
// Before a fork, the mappings under live leases become copy-on-write at the same address, so that
// parent and child do not see each other's writes. Pages that neither has written still show the
// file. So a span that has met a fork is neither reused nor punched until its lease has ended and
// every child that inherited it is gone.
class Ring : public std::enable_shared_from_this<Ring> {
 public:
  Ring(const Ring&) = delete;
  Ring& operator=(const Ring&) = delete;

 protected:
  explicit Ring(SharedFile file);
  virtual ~Ring();

  // No process needs `span` any more. If this throws, the span is unused until the next writer.
  virtual void take_back(Span span) = 0;
  // Comes first when this process forks. Returns whether a child may use the leases that are left.
  virtual bool prepare_fork() noexcept = 0;
  virtual void last_lease_ended() noexcept {}

  // `view` comes from view_of(span).
  LeaseRef lease(Span span, std::shared_ptr<Mapping> view, Tally tally = nullptr);
  // The live lease that starts at `data`, if there is one and it has met no fork.
  LeaseRef find_lease(const char* data) const;
  // Ends the last reference to one of our leases without calling take_back.
  Span surrender(LeaseRef lease);
  // Copies the pages of each lease into private memory at the same address, and parts it from the
  // ring. A lease whose mapping cannot become private stays as it is. A span that a child still
  // reads drops out of the books, so the ring must not get another writer after this.
  void detach_leases() noexcept;
  // In every ring of this process, takes back the spans whose last child has gone.
  static void reclaim_inherited() noexcept;

  // Maps and publishes a new segment, unless the file is too small for it.
  bool add_segment(uint64_t size);
  // Throws Shortage only if there is no address space for the span itself.
  std::shared_ptr<Mapping> view_of(Span span);
  // Unmaps the segments that no lease uses. Returns whether there were any.
  bool drop_views() noexcept;
  void close_file() noexcept;

  // False after close_file, and in a forked child.
  bool is_open() const { return header_ != nullptr; }
  const SharedFile& file() const { return file_; }
  RingHeader& header() const { return *reinterpret_cast<RingHeader*>(header_->at(0)); }
  Channel returns() const;
  std::vector<Span> segments() const;
  // The end of the file, which holds tasks that are too large for their channel. It may be empty.
  Span stash_zone() const { return stash_zone_; }
  // Those of live leases, and those that a child may still read.
  std::vector<Span> spans_in_use() const;
  size_t lease_count() const { return leases_.size(); }
  uint64_t leased_bytes() const { return leased_bytes_; }

 private:
  class SpanLease;
  using Leases = std::map<uint64_t, SpanLease*>;

  static void before_fork();
  static void after_fork_in_parent();
  static void after_fork_in_child();
  // While a fork has left much memory behind, a thread frees it as soon as it can.
  static void tidy_later() noexcept;
  void share_with_child() noexcept;
  void make_views_private() noexcept;
  Leases::node_type forget(SpanLease& lease) noexcept;
  void release(SpanLease& lease) noexcept;
  void try_take_back(Span span) noexcept;
  void reclaim() noexcept;

  SharedFile file_;
  Span stash_zone_;
  std::unique_ptr<Mapping> header_;
  std::map<uint64_t, std::shared_ptr<Mapping>> views_;  // Of whole segments, by their ends.
  Leases leases_;                                       // By address.
  uint64_t leased_bytes_ = 0;

  // Forks that met a lease are numbered from 0.
  uint64_t fork_count_ = 0;
  uint64_t unguarded_forks_ = 0;  // Of the forks before this one, some child cannot be traced.
  ForkMark mark_;                 // Only during a fork.
  // Leases that have ended, by the forks that they met. Their nodes come from leases_, so that
  // ending a lease needs no memory.
  std::multimap<uint64_t, SpanLease*> inherited_;
};

}  // namespace shmloader
