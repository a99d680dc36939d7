#include "model/weights.h"

#include "base/error.h"

namespace rollmesh::model {
namespace {

const Tensor& most_exact(const kernels::Parameter& parameter) {
  return parameter.master.defined() ? parameter.master : parameter.value;
}

Tensor stored_view(const Tensor& whole, const spec::Weight& weight, const spec::Part& part) {
  const Tensor rows = whole.narrow(0, part.rows.first, part.rows.size);
  return weight.transposed ? rows.t() : rows;
}

kernels::Parameter allocate(const kernels::Kernels& kernels, const spec::Shape& shape,
                            Storage storage) {
  const bool is_rounded = storage.bfloat16 && shape.size() == 2;
  kernels::Parameter parameter;
  parameter.value = kernels.empty(shape, is_rounded ? at::kBFloat16 : at::kFloat);
  if (storage.trainable) {
    parameter.master = is_rounded ? kernels.empty(shape, at::kFloat) : parameter.value;
    parameter.grad = kernels.empty(shape, at::kFloat).zero_();
  }
  return parameter;
}

// transformers unties such a model when it loads it, so tying here would compute another one.
void check_tied_head(const spec::Model& model, const Source& source, const std::string& embedding) {
  const std::string head = spec::head_name(model);
  if (!model.tied || !source.shapes.contains(head)) return;
  if (source.read(head).to(at::kFloat).equal(source.read(embedding).to(at::kFloat))) return;
  throw InputError(concat("config.json: tie_word_embeddings is true, but ", head, " differs from ",
                          embedding, ". Set it to false."));
}

}  // namespace

Weights::Weights(const spec::Model& model, const kernels::Kernels& kernels, const Source& source,
                 Storage storage)
    : specs_(spec::list_weights(model)), version_(source.version) {
  const std::map<std::string, std::string> names = spec::match_checkpoint(model, source.shapes);
  for (const spec::Weight& weight : specs_) {
    const kernels::Parameter& parameter =
        parameters_.emplace_back(allocate(kernels, weight.shape, storage));
    for (const spec::Part& part : weight.parts) {
      const std::string& name = names.at(part.name);
      if (weight.role == spec::Role::embedding) check_tied_head(model, source, name);
      stored_view(most_exact(parameter), weight, part).copy_(source.read(name));
    }
    if (!parameter.value.is_same(most_exact(parameter))) parameter.value.copy_(parameter.master);
  }
}

kernels::Affine Weights::at(spec::Role role, int64_t layer) const {
  kernels::Affine affine;
  for (std::size_t index = 0; index < specs_.size(); ++index) {
    if (specs_[index].role != role || specs_[index].layer != layer) continue;
    (specs_[index].is_bias ? affine.bias : affine.weight) = parameters_[index];
  }
  return affine;
}

std::map<std::string, Tensor> Weights::tensors() const {
  std::vector<Tensor> wholes;
  for (const kernels::Parameter& parameter : parameters_) wholes.push_back(most_exact(parameter));
  return named(wholes);
}

std::map<std::string, Tensor> Weights::named(const std::vector<Tensor>& wholes) const {
  std::map<std::string, Tensor> tensors;
  for (std::size_t index = 0; index < specs_.size(); ++index) {
    for (const spec::Part& part : specs_[index].parts) {
      tensors[part.name] = stored_view(wholes[index], specs_[index], part);
    }
  }
  return tensors;
}

}  // namespace rollmesh::model
