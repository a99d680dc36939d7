#include "api/model_folder.h"

#include <fstream>
#include <set>

#include "base/error.h"
#include "base/json.h"
#include "calls/save_tensors.h"
#include "model/weights/carried_tensors.h"
#include "model/weights/tensor_file.h"
#include "schema/model/family.h"

namespace rollmesh::api {
namespace {

namespace fs = std::filesystem;

Json read_json(const fs::path& path) {
  Json content = parse(concat(std::ifstream(path).rdbuf()));
  if (!content.is_object())
    throw InputError(concat(path, " is missing or is not a JSON object. Give a model's folder."));
  return content;
}

// These keys change how transformers loads a model. This reader does not implement them.
void check_loader_keys(const fs::path& path, const Json& section) {
  if (!section.is_object()) return;
  for (const char* key : {"transformers_weights", "configuration_files", "per_layer_config",
                          "kv_sharing_modes", "attention_chunk_size", "text_config"}) {
    if (!section.value(key, Json()).empty())
      throw InputError(
          concat(path, " has `", key, "`, which is not supported. Use a model without it."));
  }
}

schema::HfConfig read_config(const fs::path& path) {
  Json content = read_json(path);
  schema::HfConfig config = content;
  const schema::Family& family = schema::find_family(config.text("model_type"));
  if (std::ranges::count(family.config_keys, "text_config") > 0) {
    check_loader_keys(path, content["text_config"]);
    content.erase("text_config");
  }
  check_loader_keys(path, content);
  if (fs::exists(path.parent_path() / "adapter_config.json")) {
    throw InputError(concat(
        path.parent_path(),
        " holds an adapter_config.json beside its model. Merge the adapter, or move it away."));
  }
  // transformers upgrades an older config as it reads it. This reader cannot, so it needs the
  // format of transformers 5.
  if (!config.has("transformers_version") || config.has("rope_theta") ||
      config.has("text_config.rope_theta")) {
    throw InputError(concat(
        path,
        " has an older form. Load the model with transformers 5, and call `save_pretrained`."));
  }
  return config;
}

// As in transformers, model.safetensors takes precedence over an index of shards, and any other
// weight file is ignored.
std::set<fs::path> list_weight_files(const fs::path& folder) {
  if (fs::exists(folder / "model.safetensors")) return {folder / "model.safetensors"};
  const fs::path index = folder / "model.safetensors.index.json";
  if (!fs::exists(index)) {
    throw InputError(concat(folder,
                            " has no model.safetensors, nor an index of shards. Load the model "
                            "with transformers, and call `save_pretrained`."));
  }
  std::set<fs::path> files;
  for (const Json& name : read_json(index).value("weight_map", Json())) {
    if (!name.is_string()) throw model::DamagedFileError(index, "`weight_map` lists no files");
    files.insert(folder / name.get<std::string>());
  }
  return files;
}

std::ofstream create(const fs::path& path) {
  std::ofstream file;
  file.exceptions(std::ios::badbit | std::ios::failbit);
  file.open(path, std::ios::binary);
  return file;
}

}  // namespace

ModelFolder::ModelFolder(fs::path path)
    : path_(std::move(path)), spec_(schema::describe_model(read_config(path_ / "config.json"))) {
  if (spec_.scalar_head)
    throw InputError(concat(path_, " is a reward model. Give a language model."));
}

std::vector<schema::TokenId> ModelFolder::end_ids() const {
  const fs::path settings = path_ / "generation_config.json";
  const Json ids = read_json(fs::exists(settings) ? settings : path_ / "config.json")
                       .value("eos_token_id", Json());
  if (!std::ranges::all_of(ids, &Json::is_number_unsigned))
    throw InputError(concat(path_, ": eos_token_id is not a token's id. Give one, or a list."));
  return {ids.begin(), ids.end()};  // `ids` may be a list, one number or null
}

model::StateDict ModelFolder::weights() const {
  const std::set<fs::path> files = list_weight_files(path_);
  return model::open_tensor_files({files.begin(), files.end()});
}

void ModelFolder::save_with(const model::StateDict& weights, const control::WorkerGroup& writers,
                            const fs::path& target) const {
  if (fs::exists(target))
    throw InputError(concat(target, " already exists. Choose another folder."));
  const model::StateDict saved = spec_.architecture->carried_tensors.empty()
                                     ? weights
                                     : model::add_carried_tensors(spec_, this->weights(), weights);
  fs::create_directories(target);
  std::vector<std::string> names;
  for (const auto& [name, shape] : saved.shapes) names.push_back(name);
  calls::save_tensors(saved, {{target / "model.safetensors", names}}, at::kFloat, &writers, {});
  const std::set<fs::path> extensions = {".json", ".jinja", ".txt", ".model"};
  const std::set<fs::path> excluded = {"config.json", "model.safetensors.index.json"};
  for (const fs::path& file : fs::directory_iterator(path_)) {
    if (extensions.contains(file.extension()) && !excluded.contains(file.filename()))
      fs::copy_file(file, target / file.filename());
  }
  // config.json is written last, so that a partly written folder does not load as a model.
  Json config = read_json(path_ / "config.json");
  config["dtype"] = "float32";
  config.erase("auto_map");  // the code that it names is not saved
  if (!spec_.architecture->text_model_prefix.empty()) config["text_config"]["dtype"] = "float32";
  create(target / "config.json") << config.dump(2) << std::flush;
}

}  // namespace rollmesh::api
