#include "algorithms/serve.h"

#include "algorithms/losses.h"
#include "calls/calibrate.h"
#include "calls/devices.h"
#include "calls/generate.h"
#include "calls/hosted_model.h"
#include "calls/scorer.h"
#include "calls/trainer.h"

namespace rollmesh::algorithms {

void serve(control::Worker& worker, calls::Platform platform,
           const std::function<control::Calls(calls::Host&)>& more) {
  calls::Host host = {.worker = worker, .platform = std::move(platform)};
  control::Calls all;
  all.merge(calls::device_calls(host));
  all.merge(calls::calibration_calls(host));
  all.merge(calls::model_calls(host));
  all.merge(calls::mirror_calls(host));
  all.merge(calls::generate_calls(host));
  all.merge(calls::scorer_calls(host));
  all.merge(calls::trainer_calls(host, make_loss));
  if (more) all.merge(more(host));
  worker.serve(all);
}

}  // namespace rollmesh::algorithms
