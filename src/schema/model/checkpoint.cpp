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

// Returns `name` itself if it lacks the prefix. An adapter's own prefix stays in front.
std::string apply_renaming(const Renaming& renaming, std::string name) {
  const std::string_view adapter = adapter_prefix;
  const std::size_t first = name.starts_with(adapter) ? adapter.size() : 0;
  if (name.compare(first, renaming.own.size(), renaming.own) == 0)
    name.replace(first, renaming.own.size(), renaming.stored);
  return name;
}

[[noreturn]] void refuse_checkpoint(const std::string& fault) {
  throw InputError(fault + ". Use the config.json and weights that were saved together.");
}

}  // namespace

TensorShapes list_stored_shapes(const ModelSpec& model, CheckpointFormat format) {
  TensorShapes shapes;
  for (const ParamSpec& param : list_params(model)) {
    for (const StoredPart& part : param.stored_parts(format)) shapes[part.name] = part.shape;
  }
  return shapes;
}

CheckpointFormat find_format(const ModelSpec& model, const TensorShapes& stored) {
  const auto has_module_name = [&](const ParamSpec& param) {
    return !param.original_names.empty() &&
           find_stored_name(model, param.stored_name(param.parts.front()), stored).has_value();
  };
  return std::ranges::any_of(list_params(model), has_module_name) ? CheckpointFormat::modules
                                                                  : CheckpointFormat::original;
}

std::vector<std::string> list_float32_names(const ModelSpec& model) {
  std::vector<std::string> names;
  for (const ParamSpec& param : list_params(model)) {
    if (param.site.layer != no_layer && (param.is_buffer || param.keeps_float32))
      names.push_back(param.stored_name(param.parts.front()));
  }
  return names;
}

std::string embedding_name(const ModelSpec& model) {
  return model.architecture->embedding + ".weight";
}

std::string lm_head_name(const ModelSpec& model) { return model.architecture->lm_head + ".weight"; }

std::string score_name(const ModelSpec& model) { return model.architecture->score + ".weight"; }

std::string transformers_name(const ModelSpec& model, const std::string& name) {
  const Architecture& architecture = *model.architecture;
  if (architecture.text_model_prefix.empty()) return name;
  return apply_renaming({architecture.base_model_prefix, architecture.text_model_prefix}, name);
}

std::vector<std::string> list_stored_names(const ModelSpec& model, const std::string& name) {
  const Architecture& architecture = *model.architecture;
  std::vector<std::string> names = {transformers_name(model, name), name};
  for (const Renaming& renaming : architecture.renamings)
    names.push_back(apply_renaming(renaming, name));
  if (name.starts_with(architecture.base_model_prefix))
    names.push_back(name.substr(architecture.base_model_prefix.size()));
  return names;
}

std::optional<std::string> find_stored_name(const ModelSpec& model, const std::string& name,
                                            const TensorShapes& stored) {
  for (const std::string& candidate : list_stored_names(model, name)) {
    if (stored.contains(candidate)) return candidate;
  }
  return std::nullopt;
}

bool is_carried(const ModelSpec& model, const std::string& stored_name) {
  return std::ranges::any_of(model.architecture->carried_tensors, [&](const std::string& prefix) {
    return stored_name.starts_with(prefix);
  });
}

std::map<std::string, std::string> match_checkpoint(const ModelSpec& model,
                                                    const TensorShapes& stored) {
  const Architecture& architecture = *model.architecture;
  const CheckpointFormat format = find_format(model, stored);
  std::map<std::string, std::string> matches;
  std::set<std::string> used = {find_stored_name(model, lm_head_name(model), stored).value_or("")};
  for (const ParamSpec& param : list_params(model)) {
    for (const StoredPart& part : param.stored_parts(format)) {
      const std::optional<std::string> found = find_stored_name(model, part.name, stored);
      if (!found) refuse_checkpoint("the weights lack " + transformers_name(model, part.name));
      if (const Shape& shape = stored.at(*found); shape != part.shape) {
        refuse_checkpoint(concat(*found, " has shape ", show_shape(shape),
                                 ", but config.json implies ", show_shape(part.shape)));
      }
      matches[part.name] = *found;
      used.insert(*found);
    }
  }
  if (model.is_head_only) return matches;
  for (const auto& entry : stored) {
    const auto is_ignored = [&](const std::string& end) { return entry.first.ends_with(end); };
    if (!used.contains(entry.first) && !is_carried(model, entry.first) &&
        std::ranges::none_of(architecture.ignored_tensors, is_ignored)) {
      refuse_checkpoint(concat("the weights hold ", entry.first, ", which config.json's ",
                               architecture.config.text("model_type"), " model has no place for"));
    }
  }
  return matches;
}

}  // namespace rollmesh::schema
