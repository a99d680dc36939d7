#pragma once

#include <stdexcept>

#include "generate/scheduler_output.h"
#include "model/heads/sampler.h"
#include "schema/rollout.h"

namespace rollmesh::generate {

// A token that a served request has sampled, or a token of its prompt that it has scored.
struct TokenOutput {
  int64_t sample = 0;  // the sample's index in its request, or `prompt_index`
  schema::TokenId id = 0;
  float log_prob = 0;
  model::TokenValues top_logprobs;
  std::optional<schema::FinishReason> finish = {};  // set if the sample ends with this token
  const schema::SamplingMask* mask = nullptr;       // null unless the token has one that is kept
};

// The callbacks through which a server drives `Generator::serve`. `import_kv` and `export_kv` are
// called on every worker, and the others only on the last pipeline stage.
class ServingHooks {
 public:
  // How a request ended. `handed_over` means that its prefill is done, and another replica will
  // decode it. `not_finite` means that its logits were NaN or infinite.
  enum class Outcome { done, handed_over, cancelled, not_finite };

  // Called between batches, when the server may add and cancel requests. It may block if
  // `is_running` is false, since no replica of the ep group then has requests. Returns whether to
  // go on serving, on which all workers of the ep group must agree.
  virtual bool poll_requests(bool is_running) = 0;
  // Called before a request's first forward pass, which skips the prompt's first `cached_tokens`
  // because the prefix cache has them.
  virtual void on_start(int64_t request, int64_t cached_tokens) = 0;
  virtual void on_token(int64_t request, const TokenOutput& output) = 0;
  // Called once a request has ended and none of its KV transfers is in flight.
  virtual void on_finish(int64_t request, Outcome outcome) = 0;

  // The remaining functions are called only for requests with images or a `KvTransferRole`.
  //
  // Called before the first forward pass over an image of a request, for the image's features.
  virtual schema::ResultRef encode_image(int64_t /*request*/, int64_t /*key*/) { refuse(); }
  // Called once all stages have imported a request's KV cache, so its source can be freed.
  virtual void on_kv_imported(int64_t /*request*/) { refuse(); }
  // Writes the prompt's state, which another replica computed, into the transfer's slots.
  virtual void import_kv(const SchedulerOutput::KvTransfer& /*transfer*/,
                         const model::KvCache& /*cache*/) {
    refuse();
  }
  // Reads the prompt's state from the transfer's slots, to send it to another replica.
  virtual void export_kv(const SchedulerOutput::KvTransfer& /*transfer*/,
                         const model::KvCache& /*cache*/) {
    refuse();
  }

 protected:
  ~ServingHooks() = default;

 private:
  [[noreturn]] static void refuse() {
    throw std::logic_error("this server takes neither images nor KV transfers");
  }
};

}  // namespace rollmesh::generate
