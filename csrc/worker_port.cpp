#include "ports.h"
// Python.h comes first.
#include "arrays.h"
#include "leaf_memory.h"
#include "lifeline.h"
#include "objects.h"

namespace shmloader {
namespace {

class WorkerPort {
 public:
  explicit WorkerPort(PyObject* arguments) {
    int link_fd, ring_fd, bell, consumer;
    py::parse(arguments, "iiii", &link_fd, &ring_fd, &bell, &consumer);
    link_ = new Link(Side::kWorker, SharedFile(Fd(link_fd)), Fd(bell));
    worker_ring() = std::make_shared<RingWriter>(SharedFile(Fd(ring_fd)));
    die_with_consumer(consumer, *link_);
    install_signal_handlers(consumer, *link_);
    keep_freed_memory();
  }

  py::Ref next_task(PyObject*) {
    Status& status = link_->status();
    status.started = true;
    const double idle_since = monotonic_seconds();
    while (is_worker() && wait(&Link::wait_for_task)) {
      const std::string message = link_->receive().value();
      MessageHeader header;
      std::memcpy(&header, message.data(), sizeof header);
      if (header.ticket >= 0 && !status.claim(static_cast<uint64_t>(header.ticket))) continue;
      busy_since_ = monotonic_seconds();
      add(status.idle_s, busy_since_ - idle_since);
      py::Ref body = py::bytes(std::string_view(message).substr(sizeof header));
      return py::Ref(Py_BuildValue("LLO", header.kind, header.id, body.get()));
    }
    return py::none();
  }

  py::Ref publish(PyObject* arguments) {
    MessageHeader header{};
    PyObject *collector, *skeleton;
    double fetch_s, collate_s;
    py::parse(arguments, "LLOSdd", &header.kind, &header.id, &collector, &skeleton, &fetch_s,
              &collate_s);
    if (!is_worker()) return py::boolean(false);
    const objects::Packed packed = objects::pack(collector, skeleton, worker_ring().get());
    arrays::note_batch(packed.sent_in_place);
    header.busy_s = monotonic_seconds() - busy_since_;
    Status& status = link_->status();
    add(status.fetch_s, fetch_s);
    add(status.collate_s, collate_s);
    add(status.handoff_s, std::max(0.0, header.busy_s - fetch_s - collate_s));
    link_->send(bytes_of(header), packed.message);
    // From here on the message is on its way, so no failure may make Python send another.
    py::without_gil([&] {
      while (link_->wait_until_sent() == Link::kInterrupted) {
      }
    });
    return py::boolean(packed.overflowed);
  }

 private:
  // False in a process that the dataset forked and that came back into the worker's loop.
  bool is_worker() const { return getpid() == pid_; }

  static void add(std::atomic<double>& total, double seconds) {
    total.store(total.load(std::memory_order_relaxed) + seconds, std::memory_order_relaxed);
  }

  // Returns false when the worker should exit.
  bool wait(int (Link::*until)()) {
    for (;;) {
      int result = Link::kInterrupted;
      py::without_gil([&] { result = (link_->*until)(); });
      if (result != Link::kInterrupted) return result != Link::kHungUp;
      py::check(PyErr_CheckSignals());
    }
  }

  Link* link_;  // Never freed: the signal handlers and the lifeline thread use it to the end.
  const pid_t pid_ = getpid();
  double busy_since_ = monotonic_seconds();
};

}  // namespace

void add_worker_class(PyObject* module) {
  using Port = py::Class<WorkerPort>;
  static PyMethodDef methods[] = {Port::method<&WorkerPort::next_task>("next_task"),
                                  Port::method<&WorkerPort::publish>("publish"),
                                  {}};
  Port::add_to(module, "shmloader._C.WorkerPort", methods);
}

}  // namespace shmloader
