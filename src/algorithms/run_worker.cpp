#include "algorithms/run_worker.h"

#include "algorithms/losses.h"
#include "calls/calibrate.h"
#include "calls/devices.h"
#include "calls/distributed_model.h"
#include "calls/generate_task.h"
#include "calls/generation_service.h"
#include "calls/image_encoder.h"
#include "calls/model_trainer.h"
#include "calls/scorer.h"

namespace rollmesh::algorithms {

void run_worker(
    control::Worker& worker, calls::WorkerHooks hooks,
    const std::function<control::CommandHandlers(calls::WorkerState&)>& extra_handlers) {
  calls::WorkerState state = {.worker = worker, .hooks = std::move(hooks)};
  control::CommandHandlers handlers;
  handlers.merge(calls::device_handlers(state));
  handlers.merge(calls::calibration_handlers(state));
  handlers.merge(calls::model_handlers(state));
  handlers.merge(calls::weight_replica_handlers(state));
  handlers.merge(calls::generate_handlers(state));
  handlers.merge(calls::generation_service_handlers(state));
  handlers.merge(calls::image_encoder_handlers(state));
  handlers.merge(calls::scorer_handlers(state, make_loss));
  handlers.merge(calls::trainer_handlers(state, make_loss));
  if (extra_handlers) handlers.merge(extra_handlers(state));
  worker.serve(handlers);
}

}  // namespace rollmesh::algorithms
