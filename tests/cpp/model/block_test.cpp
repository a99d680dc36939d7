#include "model/blocks/block.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/randn.h>

#include "fixtures.h"
#include "model/blocks/residual_block.h"

namespace rollmesh::model {
namespace {

using testing::is_close;

// A block as its author would first write it, with a forward pass and nothing else.
class ForwardOnly final : public Block {
 public:
  ForwardOnly(const schema::BlockKind& spec, const ModuleContext& context)
      : Block(spec, context), whole_(make_block(spec, context)) {}

  [[nodiscard]] Tensor forward(const Tensor& x, const Tensor& skip, const ForwardContext& context,
                               BlockActivations& activations) const override {
    return whole_->forward(x, skip, context, activations);
  }

 private:
  std::unique_ptr<Block> whole_;
};

struct Gradients {
  Tensor inputs;
  Tensor weights;
};

// Runs one block over a prompt and over a sample that attends to it, and then goes back over both.
Gradients differentiate(const schema::ModelSpec& spec, int64_t index, bool uses_defaults) {
  const auto model = testing::make_tiny_model(testing::kernels_named("auto"), {}, spec);
  const schema::BlockSpec& block_spec = *schema::list_blocks(spec, model->shard()).at(index);
  const ModuleContext& modules = model->module_context();
  const ResidualBlock block(block_spec, modules,
                            uses_defaults ? std::make_unique<ForwardOnly>(block_spec.kind, modules)
                                          : make_block(block_spec.kind, modules));
  const PromptCache cache = model->make_prompt_cache(40);
  const ForwardContext prompt =
      model->make_context({std::vector<int64_t>(30), {{{0, 30}, {{0, 30}}}}});
  const ForwardContext sample =
      model->make_context({std::vector<int64_t>(7), {{{0, 7}, {{0, 30}, {33, 7}}}}});
  const auto random = [&](int64_t tokens) { return at::randn({tokens, spec.hidden()}); };

  // The prompt's state is rebuilt from its activations, as it is after the activation cache.
  BlockActivations of_prompt = {.state = model->make_kv_cache(40)[index]};
  std::ignore = block.forward(random(30), prompt, of_prompt);
  of_prompt.state = cache.state[index];
  for (const Tensor& state : of_prompt.state) state.zero_();
  block.restore(prompt, of_prompt);

  BlockActivations of_sample = {.state = cache.state[index]};
  std::ignore = block.forward(random(7), sample, of_sample);
  const Tensor sample_grad = block.backward(random(7), sample, of_sample, cache.grads[index]);
  const Tensor prompt_grad = block.backward(random(30), prompt, of_prompt, cache.grads[index]);
  return {at::cat({prompt_grad, sample_grad}), testing::flatten(*model, &kernels::Parameter::grad)};
}

TEST(BlockTest, TheDefaultsAgreeWithEveryHandWrittenBackwardPass) {
  for (const schema::ModelSpec& plain : {testing::tiny_spec(), testing::uneven_spec()}) {
    for (const schema::ModelSpec& spec : {plain, schema::with_lora(plain, 3, 5)}) {
      const auto blocks = schema::list_blocks(spec, {{0, spec.layer_count()}});
      for (int64_t index = 0; index < std::ssize(blocks); ++index) {
        const Gradients by_hand = differentiate(spec, index, false);
        const Gradients by_autograd = differentiate(spec, index, true);
        EXPECT_GT(by_hand.weights.abs().max().item<float>(), 0);
        EXPECT_TRUE(is_close(by_hand.inputs, by_autograd.inputs)) << index;
        EXPECT_TRUE(is_close(by_hand.weights, by_autograd.weights)) << index;
      }
    }
  }
}

TEST(BlockTest, EachFootprintListsTheTensorsThatTheBlockLeaves) {
  const schema::ModelSpec spec = testing::uneven_spec();
  const auto model = testing::make_tiny_model(testing::kernels_named("auto"), {}, spec);
  const ForwardContext context =
      model->make_context({std::vector<int64_t>(5), {{{0, 5}, {{0, 5}}}}});
  const KvCache cache = model->make_kv_cache(5);
  const auto specs = schema::list_blocks(spec, model->shard());
  for (std::size_t index = 0; index < specs.size(); ++index) {
    const ModuleContext& modules = model->module_context();
    const ResidualBlock block(*specs[index], modules, make_block(specs[index]->kind, modules));
    BlockActivations activations = {.state = cache[index]};
    std::ignore = block.forward(at::randn({5, spec.hidden()}), context, activations);
    const schema::BlockFootprint& footprint = block.footprint();
    for (std::size_t at = 0; at < activations.tensors.size(); ++at)
      EXPECT_EQ(activations.tensors[at].numel(), 5 * footprint.activations[at].width);
    int64_t state_values = 0;
    for (const Tensor& state : activations.state) state_values += state.numel();
    EXPECT_EQ(state_values, 5 * footprint.state_width);
  }
}

}  // namespace
}  // namespace rollmesh::model
