#include "schema/model/qwen_hybrid.h"

namespace rollmesh::schema::families {
namespace {

Architecture describe_qwen3_5_moe_text(const HfConfig& config) {
  return qwen_hybrid::describe(config, qwen_hybrid::Projections::separate,
                               [&](int64_t layer) { return qwen_hybrid::experts(config, layer); });
}

}  // namespace

// The language model of Qwen3.5 with experts.
Family qwen3_5_moe_text() {
  return {"qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", "", describe_qwen3_5_moe_text,
          qwen_hybrid::config_keys({"num_experts", "num_experts_per_tok", "moe_intermediate_size",
                                    "shared_expert_intermediate_size"})};
}

}  // namespace rollmesh::schema::families
