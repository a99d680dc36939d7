#pragma once

#include <map>
#include <memory>
#include <optional>

#include "control/worker.h"
#include "generate/generator.h"
#include "model/offload.h"
#include "train/optimizer.h"

// Each file of this folder holds both ends of some commands: a class or function for the
// controller, and a function that returns the workers' calls.
namespace rollmesh::calls {

struct Hardware {
  at::Device device = at::kCPU;
  int64_t free_bytes = 0;  // this worker's share
  bool has_bfloat16 = true;
  kernels::Capture capture = {};
  int64_t host_bytes = 0;  // this worker's share of the host's free memory
};

// Each sequence's logits, from a model that the program around the worker computes.
using Classify = std::function<spec::Scores(const std::vector<std::vector<spec::Token>>&)>;

// What a worker asks of the program around it, on the thread that serves.
struct Platform {
  // For `auto`, `cpu` or `cuda`.
  std::function<Hardware(const std::string& device)> open_device;
  // From the text of a tokenizer.json.
  std::function<generate::Decode(const std::string& tokenizer)> open_tokenizer;
  // From a hub name or a folder.
  std::function<Classify(const std::string& name)> open_classifier;
};

// One worker's part of a model.
struct Hosted {
  std::shared_ptr<model::Decoder> decoder;  // null while a copy is released
  std::unique_ptr<train::Optimizer> optimizer;
  model::Offload offload;
  int64_t reuse_tokens = 0;
  std::shared_ptr<model::Memo> memo;  // from sampling until the weights change

  [[nodiscard]] bool is_away(model::Tensor model::Bucket::* part) const {
    const std::vector<model::Bucket>& buckets = decoder->weights().buckets();
    return !buckets.empty() && model::Offload::is_away(buckets.front().*part);
  }
};

// What a worker holds between commands.
struct Host {
  control::Worker& worker;
  Platform platform;
  Hardware hardware;
  std::shared_ptr<const kernels::Kernels> kernels;  // one for all models, so they share its memory
  std::map<std::string, Hosted> models;
  generate::Decode decode;

  // The one that the command's argument `model` names.
  Hosted& model(const control::Request& request) {
    return models.at(request.arguments().at("model"));
  }

  // Its decoder, to compute with.
  model::Decoder& decoder(const control::Request& request) {
    const Hosted& hosted = model(request);
    if (!hosted.decoder || hosted.is_away(&model::Bucket::values)) {
      throw std::logic_error("its model is not in memory");
    }
    return *hosted.decoder;
  }

  // The decoder that a command's argument `base` names, if it has one.
  std::shared_ptr<const model::Decoder> base(const Json& arguments) {
    return arguments.contains("base") ? models.at(arguments.at("base")).decoder : nullptr;
  }

  // All the placement's workers must ask for it. A replica that `is_alone` knows of no others.
  model::Team join(const spec::Placement& placement, bool is_alone) {
    using spec::Axis;
    return {.exchange = &worker,
            .dp = is_alone ? comm::Collectives() : worker.collectives(placement, Axis::dp, true),
            .tp = worker.collectives(placement, Axis::tp, !kernels->is_on_host()),
            .stages = placement.line(worker.rank(), Axis::pp),
            .stage = placement.coordinate(worker.rank(), Axis::pp),
            .tps = placement.tps};
  }
};

}  // namespace rollmesh::calls
