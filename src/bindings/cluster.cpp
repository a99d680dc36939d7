#include <pybind11/chrono.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/utils/pybind.h>

#include "algorithms/run_worker.h"
#include "bindings/bindings.h"
#include "calls/calibrate.h"
#include "serve/external_stage.h"
#include "serve/language_stage.h"

namespace rollmesh::bindings {
namespace {

using namespace py::literals;
using cluster::Membership;
using MailboxPointer = std::shared_ptr<comm::Mailbox>;

// A Python function whose InputError is one in C++ too, and so reaches the controller as such.
template <class Result>
std::function<Result(const std::string&)> keeping_input_errors(
    std::function<Result(const std::string&)> function) {
  return [function = std::move(function)](const std::string& argument) {
    try {
      return function(argument);
    } catch (const py::error_already_set& error) {
      const py::gil_scoped_acquire gil;
      if (!error.matches(py::module_::import("rollmesh.errors").attr("InputError"))) throw;
      throw InputError(py::str(error.value()).cast<std::string>());
    }
  };
}

void bind_membership(const py::module_& module) {
  using std::string;
  using Notes = std::map<string, string>;
  py::class_<cluster::StoreServer>(module, "Server")
      .def(py::init<const string&, int>(), "address"_a, "port"_a, WithoutGil())
      .def_property_readonly("port", &cluster::StoreServer::port)
      .def("close", &cluster::StoreServer::close, WithoutGil());
  py::class_<cluster::Rendezvous>(module, "Rendezvous")
      .def(py::init<string, int, int64_t, string, string, string, Seconds, Seconds>(), "host"_a,
           "port"_a, "workers"_a, "token"_a, "version"_a, "interface"_a, "join_timeout"_a,
           "timeout"_a);
  py::class_<cluster::JoinRequest>(module, "Candidate")
      .def(py::init<std::vector<int64_t>, int64_t, Notes, int64_t>(), "ranks"_a, "generation"_a,
           "notes"_a, "predecessors"_a = 0);
  py::class_<cluster::Member>(module, "Member")
      .def_readonly("host", &cluster::Member::host)
      .def_readonly("address", &cluster::Member::address)
      .def_readonly("notes", &cluster::Member::metadata);
  py::class_<Membership>(module, "Membership")
      .def_static("lead", &Membership::start_as_controller, "rendezvous"_a, "check"_a, WithoutGil())
      .def_static("join", &Membership::join, "rendezvous"_a, "candidate"_a, "check"_a, WithoutGil())
      .def_property_readonly("rank", &Membership::rank)
      .def_property_readonly("seat",
                             [](const Membership& self) { return self.original_rank(self.rank()); })
      .def_property_readonly("members", &Membership::members)
      .def_property_readonly(
          "interface", [](const Membership& self) { return self.address(self.rank()).interface(); })
      .def("name", &Membership::name, "rank"_a)
      .def(
          "sign",
          [](const Membership& self, const string& text) { return self.store().sign(text); },
          "text"_a)
      .def(
          "set",
          [](const Membership& self, const string& key, int64_t value) {
            self.store().set(key, value);
          },
          "key"_a, "value"_a, WithoutGil())
      .def(
          "get",
          [](const Membership& self, const string& key) {
            return self.store().get(key, {self.timeout()}).get<int64_t>();
          },
          "key"_a, WithoutGil());
  module.attr("CONTROLLER") = cluster::controller_rank;
}

void bind_control(py::module_& module) {
  using control::Worker;
  using control::WorkerPool;
  const py::class_<comm::Mailbox, MailboxPointer> mailbox(module, "Mailbox");
  module.def("make_local_mailboxes", comm::make_local_mailboxes, "workers"_a);
  module.def("open_network_mailbox", comm::open_network_mailbox, "membership"_a, "check"_a,
             "shares_memory"_a = true, WithoutGil());
  py::class_<WorkerPool>(module, "Pool")
      .def(py::init<MailboxPointer>(), "mailbox"_a, WithoutGil())
      .def_property_readonly("size", &WorkerPool::size)
      .def("hosts", &WorkerPool::hosts, WithoutGil())
      .def("present", &WorkerPool::live_workers, WithoutGil())
      .def("dismiss", &WorkerPool::evict, "worker"_a, WithoutGil())
      .def("abandon", &WorkerPool::abort, "reason"_a, WithoutGil())
      .def("stop_request", &WorkerPool::stop_request, WithoutGil())
      .def("trace_into", &WorkerPool::trace_into, "trace"_a, WithoutGil())
      .def("close", &WorkerPool::close, "reason"_a, WithoutGil());
  py::class_<control::WorkerGroup>(module, "WorkerGroup")
      .def(py::init<WorkerPool&>(), "pool"_a, py::keep_alive<1, 2>())
      .def(py::init<WorkerPool&, schema::Placement>(), "pool"_a, "placement"_a,
           py::keep_alive<1, 2>(), WithoutGil());
  py::class_<Worker>(module, "Worker")
      .def(py::init<MailboxPointer>(), "mailbox"_a)
      .def(py::init([](MailboxPointer mailbox, const Membership& membership,
                       const comm::MakeBackend& make_backend) {
             return std::make_unique<Worker>(
                 std::move(mailbox), [membership, make_backend](const auto& ranks) {
                   return comm::open_backend(membership, ranks, make_backend);
                 });
           }),
           "mailbox"_a, "membership"_a, "make_backend"_a)
      .def("await_end", &Worker::await_end, "timeout"_a, WithoutGil())
      .def(
          "alarm_after_end",
          [](const Worker& self, unsigned seconds) {
            while (!self.await_end(std::chrono::hours(1))) {
            }
            alarm(seconds);
          },
          "seconds"_a, WithoutGil())
      .def("ask_to_stop", &Worker::ask_to_stop, "reason"_a, WithoutGil());

  using kernels::cuda::PathUsage;
  py::class_<PathUsage>(module, "PathUsage")
      .def_readonly("fast", &PathUsage::fast)
      .def_readonly("plain", &PathUsage::plain)
      .def_readonly("failure", &PathUsage::failure);
  module.def("count_fast_paths", calls::count_fast_paths, "pool"_a, WithoutGil());
  py::class_<calls::LocalDevice>(module, "Hardware")
      .def(py::init<at::Device, int64_t, bool, kernels::GraphCapture, int64_t>(), "device"_a,
           "free_bytes"_a, "has_bfloat16"_a, "capture"_a, "host_bytes"_a = 0);
  module.def(
      "serve",
      [](Worker& worker, const decltype(calls::WorkerHooks::open_device)& open_device,
         const decltype(calls::WorkerHooks::open_tokenizer)& open_tokenizer,
         const decltype(calls::WorkerHooks::open_classifier)& open_classifier,
         const std::function<std::function<void(serve::StageRuntime*)>(const std::string&)>&
             open_stage) {
        // By pointer, since Python would be given a copy of a reference.
        const auto open = [load =
                               keeping_input_errors(open_stage)](const std::string& description) {
          return [loop = load(description)](serve::StageRuntime& station) { loop(&station); };
        };
        const auto stage_calls = [&](calls::WorkerState& host) {
          control::CommandHandlers calls = serve::language_stage_handlers(host);
          calls.merge(serve::external_stage_handlers(worker, open));
          return calls;
        };
        algorithms::run_worker(worker,
                               {keeping_input_errors(open_device), open_tokenizer,
                                keeping_input_errors(open_classifier)},
                               stage_calls);
      },
      "worker"_a, "open_device"_a, "open_tokenizer"_a, "open_classifier"_a, "open_stage"_a,
      WithoutGil());
}

}  // namespace

void bind_cluster(py::module_& module) {
  bind_membership(module);
  bind_control(module);
}

}  // namespace rollmesh::bindings
