#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/tensor.h>

#include <functional>
#include <span>
#include <string>

#include "kernels/options.h"

namespace rollmesh::kernels {

using at::Tensor;

// A weight and its gradient. Backward kernels add to `grad`, which a frozen weight lacks. All are
// undefined for an absent bias.
struct Parameter {
  Tensor value;   // what kernels read: bfloat16 or float32 for a matrix, float32 for a vector
  Tensor master;  // float32, for the optimiser; the same tensor as `value` unless that is rounded
  Tensor grad;    // float32
};

struct WeightAndBias {
  Parameter weight;
  Parameter bias;
};

// Keys and values of one layer, each [kv heads, slots, head size].
struct KeyValues {
  Tensor keys;
  Tensor values;
};

// Each [tokens or slots, heads, head size].
struct AttentionGrads {
  Tensor queries;
  Tensor keys;
  Tensor values;
};

// Undefined for SGD.
struct AdamMoments {
  Tensor mean;
  Tensor square;
};

// A pass through a model's layers. Each of `rows` has one per token, or is undefined.
using ForwardFn = std::function<Tensor(std::span<const Segment>, const std::vector<Tensor>& rows)>;

// Records what a function starts on the device, and returns one that starts the same again. It may
// run the function more than once.
using GraphCapture = std::function<std::function<void()>(const std::function<void()>&)>;

// All arithmetic of a model, and the only code that knows which device it runs on.
// `reference::Kernels` defines what each operation means.
//
// Activations are [tokens, ...] with a contiguous last dimension. The kernels choose their dtype.
// A matrix in bfloat16 rounds the other factor of its products too.
// Optional tensors are undefined when absent.
class Kernels {
 public:
  virtual ~Kernels() = default;

  [[nodiscard]] virtual std::string name() const = 0;
  [[nodiscard]] virtual at::Device device() const = 0;
  // Whether its tensors are in the memory that messages are sent from.
  [[nodiscard]] bool is_on_host() const { return device().is_cpu(); }
  [[nodiscard]] virtual bool bfloat16_is_faster() const = 0;
  // The number of tokens beyond which a larger batch is no faster.
  [[nodiscard]] virtual int64_t efficient_tokens() const = 0;
  // Whether operations hold next to nothing but their inputs and outputs.
  [[nodiscard]] virtual bool is_fused() const = 0;
  // Whether a token's forward results are the same bits however it is batched, packed or cached. If
  // not, a sampler and a trainer with the same weights disagree by rounding.
  [[nodiscard]] virtual bool is_exact() const = 0;
  [[nodiscard]] virtual Tensor empty(at::IntArrayRef shape, at::ScalarType dtype) const = 0;

  // x * weight^T + bias + skip
  [[nodiscard]] virtual Tensor linear(const Tensor& x, const WeightAndBias& affine,
                                      const Tensor& skip) const = 0;
  [[nodiscard]] virtual Tensor linear_backward(const Tensor& dy, const Tensor& x,
                                               const WeightAndBias& affine) const = 0;

  // Over the last dimension. The backward pass adds `skip` to its result.
  [[nodiscard]] virtual Tensor norm(const Tensor& x, const WeightAndBias& affine,
                                    NormOptions kind) const = 0;
  [[nodiscard]] virtual Tensor norm_backward(const Tensor& dy, const Tensor& x,
                                             const WeightAndBias& affine, NormOptions kind,
                                             const Tensor& skip) const = 0;

  [[nodiscard]] virtual Tensor activate(const Tensor& x, ActivationOptions kind) const = 0;
  [[nodiscard]] virtual Tensor activate_backward(const Tensor& dy, const Tensor& x,
                                                 ActivationOptions kind) const = 0;

  // Turns value i of each head of x [tokens, heads, size] with value i + size / 2, by the angles
  // in [tokens, size / 2]. Its backward pass is the turn by -sin.
  [[nodiscard]] virtual Tensor apply_rope(const Tensor& x, const Tensor& cos,
                                          const Tensor& sin) const = 0;

  // Writes each token of x [tokens, heads, size] to its slot of `cache` [heads, slots, size].
  virtual void write_kv_cache(const Tensor& x, const Tensor& slots, const Tensor& cache) const = 0;

  // Causal attention of queries [tokens, heads, size] over the last `window` positions (0: all).
  // The segments cover the tokens in order.
  [[nodiscard]] virtual Tensor attention(const Tensor& queries, const KeyValues& kv,
                                         std::span<const Segment> segments,
                                         int64_t window) const = 0;
  [[nodiscard]] virtual AttentionGrads attention_backward(const Tensor& dy, const Tensor& queries,
                                                          const KeyValues& kv,
                                                          std::span<const Segment> segments,
                                                          int64_t window) const = 0;

  // The same as `forward`, and maybe sooner. That must attend to tensors like `kv` through those
  // windows, and read nothing else that changes from call to call.
  [[nodiscard]] virtual ForwardFn with_graph_capture(ForwardFn forward, const KeyValues& /*kv*/,
                                                     std::span<const int64_t> /*windows*/) const {
    return forward;
  }

  // These four work on softmax(logits / temperature), for logits [tokens, vocabulary].
  // Sets the logits that top-k and then top-p leave out to -infinity. Ties go to the lower id.
  virtual void truncate(const Tensor& logits, float temperature, Truncation truncation) const = 0;
  // The first id whose cumulative probability exceeds the row's float64 number in [0, 1).
  [[nodiscard]] virtual Tensor sample(const Tensor& logits, float temperature,
                                      const Tensor& uniforms) const = 0;
  [[nodiscard]] virtual Tensor log_probs(const Tensor& logits, float temperature,
                                         const Tensor& ids) const = 0;
  // May reuse the memory of `logits` for its result.
  [[nodiscard]] virtual Tensor log_probs_backward(const Tensor& dy, const Tensor& logits,
                                                  float temperature, const Tensor& ids) const = 0;

  // A float64 scalar.
  [[nodiscard]] virtual Tensor sum_squares(const Tensor& x) const = 0;
  // Updates `master` and the moments, refreshes `value` and zeroes `grad`.
  virtual void optimizer_step(const Parameter& parameter, const AdamMoments& moments,
                              const OptimizerStep& step) const = 0;

  // Host values as a tensor on this device.
  template <class T>
  [[nodiscard]] Tensor upload(const std::vector<T>& values) const {
    return at::tensor(values, at::dtype<T>()).to(at::device(device()), /*non_blocking=*/true);
  }
};

template <class T>
std::vector<T> download(const Tensor& tensor) {
  const Tensor host = tensor.to(at::kCPU, c10::CppTypeToScalarType<T>::value).contiguous();
  const T* first = host.const_data_ptr<T>();
  return {first, first + host.numel()};
}

}  // namespace rollmesh::kernels
