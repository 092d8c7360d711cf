// Free-threaded Python calls in from any thread with no lock held. ThreadSanitizer judges these.
#include <sys/socket.h>
#include <unistd.h>

#include <thread>

#include "ipc/loans.h"
#include "ipc/ring_reader.h"
#include "ipc/sample_store.h"
#include "ipc/worker_link.h"
#include "memory/headroom.h"
#include "require.h"

namespace {

using namespace shmloader;

constexpr int kThreads = 4;

template <class Body>
void on_each_thread(Body body) {
  std::vector<std::thread> threads;
  for (int number = 0; number < kThreads; ++number) threads.emplace_back(body, number);
  for (std::thread& thread : threads) thread.join();
}

void require_exclusive(char* data, size_t size, int thread) {
  data[0] = data[size - 1] = static_cast<char>(thread);
  std::this_thread::yield();
  REQUIRE(data[0] == thread && data[size - 1] == thread);
}

// One thread makes this process a worker while the others are already loading.
void loans_are_exclusive() {
  const auto reader = std::make_shared<RingReader>(0);
  reader->attach(4, nullptr);
  on_each_thread([&](int thread) {
    for (int n = 0; n < 200; ++n) {
      if (thread == 0 && n == 50) {
        worker_ring() = std::make_shared<RingWriter>(SharedFile(Fd(dup(reader->fd()))));
      }
      const size_t size = kMiB + static_cast<size_t>(n % 7) * 5000;
      const LeaseRef outside = allocate_leaf(size), small = allocate_leaf(100);
      require_exclusive(outside->data(), size, thread);
      require_exclusive(small->data(), 100, thread);
      const loans::Scope scope(n % 2 && worker_ring());
      auto* data = static_cast<char*>(loans::allocate(size, std::malloc));
      require_exclusive(data, size, thread);
      loans::note_sent({{data, size}});
      if (n % 10 == thread) data = static_cast<char*>(loans::reallocate(data, 100));
      REQUIRE(data[0] == thread);
      loans::release(data, std::free);
      if (n % 50 == thread) set_cgroup_limits({{UINT64_MAX / 4, "", "", false}});
    }
  });
  worker_ring() = nullptr;
  reader->close();
}

void a_ring_may_be_closed_while_it_is_used() {
  for (int round = 0; round < 30; ++round) {
    const auto reader = std::make_shared<RingReader>(0);
    reader->attach(4, nullptr);
    on_each_thread([&](int thread) {
      for (int n = 0; n < 10; ++n) {
        if (thread == 0 && n == 5) reader->close();
        if (thread == 1) {
          if (reader->fd() < 0) REQUIRE(reader->usage().spare_bytes == 0);
          continue;
        }
        reader->stash("task");
        reader->note_batch(100);
        reader->begin_epoch();
        reader->shrink();
      }
    });
    REQUIRE(reader->fd() < 0);
  }
}

void senders_share_a_link() {
  constexpr int kCount = 1000;
  int bells[2];
  REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, bells) == 0);
  const SharedFile file = Link::create_file(0);
  Link consumer(Side::kConsumer, file, Fd(bells[0])), worker(Side::kWorker, file, Fd(bells[1]));
  on_each_thread([&](int thread) {
    for (int n = 0; n < kCount; ++n) consumer.send(bytes_of(thread), bytes_of(n));
  });
  for (int next[kThreads] = {}, left = kThreads * kCount; left > 0;) {
    consumer.receive();  // Moves its backlog on.
    if (const std::optional<std::string> message = worker.receive()) {
      int words[2];
      std::memcpy(words, message->data(), sizeof words);
      REQUIRE(words[1] == next[words[0]]++);
      --left;
    }
  }
}

void a_store_keeps_one_whole_entry_for_each_slot() {
  constexpr uint64_t kSlots = 300;
  SampleStore store(SampleStore::create_file(kSlots, 256 * kMiB));
  on_each_thread([&](int thread) {
    for (uint64_t slot = 0; slot < kSlots; ++slot) {
      const size_t size = slot % 100 ? slot + 1 : 17 * page_size();
      REQUIRE(store.add(slot, {std::string(size, static_cast<char>(thread))}));
      const std::string_view entry = store.find(slot).value();
      REQUIRE(entry == std::string(size, entry[0]));
    }
  });
  REQUIRE(store.header().entry_count == kSlots);
}

}  // namespace

void threads_need_no_outer_lock() {
  loans_are_exclusive();
  a_ring_may_be_closed_while_it_is_used();
  senders_share_a_link();
  a_store_keeps_one_whole_entry_for_each_slot();
}
