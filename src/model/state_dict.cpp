#include "model/state_dict.h"

#include "base/error.h"

namespace rollmesh::model {
namespace {

// transformers unties such a model when it loads it, so tying here would compute another one.
void check_tied_head(const schema::ModelSpec& model, const StateDict& source,
                     const std::string& embedding) {
  const std::string head = schema::head_name(model);
  if (!model.tied || !source.shapes.contains(head)) return;
  if (source.read(head).to(at::kFloat).equal(source.read(embedding).to(at::kFloat))) return;
  throw InputError(concat("config.json: tie_word_embeddings is true, but ", head, " differs from ",
                          embedding, ". Set it to false."));
}

}  // namespace

void read_state_dict(const schema::ModelSpec& model, const StateDict& source,
                     const std::function<void(const ParamRegion&, const Tensor&)>& write) {
  const std::map<std::string, std::string> names = schema::match_checkpoint(model, source.shapes);
  const std::vector<schema::ParamSpec> weights = schema::list_params(model);
  for (int64_t index = 0; index < std::ssize(weights); ++index) {
    const schema::ParamSpec& weight = weights[index];
    for (const schema::Part& part : weight.parts) {
      const std::string& name = names.at(part.name);
      if (weight.role == schema::Role::embedding) check_tied_head(model, source, name);
      const Tensor stored = source.read(name);
      write({index, {part.rows, weight.box().columns}},
            weight.transposed ? stored.t() : stored.view({part.rows.size, -1}));
    }
  }
}

StateDict make_state_dict(const schema::ModelSpec& model,
                          std::function<Tensor(const ParamRegion&)> read) {
  struct Entry {
    ParamRegion stored;
    bool is_matrix;
    bool transposed;
  };
  StateDict source;
  std::map<std::string, Entry> entries;
  const std::vector<schema::ParamSpec> weights = schema::list_params(model);
  for (int64_t index = 0; index < std::ssize(weights); ++index) {
    const schema::ParamSpec& weight = weights[index];
    for (const schema::Part& part : weight.parts) {
      source.shapes[part.name] = schema::stored_shape(weight, part);
      entries[part.name] = {
          {index, {part.rows, weight.box().columns}}, weight.shape.size() == 2, weight.transposed};
    }
  }
  source.read = [entries, read = std::move(read)](const std::string& name) {
    const auto& [stored, is_matrix, transposed] = entries.at(name);
    const Tensor values = is_matrix ? read(stored) : read(stored).squeeze(1);
    return transposed ? values.t() : values;
  };
  return source;
}

}  // namespace rollmesh::model
