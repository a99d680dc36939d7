// Runs seeded scenarios with and without look-ahead, which must not change any result.

#include <ATen/ops/arange.h>
#include <ATen/ops/tensor.h>
#include <gmock/gmock.h>

#include <numeric>
#include <ranges>

#include "base/random.h"
#include "control/thread_workers.h"
#include "control/worker_group.h"
#include "fixtures.h"
#include "models.h"

namespace rollmesh::generate {
namespace {

using model::Tensor;
using Outcome = ServingHooks::Outcome;
using Tokens = std::vector<schema::TokenId>;

constexpr int64_t scenarios = 36;
constexpr int64_t max_sample_tokens = 22;  // more than a page

// The random choices of one scenario. A choice depends only on the seed and on its key.
struct Scenario {
  [[nodiscard]] int64_t below(int64_t end, int64_t key, int64_t index = 0) const {
    return static_cast<int64_t>(uniform({seed, key, index}) * real(end));
  }
  [[nodiscard]] schema::MeshShape shape() const {
    return {.dp = ep, .pp = 1 + (seed % 3), .tp = seed % 4 == 3 ? 2 : 1, .ep = ep};
  }
  [[nodiscard]] bool is_cramped() const { return below(2, 0) == 0; }
  // A cramped scenario has chunked prefill and preemption.
  [[nodiscard]] schema::CallOptions options() const {
    const int64_t slots = is_recurrent() ? 2 + below(20, 20) : 0;
    if (!is_cramped())
      return {.micro_batch_tokens = 256, .cache_tokens = 1024, .state_slots = slots};
    return {.micro_batch_tokens = 3 + below(20, 1),
            .cache_tokens = 80 + (16 * below(3, 2)),
            .state_slots = slots};
  }
  [[nodiscard]] bool is_recurrent() const { return ep == 1 && seed % 5 < 2; }
  [[nodiscard]] schema::ModelSpec spec() const {
    const Json keys = {{"vocab_size", testing::tiny_vocabulary},
                       {"hidden_size", 16},
                       {"intermediate_size", 16},
                       {"num_attention_heads", 2},
                       {"num_key_value_heads", 2},
                       {"num_local_experts", 4},
                       {"num_experts_per_tok", 2},
                       {"tie_word_embeddings", below(2, 3) == 0}};
    return is_recurrent() ? testing::make_hybrid_spec(keys)
                          : testing::make_spec(ep > 1 ? "mixtral" : "llama", 3, keys);
  }
  [[nodiscard]] SamplingParams sampling(int64_t request) const {
    Tokens end_ids(below(12, 4, request));
    std::iota(end_ids.begin(), end_ids.end(), 0);
    return {.seed = seed,
            .samples = 1 + below(3, 5, request),
            .max_new_tokens = max_sample_tokens - (7 * below(4, 6, request)),
            .distribution = {.truncation = {.top_k = 60 * below(2, 7, request)}},
            .end_ids = end_ids};
  }
  // The prompts begin alike, so that they share pages of the prefix cache.
  [[nodiscard]] schema::Prompt prompt(int64_t request) const {
    return {.row = request, .tokens = testing::make_prompt(0, 1 + below(40, 8, request)).tokens};
  }

  int64_t seed;
  int64_t ep = 1;
};

// One replica or ep group of a scenario's model, whose workers are threads.
class Replica {
 public:
  explicit Replica(const Scenario& scenario)
      : spec_(scenario.spec()),
        mesh_{std::vector<int64_t>(scenario.shape().workers()), scenario.shape()},
        job_(std::ssize(mesh_.ranks), [this](control::Worker& worker) {
          worker.serve({{"run", [&](control::Command&) { work_(*make_shard(worker)); }}});
        }) {
    std::iota(mesh_.ranks.begin(), mesh_.ranks.end(), 0);
  }

  // Calls `work` on every worker's shard at once.
  void run(std::function<void(const model::Model&)> work) {
    work_ = std::move(work);
    control::WorkerGroup(job_.pool()).run_on_all("run", {}).get();
  }

 private:
  [[nodiscard]] std::unique_ptr<model::Model> make_shard(control::Worker& worker) const {
    using schema::Axis;
    auto shard = model::make_model(spec_, testing::kernels_named("auto"), {},
                                   {.channel = &worker,
                                    .tp = worker.process_group(mesh_, Axis::tp, false),
                                    .stages = mesh_.group(worker.rank(), Axis::pp),
                                    .stage = mesh_.coordinate(worker.rank(), Axis::pp).index,
                                    .ep = worker.process_group(mesh_, Axis::ep, false)});
    for (const Tensor& weights : shard->weights().owned())
      weights.copy_(at::arange(weights.numel(), at::kDouble).square().sin() * 0.6);
    shard->weights().finish_loading(0);
    return shard;
  }

