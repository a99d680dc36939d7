#pragma once

#include "calls/worker_state.h"
#include "control/worker_group.h"

namespace rollmesh::calls {

// Image files, as `EncodeImage` takes them, by their `schema::ImageSpan::key`.
using ImageFiles = std::map<int64_t, std::string>;

// A frozen vision tower, of which each of some workers has a copy. An image's features stay on the
// worker that computed them, and the workers that need them fetch them from there. Only one thread
// may use an encoder at a time.
class ImageEncoder {
 public:
  // Loads the tower, by passing `description` to `WorkerHooks::open_image_encoder` on each of
  // `ranks`. The features of the first images are kept for reuse, up to `kept_bytes` in all.
  ImageEncoder(control::WorkerPool& pool, const std::vector<int64_t>& ranks,
               const std::string& description, int64_t kept_bytes);

  // Sets the `features` of the groups' images, each of which must be in `files`. The tower runs
  // once for each distinct image.
  void encode(std::vector<schema::Group>& groups, const ImageFiles& files,
              const CancelCheck& check);
  // The number of times that the tower has run.
  [[nodiscard]] int64_t runs() const { return runs_; }

 private:
  control::WorkerGroup workers_;
  // An epoch visits every image before it repeats any, so evicting old features for new ones would
  // never find one again.
  std::map<int64_t, schema::ResultRef> kept_;
  int64_t free_bytes_;
  int64_t runs_ = 0;
};

control::CommandHandlers image_encoder_handlers(WorkerState& state);

}  // namespace rollmesh::calls
