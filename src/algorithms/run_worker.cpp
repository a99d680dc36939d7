#include "algorithms/run_worker.h"

#include "algorithms/losses.h"
#include "calls/calibrate.h"
#include "calls/devices.h"
#include "calls/distributed_model.h"
#include "calls/generate_task.h"
#include "calls/model_trainer.h"
#include "calls/scorer.h"

namespace rollmesh::algorithms {

void run_worker(control::Worker& worker, calls::WorkerHooks platform,
                const std::function<control::CommandHandlers(calls::WorkerState&)>& more) {
  calls::WorkerState host = {.worker = worker, .platform = std::move(platform)};
  control::CommandHandlers all;
  all.merge(calls::device_handlers(host));
  all.merge(calls::calibration_handlers(host));
  all.merge(calls::model_handlers(host));
  all.merge(calls::weight_replica_handlers(host));
  all.merge(calls::generate_handlers(host));
  all.merge(calls::scorer_handlers(host));
  all.merge(calls::trainer_handlers(host, make_loss));
  if (more) all.merge(more(host));
  worker.serve(all);
}

}  // namespace rollmesh::algorithms
