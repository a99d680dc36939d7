#include "schema/model/family.h"

#include <algorithm>

#include "base/error.h"

// CMake writes families.inc, with a line `ROLLMESH_FAMILY(name)` for each file of schema/families.
namespace rollmesh::schema::families {
#define ROLLMESH_FAMILY(name) Family name();
#include "families.inc"
#undef ROLLMESH_FAMILY
}  // namespace rollmesh::schema::families

namespace rollmesh::schema {
namespace {

// Every layer is described before any weight is read, so an absurd layer count in a damaged
// config.json must be refused before it exhausts the memory.
constexpr int64_t max_layers = 4096;

Architecture describe_architecture(const Family& family, const HfConfig& config) {
  // The code that opens quantised files takes this key out of the config.
  config.require_absent("quantization_config", "unquantised weights");
  config.require_flag("is_causal", true);
  Architecture architecture = family.describe(config);
  if (architecture.text_model_prefix.empty()) architecture.vocabulary = config.size("vocab_size");
  return architecture;
}

}  // namespace

const std::vector<Family>& list_families() {
  static const std::vector<Family> all = {
#define ROLLMESH_FAMILY(name) families::name(),
#include "families.inc"
#undef ROLLMESH_FAMILY
  };
  return all;
}

const Family& find_family(const std::string& model_type) {
  std::vector<std::string> known;
  for (const Family& family : list_families()) {
    if (family.model_type == model_type) return family;
    known.push_back(family.model_type);
  }
  HfConfig(HfConfig::Values{{"model_type", model_type}}).refuse("model_type", join(known));
}

ModelSpec describe_model(const HfConfig& config) {
  const Family& family = find_family(config.text("model_type"));
  const auto is_class = [&](const std::string& name) {
    return !name.empty() && config.has("architectures") &&
           config.texts("architectures") == std::vector{name};
  };
  // Labels are numbered from 0, so a classifier with a second label has the key "id2label.1".
  const bool has_one_label = !config.has("id2label.1");
  const bool has_scalar_head = is_class(family.classifier_class) && has_one_label;
  if (config.has("architectures") && !is_class(family.causal_lm_class) && !has_scalar_head) {
    const std::string classifier = concat(", and ", family.classifier_class, " with one label");
    config.refuse("architectures",
                  family.causal_lm_class + (family.classifier_class.empty() ? "" : classifier));
  }
  if (std::ranges::count(family.config_keys, "auto_map") == 0)
    config.require_absent("auto_map", "models that need no code of their own");

  Architecture architecture = describe_architecture(family, config);
  architecture.config = config;
  architecture.ties_embedding = config.flag_or("tie_word_embeddings", false);
  return {std::make_shared<const Architecture>(std::move(architecture)), has_scalar_head};
}

Architecture describe_text_model(const HfConfig& config, const std::string& prefix,
                                 const std::vector<std::string>& towers) {
  const HfConfig text = config.section("text_config");
  text.require_absent("text_config", "a language model");
  Architecture model = describe_architecture(find_family(text.text("model_type")), text);
  model.text_model_prefix = prefix;
  model.carried_tensors.insert(model.carried_tensors.end(), towers.begin(), towers.end());
  return model;
}

ModelSpec with_sequence_limit(ModelSpec model, int64_t tokens) {
  const HfConfig config = with_sequence_limit(model.architecture->config, tokens);
  if (config.values() != model.architecture->config.values())
    model.architecture = describe_model(config).architecture;
  return model;
}

const std::string& transformers_class(const ModelSpec& model) {
  if (const std::optional<TransformersSpec>& spec = model.architecture->transformers)
    return model.scalar_head ? spec->classifier_class : spec->causal_lm_class;
  const Family& family = find_family(model.architecture->config.text("model_type"));
  return model.scalar_head ? family.classifier_class : family.causal_lm_class;
}

int64_t read_layer_count(const HfConfig& config, const std::string& key) {
  if (config.size(key) > max_layers) config.refuse(key, concat("at most ", max_layers, " layers"));
  return config.size(key);
}

ActivationFunction read_activation(const HfConfig& config, const std::string& key) {
  const std::string& name = config.text(key);
  if (name == "silu" || name == "swish") return ActivationFunction::silu;
  if (name == "gelu_new" || name == "gelu_pytorch_tanh") return ActivationFunction::gelu_tanh;
  config.refuse(key, "silu, swish, gelu_new and gelu_pytorch_tanh");
}

double read_logit_cap(const HfConfig& config) {
  const std::string key = "final_logit_softcapping";
  if (config.has(key) && !(config.number(key) > 0)) config.refuse(key, "numbers above 0");
  return config.number_or(key, 0);
}

std::vector<int64_t> read_windows(const HfConfig& config) {
  const std::vector<std::string>& types = config.texts("layer_types");
  if (std::ssize(types) != read_layer_count(config, "num_hidden_layers"))
    config.refuse("layer_types", "one entry per layer");
  std::vector<int64_t> windows;
  for (const std::string& type : types) {
    if (type != "full_attention" && type != "sliding_attention")
      config.refuse("layer_types", "full_attention and sliding_attention");
    windows.push_back(type == "full_attention" ? 0 : config.size("sliding_window"));
  }
  return windows;
}

}  // namespace rollmesh::schema
