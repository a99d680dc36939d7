#pragma once

#include <unordered_map>

#include "model/modules/expert_bank.h"
#include "model/modules/lora.h"
#include "model/modules/trainable_tokens.h"
#include "schema/parallel/shard.h"

namespace rollmesh::model {

// This worker's shard of a whole LoRA adapter. A server uses it to apply different adapters to
// different rows of one pass through their base model.
class Adapter {
 public:
  Adapter(const schema::ModelSpec& spec, const schema::Shard& shard, const ModuleContext& context)
      : context_(context),
        adapts_experts_(spec.lora.adapts_experts),
        embedding_tokens_(spec, spec.architecture->embedding, context),
        head_tokens_(spec, spec.head_module(), context) {
    for (const schema::BlockSpec* block : schema::list_blocks(spec, shard)) {
      for (const schema::LinearSpec& linear : block->linears())
        loras_.try_emplace(linear.module(), linear, context);
      if (const auto* experts = std::get_if<schema::ExpertsSpec>(&block->kind)) {
        for (const schema::LinearSpec& linear : {experts->up_linear(), experts->down_linear()})
          experts_.emplace(linear.module(), find_expert_weights(linear, context));
      }
    }
  }

  [[nodiscard]] const Lora& lora(const std::string& module) const { return loras_.at(module); }
  // The weights of a linear layer of routed experts, with the adapter's factors if it has any.
  [[nodiscard]] const kernels::ExpertWeights& expert_weights(const std::string& module) const {
    return experts_.at(module);
  }
  [[nodiscard]] bool adapts_experts() const { return adapts_experts_; }
  [[nodiscard]] const TrainableTokens& embedding_tokens() const { return embedding_tokens_; }
  [[nodiscard]] const TrainableTokens& head_tokens() const { return head_tokens_; }
  // Finds the adapter's weights by name.
  [[nodiscard]] const ModuleContext& module_context() const { return context_; }

 private:
  const ModuleContext& context_;
  bool adapts_experts_;
  TrainableTokens embedding_tokens_;
  TrainableTokens head_tokens_;
  std::unordered_map<std::string, Lora> loras_;
  std::unordered_map<std::string, kernels::ExpertWeights> experts_;
};

}  // namespace rollmesh::model
