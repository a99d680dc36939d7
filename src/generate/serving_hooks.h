#pragma once

#include "generate/scheduler_output.h"
#include "model/heads/sampler.h"
#include "schema/rollout.h"

namespace rollmesh::generate {

// The callbacks through which a server drives `Generator::serve`. `import_kv` and `export_kv` are
// called on every worker, and the others only on the last pipeline stage.
class ServingHooks {
 public:
  // How a request ended. `handed_over` means that its prefill is done, and another replica will
  // decode it. `not_finite` means that its logits were NaN or infinite.
  enum class Outcome { done, handed_over, cancelled, not_finite };

  // Called between batches, when the server may add and cancel requests. It may block if
  // `is_running` is false, since no replica of the ep group then has requests.
  virtual void poll_requests(bool is_running) = 0;
  // Called before a request's first forward pass, which skips the prompt's first `cached_tokens`
  // because the prefix cache has them.
  virtual void on_start(int64_t request, int64_t cached_tokens) = 0;
  // Called before the first forward pass over an image of a request, for the image's features.
  virtual schema::ResultRef encode_image(int64_t request, int64_t key) = 0;
  // Called for each new token, which is the last of `sample`. `index` is the sample's index in its
  // request, and `ends` says whether the sample has finished.
  virtual void on_token(int64_t request, int64_t index, const schema::Sample& sample, bool ends,
                        const model::TokenValues& top_logprobs) = 0;
  // Called once all stages have imported a request's KV cache, so its source can be freed.
  virtual void on_kv_imported(int64_t request) = 0;
  // Called once a request has ended and none of its KV transfers is in flight.
  virtual void on_finish(int64_t request, Outcome outcome) = 0;

  // Writes the prompt's state, which another replica computed, into the transfer's slots.
  virtual void import_kv(const SchedulerOutput::KvTransfer& transfer,
                         const model::KvCache& cache) = 0;
  // Reads the prompt's state from the transfer's slots, to send it to another replica.
  virtual void export_kv(const SchedulerOutput::KvTransfer& transfer,
                         const model::KvCache& cache) = 0;

 protected:
  ~ServingHooks() = default;
};

}  // namespace rollmesh::generate
