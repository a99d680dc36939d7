#include "calls/group_transfer.h"

#include "calls/wire.h"

namespace rollmesh::calls {
namespace {

void take_drawn(schema::Sample& sample, schema::Sample from) {
  sample.tokens = std::move(from.tokens);
  sample.mask = std::move(from.mask);
  sample.log_probs = std::move(from.log_probs);
  sample.versions = std::move(from.versions);
  sample.sampling_masks = std::move(from.sampling_masks);
}

}  // namespace

Json send_group(schema::Group group) {
  if (!group.on_worker) return group;
  group.prompt = {};
  for (schema::Sample& sample : group.samples) take_drawn(sample, {});
  return group;
}

schema::Group receive_group(WorkerState& host, const Json& sent) {
  schema::Group group = sent;
  if (!group.on_worker) return group;
  schema::Group drawn = host.worker.fetch(*group.on_worker).body;
  group.prompt = std::move(drawn.prompt);
  for (std::size_t index = 0; index < group.samples.size(); ++index) {
    take_drawn(group.samples[index], std::move(drawn.samples.at(index)));
  }
  return group;
}

}  // namespace rollmesh::calls
