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

// One run of a graph, with a thread for each local lane. `mutex_` guards the graph's state, and is
// released while a task fires.
class Execution {
 public:
  // `remote` is null if all nodes are in this process. `caller_lane` runs on the thread of `run`.
  Execution(GraphState& graph, RemoteEdges* remote, int64_t caller_lane, Trace* trace)
      : graph_(graph), remote_(remote), caller_lane_(caller_lane), trace_(trace) {}

  void run(const std::function<void()>& poll) {
    std::set<int64_t> lanes;
    for (const NodeState& state : graph_.nodes()) {
      if (state.is_local) lanes.insert(state.node->lane);
    }
    lanes.erase(caller_lane_);
    std::vector<std::jthread> threads;
    catch_failure([&] {
      for (const int64_t lane : lanes) {
        threads.emplace_back([this, lane] { catch_failure([&] { run_lane(lane, {}); }); });
      }
      run_lane(caller_lane_, poll);
    });
    threads.clear();
    if (!failure_) return;
    // After a failure, the consumer of each `outlives_failure` edge fires once more if it is ready.
    for (const Channel& channel : graph_.channels()) {
      if (channel.edge->outlives_failure && channel.to->is_ready())
        catch_failure([&] { fire(*channel.to); });
    }
    std::rethrow_exception(failure_);
  }

 private:
  // The ports of one node for the duration of one firing.
  class Firing final : public Ports {
   public:
    Firing(Execution& execution, NodeState& state) : execution_(execution), state_(state) {}

    void drop(std::string_view item) override {
      const std::scoped_lock lock(execution_.mutex_);
      Channel& channel = input(item);
      channel.items.pop_front();
      state_.last_idle_firing = 0;
      chosen_.erase(channel.edge->item);
      if (!channel.from->is_local) execution_.remote_->send_credit(channel);
      execution_.changed_.notify_all();
    }

