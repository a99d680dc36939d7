#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <string>
#include <vector>

#include "generate/generator.h"
#include "model/model.h"
#include "model/weights/state_dict.h"

namespace rollmesh::testing {

using kernels::Tensor;
using KernelsPointer = std::shared_ptr<const kernels::Kernels>;

KernelsPointer kernels_named(const std::string& name);

// A suite that runs on each tuned variant that this machine has, and on the emulated one.
class EachVariant : public ::testing::TestWithParam<std::string> {
 public:
  static std::vector<std::string> names();

 protected:
  EachVariant();

  KernelsPointer tuned_ = kernels_named(GetParam());
  KernelsPointer reference_ = kernels_named("reference");
};

#define ROLLMESH_ON_EACH_VARIANT(Suite)                                                 \
  INSTANTIATE_TEST_SUITE_P(, Suite, ::testing::ValuesIn(testing::EachVariant::names()), \
                           [](const auto& variant) { return variant.param; })

// Sets torch's thread count while it lives.
class Threads {
 public:
  explicit Threads(int count);
  Threads(const Threads&) = delete;
  Threads& operator=(const Threads&) = delete;
  ~Threads();

 private:
  int previous_;
};

// Passes if the largest difference is at most `tolerance` times the largest expected value.
::testing::AssertionResult is_close(const Tensor& actual, const Tensor& expected,
                                    double tolerance = 2e-5);

inline constexpr int64_t tiny_vocabulary = 83;

// A model whose sizes are no multiple of any SIMD width. Its second layer has a sliding window.
schema::ModelSpec tiny_spec(int64_t head_size = 6);
// A model whose layers differ in their sizes and blocks, and which uses every option of a block.
schema::ModelSpec uneven_spec();
// Seeded values for the model's own weights.
model::StateDict tiny_weights(const schema::ModelSpec& spec = tiny_spec());
// A trainable model with those weights, on one worker. With LoRA, it has a base of its own.
std::unique_ptr<model::Model> make_tiny_model(const KernelsPointer& kernels,
                                              model::StorageOptions storage = {},
                                              const schema::ModelSpec& spec = tiny_spec());

schema::Prompt make_prompt(int64_t row, int64_t tokens);

// Generates a group for each prompt, and returns them in the prompts' order.
std::vector<schema::Group> sample_groups(const model::Model& model,
                                         const schema::CallOptions& options,
                                         const generate::SamplingParams& sampling,
                                         const std::vector<schema::Prompt>& prompts);

// All of the model's gradients or master weights, in one vector.
Tensor flatten(const model::Model& model, Tensor kernels::Parameter::* field);

}  // namespace rollmesh::testing
