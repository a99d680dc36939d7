#include "algorithms/serve.h"

#include "algorithms/grpo_loss.h"
#include "calls/devices.h"
#include "calls/generate.h"
#include "calls/hosted_model.h"
#include "calls/reference.h"
#include "calls/train.h"

namespace rollmesh::algorithms {

void serve(control::Worker& worker, calls::Platform platform) {
  calls::Host host = {.worker = worker, .platform = std::move(platform)};
  control::Calls all;
  all.merge(calls::device_calls(host));
  all.merge(calls::model_calls(host));
  all.merge(calls::sampler_calls(host));
  all.merge(calls::generate_calls(host));
  all.merge(calls::reference_calls(host));
  all.merge(calls::train_calls(host, make_loss));
  worker.serve(all);
}

}  // namespace rollmesh::algorithms
