#include "planner/refusal.h"

#include <algorithm>
#include <iomanip>

#include "base/error.h"
#include "planner/search.h"

namespace rollmesh::planner {
namespace {

constexpr int64_t suggested_lora_rank = 16;
constexpr int64_t max_suggested_workers = 16384;
constexpr int64_t shortest_suggestion = 16;  // in tokens, for a prompt and a completion together

std::string format_gib(double bytes) {
  return concat(std::fixed, std::setprecision(2), bytes / (1U << 30U), " GiB");
}

// Tries only the plans that give all calls one layout. That is quick, and enough to test a remedy.
bool fits(const Problem& problem) {
  const SearchSpace space(problem, /*uses_host=*/true);
  return Search(space).uniform().fits();
}

Problem without_pins(Problem problem) {
  for (ModelCall& call : problem.calls) call.pins = {};
  return problem;
}

Problem with_lora(Problem problem) {
  for (ModelCall& call : problem.calls) {
    if (call.kind == CallKind::train || !call.weight_source.empty())
      call.model = schema::with_lora(call.model, suggested_lora_rank, 1);
  }
  // Under LoRA, the online graph's reference reads the policy's base, so the calls' weight sources
  // are read from the graph again.
  problem.workload.algorithm.has_lora = true;
  for (const schema::CallSpec& spec : problem.describe_graph(problem.workload.algorithm, {}).calls)
    std::ranges::find(problem.calls, spec.name, &ModelCall::name)->weight_source =
        spec.weight_source;
  return problem;
}

// Names the widest format that fits if every frozen model takes it, or keeps a narrower one.
std::optional<std::string> suggest_quantization(Problem problem) {
  for (const auto& [format, name] :
       {std::pair(Quantization::int8, "int8"), std::pair(Quantization::int4, "int4")}) {
    for (ModelCall& call : problem.calls) {
      const bool is_frozen = call.model.has_lora() ||
                             (call.kind != CallKind::train && call.weight_source.empty()) ||
                             problem.workload.algorithm.has_lora;
      if (is_frozen && call.classifier_params == 0 && call.model.is_native())
        call.model.quantization = std::max(call.model.quantization, format);
    }
    if (fits(problem)) return concat("quantization: ", name);
  }
  return std::nullopt;
}

// Halves the longer of the prompt and the completion until a plan fits.
std::optional<std::string> suggest_lengths(Problem problem) {
  Workload& workload = problem.workload;
  const auto halve = [](int64_t& longest, double& mean) {
    longest = ceil_div(longest, 2);
    mean = std::min(mean, real(longest));
  };
  while (workload.packed_tokens(1) > shortest_suggestion) {
    if (workload.prompt_tokens > workload.completion_tokens) {
      halve(workload.prompt_tokens, workload.mean_prompt_tokens);
    } else {
      halve(workload.completion_tokens, workload.mean_completion_tokens);
    }
    if (!fits(problem)) continue;
    if (!problem.generates()) return concat("data.max_tokens: ", workload.packed_tokens(1));
    return concat("data.max_prompt_tokens: ", workload.prompt_tokens,
                  " with sampling.max_new_tokens: ", workload.completion_tokens);
  }
  return std::nullopt;
}

// Doubles the cluster until a plan fits, or until the model cannot be split any further.
std::optional<std::string> suggest_workers(Problem problem) {
  const schema::ModelSpec& model = problem.calls.front().model;
  const int64_t max_shards = schema::max_pp(model) * schema::max_tp(model) * schema::max_ep(model);
  while (count_workers(problem.cluster) * 2 <= std::min(max_suggested_workers, 2 * max_shards)) {
    for (NodeGroup& nodes : problem.cluster)
      (nodes.count == 1 && nodes.size <= 4 ? nodes.size : nodes.count) *= 2;
    if (fits(problem))
      return concat(count_workers(problem.cluster), " workers with as much memory each");
  }
  return std::nullopt;
}

std::vector<std::string> list_remedies(const Problem& pinned) {
  const Problem problem = without_pins(pinned);
  if (fits(problem)) return {"placement: auto"};
  std::vector<std::string> remedies;
  const auto try_change = [&](const char* text, auto change) {
    Problem changed = problem;
    change(changed);
    if (fits(changed)) remedies.emplace_back(text);
  };
  const ModelCall& first = problem.calls.front();
  if (first.kind == CallKind::train && first.model.lora.rank == 0) {
    const Problem adapted = with_lora(problem);
    if (fits(adapted)) {
      remedies.emplace_back("lora: {rank: 16}");
    } else if (const std::optional<std::string> quantization = suggest_quantization(adapted)) {
      remedies.push_back("lora: {rank: 16} with " + *quantization);
    }
  } else if (const std::optional<std::string> quantization = suggest_quantization(problem)) {
    remedies.push_back(*quantization);
  }
  try_change("optimizer.name: sgd",
             [](Problem& changed) { changed.workload.optimizer_moments = 0; });
  try_change("dtype: bfloat16", [](Problem& changed) { changed.workload.bfloat16 = true; });
  for (const std::optional<std::string>& remedy :
       {suggest_lengths(problem), suggest_workers(problem)}) {
    if (remedy) remedies.push_back(*remedy);
  }
  return remedies;
}

std::string describe_shortage(const Problem& problem, const CandidatePlan& smallest) {
  const PlacedCall& fullest =
      *std::ranges::max_element(smallest.calls(), {}, &PlacedCall::device_load);
  const PlacedCall& offloading =
      *std::ranges::max_element(smallest.calls(), {}, &PlacedCall::host_load);
  if (fullest.device_load() <= 1) {
    return concat("this run needs ", format_gib(real(offloading.host_bytes) / usable_share),
                  " of free host memory per worker to offload to, but one has ",
                  format_gib(offloading.device().host_bytes), ".");
  }
  const bool has_one_worker = count_workers(problem.cluster) == 1;
  return concat("this run needs ", format_gib(real(fullest.peak_bytes) / usable_share),
                " of free memory", has_one_worker ? " (" : " per worker (",
                format_gib(real(fullest.resident_bytes)),
                " of it for weights and their training state), but ",
                has_one_worker ? "the device has " : "one has ",
                format_gib(real(fullest.device().free_bytes)),
                problem.has_memory_cap ? " (or `memory_gib` allows no more)." : ".");
}

}  // namespace

void refuse(const Problem& problem, const CandidatePlan& smallest) {
  std::string advice;
  for (const std::string& remedy : list_remedies(problem))
    advice += (advice.empty() ? "Any one of these would fit: " : "; ") + remedy;
  throw InputError(
      concat(describe_shortage(problem, smallest), " ",
             advice.empty() ? "No one change makes it fit. Use a smaller model" : advice, "."));
}

}  // namespace rollmesh::planner
