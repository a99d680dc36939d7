#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <string>
#include <vector>

#include "generate/generator.h"
#include "model/decoder.h"
#include "model/state_dict.h"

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

// The largest difference is at most `tolerance` times the largest expected value.
::testing::AssertionResult is_close(const Tensor& actual, const Tensor& expected,
                                    double tolerance = 2e-5);

// A seeded model whose sizes divide into no vector. Its second layer has a sliding window.
schema::ModelSpec tiny_model();
model::StateDict tiny_weights(const schema::ModelSpec& model = tiny_model());
std::unique_ptr<model::Decoder> tiny_decoder(const KernelsPointer& kernels, bool bfloat16 = false,
                                             bool shard_gradients = false,
                                             const schema::ModelSpec& model = tiny_model());
inline constexpr int64_t tiny_vocabulary = 83;

schema::Prompt make_prompt(int64_t row, int64_t tokens);

// The groups, in the prompts' order.
std::vector<schema::Group> sample_groups(const model::Decoder& decoder,
                                         const schema::CallOptions& layout,
                                         const generate::SamplingParams& sampling,
                                         const std::vector<schema::Prompt>& prompts);

// All of the decoder's gradients or master weights, in one vector.
Tensor flatten(const model::Decoder& decoder, Tensor kernels::Parameter::* field);

}  // namespace rollmesh::testing
