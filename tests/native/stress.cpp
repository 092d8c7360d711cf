// Stresses the channel, the link and the ring with the queue empty, full and balanced.
// `make test-native` runs it under the sanitizers.
#include <sys/socket.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <random>
#include <thread>

#include "ipc/ring_reader.h"
#include "ipc/ring_writer.h"
#include "ipc/worker_link.h"
#include "require.h"

namespace {

using namespace shmloader;

// Which side dawdles: a slow sender keeps the queue empty, and a slow receiver keeps it full.
enum Pace { kEmpty, kFull, kBalanced };

void dawdle(bool slow, int step) {
  if (slow && step % 8 == 0) std::this_thread::sleep_for(std::chrono::microseconds(50));
}

std::string message_number(int number, size_t most_bytes) {
  std::minstd_rand random(static_cast<unsigned>(number) + 1);
  random.discard(2);
  std::string message(random() % (number % 50 == 0 ? most_bytes : 64), '\0');
  for (char& byte : message) byte = static_cast<char>(random());
  return message;
}

// Both ends use one address for the buffer, so that ThreadSanitizer sees every access to it.
void channel_keeps_order_and_content(Pace pace) {
  constexpr int kCount = 20000;
  ChannelState state{};
  char buffer[251];
  const Channel channel{&state, buffer, sizeof buffer};
  std::thread sending([&] {
    Sender sender(channel);
    for (int n = 0; n < kCount; ++n) {
      dawdle(pace == kEmpty, n);
      sender.flush();
      sender.post(message_number(n, 2000));
    }
    while (sender.has_backlog()) {
      if (!sender.flush()) std::this_thread::yield();
    }
  });
  Receiver receiver(channel);
  for (int n = 0; n < kCount; ++n) {
    dawdle(pace == kFull, n);
    while (receiver.pull(), !receiver.peek()) std::this_thread::yield();
    REQUIRE(receiver.take() == message_number(n, 2000));
  }
  sending.join();
}

void a_message_that_was_cut_short_is_never_delivered() {
  ChannelState state{};
  char buffer[64];
  const Channel channel{&state, buffer, sizeof buffer};
  Sender(channel).post(std::string(100, 'x'));
  Receiver receiver(channel);
  while (receiver.pull()) {
  }
  REQUIRE(receiver.peek() == nullptr);
}

struct Links {
  Links() {
    int bells[2];
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, bells) == 0);
    const SharedFile file = Link::create_file(4096);
    consumer = std::make_unique<Link>(Side::kConsumer, file, Fd(bells[0]));
    worker = std::make_unique<Link>(Side::kWorker, file, Fd(bells[1]));
  }

  std::string next_result() {
    REQUIRE(Link::wait_for_message({consumer.get()}, 30) == 0);  // Else a wake-up was lost.
    return consumer->receive().value();
  }

  std::unique_ptr<Link> consumer, worker;
};

// Some messages are larger than either channel.
void link_loses_no_wake_up(Pace pace) {
  constexpr int kCount = 4000, kAhead = 4;
  Links links;
  std::thread echo([&] {
    for (int n = 0; links.worker->wait_for_task() == 0; ++n) {
      dawdle(pace == kEmpty, n);
      links.worker->send({}, links.worker->receive().value());
      links.worker->wait_until_sent();
    }
  });
  for (int n = -kAhead; n < kCount; ++n) {
    dawdle(pace == kFull, n);
    if (n + kAhead < kCount) links.consumer->send({}, message_number(n + kAhead, 200000));
    if (n >= 0) REQUIRE(links.next_result() == message_number(n, 200000));
  }
  links.consumer->request_stop();
  echo.join();
  links.worker.reset();
  REQUIRE(Link::wait_for_message({links.consumer.get()}, 30) == Link::kHungUp);
}

struct Stamped {
  LeaseRef lease;
  int stamp;

  template <class Action>
  void each_page(Action action) const {
    for (size_t at = 0; at < lease->size(); at += page_size()) {
      action(*reinterpret_cast<int*>(lease->data() + at));
    }
  }
  void check() const {
    each_page([&](int& word) { REQUIRE(word == stamp); });
  }
};

// Spans are kept, and released in any order by other threads, across several writers.
void ring_never_reuses_a_leased_span(Pace pace) {
  constexpr int kWriters = 4, kCount = 1500;
  const auto reader = std::make_shared<RingReader>(pace == kFull ? kMiB : 0);
  const auto tally = std::make_shared<Tally::element_type>(0);
  std::deque<Stamped> kept;
  std::minstd_rand random(1);
  for (int round = 0; round < kWriters; ++round) {
    const uint64_t attachment = reader->attach(4, tally);
    Links links;
    std::thread writing([&] {
      const auto writer = std::make_shared<RingWriter>(SharedFile(Fd(dup(reader->fd()))));
      std::minstd_rand sizes(static_cast<unsigned>(round) + 2);
      for (int n = 0; links.worker->wait_for_task() == 0; ++n) {
        links.worker->receive();
        dawdle(pace == kEmpty, n);
        const LeaseRef scratch = writer->allocate(1 + sizes() % 20000);
        Stamped made{writer->allocate(1 + sizes() % (n % 100 ? 100000 : 4 * kMiB)),
                     round * kCount + n};
        REQUIRE(made.lease && writer->can_publish(made.lease));
        made.each_page([&](int& word) { word = made.stamp; });
        links.worker->send({}, bytes_of(writer->publish(std::move(made.lease))));
      }
    });
    for (int n = 0; n < 8; ++n) links.consumer->send({}, {});
    for (int n = 0; n < kCount; ++n) {
      dawdle(pace == kFull, n);
      Span span;
      std::memcpy(&span, links.next_result().data(), sizeof span);
      links.consumer->send({}, {});
      kept.push_back({reader->accept(span, attachment), round * kCount + n});
      reader->note_batch(span.size);
      kept.back().check();
      if (n % 200 == 0) reader->shrink();
      if (kept.size() > (pace == kEmpty ? 0 : 200)) {
        std::swap(kept.front(), kept[random() % kept.size()]);
        std::thread other([copy = kept.front()] { copy.check(); });
        kept.pop_front();
        other.join();
      }
    }
    links.consumer->request_stop();
    writing.join();
    reader->detach();
  }
  reader->close();
  for (const Stamped& each : kept) each.check();
  kept.clear();
  REQUIRE(reader->usage().spare_bytes == 0 && *tally == 0);
}

}  // namespace

int main() {
  alarm(600);
  a_message_that_was_cut_short_is_never_delivered();
  for (const Pace pace : {kEmpty, kFull, kBalanced}) {
    channel_keeps_order_and_content(pace);
    link_loses_no_wake_up(pace);
    ring_never_reuses_a_leased_span(pace);
  }
  parcels_round_trip();
  threads_need_no_outer_lock();
  std::puts("channel, link, ring, parcels and threads passed");
}
