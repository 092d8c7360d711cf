// The consumer's side of a ring. It owns the ring, which outlives any one writer.
#pragma once

#include <deque>
#include <optional>

#include "ipc/ring.h"
#include "memory/extents.h"

namespace shmloader {

class RingReader final : public Ring {
 public:
  struct Usage {
    uint64_t spare_bytes;  // Have pages, and are not leased.
    uint64_t batch_count;  // Of all that the ring has carried.
  };

  explicit RingReader(uint64_t initial_bytes);

  int fd() const;
  // Whether users may be given ring memory. Safe forks rest on Linux's copy-on-write and hole
  // punching, so the portable path copies every leaf out on arrival.
  // So does a process in which kept batches pin many mappings, one from each fork that they met.
  bool lends_spans() const {
    return lends_spans_ && Mapping::private_count() < kMostPinnedMappings;
  }
  Usage usage();

  // Offers all that is not in use to a new writer, which keeps about `depth` batches in flight.
  // Its leases are counted in `tally`. Returns the number that accept() needs.
  uint64_t attach(uint64_t depth, Tally tally);
  // Takes back the spans that the writer had. It must be dead.
  void detach() noexcept;
  // Leases a span that the attached writer published.
  LeaseRef accept(Span span, uint64_t attachment);
  // Tells the ring how large batches are, and sends on returns that had found no room.
  void note_batch(uint64_t bytes);
  void begin_epoch();
  // Puts bytes where the writer can read them without our help. It must read each, in order.
  std::optional<Span> stash(std::string_view bytes);
  // Gives the spare pages back to the OS. An attached writer does it before its next task.
  void shrink();
  // Frees all but the spans in use, and each of those when its use ends.
  void close() noexcept;

 private:
  static constexpr uint64_t kMostPinnedMappings = 256;

  void take_back(Span span) override;
  bool prepare_fork() noexcept override { return lends_spans_; }
  void last_lease_ended() noexcept override;
  uint64_t warm_limit();
  Extents cold_spans() const;
  void return_span(Span span, bool warm);
  void forget_read_stashes();
  void punch_stash() noexcept;

  const bool lends_spans_;
  const uint64_t initial_bytes_;
  bool closed_ = false;
  bool is_shrunk_ = false;  // Until the next batch, returned spans keep no pages.
  uint64_t attachment_ = 0;
  Tally tally_;
  std::optional<Sender> returns_;  // While a writer is attached.
  Extents warm_;                   // Has pages and is not leased, though it may be in flight.

  // A returned span keeps its pages while warm_ is within a few batches, plus what this epoch had
  // to commit again after giving it back: a loop that holds several batches at once stops paying.
  uint64_t depth_ = 0;
  uint64_t batch_count_ = 0;
  uint64_t peak_bytes_[2] = {};  // The largest batch of this run of batches, and of the one before.
  uint64_t punched_bytes_ = 0;
  uint64_t regrown_bytes_ = 0;

  Extents free_stash_;
  std::deque<Span> unread_stashes_;
  uint64_t stashes_read_ = 0;
  uint64_t stash_bytes_ = 0;  // Of the zone, from its start, that may have pages.
};

}  // namespace shmloader
