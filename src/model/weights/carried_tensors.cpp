#include "model/weights/carried_tensors.h"

#include "model/weights/tensor_file.h"

namespace rollmesh::model {

StateDict carry_tensors(const StateDict& source, const std::vector<std::string>& names) {
  schema::TensorShapes shapes;
  std::map<std::string, StoredTensor> tensors;
  std::map<std::string, at::ScalarType> dtypes;
  for (const std::string& name : names) {
    const TensorLocation location = source.locate(name);
    const std::optional<StoredTensor>& stored = location.stored ? location.stored : location.codes;
    if (!stored)
      throw InputError(name + " has a dtype that cannot be copied. Use unquantised weights.");
    shapes[name] = source.shapes.at(name);
    tensors.emplace(name, *stored);
    if (!stored->scales) dtypes[name] = stored->dtype;
  }
  StateDict carried = make_stored_state_dict(std::move(shapes), std::move(tensors));
  carried.saved_dtypes = std::move(dtypes);
  return carried;
}

StateDict add_carried_tensors(const schema::ModelSpec& spec, const StateDict& source,
                              StateDict weights) {
  std::map<std::string, std::string> names;
  for (const auto& [name, shape] : weights.shapes) {
    const std::optional<std::string> stored = schema::find_stored_name(spec, name, source.shapes);
    // A source that leaves out the base model's prefix has no place for a head, so a saved model
    // always has that prefix.
    const bool is_renamed = stored && spec.architecture->base_model_prefix + *stored != name;
    names[is_renamed ? *stored : schema::transformers_name(spec, name)] = name;
  }
  std::vector<std::string> carried;
  for (const auto& [name, shape] : source.shapes) {
    if (schema::is_carried(spec, name)) carried.push_back(name);
  }
  return overlay(carry_tensors(source, carried),
                 rename_tensors(std::move(weights), std::move(names)));
}

}  // namespace rollmesh::model
