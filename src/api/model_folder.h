#pragma once

#include <filesystem>

#include "model/weights/state_dict.h"
#include "schema/rollout.h"

namespace rollmesh::api {

// A Hugging Face model's folder, for programs without Python.
class ModelFolder {
 public:
  explicit ModelFolder(std::filesystem::path path);

  [[nodiscard]] const schema::ModelSpec& model() const { return model_; }
  [[nodiscard]] std::vector<schema::TokenId> end_ids() const;
  [[nodiscard]] model::StateDict weights() const;

  // Writes a new folder: these weights in float32, and copies of the configs and the tokenizer.
  void save_with(const model::StateDict& weights, const std::filesystem::path& target) const;

 private:
  std::filesystem::path path_;
  schema::ModelSpec model_;
};

}  // namespace rollmesh::api
