#include "calls/groups.h"

#include "calls/wire.h"

namespace rollmesh::calls {
namespace {

void take_drawn(spec::Sample& sample, spec::Sample from) {
  sample.tokens = std::move(from.tokens);
  sample.mask = std::move(from.mask);
  sample.log_probs = std::move(from.log_probs);
  sample.versions = std::move(from.versions);
  sample.kept = std::move(from.kept);
}

}  // namespace

Json send_group(spec::Group group) {
  if (!group.whole) return group;
  group.prompt = {};
  for (spec::Sample& sample : group.samples) take_drawn(sample, {});
  Json sent = group;
  sent["whole"] = *group.whole;
  return sent;
}

spec::Group receive_group(Host& host, const Json& sent) {
  spec::Group group = sent;
  if (!sent.contains("whole")) return group;
  spec::Group drawn = host.worker.fetch(sent.at("whole")).body;
  group.prompt = std::move(drawn.prompt);
  for (std::size_t index = 0; index < group.samples.size(); ++index) {
    take_drawn(group.samples[index], std::move(drawn.samples.at(index)));
  }
  return group;
}

}  // namespace rollmesh::calls
