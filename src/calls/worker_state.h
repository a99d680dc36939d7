#pragma once

#include <map>
#include <memory>
#include <optional>

#include "control/worker.h"
#include "generate/generator.h"
#include "model/weights/offloader.h"
#include "train/optimizer.h"

// Each file of this folder holds both ends of some commands: a class or function for the
// controller, and a function that returns the workers' calls.
namespace rollmesh::calls {

struct LocalDevice {
  at::Device device = at::kCPU;
  int64_t free_bytes = 0;  // this worker's share
  bool has_bfloat16 = true;
  kernels::GraphCapture capture = {};
  int64_t host_bytes = 0;  // this worker's share of the host's free memory
};

// Each sequence's logits, from a model that the program around the worker computes.
using Classify = std::function<schema::Scores(const std::vector<std::vector<schema::TokenId>>&)>;

// What a worker asks of the program around it, on the thread that serves.
struct WorkerHooks {
  // For `auto`, `cpu` or `cuda`.
  std::function<LocalDevice(const std::string& device)> open_device;
  // From the text of a tokenizer.json.
  std::function<generate::Detokenizer(const std::string& tokenizer)> open_tokenizer;
  // From a hub name or a folder.
  std::function<Classify(const std::string& name)> open_classifier;
};

// One worker's part of a model.
struct LocalModel {
  std::shared_ptr<model::Model> decoder;  // null while a copy is released
  std::unique_ptr<train::Optimizer> optimizer;
  model::Offloader offload;
  int64_t reuse_tokens = 0;
  std::shared_ptr<model::ActivationCache>
      activation_cache;  // from sampling until the weights change

  [[nodiscard]] bool is_offloaded(model::Tensor model::Bucket::* part) const {
    const std::vector<model::Bucket>& buckets = decoder->weights().buckets();
    return !buckets.empty() && model::Offloader::is_offloaded(buckets.front().*part);
  }
};

// What a worker holds between commands.
struct WorkerState {
  control::Worker& worker;
  WorkerHooks platform;
  LocalDevice hardware;
  std::shared_ptr<const kernels::Kernels> kernels;  // one for all models, so they share its memory
  std::map<std::string, LocalModel> models;
  generate::Detokenizer decode;

  // The one that the command's argument `model` names.
  LocalModel& model(const control::Command& request) {
    return models.at(request.arguments().at("model"));
  }

  // Its decoder, to compute with.
  model::Model& decoder(const control::Command& request) {
    const LocalModel& hosted = model(request);
    if (!hosted.decoder || hosted.is_offloaded(&model::Bucket::values)) {
      throw std::logic_error("its model is not in memory");
    }
    return *hosted.decoder;
  }

  // The decoder that a command's argument `base` names, if it has one.
  std::shared_ptr<const model::Model> base(const Json& arguments) {
    return arguments.contains("base") ? models.at(arguments.at("base")).decoder : nullptr;
  }

  // All the placement's workers must ask for it. A replica that `is_alone` knows of no others.
  model::ParallelContext join(const schema::Placement& placement, bool is_alone) {
    using schema::Axis;
    return {.channel = &worker,
            .dp = is_alone ? comm::ProcessGroup()
                           : worker.process_group(placement.mesh, Axis::dp, true),
            .tp = worker.process_group(placement.mesh, Axis::tp, !kernels->is_on_host()),
            .stages = placement.mesh.group(worker.rank(), Axis::pp),
            .stage = placement.mesh.coordinate(worker.rank(), Axis::pp).index,
            .matched_tp_sizes = placement.matched_tp_sizes};
  }
};

}  // namespace rollmesh::calls