  schema::ModelSpec spec_;
  schema::DeviceMesh mesh_;
  std::function<void(const model::Model&)> work_;
  control::ThreadWorkers job_;
};

bool is_first_sampler(const model::Model& shard) {
  return shard.parallel().is_last_stage() && shard.parallel().tp.rank() == 0;
}

// Replies to each turn after a few polls, with up to three tokens that depend on the turn.
class Environment {
 public:
  explicit Environment(const Scenario& scenario) : scenario_(scenario) {}

  TurnHandler handler() {
    return {.send_turn =
                [this](int64_t request, const schema::Turn& turn) {
                  const int64_t key = turn.tokens.front() + std::ssize(turn.tokens);
                  const Tokens tokens(scenario_.below(4, 9, key), turn.tokens.front());
                  replies_.emplace(polls_ + scenario_.below(4, 10, key),
                                   TurnReply{request, turn.sample, tokens});
                },
            .receive_replies =
                [this](Seconds) {
                  std::vector<TurnReply> due;
                  while (const auto reply = replies_.extract(polls_)) due.push_back(reply.mapped());
                  ++polls_;
                  return due;
                }};
  }

 private:
  const Scenario& scenario_;
  std::multimap<int64_t, TurnReply> replies_;  // by the poll that returns them
  int64_t polls_ = 0;
};

struct Rollout {
  std::map<int64_t, schema::Group> groups;  // by row
  int64_t fed_tokens = 0;
};

// Expects the cache to hold what a new forward pass computes, for every token that training reads.
void expect_cached(const model::Model& shard, model::ActivationCache& activations,
                   const Rollout& rollout) {
  for (const auto& [row, group] : rollout.groups) {
    for (const schema::Sample& sample : group.samples) {
      std::vector<int64_t> ids(group.prompt.tokens.begin(), group.prompt.tokens.end());
      ids.insert(ids.end(), sample.tokens.begin(), sample.tokens.end() - 1);
      const Range all = {0, std::ssize(ids)};
      const model::PackedBatch batch = {ids, {{all, {all}}}};
      const auto found = activations.look_up(batch);
      ASSERT_TRUE(found != nullptr && found->missing.ids.empty());
      if (shard.parallel().pp() > 1) continue;
      const model::ForwardContext context = shard.make_context(batch);
      EXPECT_TRUE(activations.read_output(*found).equal(
          shard.forward(context, shard.embed(context), {}, nullptr)));
    }
  }
}

// Generates four groups. With `expected`, it also checks every stage's activation cache.
Rollout roll_out(const Scenario& scenario, bool looks_ahead, const Rollout* expected = nullptr) {
  Rollout rollout;
  SamplingParams sampling = scenario.sampling(0);
  sampling.has_turns = scenario.below(2, 11) == 0;
  Replica(scenario).run([&](const model::Model& shard) {
    Generator generator(shard, scenario.options(), sampling, /*keep_masks=*/true);
    model::ActivationCache activations = shard.make_activation_cache(4096);
    generator.set_activation_cache(activations);
    generator.set_look_ahead(looks_ahead);
    for (int64_t row = 0; row < 4; ++row) generator.add({.prompt = scenario.prompt(row)});
    Environment environment(scenario);
    generator.run(
        [&](schema::Group group) {
          if (is_first_sampler(shard)) rollout.groups[group.prompt.row] = std::move(group);
        },
        environment.handler());
    EXPECT_EQ(generator.pages_in_use(), 0);
    if (is_first_sampler(shard)) rollout.fed_tokens = activations.reserve(0).first;
    if (expected != nullptr) expect_cached(shard, activations, *expected);
  });
  return rollout;
}

Json describe(const Rollout& rollout) {
  Json all;
  for (const auto& [row, group] : rollout.groups) {
    for (const schema::Sample& sample : group.samples)
      all.push_back({sample.tokens, sample.mask, sample.log_probs, sample.sampling_masks,
                     sample.finish == schema::FinishReason::stop});
  }
  return all;
}

TEST(LookAheadTest, RolloutsKeepTheirBitsAndASampleWastesAtMostOneToken) {
  int64_t wasted = 0;
  for (int64_t seed = 0; seed < scenarios && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const Scenario scenario = {seed};
    const Rollout plain = roll_out(scenario, false);
    const Rollout ahead = roll_out(scenario, true, &plain);
    ASSERT_EQ(plain.groups.size(), 4);
    EXPECT_EQ(describe(ahead), describe(plain));
    if (scenario.is_cramped()) continue;
    // Only a sample that stops before its limit has a last token that can be fed in vain.
    int64_t early_ends = 0;
    for (const auto& [row, group] : plain.groups) {
      early_ends += std::ranges::count_if(group.samples, [&](const schema::Sample& sample) {
        return std::ssize(sample.tokens) < scenario.sampling(0).max_new_tokens;
      });
    }
    EXPECT_LE(ahead.fed_tokens - plain.fed_tokens, early_ends);
    wasted += ahead.fed_tokens - plain.fed_tokens;
  }
  EXPECT_GT(wasted, 0);
}

// With look-ahead, decoding steps use the exchange of fixed size that spares a GPU its waits.
TEST(LookAheadTest, ReplicasOfAnEpGroupKeepTheirBitsAndEndTogether) {
  // The first replica has three groups, the second has one, and the third has none.
  const auto roll_out_together = [](const Scenario& scenario, bool looks_ahead) {
    std::array<Rollout, 3> rollouts;
    SamplingParams sampling = scenario.sampling(0);
    sampling.has_turns = scenario.seed % 2 == 0;
    Replica(scenario).run([&](const model::Model& shard) {
      const int64_t replica = shard.shard().ep.index;
      Generator generator(shard, scenario.options(), sampling, /*keep_masks=*/true);
      generator.set_look_ahead(looks_ahead);
      for (int64_t row = 0; row < 4; ++row) {
        if (row / 3 == replica) generator.add({.prompt = scenario.prompt(row)});
      }
      Environment environment(scenario);
      generator.run(
          [&](schema::Group group) {
            if (is_first_sampler(shard))
              rollouts.at(replica).groups[group.prompt.row] = std::move(group);
          },
          environment.handler());
    });
    rollouts[0].groups.merge(rollouts[1].groups);
    EXPECT_EQ(rollouts[0].groups.size(), 4);
    return describe(rollouts[0]);
  };
  for (int64_t seed = 0; seed < 6 && !HasFailure(); ++seed)
    EXPECT_EQ(roll_out_together({seed, 3}, true), roll_out_together({seed, 3}, false)) << seed;
}

// What a client sees of one request.
struct Response {
  std::map<int64_t, std::vector<Json>> streams;  // by sample
  std::optional<Outcome> outcome;
};

// Plays a server on one worker. Its requests arrive over time, and have penalties and top
// log-probabilities. Some are cancelled, and some are handed over from prefill to decoding.
class Server final : public ServingHooks {
 public:
  static constexpr int64_t requests = 6;

