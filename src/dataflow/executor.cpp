#include "dataflow/executor.h"

#include <algorithm>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <set>
#include <thread>

#include "base/error.h"
#include "base/openmp.h"
#include "dataflow/remote_edges.h"

namespace rollmesh::dataflow {
namespace {

constexpr Seconds poll_interval{0.1};

class Execution {
 public:
  // `relay` is null if all lanes are threads of this process.
  Execution(GraphState& network, RemoteEdges* relay, int64_t own_lane, Trace* trace)
      : network_(network), relay_(relay), own_lane_(own_lane), trace_(trace) {}

  void run(const std::function<void()>& poll) {
    std::set<int64_t> lanes;
    for (const NodeState& vertex : network_.vertices()) {
      if (vertex.is_here) lanes.insert(vertex.node->lane);
    }
    lanes.erase(own_lane_);
    std::vector<std::jthread> threads;
    guard([&] {
      for (const int64_t lane : lanes) {
        threads.emplace_back([this, lane] { guard([&] { serve(lane, {}); }); });
      }
      serve(own_lane_, poll);
    });
    threads.clear();
    if (!failure_) return;
    for (const Channel& channel : network_.channels()) {
      if (channel.edge->outlives_failure && channel.to->is_ready())
        guard([&] { fire(*channel.to); });
    }
    std::rethrow_exception(failure_);
  }

 private:
  class Firing final : public Ports {
   public:
    Firing(Execution& execution, NodeState& vertex) : execution_(execution), vertex_(vertex) {}

    void drop(std::string_view item) override {
      const std::scoped_lock lock(execution_.mutex_);
      Channel& channel = input(item);
      channel.items.pop_front();
      vertex_.stalled = 0;
      chosen_.erase(channel.edge->item);
      if (!channel.from->is_here) execution_.relay_->send_credit(channel);
      execution_.changed_.notify_all();
    }

    void emit(std::string_view item, std::any value) override {
      const std::scoped_lock lock(execution_.mutex_);
      vertex_.stalled = 0;
      std::vector<Channel*> receivers;
      for (Channel* output : vertex_.outputs) {
        if (output->edge->item != item || output->to->ended) continue;
        if (!output->has_room()) misuse("has no credit left for", item);
        receivers.push_back(output);
      }
      if (receivers.empty()) return;
      for (auto copy = receivers.begin() + 1; copy != receivers.end(); ++copy) push(**copy, value);
      push(*receivers.front(), std::move(value));
      execution_.changed_.notify_all();
    }

    void finish() override { has_finished_ = true; }

    void check_cancelled() const override {
      const std::scoped_lock lock(execution_.mutex_);
      if (execution_.failure_) throw std::runtime_error("cancelled");
    }

    [[nodiscard]] bool has_finished() const { return has_finished_; }

   protected:
    // The reference stays valid without the lock: producers only append to the deque.
    std::any& front(std::string_view item) override {
      const std::scoped_lock lock(execution_.mutex_);
      return input(item).items.front();
    }

   private:
    // Of several edges, the fullest. The choice holds until its item is taken.
    Channel& input(std::string_view item) {
      const auto found = vertex_.inputs.find(item);
      if (found == vertex_.inputs.end()) misuse("has no input", item);
      Channel*& chosen = chosen_[found->first];
      if (chosen == nullptr) {
        chosen = std::ranges::max(found->second, {}, [](const Channel* channel) {
          return channel->has_item() ? channel->items.size() : 0;
        });
      }
      if (chosen->items.empty()) misuse("has already taken", item);
      return *chosen;
    }

    void push(Channel& channel, std::any value) const {
      if (!channel.to->is_here) execution_.relay_->send_item(channel, std::exchange(value, {}));
      channel.items.push_back(std::move(value));
    }

    [[noreturn]] void misuse(const char* fault, std::string_view item) const {
      throw std::logic_error(concat("`", vertex_.node->name, "` ", fault, " `", item, "`"));
    }

