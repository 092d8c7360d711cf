// The worker's side of a ring: allocates spans, and grows the ring when none fits.
#pragma once

#include "ipc/ring.h"
#include "memory/extents.h"

namespace shmloader {

class RingWriter final : public Ring {
 public:
  // Starts with no space; the reader returns what earlier writers left free.
  explicit RingWriter(SharedFile file) : Ring(std::move(file)), returns_(returns()) {}

  // Committed, page-aligned memory. Empty if the file can hold no more (`ulimit -f`, a full
  // /dev/shm) or this is a forked child. Throws Shortage if memory has run out.
  LeaseRef allocate(uint64_t size);
  // The live allocation that starts at `data`, if any.
  LeaseRef find(const char* data) const;
  // Whether nothing but `lease` can reach its span. Hold ForkLock from here to publish().
  bool can_publish(const LeaseRef& lease) const;
  // Gives the span to the reader, which must be told of it.
  Span publish(LeaseRef lease);
  // Takes in what the reader has sent: spans, and requests to shrink.
  void collect_returns();
  // Reads the oldest unread result of RingReader::stash.
  void unstash(Span span, char* to);

 private:
  void take_back(Span span) override;
  bool prepare_fork() noexcept override;
  bool grow(uint64_t size);
  bool commit(Span span);

  Receiver returns_;
  Extents free_;
  Extents warm_;   // The part of free_ that has pages.
  Extents ready_;  // Has pages, and page tables in this process; free or not.
};

}  // namespace shmloader
