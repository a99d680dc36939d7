#include "model/weights/state_dict.h"

#include "base/error.h"

namespace rollmesh::model {
namespace {

// transformers unties a model whose stored head differs from its embedding, so tying the two here
// would compute a different model.
void check_tied_head(const schema::ModelSpec& spec, const StateDict& state_dict,
                     const std::string& embedding) {
  const std::string head = schema::lm_head_name(spec);
  if (!spec.is_tied() || !state_dict.shapes.contains(head)) return;
  if (state_dict.read(head).to(at::kFloat).equal(state_dict.read(embedding).to(at::kFloat))) return;
  throw InputError(concat("config.json: tie_word_embeddings is true, but ", head, " differs from ",
                          embedding, ". Set it to false."));
}

}  // namespace

void read_state_dict(const schema::ModelSpec& spec, const StateDict& state_dict,
                     const std::function<void(const ParamRegion&, const Tensor&)>& write) {
  const std::map<std::string, std::string> names =
      schema::match_checkpoint(spec, state_dict.shapes);
  if (const auto embedding = names.find(schema::embedding_name(spec)); embedding != names.end())
    check_tied_head(spec, state_dict, embedding->second);
  const std::vector<schema::ParamSpec> params = schema::list_params(spec);
  for (int64_t index = 0; index < std::ssize(params); ++index) {
    const schema::ParamSpec& param = params[index];
    for (const schema::ParamPart& part : param.parts) {
      const Tensor stored = state_dict.read(names.at(param.stored_name(part)));
      write({index, {part.rows, param.rect().columns}},
            param.transposed ? stored.t() : stored.view({part.rows.size, -1}));
    }
  }
}

StateDict make_state_dict(const schema::ModelSpec& spec,
                          std::function<Tensor(const ParamRegion&)> read) {
  struct Entry {
    ParamRegion region;
    bool is_matrix;
    bool transposed;
  };
  std::map<std::string, Entry> entries;
  const std::vector<schema::ParamSpec> params = schema::list_params(spec);
  for (int64_t index = 0; index < std::ssize(params); ++index) {
    const schema::ParamSpec& param = params[index];
    for (const schema::ParamPart& part : param.parts) {
      entries[param.stored_name(part)] = {
          {index, {part.rows, param.rect().columns}}, param.shape.size() == 2, param.transposed};
    }
  }
  return {schema::list_stored_shapes(spec),
          [entries, read = std::move(read)](const std::string& name) {
            const auto& [region, is_matrix, transposed] = entries.at(name);
            const Tensor values = is_matrix ? read(region) : read(region).squeeze(1);
            return transposed ? values.t() : values;
          }};
}

}  // namespace rollmesh::model
