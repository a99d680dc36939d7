#include "model/image_inputs.h"

#include <ATen/ops/cat.h>

#include <map>

namespace rollmesh::model {

using kernels::Tensor;

ImageInputs::ImageInputs(const PackedBatch& batch, const schema::ModelSpec& spec,
                         const schema::Shard& shard, const kernels::Kernels& kernels,
                         const FetchFeatures& fetch) {
  const std::vector<ImageRows> images = list_image_rows(batch);
  if (images.empty()) return;
  const int64_t extra_layers = images.front().span->extra_layers;
  if (!shard.has_embedding && shard.layers.first >= extra_layers) return;

  std::map<int64_t, Tensor> fetched;  // by the image's key
  std::vector<Tensor> pieces;
  std::vector<int64_t> all_rows;
  for (const auto& [span, rows, first_feature] : images) {
    TORCH_CHECK(span->features != nullptr, "an image has not been through the vision tower");
    Tensor& features = fetched[span->key];
    if (!features.defined()) features = fetch(*span->features);
    TORCH_CHECK(features.dim() == 3 && features.size(1) == 1 + extra_layers &&
                    features.size(2) == spec.hidden(),
                "the vision tower gave features of shape ", features.sizes());
    pieces.push_back(features.narrow(0, first_feature, rows.size));
    for (int64_t row = rows.first; row < rows.end(); ++row) all_rows.push_back(row);
  }
  rows_ = kernels.upload(all_rows);
  features_ = at::cat(pieces).to(kernels.device());
}

void ImageInputs::replace_embeddings(const Tensor& x) const {
  if (!empty()) x.index_copy_(0, rows_, features_.select(1, 0).to(x.scalar_type()));
}

Tensor ImageInputs::without_image_rows(const Tensor& grad) const {
  return empty() ? grad : grad.index_fill(0, rows_, 0);
}

kernels::NormedResidual ImageInputs::add_after_layer(int64_t layer,
                                                     kernels::NormedResidual stream) const {
  if (empty() || layer + 1 >= features_.size(1)) return stream;
  const Tensor& residual = stream.residual;
  return {residual.index_add(0, rows_, features_.select(1, layer + 1).to(residual.scalar_type()))};
}

}  // namespace rollmesh::model
