#pragma once

#include "comm/mailbox.h"
#include "model/forward_context.h"

namespace rollmesh::generate {

// One scheduled batch, as every pipeline stage receives it. A stage does the KV imports, then runs
// the packed tokens, and then does the KV exports.
struct SchedulerOutput {
  // The KV slots of a prompt that is imported from another replica or exported to one.
  struct KvTransfer {
    int64_t request = 0;
    std::vector<Range> slots;
    int64_t state_slot = kernels::no_state;  // where a recurrent model has the prompt's final state
  };

  // The rows of the batch that use one LoRA adapter. Adapters are numbered from 1.
  struct AdapterRows {
    Range rows;
    int64_t adapter = 0;
  };

  // A token that the device was still sampling when the batch was scheduled. Its entry of
  // `packed.ids` is a placeholder, and its id is entry `source` of that sampling's ids.
  struct PendingToken {
    int64_t row = 0;
    int64_t source = 0;
  };

  // What the replicas of an ep group have agreed on for this step. The default is for no ep.
  struct ExpertStep {
    int64_t runs = 0;           // 1 if any replica has tokens, so that all must run their experts
    int64_t exchange_rows = 0;  // see `model::ForwardContext`
  };

  std::vector<KvTransfer> imports;
  model::PackedBatch packed;
  std::vector<AdapterRows> adapted;
  std::vector<KvTransfer> exports;
  std::vector<PendingToken> pending = {};
  // The sampled ids that the previous batch's pending tokens refer to, which the host now has.
  std::vector<int64_t> resolved_ids = {};
  ExpertStep experts = {};
};

// Serializes a batch as a flat int64 tensor, to be sent between stages. `decode` is the inverse.
at::Tensor encode(const SchedulerOutput& output);
SchedulerOutput decode(const at::Tensor& tensor);

}  // namespace rollmesh::generate
