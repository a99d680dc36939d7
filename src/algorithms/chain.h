#pragma once

#include "algorithms/front.h"
#include "calls/generate.h"
#include "control/controller.h"

namespace rollmesh::algorithms {

// A graph that is being built: the front's batches from `rows`, and then a line of calls that each
// group passes through. Other calls and edges can be added beside it.
class Chain {
 public:
  // Each link has room for `groups`, so that a slow call holds up none before it.
  Chain(const Front& front, int64_t groups);

  // `model` is empty for a call that never waits for a worker.
  void add(const std::string& name, const std::string& model, std::unique_ptr<flow::Task> task);
  void append(const std::string& name, const std::string& model, std::unique_ptr<flow::Task> task);
  void connect(spec::Edge edge) { graph_.edges.push_back(std::move(edge)); }

  // With `act` and `answer` beside it, if samples have turns.
  void append_generate(const calls::Mirror& sampler, const generate::Sampling& sampling,
                       calls::Keep keep);
  // `reward` hands a group to the front, and `collect` waits for its rewards.
  void append_reward();
  void append_collect();
  // After a `calls::Train`. It fires even for a step that was completed while the run failed.
  void append_record(std::function<void(spec::Record, flow::Ports&)> handle);

  [[nodiscard]] int64_t room() const { return groups_; }
  void run(const control::Pool& pool) const { control::run(graph_, tasks_, pool, front_.monitor); }

 private:
  void add_turns(int64_t samples);

  const Front& front_;
  int64_t groups_;
  spec::Graph graph_;
  control::Tasks tasks_;
  std::string last_ = "rows";
};

}  // namespace rollmesh::algorithms
