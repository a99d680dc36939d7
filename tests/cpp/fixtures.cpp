#include "fixtures.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/randn.h>

#include "base/random.h"
#include "kernels/cpu/kernels.h"
#include "kernels/rounding.h"
#include "kernels/select.h"
#include "models.h"
#include "schema/model/llama_style.h"

namespace rollmesh::kernels::cpu::emulated {
extern const SimdVariant variant;
}

namespace rollmesh::testing {

KernelsPointer kernels_named(const std::string& name) {
  if (name == "emulated")
    return std::make_shared<kernels::cpu::Kernels>(kernels::cpu::emulated::variant);
  return kernels::select(at::kCPU, name);
}

std::vector<std::string> EachVariant::names() {
  std::vector<std::string> names = kernels::available_kernels(at::kCPU);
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

schema::ModelSpec tiny_spec(int64_t head_size) {
  return make_spec("qwen3", 2,
                   {{"vocab_size", tiny_vocabulary},
                    {"hidden_size", 37},
                    {"intermediate_size", 53},
                    {"num_attention_heads", 6},
                    {"num_key_value_heads", 2},
                    {"head_dim", head_size},
                    {"layer_types", Json::array({"full_attention", "sliding_attention"})},
                    {"sliding_window", 21},
                    {"attention_bias", true},
                    {"tie_word_embeddings", true}});
}

namespace {

// Adds a layer whose three blocks have attention's optional features between them.
void add_attention_variants(schema::Architecture& model) {
  const auto norm = [](const std::string& module, int64_t width) {
    return schema::NormSpec{module, width, 1e-5};
  };
  const auto make_attention = [&](const std::string& name, int64_t norm_heads) {
    schema::AttentionSpec attention = {model.hidden,        2, 2, 6, {{name + ".qkv"}},
                                       {{name + ".output"}}};
    attention.query_norm = norm(name + ".query_norm", 6 * norm_heads);
    attention.key_norm = norm(name + ".key_norm", 6 * norm_heads);
    return attention;
  };
  schema::AttentionSpec gated = make_attention("gated", 1);
  gated.has_output_gate = true;
  gated.sinks = "gated.sinks";
  gated.rope = model.add_rope({{0.4F, 0.1F}, 1.2F, /*is_interleaved=*/true});
  schema::AttentionSpec spanning = make_attention("spanning", 2);
  spanning.norms_span_heads = true;
  spanning.rope = model.add_rope({{0.3F}});
  schema::AttentionSpec tied = make_attention("tied", 1);
  tied.values_are_keys = true;
  tied.value_norm = norm("", 6);
  std::vector<schema::BlockSpec>& blocks = model.layers.emplace_back().blocks;
  blocks.push_back({norm("gated.norm", model.hidden), gated, {}, /*output_scale=*/0.7});
  blocks.push_back({{}, spanning, norm("spanning.norm", model.hidden)});
  blocks.push_back({norm("tied.norm", model.hidden), tied});
}

// Adds a layer with two blocks of latent attention, of which the second has a low-rank query.
void add_latent_attention(schema::Architecture& model) {
  const auto make_attention = [&](const std::string& name) {
    return schema::LatentAttentionSpec{.hidden = model.hidden,
                                       .heads = 6,
                                       .content_size = 5,
                                       .rope_size = 4,
                                       .value_size = 3,
                                       .query = {{name + ".query"}},
                                       .kv_down = {{name + ".kv_down"}, /*has_bias=*/true},
                                       .latent_norm = {name + ".latent_norm", 11, 1e-5},
                                       .kv_up = {{name + ".kv_up"}},
                                       .output = {{name + ".output"}},
                                       .rope = model.add_rope({{0.4F, 0.1F}}),
                                       .scale = 0.4};
  };
  schema::LatentAttentionSpec low_rank = make_attention("low_rank");
  low_rank.query_up = {{"low_rank.query_norm", 7, 1e-5}, {{"low_rank.query_up"}}};
  std::vector<schema::BlockSpec>& blocks = model.layers.emplace_back().blocks;
  blocks.push_back({schema::NormSpec{"latent.norm", model.hidden, 1e-5}, make_attention("latent")});
  blocks.push_back({schema::NormSpec{"low_rank.norm", model.hidden, 1e-5}, low_rank});
}

// Adds three layers of experts, which between them use every option.
void add_expert_layers(schema::Architecture& model) {
  const auto norm = [&](const std::string& module) {
    return schema::NormSpec{module, model.hidden, 1e-5};
  };
  const auto add_layer = [&](const auto& edit) {
    const std::string name = concat("extra.", model.layers.size(), ".");
    schema::ExpertsSpec experts = {model.hidden, 11, 6, 2, {name + "router"}, name + "experts"};
    edit(name, experts);
    model.layers.push_back({{{norm(name + "norm"), experts}}});
  };
  const auto shared = [&](const std::string& name) {
    return schema::SharedExpertSpec{
        schema::llama_style::gated_mlp(name, model.hidden, 19, schema::ActivationFunction::silu)};
  };
  add_layer([&](const std::string& name, schema::ExpertsSpec& experts) {
    experts.router = {.module = name + "router",
                      .keeps_float32 = true,
                      .is_sigmoid = true,
                      .scale = 2.5,
                      .groups = 3,
                      .top_groups = 2,
                      .selection_bias = name + "selection_bias"};
    experts.original_up = {name + "*.gate", name + "*.up"};
    experts.shared.emplace(shared(name)).gate = name + "shared_gate";
  });
  add_layer([](const std::string& /*name*/, schema::ExpertsSpec& experts) {
    experts.router.renormalizes = false;
    experts.router.has_bias = experts.has_bias = experts.transposed = true;
    experts.clamped = {.alpha = 1.7, .limit = 1.5};
  });
  add_layer([&](const std::string& name, schema::ExpertsSpec& experts) {
    experts.activation = schema::ActivationFunction::gelu_tanh;
    experts.router.expert_scales = name + "expert_scales";
    experts.router.norm_gain = name + "router_gain";
    experts.input_norm = norm(name + "before");
    experts.output_norm = norm(name + "after");
    schema::SharedExpertSpec& own = experts.shared.emplace(shared(name));
    own.input_norm = norm(name + "shared_before");
    own.output_norm = norm(name + "shared_after");
  });
}

}  // namespace

schema::ModelSpec uneven_spec() {
  return edit_architecture(tiny_spec(), [](schema::Architecture& model) {
    const auto add_layer = [&](int64_t intermediate) {
      const std::string name = concat("extra.", model.layers.size());
      const schema::MlpSpec mlp = {model.hidden,
                                   intermediate,
                                   {{name + ".up"}},
                                   {{name + ".down"}},
                                   schema::ActivationFunction::gelu_tanh,
                                   /*is_gated=*/false};
      model.layers.push_back(
          {{{schema::NormSpec{name + ".norm", model.hidden, 1e-5, /*is_layer_norm=*/true}, mlp}}});
    };
    add_layer(301);
    add_layer(9);
    add_expert_layers(model);
    model.embedding_scale = 2.5;
    schema::BlockSpec& block = model.layers[1].blocks.front();
    block.output_norm = {.module = "extra.norm", .width = model.hidden, .weight_offset = 1};
    auto& attention = std::get<schema::AttentionSpec>(block.kind);
    attention.kv_heads = 3;
    attention.key_norm.reset();
    attention.scale = 0.3;
    attention.rope = model.add_rope({{0.5F, 0.2F, 0.01F}});
    add_attention_variants(model);
    add_latent_attention(model);
  });
}

model::StateDict tiny_weights(const schema::ModelSpec& spec) {
  at::manual_seed(0);
  std::map<std::string, Tensor> tensors;
  for (const schema::ParamSpec& param : schema::list_params(spec)) {
    const bool is_gain = param.shape.size() == 1 && param.kind != schema::ParamKind::bias;
    for (const schema::StoredPart& part : param.stored_parts(schema::CheckpointFormat::original))
      tensors[part.name] = at::randn(part.shape) * 0.2 + (is_gain ? 1 : 0);
  }
  return {schema::list_stored_shapes(spec),
          [tensors](const std::string& name) { return tensors.at(name); }};
}

std::unique_ptr<model::Model> make_tiny_model(const KernelsPointer& kernels,
                                              model::StorageOptions storage,
                                              const schema::ModelSpec& spec) {
  const auto make_loaded = [&](const schema::ModelSpec& own, bool trainable,
                               std::shared_ptr<const model::Model> base) {
    storage.trainable = trainable;
    auto result = model::make_model(own, kernels, storage, {}, std::move(base));
    const model::StateDict weights = tiny_weights(own);
    for (const auto& [name, slices] :
         model::to_held_slices(schema::list_params(own), schema::list_owned(own, {}).at(0))) {
      const schema::Rect whole = model::whole_rect(weights.shapes.at(name));
      const Tensor values = weights.read(name).view({whole.rows.size, whole.columns.size});
      for (const model::HeldSlice& slice : slices) {
        kernels::copy_weights(slice.view(result->weights().owned()),
                              model::view_rect(values, whole, slice.rect));
      }
    }
    result->weights().finish_loading(0);
    return result;
  };
  return make_loaded(spec, true,
                     spec.has_lora() ? make_loaded(schema::base_of(spec), false, {}) : nullptr);
}

schema::Prompt make_prompt(int64_t row, int64_t tokens) {
  schema::Prompt prompt = {.row = row};
  for (int64_t index = 0; index < tokens; ++index) {
    prompt.tokens.push_back(static_cast<schema::TokenId>(uniform({row, index}) * tiny_vocabulary));
  }
  return prompt;
}

std::vector<schema::Group> sample_groups(const model::Model& model,
                                         const schema::CallOptions& options,
                                         const generate::SamplingParams& sampling,
                                         const std::vector<schema::Prompt>& prompts) {
  generate::Generator generator(model, options, sampling, /*keep_masks=*/true);
  for (int64_t index = 0; index < std::ssize(prompts); ++index) {
    generator.add(
        {.step = 1, .index = index, .batch_size = std::ssize(prompts), .prompt = prompts[index]});
  }
  std::vector<schema::Group> groups(prompts.size());
  generator.run([&](schema::Group group) { groups[group.index] = std::move(group); });
  return groups;
}

Tensor flatten(const model::Model& model, Tensor kernels::Parameter::* field) {
  std::vector<Tensor> parts;
  for (const model::Bucket& bucket : model.weights().buckets()) parts.push_back(bucket.own.*field);
  return at::cat(parts);
}

}  // namespace rollmesh::testing
