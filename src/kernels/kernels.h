#pragma once

#include <ATen/TensorOperators.h>
#include <c10/util/FunctionRef.h>

#include <functional>
#include <span>
#include <string>

#include "kernels/operands.h"

namespace rollmesh::kernels {

// Records the kernels that a function launches as a CUDA graph, without running them, and returns a
// function that replays the graph. The function must have run with the same tensors before, and
// must neither upload nor wait for the device. Graphs share the memory that they allocate.
// `output_bytes` is the size of the tensors that are still in use when the function returns.
using GraphCapture =
    std::function<std::function<void()>(const std::function<void()>&, int64_t output_bytes)>;

// The operations that a model is computed with, implemented once per kind of device.
// `reference::Kernels` defines what each operation means.
//
// Activations are [tokens, ...] with a contiguous last dimension, in a dtype that the
// implementation chooses. When a weight matrix is bfloat16, the other operand of each of its
// matmuls is rounded to bfloat16 too. The weight of a linear layer, plain or grouped, may be
// quantised. An implementation may then round the forward pass's inputs to int8 blocks, and the
// backward pass ignores that rounding. An optional tensor is undefined when absent. In a backward
// function, `dy` is the gradient of the forward function's output.
class Kernels {
 public:
  virtual ~Kernels() = default;

  [[nodiscard]] virtual std::string name() const = 0;
  [[nodiscard]] virtual at::Device device() const = 0;
  // Whether tensors live in host memory, from which a message can be sent without a copy.
  [[nodiscard]] bool is_on_host() const { return device().is_cpu(); }
  // Whether operations return before the device has run them, so that the host can work ahead.
  [[nodiscard]] bool is_asynchronous() const { return !is_on_host(); }
  [[nodiscard]] virtual bool bfloat16_is_faster() const = 0;
  // The batch size, in tokens, beyond which the time per token stops falling.
  [[nodiscard]] virtual int64_t efficient_tokens() const = 0;
  [[nodiscard]] virtual HeadChunks head_chunks() const { return {}; }
  // Whether operations need almost no memory beyond their inputs and outputs.
  [[nodiscard]] virtual bool is_fused() const = 0;
  // On a CPU, for how many queries each thread holds the scores of all keys. Otherwise 0.
  [[nodiscard]] virtual int64_t attention_panel() const { return 0; }
  // Whether the kernels are batch-invariant: a token's forward results have the same bits however
  // it is batched, packed or cached. Otherwise generation and training compute slightly different
  // log-probabilities from the same weights.
  [[nodiscard]] virtual bool is_exact() const = 0;
  // Whether a result that `may_round` is in fact bfloat16. Otherwise it may be float32.
  [[nodiscard]] virtual bool rounds_activations() const { return false; }
  // Empty if the device has no graphs.
  [[nodiscard]] virtual GraphCapture graph_capture() const { return {}; }
  // Runs `body`, which calls many kernels, and keeps the kernels' threads ready meanwhile. ATen's
  // own operations may then use only one thread.
  virtual void with_thread_team(c10::function_ref<void()> body) const { body(); }
  // An uninitialised tensor on this device.
  [[nodiscard]] virtual Tensor empty(at::IntArrayRef shape, at::ScalarType dtype) const = 0;

  // Returns x * weight^T + bias + residual. The bias and the residual are optional.
  [[nodiscard]] virtual Tensor linear(const Tensor& x, const WeightAndBias& params,
                                      const Tensor& residual) const = 0;
  // Returns the sum, in order, of `linear` over each of the `chunks` into which the inputs are cut,
  // where only the first has the bias and the residual. It is undefined if no single kernel gives
  // those bits, and the caller then multiplies each chunk itself.
  [[nodiscard]] virtual Tensor chunked_linear(const Tensor& /*x*/, const WeightAndBias& /*params*/,
                                              const Tensor& /*residual*/,
                                              std::span<const Range> /*chunks*/) const {
    return {};
  }
  // Returns the gradient of `x`, and accumulates the gradients of the weight and the bias.
  [[nodiscard]] virtual Tensor linear_backward(const Tensor& dy, const Tensor& x,
                                               const WeightAndBias& params) const = 0;

