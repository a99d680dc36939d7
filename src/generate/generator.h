#pragma once

#include <functional>
#include <map>
#include <vector>

#include "generate/grammar_matchers.h"
#include "generate/model_runner.h"
#include "generate/sampling_params.h"
#include "generate/scheduler.h"
#include "generate/scheduler_output.h"
#include "generate/serving_hooks.h"

namespace rollmesh::generate {

// A prompt to be sampled from, with sampling parameters of its own.
struct GenerationRequest {
  schema::Group group;  // a resumed request's samples already have tokens
  std::shared_ptr<const SamplingParams> sampling;
  std::vector<bool> has_ended = {};  // by sample; missing entries count as false
  int64_t adapter = 0;               // the LoRA adapter's number, from 1, or 0 for the base model
  KvTransferRole kv_role = KvTransferRole::none;
  int64_t cache_scope = 0;  // only requests of the same scope share cached prefixes
  // With `scores_prompt`, how many tokens of the prompt are scored already. The first is never.
  int64_t scored_prompt_tokens = 0;
};

// The environment's reply to a turn. Its tokens are appended to the sample, outside the loss mask.
// A reply without tokens ends the sample.
struct TurnReply {
  int64_t request = 0;
  int64_t sample = 0;
  std::vector<schema::TokenId> tokens;
};

// The link to the environment in multi-turn generation. `send_turn` sends a turn without waiting
// for its reply, and `receive_replies` returns the replies that have arrived. Only tp rank 0 of the
// last stage needs to receive them, since the generator passes them on to the other ranks.
struct TurnHandler {
  std::function<void(int64_t request, const schema::Turn&)> send_turn;
  std::function<std::vector<TurnReply>(Seconds timeout)> receive_replies;
};

ROLLMESH_JSON(TurnReply, request, sample, tokens)

// Throws the InputError that ends a run whose model gives logits that are NaN or infinite.
[[noreturn]] void throw_not_finite(const model::Model& model);

// The generation engine of one replica, with continuous batching over a paged KV cache. `run`
// samples a fixed set of groups, and `serve` takes requests for as long as a server runs.
//
// The pipeline stages form a ring, with up to one batch in flight per stage. The last stage runs
// the scheduler: it samples a batch's next tokens, and then sends a new batch to the first stage.
//
// On asynchronous kernels the generator looks ahead, like vLLM's async scheduling. It assumes that
// every sample continues, and launches the next forward pass on ids that are still on the device.
// Only then does it wait for those ids. That pass is sampled from after the wait, so penalties see
// every token, and a sample that has ended costs one row of one pass and is never sampled again.
//
// The replicas of an ep group step together, and end together. Each has its own requests and KV
// cache. One that has no tokens in a step still runs its experts for the others.
class Generator {
 public:
  // With `keep_masks`, each token records the ids that it could be sampled from, which training
  // needs. `tokenizer` is needed only for stop strings and grammars.
  Generator(const model::Model& model, const schema::CallOptions& options, SamplingParams sampling,
            bool keep_masks, const Tokenizer& tokenizer = {});

  using Deliver = std::function<void(schema::Group)>;

  // Queues a group for `run`, with the constructor's sampling parameters. Any samples that the
  // group already has are discarded.
  void add(schema::Group group);
  // Makes the forward passes store their activations in `activations`, for the trainer to reuse.
  void set_activation_cache(model::ActivationCache& activations) { activations_ = &activations; }
  // Keeps the sampling masks on the device, in `store`, for as long as it has room.
  void set_mask_store(model::MaskStore& store) { sampler_.set_mask_store(store); }
  // Overrides the default, which is to look ahead if the kernels are asynchronous. It changes only
  // the batches, and so no sample on exact kernels. All workers of a replica must choose alike.
  void set_look_ahead(bool looks_ahead) { looks_ahead_ = looks_ahead; }
  // Generates until all groups are complete or the command is cancelled. All workers of a replica
  // must call this, after adding the same groups, and so must the rest of its ep group. The last
  // stage calls `deliver` for each group as it completes. The KV cache exists only during the call,
  // which leaves its memory to other calls in between.
  void run(Deliver deliver, TurnHandler turn_handler = {});

  // Serves the requests that `hooks` adds, until `hooks` says to stop. Adapter number n is
  // `adapters[n - 1]`, and the generator's model must be the base of them all.
  void serve(ServingHooks& hooks, std::vector<const model::Adapter*> adapters);
  // Queues a request under an id that the caller has not used before. Throws InputError if its
  // prompt is empty or it can never fit the KV cache.
  void add(int64_t id, GenerationRequest request);
  // Ends a request early. An unknown id is ignored.
  void cancel(int64_t request, ServingHooks::Outcome outcome = ServingHooks::Outcome::cancelled);
  [[nodiscard]] int64_t pages_in_use() const { return scheduler_.pages_in_use(); }
  // How long to wait for a reply or a request when there is nothing else to run. Under ep the wait
  // is short, because it also holds up a replica that has been given work.
  [[nodiscard]] Seconds idle_wait() const {
    return Seconds(model_.parallel().ep.size() > 1 ? 0.002 : 0.05);
  }

