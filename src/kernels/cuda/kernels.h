#pragma once

#include <set>

#include "kernels/cuda/varlen.h"
#include "kernels/reference/kernels.h"

namespace rollmesh::kernels::cuda {

enum class Path { attention, norm, activation, optimizer, graphs };

// ATen's fused operators, where they mean what the reference does. They need no CUDA header, and
// all but flash attention also run on a CPU, which is how they are tested.
class Kernels final : public reference::Kernels {
 public:
  using Warn = std::function<void(const std::string&)>;

  // `warn` hears of each path that is given up. Without `capture`, nothing is replayed.
  Kernels(at::Device device, Warn warn, Capture capture, Flash flash = flash_attention)
      : reference::Kernels(device),
        warn_(std::move(warn)),
        capture_(std::move(capture)),
        flash_(std::move(flash)) {}

  // Tries each operator beside the reference, and gives up those that throw or differ.
  void check() const;

  [[nodiscard]] std::string name() const override { return "cuda"; }
  [[nodiscard]] Tensor norm(const Tensor& x, const Affine& affine, Norm kind) const override;
  [[nodiscard]] Tensor norm_backward(const Tensor& dy, const Tensor& x, const Affine& affine,
                                     Norm kind, const Tensor& skip) const override;
  [[nodiscard]] Tensor activate(const Tensor& x, Activation kind) const override;
  [[nodiscard]] Tensor attend(const Tensor& queries, const KeyValues& kv,
                              std::span<const Segment> segments, int64_t window) const override;
  [[nodiscard]] AttentionGrads attend_backward(const Tensor& dy, const Tensor& queries,
                                               const KeyValues& kv,
                                               std::span<const Segment> segments,
                                               int64_t window) const override;
  [[nodiscard]] Forward replay(Forward forward, const KeyValues& kv,
                               std::span<const int64_t> windows) const override;
  void optimize(const Parameter& parameter, const Moments& moments,
                const Step& step) const override;

 private:
  [[nodiscard]] bool takes(Path path) const { return !given_up_.contains(path); }
  void give_up(Path path, const char* name, const std::exception& error) const;
  [[nodiscard]] bool can_flash(const KeyValues& kv) const;
  [[nodiscard]] const std::vector<Varlen>& find_varlens(std::span<const Segment> segments,
                                                        int64_t window) const;

  Warn warn_;
  Capture capture_;
  Flash flash_;
  mutable std::set<Path> given_up_;
  // Of the newest pass, so that its layers upload no index again.
  mutable std::vector<Segment> segments_;
  mutable Varlens varlens_;
};

}  // namespace rollmesh::kernels::cuda
