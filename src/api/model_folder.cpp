#include "api/model_folder.h"

#include <ATen/ops/empty.h>

#include <bit>
#include <cmath>
#include <fstream>
#include <set>

#include "base/error.h"
#include "base/json.h"
#include "schema/model/family.h"

namespace rollmesh::api {
namespace {

namespace fs = std::filesystem;

// A safetensors file holds the size of its header, then the JSON header, then the tensors' bytes.
using HeaderSize = std::array<char, sizeof(int64_t)>;
constexpr int64_t max_header_bytes = 100'000'000;

Json read_json(const fs::path& path) {
  Json content = parse(concat(std::ifstream(path).rdbuf()));
  if (!content.is_object())
    throw InputError(concat(path, " is missing or is not a JSON object. Give a model's folder."));
  return content;
}

schema::HfConfig read_config(const fs::path& path) {
  const Json content = read_json(path);
  // These keys change how transformers loads a model. This reader does not implement them.
  for (const char* key : {"transformers_weights", "configuration_files", "per_layer_config",
                          "kv_sharing_modes", "attention_chunk_size", "text_config"}) {
    if (!content.value(key, Json()).empty())
      throw InputError(
          concat(path, " has `", key, "`, which is not supported. Use a model without it."));
  }
  if (fs::exists(path.parent_path() / "adapter_config.json")) {
    throw InputError(concat(
        path.parent_path(),
        " holds an adapter_config.json beside its model. Merge the adapter, or move it away."));
  }
  schema::HfConfig config = content;
  // transformers upgrades an older config as it reads it. This reader cannot, so it needs the
  // format of transformers 5.
  if (!config.has("transformers_version") || config.has("rope_theta")) {
    throw InputError(concat(
        path,
        " has an older form. Load the model with transformers 5, and call `save_pretrained`."));
  }
  return config;
}

// Where a tensor is stored. `bytes` counts from the start of the file.
struct TensorEntry {
  fs::path file;
  std::string dtype;
  schema::Shape shape;
  Range bytes;
};

[[noreturn]] void throw_damaged(const fs::path& path) {
  throw InputError(concat(path, " is damaged. Fetch it again."));
}

void read_header(const fs::path& path, std::map<std::string, TensorEntry>& entries) {
  std::ifstream file(path, std::ios::binary);
  HeaderSize bytes = {};
  file.read(bytes.data(), bytes.size());
  const auto size = std::bit_cast<int64_t>(bytes);
  const int64_t remaining_bytes =
      file ? static_cast<int64_t>(fs::file_size(path)) - std::ssize(bytes) : 0;
  if (size <= 0 || size > std::min(remaining_bytes, max_header_bytes)) throw_damaged(path);
  std::string text(size, ' ');
  file.read(text.data(), size);
  const Json header = parse(text);
  if (!header.is_object()) throw_damaged(path);
  try {
    for (const auto& [name, entry] : header.items()) {
      if (name == "__metadata__") continue;
      const auto [first, end] = entry.at("data_offsets").get<std::pair<int64_t, int64_t>>();
      if (first < 0 || end < first || end > remaining_bytes - size) throw_damaged(path);
      if (entries.contains(name))
        throw InputError(
            concat(entries[name].file, " and ", path, " both hold ", name, ". Fetch them again."));
      entries[name] = {path,
                       entry.at("dtype"),
                       entry.at("shape"),
                       {std::ssize(bytes) + size + first, end - first}};
    }
  } catch (const Json::exception&) {
    throw_damaged(path);
  }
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
    if (!name.is_string()) throw_damaged(index);
    files.insert(folder / name.get<std::string>());
  }
  return files;
}

model::Tensor read_tensor(const std::string& name, const TensorEntry& entry) {
  const std::map<std::string, at::ScalarType> types = {
      {"F64", at::kDouble}, {"F32", at::kFloat}, {"F16", at::kHalf}, {"BF16", at::kBFloat16}};
  if (!types.contains(entry.dtype))
    throw InputError(concat(name, " is stored as ", entry.dtype, ". Use unquantised weights."));
  // The size is computed as a double, so that a damaged shape cannot overflow it.
  auto bytes = static_cast<double>(at::elementSize(types.at(entry.dtype)));
  for (const int64_t size : entry.shape) bytes *= size > 0 ? real(size) : NAN;
  if (bytes != real(entry.bytes.size)) throw_damaged(entry.file);
  model::Tensor tensor = at::empty(entry.shape, types.at(entry.dtype));
  std::ifstream file(entry.file, std::ios::binary);
  file.seekg(entry.bytes.first);
  if (!file.read(static_cast<char*>(tensor.data_ptr()), static_cast<int64_t>(tensor.nbytes())))
    throw_damaged(entry.file);
  return tensor;
}

std::ofstream create(const fs::path& path) {
  std::ofstream file;
  file.exceptions(std::ios::badbit | std::ios::failbit);
  file.open(path, std::ios::binary);
  return file;
}

void write_tensors(const model::StateDict& tensors, const fs::path& path) {
  Json header = {{"__metadata__", {{"format", "pt"}}}};
  int64_t offset = 0;
  for (const auto& [name, shape] : tensors.shapes) {
    const int64_t end = offset + (c10::multiply_integers(shape) * int64_t{sizeof(float)});
    header[name] = {
        {"dtype", "F32"}, {"shape", shape}, {"data_offsets", {std::exchange(offset, end), end}}};
  }
  std::string text = header.dump();
  text.resize(round_up(std::ssize(text), sizeof(int64_t)), ' ');
  std::ofstream file = create(path);
  file.write(std::bit_cast<HeaderSize>(std::ssize(text)).data(), sizeof(int64_t)) << text;
  for (const auto& [name, shape] : tensors.shapes) {
    const model::Tensor tensor = tensors.read(name).to(at::kFloat).contiguous();
    file.write(static_cast<const char*>(tensor.data_ptr()), static_cast<int64_t>(tensor.nbytes()));
  }
  file.close();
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
  std::map<std::string, TensorEntry> entries;
  for (const fs::path& file : list_weight_files(path_)) read_header(file, entries);
  model::StateDict state_dict = {
      .read = [entries](const std::string& name) { return read_tensor(name, entries.at(name)); }};
  for (const auto& [name, entry] : entries) state_dict.shapes[name] = entry.shape;
  return state_dict;
}

void ModelFolder::save_with(const model::StateDict& weights, const fs::path& target) const {
  if (fs::exists(target))
    throw InputError(concat(target, " already exists. Choose another folder."));
  fs::create_directories(target);
  write_tensors(weights, target / "model.safetensors");
  const std::set<fs::path> extensions = {".json", ".jinja", ".txt", ".model"};
  const std::set<fs::path> excluded = {"config.json", "model.safetensors.index.json"};
  for (const fs::path& file : fs::directory_iterator(path_)) {
    if (extensions.contains(file.extension()) && !excluded.contains(file.filename()))
      fs::copy_file(file, target / file.filename());
  }
  // config.json is written last, so that a partly written folder does not load as a model.
  Json config = read_json(path_ / "config.json");
  config["dtype"] = "float32";
  create(target / "config.json") << config.dump(2) << std::flush;
}

}  // namespace rollmesh::api
