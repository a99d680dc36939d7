#include "fixtures.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/randn.h>

#include "base/random.h"
#include "kernels/cpu/kernels.h"
#include "kernels/select.h"

namespace rollmesh::kernels::cpu::emulated {
extern const Variant variant;
}

namespace rollmesh::testing {

KernelsPointer kernels_named(const std::string& name) {
  if (name == "emulated")
    return std::make_shared<kernels::cpu::Kernels>(kernels::cpu::emulated::variant);
  return kernels::select(at::kCPU, name);
}

std::vector<std::string> EachVariant::names() {
  std::vector<std::string> names = kernels::available(at::kCPU);
  names.back() = "emulated";
  return names;
}

EachVariant::EachVariant() { at::manual_seed(0); }

Threads::Threads(int count) : previous_(at::get_num_threads()) { at::set_num_threads(count); }

Threads::~Threads() { at::set_num_threads(previous_); }

::testing::AssertionResult is_close(const Tensor& actual, const Tensor& expected,
                                    double tolerance) {
  if (actual.sizes() != expected.sizes()) {
    return ::testing::AssertionFailure()
           << "shape " << actual.sizes() << " is not " << expected.sizes();
  }
  const auto error = (actual.to(at::kDouble) - expected.to(at::kDouble)).abs().max().item<double>();
  const auto scale = expected.abs().max().item<double>();
  if (error <= tolerance * scale) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "off by " << error << " in " << scale;
}

schema::ModelSpec tiny_model() {
  return {.family = "qwen3",
          .vocabulary = tiny_vocabulary,
          .hidden = 37,
          .intermediate = 53,
          .heads = 6,
          .kv_heads = 2,
          .head_size = 6,
          .max_positions = 512,
          .windows = {0, 21},
          .rope_frequencies = {1, 0.1F, 0.01F},
          .norm_epsilon = 1e-6,
          .head_norms = true,
          .qkv_bias = true,
          .tied = true};
}

model::StateDict tiny_weights(const schema::ModelSpec& model) {
  at::manual_seed(0);
  model::StateDict source;
  std::map<std::string, Tensor> tensors;
  for (const schema::ParamSpec& weight : schema::list_params(model)) {
    for (const schema::Part& part : weight.parts) {
      schema::Shape& shape = source.shapes[part.name] = weight.shape;
      shape.front() = part.rows.size;
      tensors[part.name] =
          at::randn(shape) * 0.2 + (shape.size() == 1 && weight.form != schema::Form::bias ? 1 : 0);
    }
  }
  source.read = [tensors](const std::string& name) { return tensors.at(name); };
  return source;
}

std::unique_ptr<model::Decoder> tiny_decoder(const KernelsPointer& kernels, bool bfloat16,
                                             bool shard_gradients, const schema::ModelSpec& model) {
  auto decoder = std::make_unique<model::Decoder>(
      model, kernels, model::StorageOptions{bfloat16, true, shard_gradients});
  const schema::ParamSlices patches = schema::list_owned(model, {}).at(0);
  model::read_state_dict(model, tiny_weights(model),
                         [&](const model::ParamRegion& stored, const Tensor& values) {
                           for (const schema::ParamSlice& patch : patches) {
                             if (patch.param != stored.param || patch.rect != stored.rect) continue;
                             model::view_slice(decoder->weights().owned(), patch).copy_(values);
                           }
                         });
  decoder->weights().finish_loading(0);
  return decoder;
}

schema::Prompt make_prompt(int64_t row, int64_t tokens) {
  schema::Prompt prompt = {.row = row};
  for (int64_t index = 0; index < tokens; ++index) {
    prompt.tokens.push_back(static_cast<schema::TokenId>(uniform({row, index}) * tiny_vocabulary));
  }
  return prompt;
}

std::vector<schema::Group> sample_groups(const model::Decoder& decoder,
                                         const schema::CallOptions& layout,
                                         const generate::SamplingParams& sampling,
                                         const std::vector<schema::Prompt>& prompts) {
  generate::Generator generator(decoder, layout, sampling, /*keep_sets=*/true);
  for (int64_t index = 0; index < std::ssize(prompts); ++index) {
    generator.add(
        {.step = 1, .index = index, .batch_size = std::ssize(prompts), .prompt = prompts[index]});
  }
  std::vector<schema::Group> groups(prompts.size());
  generator.run([&](schema::Group group) { groups[group.index] = std::move(group); });
  return groups;
}

Tensor flatten(const model::Decoder& decoder, Tensor kernels::Parameter::* field) {
  std::vector<Tensor> parts;
  for (const model::Bucket& bucket : decoder.weights().buckets())
    parts.push_back(bucket.own.*field);
  return at::cat(parts);
}

}  // namespace rollmesh::testing
