#pragma once

#include "algorithms/run_callbacks.h"
#include "calls/generate_task.h"
#include "control/controller.h"

namespace rollmesh::algorithms {

// A graph that is being built: the front's batches from `rows`, and then a line of calls that each
// group passes through. Other calls and edges can be added beside it.
class GraphBuilder {
 public:
  // Each link has room for `groups`, so that a slow call holds up none before it.
  GraphBuilder(const RunCallbacks& front, int64_t groups);

  // `model` is empty for a call that never waits for a worker.
  void add(const std::string& name, const std::string& model, std::unique_ptr<dataflow::Task> task);
  void append(const std::string& name, const std::string& model,
              std::unique_ptr<dataflow::Task> task);
  void connect(schema::Edge edge) { graph_.edges.push_back(std::move(edge)); }

  // With `act` and `answer` beside it, if samples have turns.
  void append_generate(const calls::WeightReplica& sampler,
                       const generate::SamplingParams& sampling, calls::MaskStorage keep);
  // `reward` hands a group to the front, and `collect` waits for its rewards.
  void append_reward();
  void append_collect();
  // After a `calls::TrainTask`. It fires even for a step that was completed while the run failed.
  void append_record(std::function<void(schema::StepRecord, dataflow::Ports&)> handle);

  [[nodiscard]] int64_t room() const { return groups_; }
  void run(const control::WorkerPool& pool) const {
    control::run(graph_, tasks_, pool, front_.monitor);
  }

 private:
  void add_turns(int64_t samples);

  const RunCallbacks& front_;
  int64_t groups_;
  schema::Graph graph_;
  control::Tasks tasks_;
  std::string last_ = "rows";
};

}  // namespace rollmesh::algorithms
