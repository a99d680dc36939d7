#include "flow/executor.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <set>
#include <thread>

#include "base/error.h"

namespace rollmesh::flow {
namespace {

constexpr std::chrono::milliseconds poll_interval{100};

struct Vertex;

struct Channel {
  const spec::Edge* edge;
  Vertex* from;
  Vertex* to;
  std::deque<std::any> items;
};

struct Vertex {
  const Node* node = nullptr;
  std::vector<Channel*> inputs;
  std::vector<Channel*> outputs;
  bool firing = false;
  bool ended = false;
};

bool has_item(const Channel* input) { return !input->items.empty(); }

bool has_room(const Channel* output) {
  return output->to->ended || std::ssize(output->items) < output->edge->credits;
}

bool is_ready(const Vertex& vertex) {
  return !vertex.ended && std::ranges::all_of(vertex.inputs, has_item) &&
         std::ranges::all_of(vertex.outputs, has_room);
}

// An input has run dry, or it is a source that nobody is left to receive from.
bool is_spent(const Vertex& vertex) {
  const auto is_dry = [](const Channel* input) { return input->from->ended && !has_item(input); };
  const auto is_unheard = [](const Channel* output) { return output->to->ended; };
  return std::ranges::any_of(vertex.inputs, is_dry) ||
         (vertex.inputs.empty() && !vertex.outputs.empty() &&
          std::ranges::all_of(vertex.outputs, is_unheard));
}

class Execution {
 public:
  Execution(const std::vector<Node>& nodes, const std::vector<spec::Edge>& edges, Trace* trace)
      : trace_(trace) {
    for (const Node& node : nodes) vertices_.emplace_back().node = &node;
    for (const spec::Edge& edge : edges) {
      Channel& channel = channels_.emplace_back(
          Channel{&edge, &find(edge.from), &find(edge.to), std::deque<std::any>(edge.primed)});
      channel.from->outputs.push_back(&channel);
      channel.to->inputs.push_back(&channel);
    }
  }

  void run(const std::function<void()>& poll) {
    std::set<int64_t> lanes;
    for (const Vertex& vertex : vertices_) lanes.insert(vertex.node->lane);
    lanes.erase(0);
    std::vector<std::jthread> threads;
    guard([&] {
      for (const int64_t lane : lanes) {
        threads.emplace_back([this, lane] { guard([&] { serve(lane, {}); }); });
      }
      serve(0, poll);
    });
    threads.clear();
    if (!failure_) return;
    for (const Channel& channel : channels_) {
      if (channel.edge->outlives_failure && is_ready(*channel.to))
        guard([&] { fire(*channel.to); });
    }
    std::rethrow_exception(failure_);
  }

 private:
  class Firing final : public Ports {
   public:
    Firing(Execution& execution, Vertex& vertex) : execution_(execution), vertex_(vertex) {}

    void drop(std::string_view item) override {
      const std::scoped_lock lock(execution_.mutex_);
      input(item).pop_front();
      execution_.changed_.notify_all();
    }

    void emit(std::string_view item, std::any value) override {
      const std::scoped_lock lock(execution_.mutex_);
      std::vector<Channel*> receivers;
      for (Channel* output : vertex_.outputs) {
        if (output->edge->item != item || output->to->ended) continue;
        if (!has_room(output)) misuse("has no credit left for", item);
        receivers.push_back(output);
      }
      if (receivers.empty()) return;
      for (auto copy = receivers.begin() + 1; copy != receivers.end(); ++copy) {
        (*copy)->items.push_back(value);
      }
      receivers.front()->items.push_back(std::move(value));
      execution_.changed_.notify_all();
    }

    void finish() override {
      const std::scoped_lock lock(execution_.mutex_);
      vertex_.ended = true;
    }

    void check_cancelled() const override {
      const std::scoped_lock lock(execution_.mutex_);
      if (execution_.failure_) throw std::runtime_error("cancelled");
    }

   protected:
    // The reference stays valid without the lock: producers only append to the deque.
    std::any& front(std::string_view item) override {
      const std::scoped_lock lock(execution_.mutex_);
      return input(item).front();
    }

   private:
    std::deque<std::any>& input(std::string_view item) {
      for (Channel* channel : vertex_.inputs) {
        if (channel->edge->item == item && has_item(channel)) return channel->items;
      }
      misuse("has no input", item);
    }

    [[noreturn]] void misuse(const char* fault, std::string_view item) const {
      throw std::logic_error(concat("`", vertex_.node->name, "` ", fault, " `", item, "`"));
    }

    Execution& execution_;
    Vertex& vertex_;
  };

  Vertex& find(const std::string& name) {
    for (Vertex& vertex : vertices_) {
      if (vertex.node->name == name) return vertex;
    }
    throw std::logic_error(concat("an edge names `", name, "`, which is no node"));
  }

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

  void fire(Vertex& vertex) {
    const double start = trace_ != nullptr ? trace_->now() : 0;
    Firing firing(*this, vertex);
    vertex.node->task->fire(firing);
    if (trace_ != nullptr && vertex.node->lane == 0) trace_->add(vertex.node->name, 0, start);
  }

  void serve(int64_t lane, const std::function<void()>& poll) {
    while (true) {
      if (poll) poll();
      std::unique_lock lock(mutex_);
      end_spent_nodes();
      if (failure_ || std::ranges::all_of(vertices_, &Vertex::ended)) return;
      const auto next = std::ranges::find_if(vertices_, [&](const Vertex& vertex) {
        return vertex.node->lane == lane && is_ready(vertex);
      });
      if (next == vertices_.end()) {
        check_deadlock();
        changed_.wait_for(lock, poll_interval);
        continue;
      }
      next->firing = true;
      lock.unlock();
      fire(*next);
      lock.lock();
      next->firing = false;
      if (next->ended) changed_.notify_all();
    }
  }

  void end_spent_nodes() {
    const auto should_end = [](const Vertex& vertex) {
      return !vertex.ended && !vertex.firing && is_spent(vertex);
    };
    for (auto spent = std::ranges::find_if(vertices_, should_end); spent != vertices_.end();
         spent = std::ranges::find_if(vertices_, should_end)) {
      spent->ended = true;
      changed_.notify_all();
    }
  }

  void check_deadlock() const {
    const auto is_live = [](const Vertex& vertex) { return vertex.firing || is_ready(vertex); };
    if (std::ranges::any_of(vertices_, is_live)) return;
    std::vector<std::string> waits;
    for (const Channel& channel : channels_) {
      const spec::Edge& edge = *channel.edge;
      if (!channel.to->ended && !has_item(&channel)) {
        waits.push_back(
            concat("`", edge.to, "` waits for `", edge.item, "` from `", edge.from, "`"));
      } else if (!channel.from->ended && !has_room(&channel)) {
        waits.push_back(concat("`", edge.from, "` waits for room at `", edge.to, "`"));
      }
    }
    throw std::logic_error("deadlock: " + join(waits));
  }

  Trace* trace_;
  std::deque<Vertex> vertices_;
  std::deque<Channel> channels_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::exception_ptr failure_;
};

}  // namespace

void execute(const std::vector<Node>& nodes, const std::vector<spec::Edge>& edges,
             const Monitor& monitor) {
  Execution(nodes, edges, monitor.trace).run(monitor.poll);
}

}  // namespace rollmesh::flow
