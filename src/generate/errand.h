#pragma once

#include "comm/mailbox.h"
#include "model/pass.h"

namespace rollmesh::generate {

// What each stage does in one pass.
struct Errand {
  // A prompt's keys, and their slots.
  struct Move {
    int64_t request = 0;
    std::vector<Range> slots;
  };

  struct Adapted {
    Range rows;
    int64_t adapter = 0;
  };

  std::vector<Move> imports;
  model::Packed packed;
  std::vector<Adapted> adapted;
  std::vector<Move> exports;
};

// As int64 numbers.
at::Tensor encode(const Errand& errand);
Errand decode(const at::Tensor& tensor);

}  // namespace rollmesh::generate