  Server(const Scenario& scenario, Generator& generator)
      : scenario_(scenario), generator_(generator) {}

  [[nodiscard]] const std::map<int64_t, Response>& responses() const { return responses_; }

  bool poll_requests(bool is_running) override {
    is_running |= !handed_over_.empty();
    for (const int64_t id : std::exchange(handed_over_, {})) {
      requests_.at(id).kv_role = KvTransferRole::consumer;
      generator_.add(id + requests, requests_.at(id));
    }
    for (int64_t id = 0; id < requests; ++id) {
      const int64_t arrival = scenario_.below(last_arrival, 12, id);
      if (polls_ == arrival) generator_.add(id, requests_[id] = make_request(id));
      if (scenario_.below(4, 13, id) == 0 && polls_ == arrival + scenario_.below(12, 14, id)) {
        generator_.cancel(id);
        generator_.cancel(id + requests);
      }
    }
    return ++polls_ <= last_arrival || is_running;
  }

  void on_start(int64_t, int64_t) override {}

  void on_token(int64_t id, const TokenOutput& output) override {
    Response& response = responses_[id % requests];
    EXPECT_FALSE(response.outcome);
    const bool ends = output.finish.has_value();
    response.streams[output.sample].push_back(
        {output.id, output.log_prob, ends, output.top_logprobs});
    GenerationRequest& request = requests_.at(id % requests);
    request.group.samples[output.sample].tokens.push_back(output.id);
    request.group.samples[output.sample].mask.push_back(true);
    request.has_ended[output.sample] = ends;
    last_token_polls_[id] = polls_;
  }

  void on_kv_imported(int64_t id) override { EXPECT_FALSE(responses_[id % requests].outcome); }

