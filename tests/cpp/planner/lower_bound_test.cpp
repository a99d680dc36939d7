#include "planner/lower_bound.h"

#include <gtest/gtest.h>

#include "base/random.h"
#include "planner/problems.h"
#include "planner/search.h"

namespace rollmesh::planner {
namespace {

// Draws problems that vary in everything which the bound's argument depends on.
class ProblemSampler {
 public:
  explicit ProblemSampler(int64_t seed) : seed_(seed) {}

  int below(int64_t end) { return static_cast<int>(uniform({seed_, counter_++}) * real(end)); }

  Problem draw(int64_t max_node_size) {
    const schema::ModelSpec model = draw_model();
    Problem problem = {.workload = draw_workload()};
    problem.workload.algorithm.has_lora = model.has_lora();
    testing::set_calls_from_graph(problem, model);
    if (problem.workload.algorithm.has_teacher) problem.workload.teacher_hidden = model.hidden();
    const bool is_exact = !one_in(3);
    const bool is_gpu = one_in(2);
    for (int kinds = one_in(3) ? 2 : 1; kinds > 0; --kinds) {
      problem.cluster.push_back({draw_device(is_exact, is_gpu),
                                 max_node_size > 2 ? 1 + below(2) : 1, 1 + below(max_node_size)});
    }
    for (ModelCall& call : problem.calls) {
      if (one_in(4)) call.pins.micro_batch_tokens = one_of({40, 700});
    }
    return problem;
  }

 private:
  bool one_in(int64_t count) { return below(count) == 0; }
  int64_t one_of(std::initializer_list<int64_t> values) {
    return *(values.begin() + below(std::ssize(values)));
  }

  schema::ModelSpec draw_model() {
    const Json keys = {{"vocab_size", 8192},        {"hidden_size", 512},
                       {"intermediate_size", 1024}, {"num_attention_heads", 4},
                       {"num_key_value_heads", 2},  {"num_local_experts", 8},
                       {"num_experts_per_tok", 2},  {"head_dim", 128}};
    schema::ModelSpec model = one_in(5)
                                  ? testing::make_hybrid_spec(keys)
                                  : testing::make_spec(one_in(2) ? "mixtral" : "llama", 4, keys);
    if (one_in(3)) {
      model = schema::with_lora(model, 8, 1);
      if (one_in(2)) model.quantization = Quantization::int4;
    }
    return model;
  }

  Workload draw_workload() {
    Workload workload = {.rows = one_of({1, 3, 32, 2048}),
                         .samples = one_of({1, 2, 8}),
                         .prompt_tokens = one_of({10, 500, 17000}),
                         .completion_tokens = one_of({8, 1000}),
                         .bfloat16 = one_in(2),
                         .optimizer_moments = 2,
                         .updates = one_of({1, 1, 2, 8}),
                         .has_balancing_loss = one_in(8),
                         .iterations = one_of({1, 1, 2})};
    workload.mean_prompt_tokens = real(workload.prompt_tokens) / real(one_of({1, 2}));
    workload.mean_completion_tokens = real(workload.completion_tokens) / real(one_of({1, 4}));
    if (one_in(5)) {
      workload.algorithm.kind = schema::GraphKind::offline;
      workload.has_pairs = workload.samples == 2;
      return workload;
    }
    workload.algorithm = {.has_reference = one_in(3),
                          .has_critic = one_in(4),
                          .whitens = one_in(4),
                          .streams = !one_in(3),
                          .max_staleness = one_of({0, 0, 0, 1, 2, 6}),
                          .has_teacher = one_in(8)};
    workload.algorithm.kl_in_reward = workload.algorithm.has_reference && one_in(2);
    if (one_in(4)) workload.algorithm.reward_models = {"reward"};
    return workload;
  }

  DeviceSpec draw_device(bool is_exact, bool is_gpu) {
    DeviceSpec device = testing::device_with(one_of({1, 2, 4, 16, 256}) * testing::gib / 4);
    device.flops *= real(one_of({1, 30}));
    device.bandwidth *= real(one_of({1, 5}));
    device.link *= real(one_of({1, 100})) / 10;
    device.efficient_tokens = one_of({512, 16384});
    device.is_exact = is_exact;
    device.has_graphs = device.is_dedicated = is_gpu;
    device.int4_speedup = is_gpu ? 1 : 3;
    return device;
  }

  int64_t seed_;
  int64_t counter_ = 0;
};

TEST(LowerBoundTest, ExhaustiveSearchComesCloseToTheBoundAndNeverBeatsIt) {
  std::vector<double> ratios;
  for (int64_t seed = 0; ratios.size() < 150; ++seed) {
    const Problem problem = ProblemSampler(seed).draw(2);
    const SearchSpace space(problem);
    if (space.size() > 5000) continue;
    const Search search(space);
    const ScoredCandidate best = search.exhaustive();
    const double bound = lower_bound(space, search.lengths());
    ASSERT_LE(bound, best.seconds) << seed;
    if (best.fits()) ratios.push_back(best.seconds / bound);
  }
  std::ranges::sort(ratios);
  EXPECT_LT(ratios[ratios.size() / 2], 1.1);
}

// A random plan is far slower than the bound, so each of its calls is also compared with its own.
TEST(LowerBoundTest, NoPlanBeatsTheBoundAndNoCallItsLeastDurations) {
  constexpr double margin = 1 + 1e-9;
  for (int64_t seed = 0; seed < 200; ++seed) {
    ProblemSampler sampler(seed);
    const Problem problem = sampler.draw(4);
    const SearchSpace space(problem, /*uses_host=*/true);
    const Search search(space);
    const double bound = lower_bound(space, search.lengths());
    for (int trial = 0; trial < 50; ++trial) {
      Choices choices;
      for (int call = 0; call < space.calls(); ++call) {
        choices.push_back({sampler.below(std::ssize(space.layouts(call))),
                           sampler.below(std::ssize(space.strategies(call)))});
      }
      const CandidatePlan candidate(space, choices);
      const auto durations =
          predict_durations(problem, candidate, search.lengths(), ReshardTiming::estimated);
      ASSERT_LE(bound, search.simulator().run(candidate, durations).step_seconds) << seed;
      for (int call = 0; call < space.calls(); ++call) {
        MemoryStrategy strategy = space.strategies(call)[choices[call].strategy];
        strategy.micro_batch_divisor = 1;
        strategy.offload = false;
        const CallDurations least = predict_least_durations(
            problem, place_alone(space, call, candidate.calls()[call].layout, strategy),
            search.lengths());
        const CallDurations& own = durations[call];
        ASSERT_LE(least.generation.seconds, own.generation.seconds * margin) << seed;
        ASSERT_LE(least.passes, own.passes * margin) << seed << problem.calls[call].name;
        ASSERT_LE(least.finish, own.finish * margin) << seed;
      }
    }
  }
}

}  // namespace
}  // namespace rollmesh::planner
