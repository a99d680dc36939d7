#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "kernels/kernels.h"
#include "spec/weights.h"

namespace rollmesh::model {

using kernels::Tensor;

// Tensors under their Hugging Face names, read one at a time.
struct Source {
  std::map<std::string, spec::Shape> shapes;
  std::function<Tensor(const std::string& name)> read;
  int64_t version = 0;  // how many updates they have had
};

struct Storage {
  bool bfloat16 = false;   // for the matrices that kernels read
  bool trainable = false;  // with float32 master weights and gradients
};

// The tensors of one model.
class Weights {
 public:
  // Throws InputError if the source does not hold exactly this model.
  Weights(const spec::Model& model, const kernels::Kernels& kernels, const Source& source,
          Storage storage);

  // Its parameters are undefined for a role that the model lacks.
  [[nodiscard]] kernels::Affine at(spec::Role role, int64_t layer = spec::no_layer) const;
  [[nodiscard]] const std::vector<kernels::Parameter>& parameters() const { return parameters_; }

  // Views of the most exact copy, named and shaped as in a checkpoint.
  [[nodiscard]] std::map<std::string, Tensor> tensors() const;
  // The same for other tensors, one per parameter and of its shape.
  [[nodiscard]] std::map<std::string, Tensor> named(const std::vector<Tensor>& wholes) const;

  // How many updates the weights have had.
  [[nodiscard]] int64_t version() const { return version_; }
  void count_update() { ++version_; }

 private:
  std::vector<spec::Weight> specs_;
  std::vector<kernels::Parameter> parameters_;  // one per spec
  int64_t version_;
};

}  // namespace rollmesh::model