    Execution& execution_;
    NodeState& vertex_;
    std::map<std::string_view, Channel*> chosen_;
    bool has_finished_ = false;
  };

  template <class Work>
  void guard(const Work& work) {
    try {
      work();
    } catch (...) {
      const std::scoped_lock lock(mutex_);
      if (!failure_) failure_ = std::current_exception();
      changed_.notify_all();
    }
  }

  // Returns whether the task has finished.
  bool fire(NodeState& vertex) {
    const double start = trace_ != nullptr ? trace_->now() : 0;
    Firing firing(*this, vertex);
    vertex.node->task->fire(firing);
    if (trace_ != nullptr && vertex.node->lane == own_lane_)
      trace_->add(vertex.node->name, 0, start);
    return firing.has_finished();
  }

  NodeState* choose(int64_t lane) {
    NodeState* best = nullptr;
    for (NodeState& vertex : network_.vertices()) {
      if (vertex.node->lane != lane || (best != nullptr && best->stalled <= vertex.stalled))
        continue;
      if (vertex.is_ready()) best = &vertex;
    }
    return best;
  }

  void serve(int64_t lane, const std::function<void()>& poll) {
    std::deque<NodeState>& vertices = network_.vertices();
    const auto is_open = [](const NodeState& vertex) { return vertex.is_here && !vertex.ended; };
    while (true) {
      if (poll) poll();
      std::unique_lock lock(mutex_);
      end_spent_nodes();
      if (failure_ || std::ranges::none_of(vertices, is_open)) return;
      NodeState* const next = choose(lane);
      if (next == nullptr) {
        wait(lock);
        continue;
      }
      next->firing = true;
      next->stalled = ++firings_;
      lock.unlock();
      const bool has_finished = fire(*next);
      lock.lock();
      next->firing = false;
      if (has_finished) end(*next);
      if (relay_ != nullptr) relay_->receive(Seconds(0));
    }
  }

  void wait(std::unique_lock<std::mutex>& lock) {
    if (relay_ != nullptr) {
      if (relay_->receive(comm::peer_timeout)) return;
      throw WorkerError("the other workers have gone quiet: " + network_.describe_waits());
    }
    const auto is_live = [](const NodeState& vertex) { return vertex.firing || vertex.is_ready(); };
    if (std::ranges::none_of(network_.vertices(), is_live)) {
      throw std::logic_error("deadlock: " + network_.describe_waits());
    }
    release_idle_threads();
    changed_.wait_for(lock, poll_interval);
  }

  void end(NodeState& vertex) {
    vertex.ended = true;
    if (relay_ != nullptr) relay_->send_end(vertex);
    changed_.notify_all();
  }

  void end_spent_nodes() {
    for (bool has_changed = true; std::exchange(has_changed, false);) {
      for (NodeState& vertex : network_.vertices()) {
        if (!vertex.is_here || vertex.ended || vertex.firing || !vertex.is_exhausted()) continue;
        end(vertex);
        has_changed = true;
      }
    }
  }

  GraphState& network_;
  RemoteEdges* relay_;
  int64_t own_lane_;
  Trace* trace_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::exception_ptr failure_;
  int64_t firings_ = 0;
};

}  // namespace

void execute(const std::vector<Node>& nodes, const std::vector<schema::Edge>& edges,
             const Monitor& monitor) {
  GraphState network(nodes, edges);
  Execution(network, nullptr, 0, monitor.trace).run(monitor.poll);
}

void execute(const std::vector<Node>& nodes, const std::vector<schema::Edge>& edges,
             comm::PeerChannel& exchange) {
  GraphState network(nodes, edges);
  RemoteEdges relay(network, exchange);
  try {
    Execution(network, relay.has_peers() ? &relay : nullptr, exchange.rank(), exchange.trace())
        .run({});
  } catch (const std::exception& error) {
    relay.send_failure(error.what());
    throw;
  }
}

}  // namespace rollmesh::dataflow
