#pragma once

#include "algorithms/advantages.h"
#include "algorithms/run_callbacks.h"
#include "calls/generate_task.h"
#include "calls/train_task.h"
#include "control/controller.h"
#include "schema/algorithm_graph.h"

// Turns the description of a graph into tasks, and runs them.
namespace rollmesh::algorithms {

// What the tasks of a graph work with. A run sets only the members that its nodes need.
struct RunResources {
  // Both maps are keyed by call name. `models` has the calls that own their weights, and `replicas`
  // has the weights that generating and scoring calls read.
  std::map<std::string, const calls::DistributedModel*> models;
  std::map<std::string, calls::WeightReplica*> replicas;
  generate::SamplingParams sampling;
  calls::MaskStorage mask_storage = calls::MaskStorage::discard;
  AdvantageConfig advantage;
  // The caller builds the training task in advance, because the graph's nodes depend on whether the
  // trainers' kernels are exact (batch-invariant).
  std::unique_ptr<calls::TrainTask> train_task;
  OnStep on_step;    // called by the `record_step` node
  OnGroup on_group;  // called by the `yield_groups` node
};

// Makes a task for each node of `graph`, which must have been described from `settings`. The tasks
// refer to `callbacks`, which must outlive them.
control::Tasks make_node_tasks(const schema::Graph& graph, const schema::GraphSettings& settings,
                               RunResources resources, const RunCallbacks& callbacks);

// Describes the graph, attaches a task to each node, and runs it to its end.
void run_graph(const schema::GraphSettings& settings, const schema::PlanFacts& facts,
               RunResources resources, const RunCallbacks& callbacks,
               const control::WorkerPool& pool);

// Whether the policy still has the reference's weights, and runs on kernels that are not exact
// (batch-invariant). Any difference between its log-probabilities and the reference's is then only
// rounding.
bool differs_only_by_rounding(const calls::TrainTask& train_task);

}  // namespace rollmesh::algorithms
