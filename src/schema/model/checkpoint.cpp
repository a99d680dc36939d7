#include "schema/model/checkpoint.h"

#include <algorithm>
#include <set>

#include "base/error.h"

namespace rollmesh::schema {
namespace {

std::string show_shape(const Shape& shape) {
  std::vector<std::string> sizes;
  for (const int64_t size : shape) sizes.push_back(std::to_string(size));
  return concat("[", join(sizes), "]");
}

[[noreturn]] void refuse_checkpoint(const std::string& fault) {
  throw InputError(fault + ". Use the config.json and weights that were saved together.");
}

}  // namespace

TensorShapes list_stored_shapes(const ModelSpec& model) {
  TensorShapes shapes;
  for (const ParamSpec& param : list_params(model)) {
    for (const ParamPart& part : param.parts)
      shapes[param.stored_name(part)] = param.stored_shape(part);
  }
  return shapes;
}

std::string embedding_name(const ModelSpec& model) {
  return model.architecture->embedding + ".weight";
}

std::string lm_head_name(const ModelSpec& model) { return model.architecture->lm_head + ".weight"; }

std::string score_name(const ModelSpec& model) { return model.architecture->score + ".weight"; }

std::map<std::string, std::string> match_checkpoint(const ModelSpec& model,
                                                    const TensorShapes& stored) {
  const Architecture& architecture = *model.architecture;
  const std::string& prefix = architecture.base_model_prefix;
  std::map<std::string, std::string> matches;
  std::set<std::string> used = {lm_head_name(model)};
  for (const ParamSpec& param : list_params(model)) {
    for (const ParamPart& part : param.parts) {
      const std::string name = param.stored_name(part);
      auto found = stored.find(name);
      if (found == stored.end() && name.starts_with(prefix))
        found = stored.find(name.substr(prefix.size()));
      if (found == stored.end()) refuse_checkpoint("the weights lack " + name);
      if (const Shape shape = param.stored_shape(part); found->second != shape) {
        refuse_checkpoint(concat(found->first, " has shape ", show_shape(found->second),
                                 ", but config.json implies ", show_shape(shape)));
      }
      matches[name] = found->first;
      used.insert(found->first);
    }
  }
  for (const auto& entry : stored) {
    const auto is_ignored = [&](const std::string& end) { return entry.first.ends_with(end); };
    if (!used.contains(entry.first) &&
        std::ranges::none_of(architecture.ignored_tensors, is_ignored)) {
      refuse_checkpoint(concat("the weights hold ", entry.first, ", which config.json's ",
                               architecture.config.text("model_type"), " model has no place for"));
    }
  }
  return matches;
}

}  // namespace rollmesh::schema
