#pragma once

#include "models.h"
#include "planner/problem.h"

namespace rollmesh::testing {

inline constexpr int64_t gib = int64_t{1024} * 1024 * 1024;

// The sizes of SmolLM2-135M.
inline schema::ModelSpec small_model(int64_t layers = 30, bool is_tied = true) {
  return make_spec("llama", layers,
                   {{"vocab_size", 49152},
                    {"hidden_size", 576},
                    {"intermediate_size", 1536},
                    {"num_attention_heads", 9},
                    {"num_key_value_heads", 3},
                    {"tie_word_embeddings", is_tied}});
}

inline planner::DeviceSpec device_with(int64_t bytes) {
  return {.free_bytes = bytes,
          .efficient_tokens = 1024,
          .is_fused = true,
          .flops = 1e12,
          .bandwidth = 1e11,
          .link = 1e10,
          .network = 1e9,
          .host_link = 5e9,
          .is_exact = true};
}

inline planner::Problem grpo_problem(const schema::ModelSpec& model, int64_t bytes,
                                     int64_t workers) {
  return {.calls = {{"train", planner::CallKind::train, model},
                    {"generate", planner::CallKind::generate, model, {}, "train"}},
          .workload = {.rows = 8,
                       .samples = 8,
                       .prompt_tokens = 1000,
                       .completion_tokens = 1000,
                       .mean_prompt_tokens = 1000,
                       .mean_completion_tokens = 1000,
                       .optimizer_moments = 2},
          .cluster = {{device_with(bytes), 1, workers}}};
}

// Replaces the problem's calls with those of its graph. `policy` also gives the other models'
// sizes.
inline void set_calls_from_graph(planner::Problem& problem, const schema::ModelSpec& policy) {
  const std::map<schema::ModelRole, schema::ModelSpec> models = {
      {schema::ModelRole::policy, policy},
      {schema::ModelRole::reference, schema::base_of(policy)},
      {schema::ModelRole::teacher, schema::base_of(policy)},
      {schema::ModelRole::critic, schema::with_scalar_head(policy)},
      {schema::ModelRole::reward, schema::with_scalar_head(schema::base_of(policy))}};
  problem.calls.clear();
  for (const schema::CallSpec& call : problem.describe_graph(problem.workload.algorithm, {}).calls)
    problem.calls.push_back({call.name, call.kind, models.at(call.role), {}, call.weight_source});
}

}  // namespace rollmesh::testing
