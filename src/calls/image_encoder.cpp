#include "calls/image_encoder.h"

namespace rollmesh::calls {

ImageEncoder::ImageEncoder(control::WorkerPool& pool, const std::vector<int64_t>& ranks,
                           const std::string& description, int64_t kept_bytes)
    : workers_(pool, {.mesh = schema::data_parallel_mesh(ranks)}), free_bytes_(kept_bytes) {
  workers_.run_on_all("open_image_encoder", {description}).get();
}

void ImageEncoder::encode(std::vector<schema::Group>& groups, const ImageFiles& files,
                          const CancelCheck& check) {
  std::vector<std::pair<int64_t, control::Future>> pending;
  for (const auto& [key, file] : files) {
    if (kept_.contains(key)) continue;
    pending.emplace_back(
        key, workers_.run_on_replica(runs_++ % workers_.replicas(), "encode_image", {file}));
  }
  std::map<int64_t, schema::ResultRef> fresh;
  for (auto& [key, future] : pending) {
    const control::Response response = future.get(check).front();
    const int64_t bytes = response.value.body;
    const bool is_kept = bytes <= free_bytes_;
    if (is_kept) free_bytes_ -= bytes;
    (is_kept ? kept_ : fresh)[key] = response.result;
  }
  for (schema::Group& group : groups) {
    for (schema::ImageSpan& span : group.prompt.images)
      span.features = (kept_.contains(span.key) ? kept_ : fresh).at(span.key);
  }
}

control::CommandHandlers image_encoder_handlers(WorkerState& state) {
  control::CommandHandlers handlers;
  handlers["open_image_encoder"] = [&state](control::Command& command) {
    state.encode_image = state.hooks.open_image_encoder(command.arguments());
  };
  handlers["encode_image"] = [&state](control::Command& command) {
    const model::Tensor features = state.encode_image(command.arguments());
    command.respond({features.nbytes()}, 0, control::Message{.tensors = {features}});
  };
  return handlers;
}

}  // namespace rollmesh::calls