    void emit(std::string_view item, std::any value) override {
      const std::scoped_lock lock(execution_.mutex_);
      state_.last_idle_firing = 0;
      std::vector<Channel*> receivers;
      for (Channel* output : state_.outputs) {
        if (output->edge->item != item || output->to->ended) continue;
        if (!output->has_room()) throw_misuse("has no credit left for", item);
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
    // The reference stays valid after the lock is released, because producers only append to the
    // deque, which does not move its elements.
    std::any& front(std::string_view item) override {
      const std::scoped_lock lock(execution_.mutex_);
      return input(item).items.front();
    }

   private:
    // Returns the edge to read `item` from. If several edges carry it, the fullest is chosen, and
    // this firing keeps that choice until it removes the item.
    Channel& input(std::string_view item) {
      const auto found = state_.inputs.find(item);
      if (found == state_.inputs.end()) throw_misuse("has no input", item);
      Channel*& chosen = chosen_[found->first];
      if (chosen == nullptr) {
        chosen = std::ranges::max(found->second, {}, [](const Channel* channel) {
          return channel->has_item() ? channel->items.size() : 0;
        });
      }
      if (chosen->items.empty()) throw_misuse("has already taken", item);
      return *chosen;
    }

    void push(Channel& channel, std::any value) const {
      if (!channel.to->is_local) execution_.remote_->send_item(channel, std::exchange(value, {}));
      channel.items.push_back(std::move(value));
    }

    [[noreturn]] void throw_misuse(const char* problem, std::string_view item) const {
      throw std::logic_error(concat("`", state_.node->name, "` ", problem, " `", item, "`"));
    }

    Execution& execution_;
    NodeState& state_;
    std::map<std::string_view, Channel*> chosen_;
    bool has_finished_ = false;
  };

  // Runs `work`, and records its exception if that is the run's first failure.
  template <class Work>
  void catch_failure(const Work& work) {
    try {
      work();
    } catch (...) {
      const std::scoped_lock lock(mutex_);
      if (!failure_) failure_ = std::current_exception();
      changed_.notify_all();
    }
  }

  // Fires the node's task once, and returns whether the task called `finish`.
  bool fire(NodeState& state) {
    const double start = trace_ != nullptr ? trace_->now() : 0;
    Firing firing(*this, state);
    state.node->task->fire(firing);
    if (trace_ != nullptr && state.node->lane == caller_lane_)
      trace_->add(state.node->name, 0, start);
    return firing.has_finished();
  }

  // Returns the lane's ready node with the lowest `last_idle_firing`, or null if none is ready.
  // Ties go to the first in the list.
  NodeState* pick_ready_node(int64_t lane) {
    NodeState* best = nullptr;
    for (NodeState& state : graph_.nodes()) {
      if (state.node->lane != lane ||
          (best != nullptr && best->last_idle_firing <= state.last_idle_firing))
        continue;
      if (state.is_ready()) best = &state;
    }
    return best;
  }

  // Fires the lane's nodes until all local nodes have ended or the run has failed.
  void run_lane(int64_t lane, const std::function<void()>& poll) {
    std::deque<NodeState>& nodes = graph_.nodes();
    const auto is_running = [](const NodeState& state) { return state.is_local && !state.ended; };
    while (true) {
      if (poll) poll();
      std::unique_lock lock(mutex_);
      end_exhausted_nodes();
      if (failure_ || std::ranges::none_of(nodes, is_running)) return;
      NodeState* const next = pick_ready_node(lane);
      if (next == nullptr) {
        wait(lock);
        continue;
      }
      next->firing = true;
      next->last_idle_firing = ++firings_;
      lock.unlock();
      const bool has_finished = fire(*next);
      lock.lock();
      next->firing = false;
      if (has_finished) end_node(*next);
      if (remote_ != nullptr) remote_->receive(Seconds(0));
    }
  }

  // Blocks until the graph's state may have changed. Throws on a deadlock or a peer timeout.
  void wait(std::unique_lock<std::mutex>& lock) {
    if (remote_ != nullptr) {
      if (remote_->receive(comm::peer_timeout)) return;
      throw WorkerError("the other workers have gone quiet: " + graph_.describe_waits());
    }
    const auto can_progress = [](const NodeState& state) {
      return state.firing || state.is_ready();
    };
    if (std::ranges::none_of(graph_.nodes(), can_progress)) {
      throw std::logic_error("deadlock: " + graph_.describe_waits());
    }
    release_idle_threads();
    changed_.wait_for(lock, poll_interval);
  }

  void end_node(NodeState& state) {
    state.ended = true;
    if (remote_ != nullptr) remote_->send_end(state);
    changed_.notify_all();
  }

  // Ends every local node that is exhausted. Ending one node can exhaust others, so this repeats.
  void end_exhausted_nodes() {
    for (bool has_changed = true; std::exchange(has_changed, false);) {
      for (NodeState& state : graph_.nodes()) {
        if (!state.is_local || state.ended || state.firing || !state.is_exhausted()) continue;
        end_node(state);
        has_changed = true;
      }
    }
  }

  GraphState& graph_;
  RemoteEdges* remote_;
  int64_t caller_lane_;
  Trace* trace_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::exception_ptr failure_;
  int64_t firings_ = 0;
};

}  // namespace

void execute(const std::vector<Node>& nodes, const std::vector<schema::Edge>& edges,
             const ExecutionHooks& hooks) {
  GraphState graph(nodes, edges);
  Execution(graph, nullptr, 0, hooks.trace).run(hooks.poll);
}

void execute(const std::vector<Node>& nodes, const std::vector<schema::Edge>& edges,
             comm::PeerChannel& peer_channel) {
  GraphState graph(nodes, edges);
  RemoteEdges remote(graph, peer_channel);
  try {
    Execution(graph, remote.has_peers() ? &remote : nullptr, peer_channel.rank(),
              peer_channel.trace())
        .run({});
  } catch (const std::exception& error) {
    remote.send_failure(error.what());
    throw;
  }
}

}  // namespace rollmesh::dataflow
