#pragma once

#include <algorithm>
#include <numeric>
#include <random>

#include "schema/parallel/flat_layout.h"

namespace rollmesh::testing {

// Seeded models and placements, in which little divides evenly.
class Drawn {
 public:
  static constexpr int64_t workers = 8;

  explicit Drawn(int64_t seed) : random_(seed) {}

  int64_t up_to(int64_t most) { return 1 + static_cast<int64_t>(random_() % most); }
  bool flip() { return up_to(2) == 1; }

  schema::ModelSpec model() {
    const bool is_gpt2 = up_to(4) == 1;
    const int64_t kv_heads = up_to(4);
    return {.family = is_gpt2 ? "gpt2" : "qwen3",
            .vocabulary = 8 + up_to(60),
            .hidden = up_to(40),
            .intermediate = 8 + up_to(40),
            .heads = kv_heads * (is_gpt2 ? 1 : up_to(7)),
            .kv_heads = kv_heads,
            .head_size = 2 * up_to(3),
            .max_positions = 9,
            .windows = std::vector<int64_t>(up_to(5)),
            .rope_frequencies = std::vector<float>(is_gpt2 ? 0 : 1),
            .gated = !is_gpt2,
            .layer_norm = is_gpt2,
            .head_norms = !is_gpt2 && flip(),
            .qkv_bias = flip(),
            .attention_out_bias = flip(),
            .mlp_bias = flip(),
            .tied = flip()};
  }

  schema::Placement placement(const schema::ModelSpec& model, bool may_shard) {
    schema::CallOptions layout;
    layout.tp = up_to(std::min(up_to(workers), schema::max_tp(model)));
    layout.pp = up_to(std::min(workers / layout.tp, model.layers()));
    layout.dp = up_to(workers / layout.tp / layout.pp);
    layout.shard_weights = layout.shard_gradients = may_shard && flip();
    std::vector<int64_t> mesh(workers);
    std::iota(mesh.begin(), mesh.end(), 0);
    std::ranges::shuffle(mesh, random_);
    mesh.resize(layout.dp * layout.pp * layout.tp);
    return {mesh, layout};
  }

 private:
  std::mt19937 random_;
};

// Calls `visit(value, offset)` for each value of a patch, with a number that no other value of a
// drawn model has, and its offset in the patch's tensor.
template <class Visit>
void for_each_value(const schema::ParamSlice& patch, const Visit& visit) {
  const auto [rows, columns] = patch.rect;
  for (int64_t row = 0; row < rows.size; ++row) {
    for (int64_t column = 0; column < columns.size; ++column) {
      visit((((patch.param * 256) + rows.first + row) * 256) + columns.first + column,
            patch.offset + (row * patch.stride) + column);
    }
  }
}

}  // namespace rollmesh::testing
