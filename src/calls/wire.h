#pragma once

#include "base/json.h"
#include "generate/generator.h"
#include "schema/parallel/reshard_plan.h"
#include "train/gradient_accumulator.h"
#include "train/optimizer.h"

// The values that travel in commands and results.

namespace rollmesh {
ROLLMESH_JSON(Range, first, size)
}

namespace rollmesh::schema {

ROLLMESH_JSON(ModelSpec, family, vocabulary, hidden, intermediate, heads, kv_heads, head_size,
              max_positions, windows, rope_frequencies, activation, gated, layer_norm, norm_epsilon,
              head_norms, qkv_bias, attention_out_bias, mlp_bias, tied, scalar_head, lora_rank,
              lora_scale, embedding_tokens, head_tokens)
ROLLMESH_JSON(CallOptions, dp, pp, tp, micro_batch_tokens, recompute, shard_gradients,
              shard_weights, offload, cache_tokens, reuse_tokens)
ROLLMESH_JSON(Placement, mesh, options, matched_tp_sizes)
ROLLMESH_JSON(Rect, rows, columns)
ROLLMESH_JSON(ParamSlice, rect, tensor, offset, stride)
ROLLMESH_JSON(SliceCopy, from, to)
ROLLMESH_JSON(ReshardRoute, sender, receiver, messages)
ROLLMESH_JSON(Prompt, row, tokens)
ROLLMESH_JSON(Sample, tokens, mask, log_probs, versions, sampling_masks, finish, reward,
              reference_log_probs, reference_sum, values, returns, advantages, advantage,
              old_log_probs, old_values)
ROLLMESH_JSON(Group, prompt, samples)
ROLLMESH_JSON(Turn, step, row, sample, tokens)

}  // namespace rollmesh::schema

namespace rollmesh::kernels {
ROLLMESH_JSON(Truncation, top_k, top_p)
}

namespace rollmesh::model {
ROLLMESH_JSON(StorageOptions, bfloat16, trainable, shard_gradients, shard_weights)
ROLLMESH_JSON(Distribution, temperature, truncation, banned)
}  // namespace rollmesh::model

namespace rollmesh::generate {
ROLLMESH_JSON(SamplingParams, seed, samples, max_new_tokens, distribution, end_ids, stops,
              has_turns, bias, presence_penalty, frequency_penalty, alternatives)
}

namespace rollmesh::train {
ROLLMESH_JSON(LrSchedule, peak, decay, warmup_steps, steps)
ROLLMESH_JSON(OptimizerConfig, method, schedule, weight_decay, max_grad_norm)
ROLLMESH_JSON(LossStats, loss, denominator, log_prob_gap, fed_tokens, reused_tokens, flags,
              true_flags)
}  // namespace rollmesh::train
