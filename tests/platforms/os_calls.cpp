// Checks, without Python, each thing that differs between kernels, processors and page sizes.
// Usage: os_calls [the page size to expect]
#include <dlfcn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <thread>

#include "memory/import_table.h"
#include "require.h"
#include "wire/parcel.h"
#include "worker/consumer_watch.h"
#include "worker/lifeline.h"

namespace {

using namespace shmloader;

template <class Body>
pid_t start_child(Body body) {
  const pid_t child = fork();
  REQUIRE(child >= 0);
  if (child != 0) return child;
  alarm(60);
  body();
  _exit(0);
}

int status_of(pid_t child) {
  int status;
  REQUIRE(waitpid(child, &status, 0) == child);
  return status;
}

struct SocketPair {
  SocketPair() {
    int ends[2];
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    near = Fd(ends[0]);
    far = Fd(ends[1]);
  }
  Fd near, far;
};

void tell(const Fd& end) { REQUIRE(write(end.get(), "", 1) == 1); }
void await(const Fd& end) {
  char byte;
  REQUIRE(read(end.get(), &byte, 1) == 1);
}

struct Rings {
  ~Rings() { reader->close(); }

  // Sends `size` bytes of `value` through the ring.
  Unpacked carry(uint64_t size, char value) {
    std::string bytes(size, value);
    const std::vector<Leaf> leaves = {
        {Leaf::kTensor, 0, 1, bytes.data(), {static_cast<int64_t>(size)}, {1}, 1}};
    return Unpacked(Packer(leaves, writer.get()).pack(), reader.get(), attachment);
  }

  const std::shared_ptr<RingReader> reader = std::make_shared<RingReader>(0);
  const Tally tally = std::make_shared<Tally::element_type>(0);
  const uint64_t attachment = reader->attach(4, tally);
  const std::shared_ptr<RingWriter> writer =
      std::make_shared<RingWriter>(SharedFile(Fd(dup(reader->fd()))));
};

bool is_all(const char* data, uint64_t size, char value) {
  return std::string_view(data, size) == std::string(size, value);
}

void leaves_of_eight_pages_are_lent_and_share_no_page() {
  Rings rings;
  const uint64_t limit = 8 * page_size();
  for (const uint64_t size : {limit - 1, limit, limit + 1}) {
    const LeaseRef kept = rings.carry(size, 'k').storages[0].lease;
    const bool is_lent = size >= limit && rings.reader->lends_spans();
    REQUIRE(*rings.tally == (is_lent ? round_up(size, page_size()) : 0));
    rings.carry(size, 'x');
    rings.reader->shrink();  // Punches the neighbours.
    rings.writer->collect_returns();
    REQUIRE(is_all(kept->data(), size, 'k'));
  }
}

void stashed_tasks_arrive_whole() {
  Rings rings;
  std::vector<std::pair<Span, char>> stashed;
  for (const uint64_t size : {uint64_t{7}, page_size(), 3 * page_size() + 1}) {
    const auto value = static_cast<char>(0xF0 + stashed.size());
    stashed.emplace_back(rings.reader->stash(std::string(size, value)).value(), value);
  }
  for (const auto& [span, value] : stashed) {
    std::string task(span.size, '\0');
    rings.writer->unstash(span, task.data());
    REQUIRE(is_all(task.data(), span.size, value));
  }
}

// For a batch that the consumer keeps, and for memory that a worker has been lent.
void a_fork_parts_the_writes_of_parent_and_child(bool in_worker) {
  Rings rings;
  const uint64_t size = 9 * page_size(), half = size / 2;
  LeaseRef lease =
      in_worker ? rings.writer->allocate(size) : rings.carry(size, 0).storages[0].lease;
  char* const data = lease->data();
  std::memset(data, 'a', size);
  const SocketPair turns;
  const pid_t child = start_child([&] {
    std::memset(data, 'c', half);
    tell(turns.far);
    await(turns.far);
    REQUIRE(is_all(data, half, 'c') && is_all(data + half, size - half, 'a'));
  });
  await(turns.near);
  REQUIRE(is_all(data, size, 'a'));
  std::memset(data + half, 'p', page_size());
  lease = LeaseRef();
  for (int n = 0; n < 20; ++n) rings.carry(size, 'x');
  tell(turns.near);
  REQUIRE(status_of(child) == 0);
}

void a_worker_dies_with_its_consumer(bool by_hanging_up) {
  const pid_t consumer = start_child([] { pause(); });
  SocketPair bell, turns;
  const SharedFile file = Link::create_file(0);
  const pid_t worker = start_child([&] {
    bell.near = Fd();
    die_with_consumer(consumer, *new Link(Side::kWorker, file, std::move(bell.far)));
    tell(turns.far);
    await(turns.far);
    tell(turns.far);
    pause();
  });
  await(turns.near);
  tell(bell.near);  // A wake-up is no hang-up.
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
  turns.far = Fd();
  tell(turns.near);
  await(turns.near);
  by_hanging_up ? void(bell.near = Fd()) : void(kill(consumer, SIGKILL));
  const int status = status_of(worker);
  REQUIRE(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
  kill(consumer, SIGKILL);
  status_of(consumer);
}

// qemu-user has a handler of its own for a signal that would end the process, so it gets ignored.
void a_handler_for_sigterm_is_seen() {
  signal(SIGTERM, [](int) {});
  REQUIRE(catches_sigterm(getpid()));
  signal(SIGTERM, SIG_IGN);
  REQUIRE(!catches_sigterm(getpid()));
  signal(SIGTERM, SIG_DFL);
}

void imports_are_rerouted() {
#if defined(__linux__) && defined(__GLIBC__)
  void* library = dlopen("libimporter.so", RTLD_NOW);
  REQUIRE(library != nullptr);
  using Function = int (*)();
  const auto call = reinterpret_cast<Function>(dlsym(library, "call_getpid"));
  const auto address = reinterpret_cast<Function (*)()>(dlsym(library, "address_of_getppid"));
  const Function replacement = [] { return -7; };
  for (const char* name : {"getpid", "getppid"}) {
    REQUIRE(reroute_import("libimporter.so", name, reinterpret_cast<void*>(replacement)));
  }
  REQUIRE(call() == -7 && address() == replacement && getpid() > 0);
#endif
  REQUIRE(!reroute_import("libimporter.so", "getuid", nullptr));
}

}  // namespace

int main(int count, char** arguments) {
  alarm(120);
  REQUIRE(count == 1 || std::to_string(page_size()) == arguments[1]);
  leaves_of_eight_pages_are_lent_and_share_no_page();
  stashed_tasks_arrive_whole();
  for (const bool choice : {false, true}) {
    a_fork_parts_the_writes_of_parent_and_child(choice);
    a_worker_dies_with_its_consumer(choice);
  }
  a_handler_for_sigterm_is_seen();
  imports_are_rerouted();
  std::printf("the OS calls passed with pages of %d KiB\n", static_cast<int>(page_size() >> 10));
}
