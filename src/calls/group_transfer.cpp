#include "calls/group_transfer.h"

#include "calls/wire.h"

namespace rollmesh::calls {
namespace {

void set_rollout_fields(schema::Sample& sample, schema::Sample from) {
  sample.tokens = std::move(from.tokens);
  sample.mask = std::move(from.mask);
  sample.log_probs = std::move(from.log_probs);
  sample.versions = std::move(from.versions);
  sample.sampling_masks = std::move(from.sampling_masks);
}

}  // namespace

Json encode_group(schema::Group group) {
  if (!group.on_worker) return group;
  group.prompt = {};
  for (schema::Sample& sample : group.samples) set_rollout_fields(sample, {});
  return group;
}

schema::Group decode_group(WorkerState& state, const Json& encoded) {
  schema::Group group = encoded;
  if (!group.on_worker) return group;
  schema::Group rollout = state.worker.fetch(*group.on_worker).body;
  group.prompt = std::move(rollout.prompt);
  for (std::size_t index = 0; index < group.samples.size(); ++index) {
    set_rollout_fields(group.samples[index], std::move(rollout.samples.at(index)));
  }
  return group;
}

void fetch_teacher_states(WorkerState& state, const schema::Group& group, train::LossHead& head) {
  if (head.needs_teacher_states())
    head.add_teacher_states(group, state.worker.fetch(*group.teacher_states).tensors.at(0));
}

}  // namespace rollmesh::calls
