#pragma once

#include <map>
#include <memory>
#include <optional>

#include "control/worker.h"
#include "generate/generator.h"
#include "train/optimizer.h"

// Each file of this folder holds both ends of some commands: a class or function for the
// controller, and a function that returns the workers' calls.
namespace rollmesh::calls {

struct Hardware {
  at::Device device = at::kCPU;
  int64_t free_bytes = 0;  // this worker's share
  bool has_bfloat16 = true;
};

// What a worker asks of the program around it, on the thread that serves.
struct Platform {
  // For `auto`, `cpu` or `cuda`.
  std::function<Hardware(const std::string& device)> open_device;
  // From the text of a tokenizer.json.
  std::function<generate::Decode(const std::string& tokenizer)> open_tokenizer;
};

// One worker's part of a model.
struct Replica {
  std::unique_ptr<model::Decoder> decoder;
  std::unique_ptr<train::Optimizer> optimizer;
  generate::Decode decode;
};

// What a worker holds between commands.
struct Host {
  control::Worker& worker;
  Platform platform;
  Hardware hardware;
  std::shared_ptr<const kernels::Kernels> kernels;  // one for all models, so they share its memory
  std::map<std::string, Replica> models;

  // The one that the command's argument `model` names.
  Replica& replica(const control::Request& request) {
    return models.at(request.arguments().at("model"));
  }
};

}  // namespace rollmesh::calls
