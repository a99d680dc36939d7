#pragma once

#include <array>

#include "kernels/cuda/usage.h"
#include "kernels/cuda/varlen.h"
#include "kernels/reference/kernels.h"

namespace rollmesh::kernels::cuda {

// The fast paths of the CUDA kernels. Each is checked, counted and disabled separately.
enum class FastPath { attention, norm, activation, optimizer, graphs };
inline constexpr std::array fast_path_names = {
    "flash attention", "the fused norm", "the fused activation", "the fused AdamW", "a CUDA graph"};

// The GPU's kernels: the reference, with ATen's fused operators as fast paths wherever they compute
// the same thing. They need no CUDA header. All but flash attention also run on a CPU, which is how
// they are tested.
class Kernels final : public reference::Kernels {
 public:
  using Warn = std::function<void(const std::string&)>;

  // `warn` is called for each fast path that gets disabled. If `capture` is empty, CUDA graphs are
  // not used. Tests replace `flash` with a function that runs on a CPU.
  Kernels(at::Device device, Warn warn, GraphCapture capture,
          FlashAttentionFn flash = flash_attention)
      : reference::Kernels(device),
        warn_(std::move(warn)),
        capture_(std::move(capture)),
        flash_(std::move(flash)) {}

  // Compares each fused operator with the reference on small inputs, and disables those that throw
  // or differ. CUDA graphs are checked later, on their first replay.
  void self_check() const;
  [[nodiscard]] FastPathUsages usage() const;

  [[nodiscard]] std::string name() const override { return "cuda"; }
  [[nodiscard]] Tensor norm(const Tensor& x, const WeightAndBias& params,
                            NormOptions options) const override;
  [[nodiscard]] Tensor norm_backward(const Tensor& dy, const Tensor& x, const WeightAndBias& params,
                                     NormOptions options,
                                     const Tensor& residual_grad) const override;
  [[nodiscard]] Tensor activate(const Tensor& x, ActivationOptions options) const override;
  [[nodiscard]] Tensor attention(const Tensor& queries, const KeyValues& kv,
                                 std::span<const Segment> segments, int64_t window) const override;
  [[nodiscard]] AttentionGrads attention_backward(const Tensor& dy, const Tensor& queries,
                                                  const KeyValues& kv,
                                                  std::span<const Segment> segments,
                                                  int64_t window) const override;
  [[nodiscard]] ForwardFn with_graph_capture(ForwardFn forward, const KeyValues& kv,
                                             std::span<const int64_t> windows) const override;
  void optimizer_step(const Parameter& parameter, const AdamMoments& moments,
                      const OptimizerStep& step) const override;

 private:
  [[nodiscard]] FastPathUsage& usage_of(FastPath path) const {
    return usages_.at(static_cast<std::size_t>(path));
  }
  [[nodiscard]] bool is_enabled(FastPath path) const { return usage_of(path).failure.empty(); }
  // Returns whether a call should take the fast path, and counts the call. `is_supported` says
  // whether the fused operator can handle the call's arguments.
  [[nodiscard]] bool choose_fast_path(FastPath path, bool is_supported) const;
  void disable(FastPath path, const std::exception& error) const;
  [[nodiscard]] bool can_use_flash(const KeyValues& kv) const;
  [[nodiscard]] const std::vector<VarlenBatch>& cached_varlens(std::span<const Segment> segments,
                                                               int64_t window) const;

  Warn warn_;
  GraphCapture capture_;
  FlashAttentionFn flash_;
  mutable std::array<FastPathUsage, fast_path_names.size()> usages_;
  // The latest pass's segments and their index tensors, cached so that the indices are uploaded
  // once per pass and not once per layer.
  mutable std::vector<Segment> segments_;
  mutable VarlenBatchesByWindow varlens_;
};

}  // namespace rollmesh::kernels::cuda
