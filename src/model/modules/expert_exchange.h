#pragma once

#include "model/modules/expert_bank.h"

namespace rollmesh::model {

// Runs one layer's routed experts when the replicas of an ep group divide them. It sends each row
// to the replica that holds its expert, and brings the unweighted outputs back, so the token's
// replica can combine the same terms in the same order as it would without ep.
//
// All replicas of the group must make the same calls. One that has no tokens passes undefined
// tensors, and ignores the result. The experts' side keeps nothing between calls.
class ExpertExchange {
 public:
  // It keeps a reference to `bank`, which has this replica's experts.
  ExpertExchange(const schema::ExpertsSpec& spec, const ModuleContext& context,
                 const ExpertBank& bank);

  // Returns what `ExpertBank::contract` would if the bank had every expert.
  [[nodiscard]] std::vector<Tensor> forward(const Tensor& x, const Tensor& choices,
                                            const ForwardContext& context) const;
  // The same for `ExpertBank::backward`. It repeats the experts' first product.
  [[nodiscard]] ExpertBank::Grads backward(const Tensor& dy, const Tensor& x,
                                           const kernels::Routes& routes) const;

 private:
  struct Dispatch;

  [[nodiscard]] Range experts_of(int64_t replica) const {
    return split_evenly(experts_, group_.size(), replica);
  }
  // Waits for `choices`, and tells every replica which rows it is about to get.
  [[nodiscard]] Dispatch plan(const Tensor& choices, const ForwardContext& context) const;
  // Sends a row of `values` for each choice, and returns the rows for this replica's experts.
  // `values` has `width` columns, and `choices_per_row` consecutive choices share each of its rows.
  [[nodiscard]] Tensor send(const Dispatch& dispatch, const Tensor& values, int64_t choices_per_row,
                            int64_t width, at::ScalarType dtype) const;
  // The inverse of `send`. It returns a row for each of this replica's choices, in their order.
  [[nodiscard]] Tensor send_back(const Dispatch& dispatch, const Tensor& rows) const;

  // `forward` with `ForwardContext::exchange_rows`. It never waits, and its shapes are fixed.
  [[nodiscard]] std::vector<Tensor> forward_gathered(const Tensor& x, const Tensor& choices,
                                                     int64_t rows) const;
  // Writes `values` over the first rows of `padding`, and returns all replicas' rows of that.
  [[nodiscard]] Tensor gather(const Tensor& values, const Tensor& padding) const;

  const kernels::Kernels& kernels_;
  const comm::ProcessGroup& group_;
  const ExpertBank& bank_;
  int64_t hidden_;
  int64_t experts_;
  int64_t slots_;
  // The type in which matmul operands travel. It is bfloat16 only where the matmuls round to that.
  at::ScalarType operand_dtype_;
};

}  // namespace rollmesh::model
