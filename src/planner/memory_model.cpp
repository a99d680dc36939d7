#include "planner/memory_model.h"

#include <algorithm>
#include <bit>
#include <functional>

namespace rollmesh::planner {
namespace {

constexpr int64_t float32 = 4;
constexpr int64_t bfloat16 = 2;

// Kernels that are not fused need temporaries. In order, these constants cover the sorted logits
// with their ids and float64 sums, what autograd records of an activation function, and the
// attention scores of up to 256 queries with their gradients.
constexpr int64_t unfused_logit_bytes = 40;
constexpr int64_t unfused_activation_copies = 6;
constexpr int64_t score_rows = int64_t{3} * 256;

// What fused attention needs besides its inputs and outputs.
constexpr int64_t attention_spare_bytes = int64_t{16} * 1024 * 1024;
constexpr int64_t gpu_bytes_per_key = 1024;

// `kernels::run_waves_backward` differentiates this many sequences at a time.
constexpr int64_t samples_with_state_grads = 32;
// Under ep, there is room for a replica's experts to get this many times an even share of the rows.
constexpr int64_t routing_headroom = 2;

int64_t compute_bytes(const Workload& workload) { return workload.bfloat16 ? bfloat16 : float32; }

// The bytes that so many of a matrix's weights take.
int64_t count_bytes(int64_t values, Quantization format, const Workload& workload) {
  return format == Quantization::none ? values * compute_bytes(workload)
                                      : ceil_div(values, block_values) * block_bytes(format);
}

// The bytes that so many of a buffer's weights take.
int64_t count_bytes(int64_t values, const schema::FlatBuffer& buffer, const Workload& workload) {
  if (buffer.is_float32 && buffer.quantization == Quantization::none) return values * float32;
  return count_bytes(values, buffer.quantization, workload);
}

// Returns the number of float32 values of optimiser state per weight: the moments, and a master
// weight unless the weight itself is in float32.
int64_t count_optimizer_copies(const schema::FlatBuffer& buffer, const Workload& workload) {
  return workload.optimizer_moments + (count_bytes(1, buffer, workload) == float32 ? 0 : 1);
}

// Under ZeRO sharding, even and odd layers each share one buffer. Returns the size of that buffer
// for layers 0 and 1, and 0 for later layers, so that each buffer is counted once.
int64_t count_shared_values(const std::vector<schema::FlatBuffer>& buffers,
                            const schema::FlatBuffer& buffer) {
  return buffer.layer < 2 ? schema::rotating_buffer_size(buffers, buffer) : 0;
}

// The number of replicas that a buffer is sharded over.
int64_t count_replicas(const schema::FlatBuffer& buffer, const schema::MeshShape& shape) {
  return shape.cp * (buffer.is_expert ? shape.dp / shape.ep : shape.dp);
}

// The most values of a buffer that one reduce-scatter sums.
int64_t count_reduced_values(const schema::FlatBuffer& buffer) {
  return buffer.layer == schema::no_layer ? std::min(buffer.size, schema::bucket_values)
                                          : buffer.size;
}

// torch rounds every pinned allocation up to a power of two.
int64_t round_pinned(int64_t bytes) {
  return bytes == 0 ? 0 : static_cast<int64_t>(std::bit_ceil(static_cast<std::uint64_t>(bytes)));
}

std::vector<schema::FlatBuffer> list_buffers(const schema::ModelSpec& spec,
                                             const schema::Shard& shard) {
  return schema::FlatLayout(schema::list_params(spec, shard.layers), shard, 1).buffers();
}

using Activation = schema::ActivationSpec;

// The total width of a block's activations for which `flag` is set.
int64_t sum_widths(const schema::BlockFootprint& footprint, bool Activation::* flag,
                   bool only_float32) {
  int64_t total = 0;
  for (const Activation& activation : footprint.activations) {
    if (activation.*flag && (activation.is_float32 || !only_float32)) total += activation.width;
  }
  return total;
}

}  // namespace

ShardInventory::ShardInventory(const schema::ModelSpec& spec, const schema::Shard& shard,
                               int64_t stage)
    : stage(stage),
      layers(shard.layers.size),
      hidden(spec.hidden()),
      head_outputs(spec.scalar_head ? 1 : spec.vocabulary_dim().values(shard.tp).size),
      per_layer_width(spec.stream_width(shard.has_embedding ? 0 : shard.layers.first) - hidden),
      buffers(list_buffers(spec, shard)),
      is_quantized(spec.quantization != Quantization::none) {
  for (const schema::RopeSpec& rope : spec.architecture->ropes)
    rope_pairs += std::ssize(rope.frequencies);
  if (!shard.has_head) head_outputs = 0;
  if (spec.has_lora()) base_buffers = list_buffers(schema::base_of(spec), shard);
  matmul_weights = head_outputs * hidden;
  for (int64_t layer = shard.layers.first; layer < shard.layers.end(); ++layer) {
    int64_t saved = 0;
    for (const schema::BlockSpec& block : spec.layers()[layer].blocks) {
      schema::BlockFootprint footprint = block.footprint(shard.tp);
      if (shard.ep.size > 1) {
        routed_hidden_width = std::max(routed_hidden_width, footprint.active_experts * hidden);
        routed_expanded_width =
            std::max(routed_expanded_width, sum_widths(footprint, &Activation::is_routed, false));
        std::erase_if(footprint.activations, std::mem_fn(&Activation::is_routed));
      }
      state_width += footprint.state_width;
      sequence_state_width += footprint.sequence_state_width;
      block_sequence_state_width =
          std::max(block_sequence_state_width, footprint.sequence_state_width);
      saved += footprint.state_width + sum_widths(footprint, &Activation::is_saved, false);
      cached_width += sum_widths(footprint, &Activation::is_cached, false);
      saved_float32_width += sum_widths(footprint, &Activation::is_saved, true);
      cached_float32_width += sum_widths(footprint, &Activation::is_cached, true);
      temporary_width = std::max(temporary_width, footprint.temporary_width);
      attention_heads = std::max(attention_heads, footprint.attention_heads);
      head_size = std::max(
          head_size, footprint.attention_width / std::max<int64_t>(1, footprint.attention_heads));
      block_state_width = std::max(block_state_width, footprint.state_width);
      for (const schema::MatmulShape& matmul : footprint.matmuls)
        matmul_weights = std::max(matmul_weights, matmul.weights());
    }
    saved_width += saved;
    layer_saved_width = std::max(layer_saved_width, saved);
  }
}

MemoryModel::MemoryModel(const ShardInventory& inventory, const Workload& workload,
                         const DeviceSpec& device, const schema::MeshShape& shape,
                         const schema::CallOptions& options)
    : in_flight_(shape.pp - inventory.stage),
      head_chunk_tokens_(device.head_chunk_tokens),
      head_chunks_(device.head_chunks),
      ep_(shape.ep),
      cp_(shape.cp),
      has_other_host_(device.is_dedicated),
      prompt_tokens_(workload.prompt_tokens),
      longest_sequence_(workload.longest_input(CallKind::score)),
      longest_trained_(workload.longest_input(CallKind::train)),
      layers_(inventory.layers),
      hidden_(inventory.hidden) {
  count_weights(inventory.buffers, workload, shape, options, false);
  count_weights(inventory.base_buffers, workload, shape, options, true);
  if (options.offload) count_pinned(inventory.buffers, workload, shape, options);
  count_attention(inventory, workload, device);
  const int64_t quantized_teacher = workload.teacher_head_format == Quantization::none
                                        ? 0
                                        : inventory.head_outputs * workload.teacher_hidden;
  const int64_t dequantized =
      std::min(std::max(inventory.is_quantized ? inventory.matmul_weights : 0, quantized_teacher),
               max_dequantized_values);
  if (!device.is_fused) {
    dequantized_ = dequantized * (2 + float32 + (workload.bfloat16 ? bfloat16 : 0));
    for (const schema::FlatBuffer& buffer : inventory.buffers) {
      weight_grad_ = std::max(
          weight_grad_, std::min(inventory.matmul_weights, buffer.size) * compute_bytes(workload));
    }
  } else if (device.has_graphs) {
    dequantized_ = dequantized * compute_bytes(workload);
  }
  // Fused kernels need a byte for masks and the like, or two for a gradient in bfloat16. Under tp,
  // logits are also packed, received and concatenated.
  const int64_t fused_logit_bytes =
      float32 + (workload.bfloat16 || device.rounds_activations ? bfloat16 : 1);
  const bool stores_entropy = workload.reads_entropy && !device.has_fused_entropy;
  logits_ = inventory.head_outputs *
            ((device.is_fused ? fused_logit_bytes : unfused_logit_bytes) +
             (shape.tp > 1 ? 3 * float32 : 0) + (stores_entropy ? 4 * float32 : 0));
  waiting_logits_ = inventory.head_outputs * float32;
  if (workload.teacher_hidden > 0) count_teacher_head(inventory.head_outputs, workload, shape);
  kv_cache_ = inventory.state_width * compute_bytes(workload);
  block_state_ = inventory.block_state_width * float32;
  sequence_state_ = inventory.sequence_state_width * float32;
  block_sequence_state_ = inventory.block_sequence_state_width * float32;
  samples_ = workload.samples;
  if (samples_ > 1 && !workload.has_pairs) longest_split_group_ = workload.packed_tokens(samples_);
  prompt_cache_ = kv_cache_ + (inventory.state_width * float32);
  const int64_t activation_bytes = device.rounds_activations ? compute_bytes(workload) : float32;
  const auto count_activation_bytes = [&](int64_t width, int64_t float32_width) {
    return ((width - float32_width) * activation_bytes) + (float32_width * float32);
  };
  saved_ = count_activation_bytes(inventory.saved_width, inventory.saved_float32_width);
  layer_saved_ = inventory.layer_saved_width * activation_bytes;
  layer_inputs_ = ((inventory.layers * inventory.hidden) + inventory.per_layer_width) * float32;
  // `in_layer_` allows for four copies of the per-layer inputs. Three of them exist only while the
  // embedding runs, before a tape is filled and after it is freed.
  saved_ = std::max<int64_t>(0, saved_ - (3 * inventory.per_layer_width * float32));
  reused_ = count_activation_bytes(inventory.cached_width, inventory.cached_float32_width) +
            ((inventory.hidden + inventory.head_outputs) * float32);
  // The copies of the residual stream: four within a layer, the other tp ranks' partial sums in an
  // all-reduce, and the copies that travel between pipeline stages.
  const int64_t residuals = 4 + (2 * (shape.tp - 1)) + (4 * (shape.pp - 1));
  const int64_t temporaries = device.is_fused ? 2 : unfused_activation_copies;
  in_layer_ = float32 * (inventory.layer_saved_width + (temporaries * inventory.temporary_width) +
                         (residuals * (inventory.hidden + inventory.per_layer_width)));
  // Kernels with float32 activations round a copy of the gradient that a bfloat16 matmul reads.
  if (activation_bytes > compute_bytes(workload)) in_layer_ += bfloat16 * inventory.temporary_width;
  // In the backward pass, the experts' side holds rows, their outputs' gradients and their own
  // gradients, which it widens to float32. One and a half more copies are for the rows that it
  // sends and the messages in transit, whose lifetime depends on the other replicas' pace. It also
  // holds the activation functions' inputs, and temporaries of that width. One even share of those
  // temporaries is counted above.
  const int64_t widened = activation_bytes < float32 ? float32 : 0;
  const int64_t hidden_rows = inventory.routed_hidden_width;
  const int64_t expanded_rows = inventory.routed_expanded_width;
  const int64_t exchanged =
      routing_headroom * ((hidden_rows * ((9 * activation_bytes / 2) + widened)) +
                          (expanded_rows * (1 + temporaries) * activation_bytes));
  in_layer_ +=
      std::max<int64_t>(0, exchanged - (float32 * temporaries * inventory.temporary_width));
  if (device.has_graphs && hidden_rows > 0) {
    gathered_ = activation_bytes * ((3 * hidden_rows) + (2 * expanded_rows));
    max_gathered_rows_ = schema::max_gathered_values / hidden_rows;
  }
}

void MemoryModel::count_attention(const ShardInventory& inventory, const Workload& workload,
                                  const DeviceSpec& device) {
  const int64_t keys = workload.packed_tokens(1);
  attention_ = score_rows * inventory.attention_heads * keys * float32;
  if (device.is_fused) {
    // A CPU's thread holds a panel's probabilities and their gradient, and its own part of the
    // gradients of one head's keys and values. A GPU has tables, and partial sums while decoding.
    const int64_t per_key =
        device.attention_panel > 0
            ? device.threads * 2 * (device.attention_panel + inventory.head_size) * float32
            : gpu_bytes_per_key;
    attention_ = std::min(attention_, attention_spare_bytes + (keys * per_key));
  }
  // model::RopeCache has a cosine and a sine for up to half as many positions again as it needs.
  // It computes them on the host's heap, which keeps that memory.
  attention_ += (has_other_host_ ? 3 : 6) * keys * inventory.rope_pairs * float32;
}

// This follows the allocations of model::Weights and train::Optimizer.
void MemoryModel::count_weights(const std::vector<schema::FlatBuffer>& buffers,
                                const Workload& workload, const schema::MeshShape& shape,
                                const schema::CallOptions& options, bool is_base) {
  for (const schema::FlatBuffer& buffer : buffers) {
    const int64_t dp = count_replicas(buffer, shape);
    const int64_t own = buffer.size / dp;
    const auto values = [&](bool is_sharded) {
      if (!is_sharded || !buffer.takes_turns(dp)) return buffer.size;
      return own + count_shared_values(buffers, buffer);
    };
    const int64_t whole = count_bytes(buffer.size, buffer, workload);
    const int64_t resident = count_bytes(values(options.shard_weights), buffer, workload);
    weights_ += whole;
    trained_ += resident;
    if (is_base) {
      base_ += resident;
      whole_base_ += whole;
      continue;
    }
    const bool leaves_gpu = options.offload_optimizer && has_other_host_;
    const bool has_host_grads = leaves_gpu && options.shard_gradients && buffer.takes_turns(dp);
    const int64_t grads = (values(options.shard_gradients) - (has_host_grads ? own : 0)) * float32;
    const int64_t copies = leaves_gpu ? workload.optimizer_moments + (has_host_grads ? 2 : 1)
                                      : count_optimizer_copies(buffer, workload);
    grads_ += grads;
    trained_ += grads;
    (options.offload_optimizer ? host_state_ : trained_) += copies * own * float32;
    if (has_host_grads) staging_ = std::max(staging_, 2 * round_pinned(own * float32));
    if (dp == 1 && !has_host_grads) continue;
    // A sum that goes to the host stays on the device for one more layer.
    reduction_ = std::max(reduction_,
                          (has_host_grads ? 3 : 2) * count_reduced_values(buffer) / dp * float32);
  }
}

// Like LoRA's base, a teacher's head is never offloaded or resharded. Its logits become the
// divergence's gradient, and under tp they are also received and concatenated. The temporaries of
// model::TeacherHead fit in the room for the masks, which are applied after them.
void MemoryModel::count_teacher_head(int64_t outputs, const Workload& workload,
                                     const schema::MeshShape& shape) {
  const int64_t bytes =
      count_bytes(outputs * workload.teacher_hidden, workload.teacher_head_format, workload);
  for (int64_t* total : {&weights_, &trained_, &base_, &whole_base_}) *total += bytes;
  logits_ += outputs * float32 * (shape.tp > 1 ? 3 : 1);
  waiting_logits_ *= 2;
}

// model::Offloader pins one buffer for each tensor of model::Weights and train::Optimizer, except
// for the gradients.
void MemoryModel::count_pinned(const std::vector<schema::FlatBuffer>& buffers,
                               const Workload& workload, const schema::MeshShape& shape,
                               const schema::CallOptions& options) {
  for (const schema::FlatBuffer& buffer : buffers) {
    if (buffer.size == 0) continue;
    const int64_t dp = count_replicas(buffer, shape);
    const auto pin = [&](int64_t values) {
      return round_pinned(count_bytes(values, buffer, workload));
    };
    const int64_t buckets = dp == 1 ? 1 : ceil_div(buffer.size, schema::bucket_values);
    const int64_t own = ceil_div(buffer.size, buckets * dp);
    const int64_t whole = pin(buffer.size);
    pinned_weights_ += whole;
    if (!options.offload_optimizer)
      pinned_trained_ +=
          count_optimizer_copies(buffer, workload) * buckets * round_pinned(own * float32);
    pinned_trained_ += options.shard_weights && buffer.takes_turns(dp)
                           ? (buckets * pin(own)) + pin(count_shared_values(buffers, buffer))
                           : whole;
  }
}

int64_t MemoryModel::trained_on_host(const schema::CallOptions& options) const {
  // train::update_on_host has up to three chunks of gradients and of weights in pinned memory.
  const int64_t updating = options.offload_optimizer && has_other_host_
                               ? 3 * schema::host_update_values * (float32 + bfloat16)
                               : 0;
  // torch also keeps the pinned buffers of shorter micro-batches, in each smaller power of two.
  const int64_t sets = in_flight_ * (has_other_host_ ? 2 : 1);
  const int64_t layer_inputs =
      options.offload_activations
          ? sets * layers_ * round_pinned(options.micro_batch_tokens * hidden_ * float32)
          : 0;
  return pinned_trained_ + host_state_ + staging_ + updating + layer_inputs;
}

std::pair<int64_t, int64_t> MemoryModel::count_chunk_slots(const schema::CallOptions& options,
                                                           CallKind kind) const {
  const int64_t budget = cp_ * options.micro_batch_tokens;
  const int64_t longest = kind == CallKind::train ? longest_trained_ : longest_sequence_;
  if (budget >= longest) return {};
  // Short samples of a long prompt share a chunk.
  const int64_t slots = std::max(longest, std::min(prompt_tokens_ + budget, longest_split_group_));
  return {slots, ceil_div(slots, budget) + 1};
}

int64_t MemoryModel::pass(int64_t tokens) const {
  return (tokens * in_layer_) + attention_ + dequantized_ +
         (std::min(tokens, head_chunk_tokens_) * logits_);
}

int64_t MemoryModel::generate(const schema::CallOptions& options) const {
  const int64_t gathered_rows = std::min(2 * ep_ * options.micro_batch_tokens, max_gathered_rows_);
  return (options.cache_tokens * kv_cache_) + (options.state_slots * sequence_state_) +
         (gathered_rows * gathered_) + pass(options.micro_batch_tokens);
}

int64_t MemoryModel::score(const schema::CallOptions& options) const {
  const auto [chunk_slots, chunk_states] = count_chunk_slots(options, CallKind::score);
  const int64_t slots = std::max(chunk_slots, cp_ * options.micro_batch_tokens);
  const int64_t received = (cp_ - 1) * options.micro_batch_tokens * block_state_;
  return (slots * kv_cache_) + (std::max<int64_t>(1, chunk_states) * sequence_state_) + received +
         pass(options.micro_batch_tokens);
}

int64_t MemoryModel::train(const schema::CallOptions& options) const {
  const int64_t budget = cp_ * options.micro_batch_tokens;
  // Under cp, a tape has the keys and values of the other ranks' tokens too.
  int64_t tape = options.recompute ? layer_inputs_ : saved_ + ((cp_ - 1) * kv_cache_);
  // Offloaded inputs are on the device only for the running layer and the next one.
  if (options.offload_activations) tape -= std::max<int64_t>(0, layers_ - 2) * hidden_ * float32;
  // A group that is split across micro-batches has one prompt cache for all of them. The oldest and
  // the newest such group in flight also have slots for micro-batches that are not in flight.
  int64_t prompt_caches =
      ((3 * in_flight_) - 2) * prompt_cache_ * std::min(budget, longest_split_group_);
  // The pipeline drains after a group that is cut, so only one such group has a cache at a time.
  const auto [chunk_slots, chunk_states] = count_chunk_slots(options, CallKind::train);
  const int64_t chunk_cache = (chunk_slots * prompt_cache_) + (2 * chunk_states * sequence_state_);
  prompt_caches =
      in_flight_ > 1 ? prompt_caches + chunk_cache : std::max(prompt_caches, chunk_cache);
  // One block has a gradient for all keys that it reads. Under cp it also gathers them, and sends
  // and receives their gradients.
  const int64_t other_keys = std::max(chunk_slots, budget) - options.micro_batch_tokens;
  const int64_t key_grads = (other_keys + (cp_ > 1 ? 3 * budget : 0)) * block_state_;
  const int64_t waiting_tokens = std::clamp<int64_t>(
      options.micro_batch_tokens - head_chunk_tokens_, 0, (head_chunks_ - 1) * head_chunk_tokens_);
  // A tape keeps its prompts' recurrent states, and a prompt cache one state with its gradient. The
  // block that is being differentiated has a gradient for each prompt and for some of the samples.
  const int64_t prompts = options.state_slots;
  const int64_t states =
      (in_flight_ * std::max<int64_t>(2, options.recompute ? 0 : prompts) * sequence_state_) +
      (((2 * prompts) + std::min(prompts * samples_, samples_with_state_grads)) *
       block_sequence_state_);
  // Without recomputation, what `pass` counts as saved by the running layer is part of a tape.
  const int64_t tapes =
      (in_flight_ * tape) - (options.recompute ? 0 : std::min(tape, layer_saved_));
  return (options.micro_batch_tokens * tapes) + prompt_caches + key_grads + states + weight_grad_ +
         reduction_ + (waiting_tokens * waiting_logits_) + pass(options.micro_batch_tokens);
}

}  // namespace rollmesh::planner
