#include "schema/model/qwen_hybrid.h"

namespace rollmesh::schema::families {
namespace {

Architecture describe_qwen3_next(const HfConfig& config) {
  const auto feed_forward = [&](int64_t layer) -> BlockKind {
    if (!llama_style::has_experts(config, layer))
      return llama_style::mlp(config, layer, "hidden_act");
    ExpertsSpec experts = qwen_hybrid::experts(config, layer);
    experts.router.renormalizes = config.flag_or("norm_topk_prob", true);
    return experts;
  };
  return qwen_hybrid::describe(config, qwen_hybrid::Projections::grouped, feed_forward);
}

}  // namespace

Family qwen3_next() {
  return {"qwen3_next", "Qwen3NextForCausalLM", "Qwen3NextForSequenceClassification",
          describe_qwen3_next,
          qwen_hybrid::config_keys({"num_experts", "num_experts_per_tok", "moe_intermediate_size",
                                    "shared_expert_intermediate_size", "norm_topk_prob",
                                    "mlp_only_layers", "decoder_sparse_step"})};
}

}  // namespace rollmesh::schema::families
