#pragma once

#include <map>
#include <set>

#include "kernels/cuda/varlen.h"
#include "kernels/reference/kernels.h"

namespace rollmesh::kernels::cuda {

enum class Path { attention, norm, activation, optimizer };

// ATen's fused operators, where they mean what the reference does. They need no CUDA header, and
// all but flash attention also run on a CPU, which is how they are tested.
class Kernels final : public reference::Kernels {
 public:
  explicit Kernels(at::Device device, Flash flash = flash_attention)
      : reference::Kernels(device), flash_(std::move(flash)) {}

  // Tries each path beside the reference, and gives up those that throw or differ. Returns a
  // sentence for each of them.
  std::vector<std::string> check();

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
  void optimize(const Parameter& parameter, const Moments& moments,
                const Step& step) const override;

 private:
  [[nodiscard]] bool takes(Path path) const { return !given_up_.contains(path); }
  [[nodiscard]] bool can_flash(const KeyValues& kv) const;
  [[nodiscard]] const std::vector<Varlen>& find_varlens(std::span<const Segment> segments,
                                                        int64_t window) const;

  Flash flash_;
  std::set<Path> given_up_;
  // Of the newest pass, so that its layers upload no index again.
  mutable std::vector<Segment> segments_;
  mutable std::map<int64_t, std::vector<Varlen>> varlens_;  // by window
};

}  // namespace rollmesh::kernels::cuda