 private:
  struct SampleState {
    bool awaits_reply = false;
    int64_t pending_index = 0;  // where `sampling_batch_` has the sample's next token, if it does
  };

  struct RequestState {
    GenerationRequest request;
    std::vector<SampleState> samples;
    bool has_started = false;
    int64_t transfers_in_flight = 0;  // the request's KV transfers in batches that are in flight
    std::optional<ServingHooks::Outcome> outcome = {};  // set once the request has ended
  };

  struct SampleId {
    int64_t request;
    int64_t sample;
  };

  // A row of a batch that predicts the token at `position` of a sample, or of the prompt.
  struct Prediction {
    SampleId id;
    int64_t position;
    int64_t row;
  };

  // The last stage's record of a batch that is on its way through the pipeline.
  struct InFlightBatch {
    SchedulerOutput scheduled;
    std::vector<Prediction> predictions;
  };

  // A batch whose sampling has been launched, and whose tokens the host has not read.
  struct SamplingBatch {
    InFlightBatch batch;  // it has one prediction for each of `samples`
    model::PendingSamples samples;
    bool feeds_next_batch = false;  // whether the next batch has pending tokens
  };

  // Runs this worker's stage of the ring. The last stage asks `should_continue` before each batch.
  // A batch's message holds the encoded `SchedulerOutput`, followed by the next stage's input if
  // that is defined. A message without tensors means that nothing was scheduled.
  void run_loop(const std::function<bool()>& should_continue);
  [[nodiscard]] bool has_batches() const { return !in_flight_.empty() || sampling_batch_; }

  // The remaining functions run only on the last stage.
  //
  // Schedules a new batch, and returns its message for the first stage.
  [[nodiscard]] comm::Message launch_batch(const ModelRunner& runner);
  // Tells the other replicas of the ep group what this one has scheduled, and learns the same of
  // them.
  [[nodiscard]] SchedulerOutput::ExpertStep agree_on_step(
      const std::vector<ScheduledTokens>& chunks) const;
  void add_to_batch(InFlightBatch& batch, ScheduledTokens chunk);
  // Has the server encode the images at the prompt's `positions` that have no features yet. So the
  // vision tower never runs for an image that the prefix cache or another replica has prefilled.
  void encode_images(int64_t request, Range positions);
  // Launches the last stage's pass and the sampling of a batch that has come around the ring. In
  // between, it finishes the batch before.
  void complete_batch(const comm::Message& message, ModelRunner& runner);
  [[nodiscard]] std::vector<model::SampleRequest> make_sample_requests(
      const std::vector<Prediction>& predictions);
  void launch_sampling(InFlightBatch batch, const model::Tensor& residual);
  // Lets the scheduler run the samples of `predictions` before their tokens are known. Returns
  // whether any of them can continue.
  bool extend_ahead(const std::vector<Prediction>& predictions);
  // Waits for the tokens of `sampling_batch_`, if there is one, and updates its requests.
  void finish_sampling();

  // Appends the sampled tokens to the requests that have not ended, and reports the scores of
  // prompts. Returns the indices of the appended tokens.
  std::vector<std::size_t> append_tokens(const std::vector<Prediction>& predictions,
                                         model::SamplerOutput& output);
  // Appends the sampled tokens. Each sample then continues, ends, or waits for a reply to its turn.
  void process_outputs(const std::vector<Prediction>& predictions, model::SamplerOutput& output);
  void receive_replies();
  // Tells the scheduler that a sample has new tokens, or that it ends.
  void update_scheduler(const SampleId& id, bool ends);
  // Delivers and forgets a request if it has ended and none of its KV transfers is in flight.
  void finish_if_ended(int64_t request);
  [[nodiscard]] bool is_running(int64_t request) const;
  // Whether the sample still needs that token. It may have ended or had a turn since scheduling.
  [[nodiscard]] bool is_wanted(const Prediction& prediction) const;
  schema::Sample& sample_of(const SampleId& id);

  const model::Model& model_;
  model::Sampler sampler_;
  std::shared_ptr<const SamplingParams> sampling_;
  bool keep_masks_;
  Detokenizer detokenize_;
  GrammarMatchers matchers_;
  schema::CallOptions options_;
  Scheduler scheduler_;
  bool looks_ahead_;
  std::deque<InFlightBatch> in_flight_;
  std::optional<SamplingBatch> sampling_batch_;
  std::vector<int64_t> resolved_ids_;         // the next batch's `SchedulerOutput::resolved_ids`
  std::map<int64_t, RequestState> requests_;  // by request id
  int64_t next_id_ = 0;
  Deliver deliver_;
  TurnHandler turn_handler_;
  ServingHooks* hooks_ = nullptr;  // null unless serving
  model::ActivationCache* activations_ = nullptr;
  std::vector<const model::Adapter*> adapters_;
  int64_t pending_turns_ = 0;  // the turns that await a reply
  bool is_idle_ = false;       // the latest step was empty, and no token has come since
};

}  // namespace rollmesh::generate
