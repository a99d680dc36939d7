#pragma once

#include "comm/mailbox.h"
#include "model/forward_context.h"

namespace rollmesh::generate {

// What each stage does in one pass.
struct SchedulerOutput {
  // A prompt's keys, and their slots.
  struct KvTransfer {
    int64_t request = 0;
    std::vector<Range> slots;
  };

  struct AdapterRows {
    Range rows;
    int64_t adapter = 0;
  };

  std::vector<KvTransfer> imports;
  model::PackedBatch packed;
  std::vector<AdapterRows> adapted;
  std::vector<KvTransfer> exports;
};

// As int64 numbers.
at::Tensor encode(const SchedulerOutput& errand);
SchedulerOutput decode(const at::Tensor& tensor);

}  // namespace rollmesh::generate