  // Multiplies each head of x [tokens, heads, inputs] by its own matrix of `weight` [heads,
  // outputs, inputs], of which either of the last two dimensions is contiguous. The result is
  // contiguous, and may have the weight's dtype. For the gradient of `x`, call it with the
  // transposed weight.
  [[nodiscard]] virtual Tensor head_linear(const Tensor& x, const Tensor& weight) const = 0;
  // Accumulates the gradient of that weight.
  virtual void add_head_linear_grad(const Tensor& dy, const Tensor& x,
                                    const Parameter& weight) const = 0;

  // RMSNorm or LayerNorm over the last dimension.
  [[nodiscard]] virtual Tensor norm(const Tensor& x, const WeightAndBias& params,
                                    NormOptions options) const = 0;
  // Returns the gradient of `x` plus the optional `residual_grad`, and accumulates the gradients of
  // the weight and the bias.
  [[nodiscard]] virtual Tensor norm_backward(const Tensor& dy, const Tensor& x,
                                             const WeightAndBias& params, NormOptions options,
                                             const Tensor& residual_grad) const = 0;

  // The MLP's activation function. A gated one returns rows half as wide as those of `x`.
  [[nodiscard]] virtual Tensor activate(const Tensor& x, ActivationOptions options) const = 0;
  [[nodiscard]] virtual Tensor activate_backward(const Tensor& dy, const Tensor& x,
                                                 ActivationOptions options) const = 0;

  // Returns x * sigmoid(gates). Both have one shape, [tokens, size] or [tokens, heads, size].
  [[nodiscard]] virtual Tensor sigmoid_gate(const Tensor& x, const Tensor& gates) const = 0;

  // Applies RoPE to x [tokens, heads, size]. The values of a head that follow the table's pairs are
  // copied unchanged.
  [[nodiscard]] virtual Tensor apply_rope(const Tensor& x, const RopeTable& rope) const = 0;

  // Writes each token of x [tokens, heads, size] to its slot of `cache` [heads, slots, size].
  virtual void write_kv_cache(const Tensor& x, const Tensor& slots, const Tensor& cache) const = 0;

  // Prepares what `attention` needs to know about a batch, once for all layers. The segments must
  // cover the tokens in order.
  [[nodiscard]] virtual AttentionMetadata plan_attention(std::vector<Segment> segments) const {
    return {std::move(segments)};
  }
  // Causal attention of queries [tokens, heads, size] to the KV cache, which must already hold the
  // queries' own keys. A segment may be bidirectional instead.
  [[nodiscard]] virtual Tensor attention(const Tensor& queries, const KeyValues& kv,
                                         const AttentionMetadata& metadata,
                                         const AttentionOptions& options) const = 0;
  // `output` is what `attention` returned. The gradient of any sinks is accumulated.
  [[nodiscard]] virtual AttentionGrads attention_backward(
      const Tensor& dy, const Tensor& output, const Tensor& queries, const KeyValues& kv,
      const AttentionMetadata& metadata, const AttentionOptions& options) const = 0;

  // Replaces each logit x by cap * tanh(x / cap).
  virtual void cap_logits(const Tensor& logits, float cap) const = 0;

  // Prepares what recurrent operations need to know about a batch, once for all layers. If the
  // batch is padded to `graph_rows`, each row of padding becomes a segment without state.
  [[nodiscard]] StateMetadata plan_states(std::vector<StateSegment> segments,
                                          int64_t graph_rows = 0) const;
  // The next four functions are recurrent. Each segment continues the state in its slot `from`, or
  // a state of zeros. Rows that no segment covers have no defined result. In a backward pass, which
  // `run_waves_backward` describes, no slot that a segment started from may have changed since.
  //
  // Returns SiLU of the causal depthwise convolution of x [tokens, heads, size], in float32. `x`
  // may be a strided view, and `weight` is float32 [heads * size, taps] with the newest token's tap
  // last. A head's `history` is its last taps - 1 inputs, oldest first.
  [[nodiscard]] virtual Tensor causal_conv(const Tensor& x, const Tensor& weight,
                                           const Tensor& history,
                                           const StateMetadata& metadata) const = 0;
  // Writes the gradient of `x` to `dx`, which has its dtype and strides, and accumulates the
  // weight's.
  virtual void causal_conv_backward(const Tensor& dy, const Tensor& x, const Parameter& weight,
                                    const StateWithGrad& history, const StateMetadata& metadata,
                                    const Tensor& dx) const = 0;
  // The gated delta rule, token by token. A value head's state is a matrix S, [key size, value
  // size], and a key head's row of `state` holds those of its group. Each token does
  //
  //   S *= decay;  S += key * (beta * (value - S^T key))^T;  output = S^T query
  //
  // where beta is the sigmoid of its logit. The output is float32, and has the shape of the values.
  [[nodiscard]] virtual Tensor delta_rule(const DeltaRuleInputs& inputs, const DecayParams& params,
                                          const Tensor& state,
                                          const StateMetadata& metadata) const = 0;
  // `output` is what `delta_rule` returned. It accumulates the gradients of `params`.
  [[nodiscard]] virtual DeltaRuleInputs delta_rule_backward(
      const Tensor& dy, const Tensor& output, const DeltaRuleInputs& inputs,
      const DecayParams& params, const StateWithGrad& state,
      const StateMetadata& metadata) const = 0;

