#pragma once

#include <functional>
#include <map>
#include <vector>

#include "generate/sampling_params.h"
#include "generate/scheduler.h"
#include "generate/scheduler_output.h"

namespace rollmesh::generate {

// A group to fill, with settings of its own.
struct GenerationRequest {
  schema::Group group;  // its samples may have begun
  std::shared_ptr<const SamplingParams> sampling;
  std::vector<bool> has_ended = {};  // for each that has
  int64_t adapter = 0;
  KvTransferRole kv_role = KvTransferRole::none;
  int64_t cache_scope = 0;
};

// A server's side of a generator that never ends. But for the keys, only the last stage is asked.
class ServingHooks {
 public:
  enum class Outcome { done, handed_over, cancelled, not_finite };

  // Between passes, when orders may be added and cancelled. It may wait if nothing `is_running`.
  virtual void poll_requests(bool is_running) = 0;
  // Its first pass is next, and skips the `known` tokens of the prompt.
  virtual void on_start(int64_t request, int64_t known) = 0;
  // Of the sample's newest token.
  virtual void on_token(int64_t request, int64_t index, const schema::Sample& sample, bool ends,
                        const model::TokenValues& alternatives) = 0;
  virtual void on_kv_imported(int64_t request) = 0;
  // No pass in flight has to do with it any more.
  virtual void on_finish(int64_t request, Outcome ending) = 0;

  // On every worker.
  virtual void import_kv(const SchedulerOutput::KvTransfer& move, const model::KvCache& cache) = 0;
  virtual void export_kv(const SchedulerOutput::KvTransfer& move, const model::KvCache& cache) = 0;

 protected:
  ~ServingHooks() = default;
};

// The tokens that follow a turn, outside the mask. With none, the sample ends.
struct TurnReply {
  int64_t request = 0;
  int64_t sample = 0;
  std::vector<schema::TokenId> tokens;
};

// Who answers turns. Of a stage's workers, only the first need hear the replies.
struct TurnHandler {
  std::function<void(int64_t request, const schema::Turn&)> ask;
  std::function<std::vector<TurnReply>(Seconds timeout)> listen;
};

ROLLMESH_JSON(TurnReply, request, sample, tokens)

// Fills groups with samples.
//
// The stages form a ring, round which as many passes go as there are stages. The last one
// schedules: it draws a pass's tokens, and sends a new pass to the first in its place.
class Generator {
 public:
  // `keep_sets` records what truncation left at each token, which training needs. Only stop
  // strings need `decode`.
  Generator(const model::Model& decoder, const schema::CallOptions& layout, SamplingParams sampling,
            bool keep_sets, Detokenizer decode = {});

  using Deliver = std::function<void(schema::Group)>;

  void add(schema::Group group);
  void write_into(model::ActivationCache& memo) { memo_ = &memo; }
  // All of a replica's workers call it, with the same groups. It ends when those are done or the
  // command is cancelled, and the last stage delivers each as it is completed. The KV cache exists
  // only meanwhile, so that other calls have its memory in between.
  void run(Deliver deliver, TurnHandler partner = {});

  // In place of those two. Adapter 1 is the first of `adapters`, whose base the decoder is.
  void serve(ServingHooks& attendant, std::vector<const model::Adapter*> adapters);
  void add(int64_t request, GenerationRequest order);
  void cancel(int64_t request, ServingHooks::Outcome ending = ServingHooks::Outcome::cancelled);
  [[nodiscard]] int64_t pages_in_use() const { return scheduler_.pages_in_use(); }

 private:
  struct RequestState {
    GenerationRequest order;
    bool has_begun = false;
    int64_t works = 0;  // in the passes that are in flight
    std::optional<ServingHooks::Outcome> ending = {};
  };

  struct SampleId {
    int64_t request;
    int64_t sample;
  };

  // What lasts for one run.
  struct CacheScope {
    CacheScope(const model::Model& decoder, int64_t slots, const model::ActivationCache* memo)
        : cache(decoder.make_kv_cache(slots)), forward(decoder.bind_cache(cache, memo)) {}
    CacheScope(const CacheScope&) = delete;
    CacheScope& operator=(const CacheScope&) = delete;

    model::KvCache cache;
    model::Model::CachedForward forward;
  };

  // A pass that is on its way through the stages.
  struct InFlightPass {
    SchedulerOutput errand;
    std::vector<int64_t> requests;  // of each work
    std::vector<model::SampleRequest> draws;
    std::vector<SampleId> owners;
  };

  void go_round(const std::function<bool()>& goes_on);
  void load(InFlightPass& flight, ScheduledTokens work);
  [[nodiscard]] model::ForwardContext make_pass(const SchedulerOutput& errand) const;
  // Each takes or returns what goes round the stages: an errand, and its stream once embedded.
  [[nodiscard]] comm::Message launch();
  [[nodiscard]] comm::Message carry(comm::Message message, const CacheScope& run) const;
  void land(const comm::Message& message, const CacheScope& run);
  [[nodiscard]] model::Tensor run_errand(const SchedulerOutput& errand,
                                         const comm::Message& message, const CacheScope& run) const;

  void append(const std::vector<SampleId>& owners, model::SamplerOutput& drawn);
  void take_in(const std::vector<SampleId>& owners, model::SamplerOutput drawn);
  void hear_replies();
  void report(const SampleId& owner, bool ends, int64_t given = 0);
  void settle(int64_t request);
  schema::Sample& sample_of(const SampleId& owner);

  const model::Model& decoder_;
  model::Sampler sampler_;
  std::shared_ptr<const SamplingParams> sampling_;
  bool keep_sets_;
  Detokenizer decode_;
  int64_t cache_tokens_;
  Scheduler scheduler_;
  std::deque<InFlightPass> flights_;
  std::map<int64_t, RequestState> entries_;  // by request
  int64_t requests_ = 0;
  Deliver deliver_;
  TurnHandler partner_;
  ServingHooks* attendant_ = nullptr;
  model::ActivationCache* memo_ = nullptr;
  std::vector<const model::Adapter*> adapters_;
  int64_t unanswered_ = 0;
  bool is_starved_ = false;  // the newest launch found nothing to feed
};

}  // namespace rollmesh::generate
