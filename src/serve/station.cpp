#include "serve/station.h"

namespace rollmesh::serve {
namespace {

// An update, even an empty one, tells the router that the loop is not stuck.
constexpr Seconds pulse{1};

}  // namespace

Station::Station(control::Worker& worker, control::Request& command, comm::Collectives team)
    : worker_(worker), command_(command), team_(std::move(team)) {}

std::vector<Order> Station::receive(bool is_busy) {
  gauges_.busy_seconds += since_received_.seconds();
  if (!updates_.empty() || since_flush_.elapsed() >= pulse) flush();
  Json orders = Json::array();
  for (control::Message& message : command_.listen(is_busy ? Seconds(0) : pulse)) {
    if (!message.tensors.empty()) {
      const Order order = message.body;
      worker_.keep(input_of(order.visit), {{.tensors = std::move(message.tensors)}, order.names});
    }
    orders.push_back(std::move(message.body));
  }
  orders = std::move(team_.gather(std::move(orders)).front());
  since_received_ = {};
  return orders;
}

control::Result Station::take(int64_t visit) { return worker_.take(input_of(visit)); }

void Station::begin(int64_t visit) { begun_.try_emplace(visit); }

void Station::report(int64_t visit, Json value) {
  updates_.push_back({visit, Update::Kind::report, std::move(value)});
}

void Station::have_consumed(int64_t visit) { updates_.push_back({visit, Update::Kind::consumed}); }

void Station::keep(int64_t visit, control::Result output) {
  worker_.keep(output_of(visit), std::move(output));
}

void Station::pass(int64_t visit, Json metadata, int64_t bytes) {
  end(visit, Update::Kind::passed, std::move(metadata));
  updates_.back().bytes = bytes;
}

void Station::finish(int64_t visit, Bundle output) {
  if (command_.arguments().at("is_last")) {
    end(visit, Update::Kind::done, std::move(output.metadata));
    updates_.back().names = std::move(output.names);
    flush(std::move(output.tensors));
    return;
  }
  const int64_t bytes = output.bytes();
  keep(visit, {{.tensors = std::move(output.tensors)}, std::move(output.names)});
  pass(visit, std::move(output.metadata), bytes);
  flush();
}

void Station::end(int64_t visit, Update::Kind kind, Json value) {
  const auto begun = begun_.extract(visit);
  updates_.push_back({visit, kind, std::move(value), begun ? begun.mapped().seconds() : 0});
}

void Station::flush(std::vector<at::Tensor> tensors) {
  gauges_.results = worker_.count_results();
  command_.ask({Json::array({std::exchange(updates_, {}), gauges_}), std::move(tensors)});
  since_flush_ = {};
}

}  // namespace rollmesh::serve