  // Chooses each token's experts from float32 logits [tokens, experts]. Among equals, the expert or
  // the group with the lower number wins. A token's choices are distinct experts even if its logits
  // are NaN.
  [[nodiscard]] virtual Routes route(const Tensor& logits, const RouterLayer& router) const = 0;
  // Returns the gradient of the logits, given that of the weights. It accumulates the gradient of
  // the experts' scales.
  [[nodiscard]] virtual Tensor route_backward(const Tensor& dy, const Tensor& logits,
                                              const Tensor& choices,
                                              const RouterLayer& router) const;
  // Sorts int32 `choices` [tokens, slots] by expert. A choice of -1 is skipped.
  [[nodiscard]] virtual ExpertGroups group_by_expert(const Tensor& choices,
                                                     int64_t experts) const = 0;
  // Applies each choice's expert to its row of `x`, which has a row per token or per choice. The
  // result has a row per choice, of zeros if the choice is skipped, and may have the weight's
  // dtype.
  [[nodiscard]] virtual Tensor grouped_linear(const Tensor& x, const ExpertGroups& groups,
                                              const ExpertWeights& weights) const = 0;
  // Returns each choice's part of the gradient of `x`, and accumulates the gradients of the weight
  // and of LoRA's factors. `dy` too may have a row per token. The bias is left out: it is the
  // weight of a layer whose one input is 1.
  [[nodiscard]] virtual Tensor grouped_linear_backward(const Tensor& dy, const Tensor& x,
                                                       const ExpertGroups& groups,
                                                       const ExpertWeights& weights) const = 0;
  // Returns the float32 sum of each token's weighted rows, in order, and the optional `residual`.
  // `rows` has a row per choice, and `weights` is float32 [tokens, slots].
  [[nodiscard]] virtual Tensor combine(const Tensor& rows, const Tensor& weights,
                                       const Tensor& residual) const = 0;

  // The next five functions are the output head's. They work on softmax(logits / temperature), for
  // logits [tokens, vocabulary], and accept 0 tokens.
  //
  // Applies top-k and then top-p in place, by setting the excluded logits to -infinity. Among equal
  // logits, the lower token id is kept first. Then samples from each row the first id whose
  // cumulative probability exceeds the row's random number. A row with NaN or no finite maximum
  // gets an id within the vocabulary, and a log-probability of NaN.
  [[nodiscard]] virtual SampledTokens sample(const Tensor& logits,
                                             std::span<const SamplingOptions> options,
                                             bool with_bitmaps) const = 0;
  [[nodiscard]] virtual PackedMasks pack_masks(const Tensor& bitmaps) const = 0;
  // Sets the logits outside each row's mask to -infinity. `masks` has each row's range of `words`,
  // which holds a mask as in `PackedMasks`. A row with an empty range is left as it is.
  virtual void apply_masks(const Tensor& logits, const Tensor& words,
                           std::span<const Range> masks) const = 0;
  // The log-probability of one token id per row, which has the bits of `sample`'s.
  [[nodiscard]] virtual TokenScores log_probs(const Tensor& logits, float temperature,
                                              const Tensor& ids, bool with_entropy) const = 0;
  // Returns the gradient of the logits, and may overwrite `logits` and `y.saved`. `y` is the result
  // of `log_probs`. The gradient is float32, or has the dtype of the matrix that made the logits.
  // Unless `logit_cap` is 0, `cap_logits` made the logits, and the gradient is that of its input.
  [[nodiscard]] virtual Tensor log_probs_backward(const TokenScores& dy, const Tensor& logits,
                                                  float temperature, const Tensor& ids,
                                                  const TokenScores& y, at::ScalarType weight_dtype,
                                                  float logit_cap) const = 0;

