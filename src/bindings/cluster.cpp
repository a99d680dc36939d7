#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/utils/pybind.h>

#include "bindings/bindings.h"
#include "cluster/vacancies.h"
#include "control/worker.h"
#include "control/worker_group.h"

namespace rollmesh::bindings {
namespace {

using namespace py::literals;
using cluster::Membership;
using MailboxPointer = std::shared_ptr<comm::Mailbox>;

void bind_membership(const py::module_& module) {
  using std::string;
  using Metadata = std::map<string, string>;
  py::class_<cluster::StoreServer>(module, "StoreServer")
      .def(py::init<const string&, int>(), "address"_a, "port"_a, WithoutGil())
      .def_property_readonly("port", &cluster::StoreServer::port)
      .def("close", &cluster::StoreServer::close, WithoutGil());
  py::class_<cluster::Rendezvous>(module, "Rendezvous")
      .def(py::init<string, int, int64_t, string, string, string, Seconds, Seconds>(), "host"_a,
           "port"_a, "workers"_a, "token"_a, "version"_a, "interface"_a, "join_timeout"_a,
           "timeout"_a);
  py::class_<cluster::JoinRequest>(module, "JoinRequest")
      .def(py::init<std::vector<int64_t>, int64_t, Metadata, int64_t>(), "ranks"_a, "generation"_a,
           "metadata"_a, "predecessors"_a = 0);
  py::class_<cluster::Member>(module, "Member")
      .def_readonly("host", &cluster::Member::host)
      .def_readonly("address", &cluster::Member::address)
      .def_readonly("metadata", &cluster::Member::metadata);
  py::class_<Membership>(module, "Membership")
      .def_static("start_as_controller", &Membership::start_as_controller, "rendezvous"_a,
                  "check"_a, WithoutGil())
      .def_static("join", &Membership::join, "rendezvous"_a, "request"_a, "check"_a, WithoutGil())
      .def_property_readonly("rank", &Membership::rank)
      .def_property_readonly("original_rank",
                             [](const Membership& self) { return self.original_rank(self.rank()); })
      .def_property_readonly("members", &Membership::members)
      .def_property_readonly(
          "interface", [](const Membership& self) { return self.address(self.rank()).interface(); })
      .def_property_readonly(
          "address", [](const Membership& self) { return self.address(self.rank()).host(); })
      .def("name", &Membership::name, "rank"_a, WithoutGil())
      .def_static("join_as_absent", cluster::join_as_absent, "rendezvous"_a, "request"_a,
                  WithoutGil())
      .def("allow_replacements", cluster::allow_replacements, WithoutGil())
      .def("offer_slot", cluster::offer_slot, "slot"_a, WithoutGil())
      .def(
          "add",
          [](const Membership& self, const string& key, int64_t amount) {
            return self.store().add(key, amount);
          },
          "key"_a, "amount"_a, WithoutGil())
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
  py::class_<WorkerPool>(module, "WorkerPool")
      .def(py::init<MailboxPointer>(), "mailbox"_a, WithoutGil())
      .def_property_readonly("size", &WorkerPool::size)
      .def("hosts", &WorkerPool::hosts, WithoutGil())
      .def("live_workers", &WorkerPool::live_workers, WithoutGil())
      .def("isolate_failures", &WorkerPool::isolate_failures, WithoutGil())
      .def("evict", &WorkerPool::evict, "worker"_a, WithoutGil())
      .def("abort", &WorkerPool::abort, "reason"_a, WithoutGil())
      .def("stop_request", &WorkerPool::stop_request, WithoutGil())
      .def("trace_into", &WorkerPool::trace_into, "trace"_a, WithoutGil())
      .def("close", &WorkerPool::close, "reason"_a, WithoutGil());
  py::class_<control::WorkerGroup>(module, "WorkerGroup")
      .def(py::init<WorkerPool&>(), "pool"_a, py::keep_alive<1, 2>())
      .def_property_readonly("mesh", &control::WorkerGroup::mesh)
      .def(py::init<WorkerPool&, schema::Placement>(), "pool"_a, "placement"_a,
           py::keep_alive<1, 2>(), WithoutGil());
  py::class_<Worker>(module, "Worker")
      .def(py::init<MailboxPointer>(), "mailbox"_a)
      .def(py::init([](MailboxPointer mailbox, const Membership& membership,
                       const comm::MakeBackend& make_backend, const comm::MakeLink& make_link) {
             // Copying a Python function takes the GIL, and the mailbox's thread copies this one.
             const auto shared = std::make_shared<comm::MakeLink>(make_link);
             const auto open_link = [membership, shared](int64_t peer) {
               return comm::open_link(membership, peer, *shared);
             };
             return std::make_unique<Worker>(
                 std::move(mailbox),
                 [membership, make_backend](const auto& ranks) {
                   return comm::open_backend(membership, ranks, make_backend);
                 },
                 comm::LinkOptions{open_link, membership.timeout()});
           }),
           "mailbox"_a, "membership"_a, "make_backend"_a, "make_link"_a)
      .def("wait_for_job_end", &Worker::wait_for_job_end, "timeout"_a, WithoutGil())
      .def(
          "alarm_after_end",
          [](const Worker& self, unsigned seconds) {
            // SIGALRM kills the process if it is still alive `seconds` after the job ends.
            while (!self.wait_for_job_end(std::chrono::hours(1))) {
            }
            alarm(seconds);
          },
          "seconds"_a, WithoutGil())
      .def("request_stop", &Worker::request_stop, "reason"_a, WithoutGil());
}

}  // namespace

void bind_cluster(py::module_& module) {
  bind_membership(module);
  bind_control(module);
}

}  // namespace rollmesh::bindings
