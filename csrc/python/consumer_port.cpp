#include "python/ports.h"
// Python.h comes first.
#include <fcntl.h>

#include "ipc/worker_link.h"
#include "python/objects.h"

namespace shmloader {
namespace {

struct RingHandle {
  explicit RingHandle(PyObject* arguments) {
    unsigned long long initial_bytes;
    py::parse(arguments, "K", &initial_bytes);
    py::without_gil([&] { ring = std::make_shared<RingReader>(initial_bytes); });
  }
  ~RingHandle() { ring->close(); }

  py::Ref fileno(PyObject*) { return py::Ref(PyLong_FromLong(ring->fd())); }

  py::Ref usage(PyObject*) {
    const auto [spare, batches] = ring->usage();
    return py::Ref(
        Py_BuildValue("LL", static_cast<long long>(spare), static_cast<long long>(batches)));
  }

  py::Ref link_size(PyObject*) { return py::Ref(PyLong_FromUnsignedLongLong(link_bytes)); }

  py::Ref shrink(PyObject*) {
    py::without_gil([&] { ring->shrink(); });
    if (const std::shared_ptr<Link> link = writer.lock()) link->request_trim();
    return py::none();
  }

  py::Ref begin_epoch(PyObject*) {
    ring->begin_epoch();
    return py::none();
  }

  py::Ref close(PyObject*) {
    py::without_gil([&] { ring->close(); });
    return py::none();
  }

  std::shared_ptr<RingReader> ring;
  std::weak_ptr<Link> writer;
  uint64_t link_bytes = 0;
};

struct TallyHandle {
  explicit TallyHandle(PyObject*) {}
  py::Ref bytes(PyObject*) { return py::Ref(PyLong_FromUnsignedLongLong(*tally)); }

  const Tally tally = std::make_shared<Tally::element_type>(0);
};

// A result whose spans are leased, and that is not yet Python objects.
struct Parcel {
  explicit Parcel(PyObject*) { throw std::invalid_argument("only a port makes parcels"); }
  Parcel(std::string received, RingReader& ring, uint64_t attachment)
      : message(std::move(received)) {
    py::without_gil([&] {
      try {
        const auto packed = std::string_view(message).substr(sizeof(MessageHeader));
        unpacked = std::make_unique<Unpacked>(packed, &ring, attachment);
      } catch (...) {
        failure = std::current_exception();  // It is raised at its batch's position.
      }
    });
  }

  py::Ref open(PyObject*) {
    if (failure) std::rethrow_exception(failure);
    const std::unique_ptr<Unpacked> taken = std::move(unpacked);
    if (!taken) throw std::logic_error("this parcel has been opened");
    return objects::decode(std::move(*taken));
  }

  long long payload_bytes() const {
    if (!unpacked) return 0;
    return static_cast<long long>(unpacked->payload_bytes) - unpacked->leaves.back().sizes[0];
  }

  const std::string message;
  std::unique_ptr<Unpacked> unpacked;
  std::exception_ptr failure;
};

class ConsumerPort {
 public:
  explicit ConsumerPort(PyObject* arguments) {
    PyObject *ring, *tally;
    unsigned long long depth, task_bytes;
    int bell;
    py::parse(arguments, "OOKKi", &ring, &tally, &depth, &task_bytes, &bell);
    Fd own_bell(fcntl(bell, F_DUPFD_CLOEXEC, 0));
    if (own_bell.get() < 0) throw std::system_error(errno, std::generic_category(), "dup");
    ring_ = py::Class<RingHandle>::of(ring).ring;
    file_ = Link::create_file(task_bytes);
    link_ = std::make_shared<Link>(Side::kConsumer, file_, std::move(own_bell));
    attachment_ = ring_->attach(depth, py::Class<TallyHandle>::of(tally).tally);
    py::Class<RingHandle>::of(ring).writer = link_;
    py::Class<RingHandle>::of(ring).link_bytes = file_.size();
  }

  // A copy, because another thread may close the port while this one has no GIL.
  std::shared_ptr<Link> link() const {
    if (!link_) throw std::runtime_error("this DataLoader worker has been stopped");
    return link_;
  }

  py::Ref take_link_fd(PyObject*) { return py::Ref(PyLong_FromLong(file_.release())); }

  py::Ref send(PyObject* arguments) {
    MessageHeader header{};
    PyObject* bytes;
    py::parse(arguments, "LLLS", &header.kind, &header.id, &header.ticket, &bytes);
    std::string_view body = py::view_of(bytes);
    const std::shared_ptr<Link> to = link();
    // The rest of a message that is sent in parts would wait until the loop asks for a batch.
    if (body.size() > sizeof header && !to->has_room_for(sizeof header + body.size())) {
      if (const std::optional<Span> span = ring_->stash(body)) {
        header.stashed = *span;
        body = {};
      }
    }
    to->send(bytes_of(header), body);
    return py::none();
  }

  py::Ref receive(PyObject*) {
    std::string message = link()->receive().value();
    const MessageHeader header = header_of(message);
    const py::Ref parcel = py::Class<Parcel>::create(std::move(message), *ring_, attachment_);
    return py::Ref(Py_BuildValue("LLOdLO", header.kind, header.id, parcel.get(), header.busy_s,
                                 py::Class<Parcel>::of(parcel.get()).payload_bytes(),
                                 py::bytes(bytes_of(header.timing)).get()));
  }

  py::Ref claim(PyObject* arguments) {
    unsigned long long ticket;
    py::parse(arguments, "K", &ticket);
    return py::boolean(link()->status().claim(ticket));
  }