  // The sum of the squares of all elements, as a float64 scalar.
  [[nodiscard]] virtual Tensor sum_squares(const Tensor& x) const = 0;
  // Updates the master weights and the moments, copies the new weights to `value` and zeroes
  // `grad`.
  virtual void optimizer_step(const Parameter& parameter, const AdamMoments& moments,
                              const OptimizerStep& step) const = 0;

  // The operations from here on have defaults that are composed of those above. A device on which
  // launches or memory traffic dominate overrides each with a single kernel.

  // `linear`, with LoRA.
  [[nodiscard]] virtual Tensor fused_linear(const Tensor& x, const WeightAndBias& params,
                                            const LinearExtras& extras) const;
  // Adds each served adapter's LoRA product of `x` to its own rows of `y`.
  virtual void add_adapters(const Tensor& x, const Tensor& y, const AdapterBatch& batch) const;
  // Returns residual + norm(x) in float32, and that sum's norm by `next` unless `next` is null.
  [[nodiscard]] virtual NormedResidual add_norm(const Tensor& x, const NormLayer& layer,
                                                const Tensor& residual,
                                                const NormLayer* next) const;
  // Transforms the heads of `projected`, [tokens, queries | keys | values], writes each token's
  // keys and values to its slot of the KV cache, and returns the queries, [tokens, heads, size].
  [[nodiscard]] virtual Tensor rope_and_cache(const Tensor& projected,
                                              const HeadTransform& transform, const Tensor& slots,
                                              const KeyValues& kv) const;
  // Takes gradients with a row per token, and returns the gradient of `projected`, which only head
  // norms read. It accumulates the gradients of their weights. The caller must fill in the
  // gradient of any gates.
  [[nodiscard]] virtual Tensor rope_and_cache_backward(const AttentionGrads& grads,
                                                       const Tensor& projected,
                                                       const HeadTransform& transform) const;
  // Causal attention of all heads to one `cache` [1, slots, size], in which a token's latent is its
  // value too. Returns the attended latents, [tokens, heads, latent size].
  [[nodiscard]] virtual Tensor latent_attention(const LatentQueries& queries, const Tensor& cache,
                                                const AttentionMetadata& metadata) const;
  [[nodiscard]] virtual LatentAttentionGrads latent_attention_backward(
      const Tensor& dy, const Tensor& output, const LatentQueries& queries, const Tensor& cache,
      const AttentionMetadata& metadata) const;
  // Copies matrices to destinations that will not be read soon.
  virtual void copy_all(std::span<const Copy> copies) const;

  // Adds each of `rows` to the row of `to` that `indices` names. Unlike `index_add_` on a GPU, it
  // adds the rows of a repeated index in the same order in every run.
  void add_rows(const Tensor& to, const Tensor& indices, const Tensor& rows) const;

  // Joins two tensors [tokens, heads, size] along their last dimension, in float32.
  [[nodiscard]] Tensor concatenate(const Tensor& first, const Tensor& second) const;

  // Copies a vector to a tensor on this device, without waiting for the device.
  template <class T>
  [[nodiscard]] Tensor upload(const std::vector<T>& values) const {
    return upload_bytes(std::as_bytes(std::span(values)), c10::CppTypeToScalarType<T>::value);
  }
  // Uploads a matrix whose rows hold each range's first index and its size.
  [[nodiscard]] Tensor upload_ranges(std::span<const Range> ranges) const {
    return upload_bytes(std::as_bytes(ranges), at::kLong).view({-1, 2});
  }

 private:
  // Adds the LoRA product of some rows of `x` to the same rows of `y`. The rank is above 0.
  virtual void add_low_rank(const Tensor& x, const Tensor& y, Range rows,
                            const LowRank& lora) const;
  [[nodiscard]] Tensor upload_bytes(std::span<const std::byte> bytes, at::ScalarType dtype) const;
};

// Copies a tensor on any device to a flat vector, converting its elements to T.
template <class T>
std::vector<T> download(const Tensor& tensor) {
  const Tensor host = tensor.to(at::kCPU, c10::CppTypeToScalarType<T>::value).contiguous();
  const T* first = host.const_data_ptr<T>();
  return {first, first + host.numel()};
}

}  // namespace rollmesh::kernels
