#pragma once

#include <array>

#include "kernels/cuda/usage.h"
#include "kernels/cuda/varlen.h"
#include "kernels/reference/kernels.h"

namespace rollmesh::kernels::cuda {

enum class Path { attention, norm, activation, optimizer, graphs };
inline constexpr std::array path_names = {
    "flash attention", "the fused norm", "the fused activation", "the fused AdamW", "a CUDA graph"};

// ATen's fused operators, where they mean what the reference does. They need no CUDA header, and
// all but flash attention also run on a CPU, which is how they are tested.
class Kernels final : public reference::Kernels {
 public:
  using Warn = std::function<void(const std::string&)>;

  // `warn` hears of each path that is given up. Without `capture`, nothing is replayed.
  Kernels(at::Device device, Warn warn, GraphCapture capture, Flash flash = flash_attention)
      : reference::Kernels(device),
        warn_(std::move(warn)),
        capture_(std::move(capture)),
        flash_(std::move(flash)) {}

  // Tries each operator beside the reference, and gives up those that throw or differ.
  void check() const;
  [[nodiscard]] Usage usage() const;

  [[nodiscard]] std::string name() const override { return "cuda"; }
  [[nodiscard]] Tensor norm(const Tensor& x, const WeightAndBias& affine,
                            NormOptions kind) const override;
  [[nodiscard]] Tensor norm_backward(const Tensor& dy, const Tensor& x, const WeightAndBias& affine,
                                     NormOptions kind, const Tensor& skip) const override;
  [[nodiscard]] Tensor activate(const Tensor& x, ActivationOptions kind) const override;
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
  [[nodiscard]] PathUsage& usage_of(Path path) const {
    return usages_.at(static_cast<std::size_t>(path));
  }
  [[nodiscard]] bool works(Path path) const { return usage_of(path).failure.empty(); }
  // Decides whether a call takes the path, and counts it. `suits` says if its arguments allow that.
  [[nodiscard]] bool takes(Path path, bool suits) const;
  void give_up(Path path, const std::exception& error) const;
  [[nodiscard]] bool can_flash(const KeyValues& kv) const;
  [[nodiscard]] const std::vector<Varlen>& find_varlens(std::span<const Segment> segments,
                                                        int64_t window) const;

  Warn warn_;
  GraphCapture capture_;
  Flash flash_;
  mutable std::array<PathUsage, path_names.size()> usages_;
  // Of the newest pass, so that its layers upload no index again.
  mutable std::vector<Segment> segments_;
  mutable Varlens varlens_;
};

}  // namespace rollmesh::kernels::cuda
