#pragma once

#include <string>
#include <vector>

#include "schema/model/model_spec.h"

namespace rollmesh::schema {

// A model family: the models of one `model_type`. Each file schema/families/NAME.cpp defines one
// family, as the function `families::NAME()`. The build finds those files by itself.
struct Family {
  std::string model_type;
  // The names of transformers' classes with a language-model head and with a scalar head. A name
  // is empty if transformers has no such class.
  std::string causal_lm_class;
  std::string classifier_class;
  // Builds the architecture from a config.json. Throws InputError, naming the key, for any feature
  // that the blocks do not compute.
  //
  // The function must not read the config inside a braced list that also builds a nested struct. If
  // a later element of such a list throws, GCC 12 destroys the nested struct twice.
  Architecture (*describe)(const HfConfig&);
  // The keys of config.json that `describe` honours or refuses, and the older spellings that
  // transformers converts to them. Any other key that transformers declares for the family is
  // refused unless it has its default. A family lists `auto_map` if its checkpoints name their
  // makers' code, and transformers' own class computes the same.
  std::vector<std::string> config_keys;
};

const std::vector<Family>& list_families();
// Throws InputError for a family that Rollmesh does not compute.
const Family& find_family(const std::string& model_type);

// The model of a config.json, without LoRA. Throws InputError, naming the key, for any feature that
// Rollmesh does not compute.
ModelSpec describe_model(const HfConfig& config);

// Returns the model for a job whose sequences have at most `tokens` tokens, which decides
// LongRoPE's frequencies. Any other model stays as it is.
ModelSpec with_sequence_limit(ModelSpec model, int64_t tokens);

// Describes the language model of a multimodal model, for the `describe` of the outer family. The
// family that `text_config` names does the work, and the weights keep that family's names inside
// the engine. `prefix` is the language model's place in transformers' class, and `towers` are the
// name prefixes of the other parts, which are carried over to the saved model.
Architecture describe_text_model(const HfConfig& config, const std::string& prefix,
                                 const std::vector<std::string>& towers);

// The name of the transformers class that loads the model. It is empty if there is none.
const std::string& transformers_class(const ModelSpec& model);

// Readers for the keys that most families have.
int64_t read_layer_count(const HfConfig& config, const std::string& key);
ActivationFunction read_activation(const HfConfig& config, const std::string& key);
// The value of `Architecture::logit_cap`, from `final_logit_softcapping`.
double read_logit_cap(const HfConfig& config);
// For each layer of `layer_types`, its sliding window, or 0 if it has full attention.
std::vector<int64_t> read_windows(const HfConfig& config);

}  // namespace rollmesh::schema
