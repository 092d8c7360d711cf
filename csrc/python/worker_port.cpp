#include "python/ports.h"
// Python.h comes first.
#include "cpython/leaf_memory.h"
#include "python/objects.h"
#include "worker/cpu_clock.h"
#include "worker/lifeline.h"
#include "worker/stack_requests.h"

namespace shmloader {
namespace {

class WorkerPort {
 public:
  explicit WorkerPort(PyObject* arguments) {
    int link_fd, ring_fd, bell, consumer;
    py::parse(arguments, "iiii", &link_fd, &ring_fd, &bell, &consumer);
    link_ = new Link(Side::kWorker, SharedFile(Fd(link_fd)), Fd(bell));
    link_->status().begun = true;
    worker_ring() = std::make_shared<RingWriter>(SharedFile(Fd(ring_fd)));
    die_with_consumer(consumer, *link_);
    meet_signals_for(consumer, *link_, PyErr_SetInterrupt);
  }

  py::Ref next_task(PyObject*) {
    Status& status = link_->status();
    if (!status.started.exchange(true)) cpu_clock_ = CpuClock();
    const double idle_since = monotonic_seconds();
    while (is_worker() && wait_for_task()) {
      const std::string message = link_->receive().value();
      const MessageHeader header = header_of(message);
      const py::Ref body = body_of(header, std::string_view(message).substr(sizeof header));
      if (header.ticket >= 0 && !status.claim(static_cast<uint64_t>(header.ticket))) continue;
      worker_ring()->collect_returns();
      status.interrupted = false;
      busy_since_ = monotonic_seconds();
      add(status.idle_s, busy_since_ - idle_since);
      return py::Ref(Py_BuildValue("LLO", header.kind, header.id, body.get()));
    }
    return py::none();
  }

  py::Ref stop_flag(PyObject*) { return py::memory_view(bytes_of(link_->status().stop)); }

  py::Ref begin_cleanup(PyObject*) {
    Status& status = link_->status();
    status.cleaning_up = true;  // First, because the consumer sets kDie and then reads this.
    if (status.on_sigterm == OnSigterm::kDie) status.cleaning_up = false;
    return py::boolean(status.cleaning_up);
  }

  py::Ref has_task(PyObject*) { return py::boolean(Link::wait_for_message({link_}, 0) == 0); }

  py::Ref note_sample(PyObject* position) {
    link_->status().sample_number = PyLong_AsLongLong(position) + 1;
    return py::none();
  }

  py::Ref on_stack_request(PyObject* callback) {
    static PyObject* const write_stack = py::Ref::borrow(callback).release();
    stack_requests::listen(link_->status().stack_wanted, [] {
      if (!Py_IsInitialized()) return;
      const PyGILState_STATE state = PyGILState_Ensure();
      if (stack_requests::claim()) Py_DecRef(PyObject_CallNoArgs(write_stack));
      PyErr_Clear();
      PyGILState_Release(state);
    });
    return py::none();
  }

  py::Ref handle_signal(PyObject* arguments) {
    int number;
    py::parse(arguments, "i", &number);
    install_handler(number);
    return py::none();
  }

  py::Ref publish(PyObject* arguments) {
    MessageHeader header{};
    PyObject* collector;
    auto& [began_at, fetch_s, collate_s] = header.timing;
    py::parse(arguments, "LLOddd", &header.kind, &header.id, &collector, &began_at, &fetch_s,
              &collate_s);
    if (!is_worker()) return py::boolean(false);
    const objects::Packed packed = objects::pack_into_ring(collector, *worker_ring());
    header.busy_s = monotonic_seconds() - busy_since_;
    Status& status = link_->status();
    // A worker that loads several batches at once has been on this one since it sent the last.
    busy_since_ += header.busy_s;
    add(status.fetch_s, fetch_s);
    add(status.collate_s, collate_s);
    add(status.handoff_s, std::max(0.0, header.busy_s - fetch_s - collate_s));
    const CpuClock::Split split = cpu_clock_.add_busy(header.busy_s);
    add(status.cpu_s, split.cpu_s);
    add(status.blocked_s, split.blocked_s);
    status.results.fetch_add(1, std::memory_order_relaxed);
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

  static py::Ref body_of(const MessageHeader& header, std::string_view rest) {
    if (header.stashed.size == 0) return py::bytes(rest);
    py::Ref body(PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(header.stashed.size)));
    worker_ring()->unstash(header.stashed, PyBytes_AsString(body.get()));
    return body;
  }

  // Returns false when the worker should exit.
  bool wait_for_task() {
    for (;;) {
      int result = Link::kInterrupted;
      py::without_gil([&] { result = link_->wait_for_task(); });
      if (result == Link::kAskedToTrim) {
        worker_ring()->collect_returns();
        return_freed_memory();
      } else if (result != Link::kInterrupted) {
        return result != Link::kHungUp;
      }
      py::check(PyErr_CheckSignals());
    }
  }

  Link* link_;  // Never freed: the signal handlers and the lifeline thread use it to the end.
  const pid_t pid_ = getpid();
  double busy_since_ = monotonic_seconds();
  CpuClock cpu_clock_;
};

}  // namespace

void add_worker_class(PyObject* module) {
  using Port = py::Class<WorkerPort>;
  static PyMethodDef methods[] = {
      Port::method<&WorkerPort::next_task>("next_task"),
      Port::method<&WorkerPort::has_task>("has_task"),
      Port::method<&WorkerPort::note_sample, METH_O>("note_sample"),
      Port::method<&WorkerPort::stop_flag>("stop_flag"),
      Port::method<&WorkerPort::begin_cleanup>("begin_cleanup"),
      Port::method<&WorkerPort::on_stack_request, METH_O>("on_stack_request"),
      Port::method<&WorkerPort::handle_signal>("handle_signal"),
      Port::method<&WorkerPort::publish>("publish"),
      {}};
  Port::add_to(module, "shmloader._C.WorkerPort", methods);
}

}  // namespace shmloader
