#pragma once

#include <filesystem>

#include "model/source.h"
#include "spec/rollout.h"

namespace rollmesh::api {

// A Hugging Face model's folder, for programs without Python.
class ModelFolder {
 public:
  explicit ModelFolder(std::filesystem::path path);

  [[nodiscard]] const spec::Model& model() const { return model_; }
  [[nodiscard]] std::vector<spec::Token> end_ids() const;
  [[nodiscard]] model::Source weights() const;

  // Writes a new folder: these weights in float32, and copies of the configs and the tokenizer.
  void save_with(const model::Source& weights, const std::filesystem::path& target) const;

 private:
  std::filesystem::path path_;
  spec::Model model_;
};

}  // namespace rollmesh::api
