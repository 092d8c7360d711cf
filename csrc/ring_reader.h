// The consumer's side of a ring. It owns the ring, which outlives any one writer.
#pragma once

#include <optional>

#include "extents.h"
#include "ring.h"

namespace shmloader {

class RingReader final : public Ring {
 public:
  struct Usage {
    uint64_t total_bytes, leased_bytes;
  };

  explicit RingReader(uint64_t initial_bytes);

  int fd() const { return file().fd(); }
  // Whether users may be given ring memory. Safe forks rest on Linux's copy-on-write and hole
  // punching, so the portable path copies every leaf out on arrival.
  // So does a process in which kept batches pin many mappings, one from each fork that they met.
  bool lends_spans() const {
    return lends_spans_ && Mapping::private_count() < kMostPinnedMappings;
  }
  Usage usage() const;

  // Offers all that is not leased to a new writer, which keeps about `depth` batches in flight.
  // Returns the number that accept() needs.
  uint64_t attach(uint64_t depth);
  // Takes back the spans that the writer had. It must be dead.
  void detach();
  // Leases a span that the attached writer published.
  LeaseRef accept(Span span, uint64_t attachment);
  // Tells the ring how large batches are, and sends on returns that had found no room.
  void note_batch(uint64_t bytes);
  void begin_epoch();
  // Frees all but the leased spans, and each of those when its lease ends.
  void close();

 private:
  static constexpr uint64_t kMostPinnedMappings = 256;

  void take_back(Span span) noexcept override;
  Extents cold_spans() const;
  void return_span(Span span, bool warm);

  const bool lends_spans_;
  const uint64_t initial_bytes_;
  bool closed_ = false;
  uint64_t attachment_ = 0;
  std::optional<Sender> returns_;  // While a writer is attached.
  Extents warm_;                   // Has pages and is not leased, though it may be in flight.

  // A returned span keeps its pages while warm_ is within a few batches, plus what this epoch had
  // to commit again after giving it back: a loop that holds several batches at once stops paying.
  uint64_t depth_ = 0;
  uint64_t batch_bytes_ = 0;
  uint64_t punched_bytes_ = 0;
  uint64_t regrown_bytes_ = 0;
};

}  // namespace shmloader