  py::Ref begun(PyObject*) { return py::boolean(link()->status().begun); }

  py::Ref started(PyObject*) { return py::boolean(link()->status().started); }

  py::Ref interrupted(PyObject*) { return py::boolean(link_ && link_->status().interrupted); }

  py::Ref cleaning_up(PyObject*) { return py::boolean(link_ && link_->status().cleaning_up); }

  py::Ref sample_in_hand(PyObject*) {
    return py::Ref(PyLong_FromLongLong(link()->status().sample_number - 1));
  }

  py::Ref hung_up(PyObject*) { return py::boolean(link()->hung_up()); }

  py::Ref times(PyObject*) {
    const Status& status = link()->status();
    return py::Ref(Py_BuildValue("ddddddd", status.fetch_s.load(), status.collate_s.load(),
                                 status.handoff_s.load(), status.idle_s.load(), status.cpu_s.load(),
                                 status.blocked_s.load(), static_cast<double>(status.results)));
  }

  py::Ref ignore_sigterm(PyObject* arguments) {
    int ignore;
    py::parse(arguments, "p", &ignore);
    std::atomic<OnSigterm>& policy = link()->status().on_sigterm;
    if (policy != OnSigterm::kDie) {
      policy = ignore ? OnSigterm::kIgnore : OnSigterm::kDieUnlessConsumerCatches;
    }
    return py::none();
  }

  py::Ref want_stack(PyObject* wanted) {
    if (link_) link_->status().stack_wanted = wanted == Py_True;
    return py::none();
  }

  py::Ref obey_sigterm(PyObject*) {
    if (link_) link_->status().on_sigterm = OnSigterm::kDie;
    return py::none();
  }

  py::Ref request_stop(PyObject*) {
    if (link_) link_->request_stop();
    return py::none();
  }

  py::Ref close(PyObject* arguments) {
    int worker_is_dead;
    py::parse(arguments, "p", &worker_is_dead);
    if (std::exchange(link_, nullptr)) {
      file_ = SharedFile();
      py::without_gil([&] { worker_is_dead ? ring_->detach() : ring_->close(); });
    }
    return py::none();
  }

 private:
  std::shared_ptr<RingReader> ring_;
  uint64_t attachment_;
  SharedFile file_;  // Until the worker takes it.
  std::shared_ptr<Link> link_;
};

}  // namespace

py::Ref wait_for_result(PyObject* arguments) {
  PyObject* ports;
  double timeout_s;
  py::parse(arguments, "O!d", &PyList_Type, &ports, &timeout_s);
  std::vector<std::shared_ptr<Link>> owners;
  std::vector<Link*> links;
  for (Py_ssize_t i = 0; i < PyList_Size(ports); ++i) {
    owners.push_back(py::Class<ConsumerPort>::of(PyList_GetItem(ports, i)).link());
    links.push_back(owners.back().get());
  }
  int result = Link::kTimedOut;
  py::without_gil([&] { result = Link::wait_for_message(links, timeout_s); });
  return py::Ref(PyLong_FromLong(result));
}

void add_consumer_classes(PyObject* module) {
  using Handle = py::Class<RingHandle>;
  static PyMethodDef ring_methods[] = {Handle::method<&RingHandle::fileno>("fileno"),
                                       Handle::method<&RingHandle::usage>("usage"),
                                       Handle::method<&RingHandle::link_size>("link_bytes"),
                                       Handle::method<&RingHandle::shrink>("shrink"),
                                       Handle::method<&RingHandle::begin_epoch>("begin_epoch"),
                                       Handle::method<&RingHandle::close>("close"),
                                       {}};
  Handle::add_to(module, "shmloader._C.Ring", ring_methods);

  static PyMethodDef tally_methods[] = {
      py::Class<TallyHandle>::method<&TallyHandle::bytes>("bytes"), {}};
  py::Class<TallyHandle>::add_to(module, "shmloader._C.Tally", tally_methods);
  static PyMethodDef parcel_methods[] = {
      py::Class<Parcel>::method<&Parcel::open, METH_NOARGS>("open"), {}};
  py::Class<Parcel>::add_to(module, "shmloader._C.Parcel", parcel_methods);

  using Port = py::Class<ConsumerPort>;
  static PyMethodDef port_methods[] = {
      Port::method<&ConsumerPort::take_link_fd>("take_link_fd"),
      Port::method<&ConsumerPort::send>("send"),
      Port::method<&ConsumerPort::receive>("receive"),
      Port::method<&ConsumerPort::claim>("claim"),
      Port::method<&ConsumerPort::begun>("begun"),
      Port::method<&ConsumerPort::started>("started"),
      Port::method<&ConsumerPort::interrupted>("interrupted"),
      Port::method<&ConsumerPort::cleaning_up>("cleaning_up"),
      Port::method<&ConsumerPort::sample_in_hand>("sample_in_hand"),
      Port::method<&ConsumerPort::hung_up>("hung_up"),
      Port::method<&ConsumerPort::times>("times"),
      Port::method<&ConsumerPort::ignore_sigterm>("ignore_sigterm"),
      Port::method<&ConsumerPort::want_stack, METH_O>("want_stack"),
      Port::method<&ConsumerPort::obey_sigterm>("obey_sigterm"),
      Port::method<&ConsumerPort::request_stop>("request_stop"),
      Port::method<&ConsumerPort::close>("close"),
      {}};
  Port::add_to(module, "shmloader._C.ConsumerPort", port_methods);
  py::check(PyModule_AddIntConstant(module, "HUNG_UP", Link::kHungUp));
}

}  // namespace shmloader
