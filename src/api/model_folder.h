#pragma once

#include <filesystem>

#include "control/worker_group.h"
#include "model/weights/state_dict.h"
#include "schema/rollout.h"

namespace rollmesh::api {

// Reads and writes a Hugging Face model folder (config.json and safetensors) without Python.
class ModelFolder {
 public:
  // Reads the config. Throws InputError if it is damaged or unsupported.
  explicit ModelFolder(std::filesystem::path path);

  [[nodiscard]] const schema::ModelSpec& spec() const { return spec_; }
  // Returns `eos_token_id` from generation_config.json, or from config.json if that file is absent.
  [[nodiscard]] std::vector<schema::TokenId> end_ids() const;
  // Returns a lazy state dict, which reads each tensor from disk on demand.
  [[nodiscard]] model::StateDict weights() const;

  // Creates the folder `target` with `weights` in float32, and with copies of this folder's configs
  // and tokenizer, and of the tensors that the model carries over. `writers` are the workers that
  // hold the weights.
  void save_with(const model::StateDict& weights, const control::WorkerGroup& writers,
                 const std::filesystem::path& target) const;

 private:
  std::filesystem::path path_;
  schema::ModelSpec spec_;
};

}  // namespace rollmesh::api