  void on_finish(int64_t id, Outcome outcome) override {
    // A request's end is reported with its last token, and not a batch later.
    EXPECT_TRUE(outcome == Outcome::cancelled || last_token_polls_.at(id) == polls_);
    if (outcome == Outcome::handed_over) {
      handed_over_.push_back(id);
    } else {
      EXPECT_FALSE(std::exchange(responses_[id % requests].outcome, outcome));
    }
  }

  void export_kv(const SchedulerOutput::KvTransfer& transfer,
                 const model::KvCache& cache) override {
    for (const Tensor& state : cache | std::views::join)
      exported_[transfer.request].push_back(state.index_select(1, list_slots(transfer, state)));
  }

  void import_kv(const SchedulerOutput::KvTransfer& transfer,
                 const model::KvCache& cache) override {
    std::size_t index = 0;
    for (const Tensor& state : cache | std::views::join)
      state.index_copy_(1, list_slots(transfer, state),
                        exported_.at(transfer.request % requests)[index++]);
  }

 private:
  static constexpr int64_t last_arrival = 12;

  [[nodiscard]] Tensor list_slots(const SchedulerOutput::KvTransfer& transfer,
                                  const Tensor& state) const {
    if (state.size(1) == scenario_.options().state_slots) return at::tensor(transfer.state_slot);
    const kernels::Segment prompt = {.keys = transfer.slots};
    return at::tensor(prompt.last_slots(prompt.length()));
  }

  [[nodiscard]] GenerationRequest make_request(int64_t id) const {
    SamplingParams sampling = scenario_.sampling(id);
    sampling.presence_penalty = static_cast<float>(scenario_.below(2, 15, id));
    sampling.frequency_penalty = static_cast<float>(scenario_.below(2, 16, id));
    if (scenario_.below(2, 17, id) == 0) sampling.top_logprobs = 2;
    const bool hands_over = scenario_.below(3, 18, id) == 0;
    return {.group = {.prompt = scenario_.prompt(id),
                      .samples = std::vector<schema::Sample>(sampling.samples)},
            .sampling = std::make_shared<SamplingParams>(sampling),
            .has_ended = std::vector<bool>(sampling.samples),
            .kv_role = hands_over ? KvTransferRole::producer : KvTransferRole::none};
  }

  const Scenario& scenario_;
  Generator& generator_;
  int64_t polls_ = 0;
  // These two are by the id with which a request arrived. After a hand-over, it gets that id plus
  // `requests`.
  std::map<int64_t, GenerationRequest> requests_;
  std::map<int64_t, Response> responses_;
  std::map<int64_t, int64_t> last_token_polls_;
  std::map<int64_t, std::vector<Tensor>> exported_;
  std::vector<int64_t> handed_over_;
};

std::map<int64_t, Response> serve_requests(const Scenario& scenario, bool looks_ahead) {
  std::map<int64_t, Response> responses;
  Replica(scenario).run([&](const model::Model& shard) {
    Generator generator(shard, scenario.options(), {}, /*keep_masks=*/false);
    generator.set_look_ahead(looks_ahead);
    Server server(scenario, generator);
    generator.serve(server, {});
    EXPECT_EQ(generator.pages_in_use(), 0);
    if (is_first_sampler(shard)) responses = server.responses();
  });
  return responses;
}

// A cancellation comes at another token with look-ahead, so a cancelled stream may be shorter.
void expect_same_streams(Response one, Response other) {
  ASSERT_TRUE(one.outcome && other.outcome);
  if (one.outcome == Outcome::done && other.outcome == Outcome::done) {
    EXPECT_EQ(one.streams, other.streams);
    return;
  }
  for (auto& [sample, stream] : one.streams) {
    const std::size_t shared = std::min(stream.size(), other.streams[sample].size());
    stream.resize(shared);
    other.streams[sample].resize(shared);
    EXPECT_EQ(stream, other.streams[sample]);
  }
}

TEST(LookAheadTest, ServedStreamsKeepTheirBits) {
  std::map<std::optional<Outcome>, int> outcomes;
  for (int64_t seed = 0; seed < scenarios && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const std::map<int64_t, Response> plain = serve_requests({seed}, false);
    const std::map<int64_t, Response> ahead = serve_requests({seed}, true);
    for (int64_t id = 0; id < Server::requests; ++id) {
      expect_same_streams(plain.at(id), ahead.at(id));
      ++outcomes[ahead.at(id).outcome];
    }
  }
  EXPECT_GT(outcomes[Outcome::done], 100);
  EXPECT_GT(outcomes[Outcome::cancelled], 10);
}

}  // namespace
}  // namespace rollmesh::generate
