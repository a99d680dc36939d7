#include <torch/csrc/utils/pybind.h>

#include "bindings/bindings.h"
#include "model/modules/dropout.h"
#include "model/transformers_module.h"
#include "model/weights/state_dict.h"
#include "schema/model/transformers_model.h"

namespace rollmesh::bindings {
namespace {

using namespace py::literals;
using model::ModuleContext;
using model::ModuleInput;

// Returns a weight and its gradient, if the model has the weight.
std::optional<std::pair<at::Tensor, std::optional<at::Tensor>>> find_module_param(
    const ModuleContext& context, const std::string& module, const std::string& kind) {
  using schema::ParamKind;
  const std::map<std::string, ParamKind> kinds = {
      {"weight", ParamKind::weight}, {"bias", ParamKind::bias},
      {"lora_a", ParamKind::lora_a}, {"lora_b", ParamKind::lora_b},
      {"tensor", ParamKind::tensor}, {"token_rows", ParamKind::token_rows}};
  const kernels::Parameter param = context.find_param(module, kinds.at(kind));
  if (!param.value.defined()) return std::nullopt;
  return std::pair(param.value, param.grad.defined() ? std::optional(param.grad) : std::nullopt);
}

// Returns the segments with the fields of Python's `Segment`.
auto list_module_segments(const ModuleInput& input) {
  using Runs = std::vector<std::pair<int64_t, int64_t>>;
  std::vector<std::tuple<int64_t, int64_t, Runs, int64_t, int64_t>> segments;
  for (const kernels::Segment& segment : input.segments) {
    Runs keys;
    for (const Range& run : segment.keys) keys.emplace_back(run.first, run.size);
    segments.emplace_back(segment.queries.first, segment.queries.size, std::move(keys),
                          segment.state.from, segment.state.to);
  }
  return segments;
}

auto list_module_adapters(const ModuleInput& input) {
  std::vector<std::tuple<int64_t, int64_t, const ModuleContext*>> adapted;
  for (const auto& [rows, context] : input.adapted)
    adapted.emplace_back(rows.first, rows.size, context);
  return adapted;
}

}  // namespace

void bind_transformers(py::module_& module) {
  module.def(
      "describe_transformers_model",
      [](const std::string& description) {
        return schema::describe_transformers_model(description);
      },
      "description"_a);
  module.def("reshape_tensors", model::reshape_tensors, "tensors"_a, "shapes"_a,
             py::keep_alive<0, 1>());
  py::class_<ModuleContext>(module, "ModuleContext")
      .def("find", find_module_param, "module"_a, "kind"_a)
      .def_property_readonly(
          "kernels", [](const ModuleContext& self) { return &self.kernels; },
          py::return_value_policy::reference)
      .def_property_readonly("device",
                             [](const ModuleContext& self) { return self.kernels.device(); })
      .def_property_readonly("lora_rank", [](const ModuleContext& self) { return self.lora.rank; })
      .def_property_readonly("lora_scale",
                             [](const ModuleContext& self) { return self.lora.scale; })
      .def_property_readonly("lora_dropout",
                             [](const ModuleContext& self) { return self.lora.dropout; })
      .def_property_readonly("embedding_tokens",
                             [](const ModuleContext& self) { return self.lora.embedding_tokens; })
      .def_readonly("bfloat16", &ModuleContext::bfloat16);
  py::class_<model::Dropout>(module, "Dropout")
      .def(py::init([](const ModuleContext& context, const std::string& name, int64_t inputs) {
             return model::Dropout(context.kernels, name, {0, inputs}, context.lora.dropout);
           }),
           "context"_a, "module"_a, "inputs"_a)
      .def("apply", &model::Dropout::apply, "x"_a, "token_keys"_a)
      .def_property_readonly("gain", &model::Dropout::gain);
  py::class_<ModuleInput>(module, "ModuleInput")
      .def_readonly("ids", &ModuleInput::ids)
      .def_readonly("positions", &ModuleInput::positions)
      .def_readonly("slots", &ModuleInput::slots)
      .def_property_readonly("dropout_keys",
                             [](const ModuleInput& self) {
                               return self.dropout_keys.defined() ? std::optional(self.dropout_keys)
                                                                  : std::nullopt;
                             })
      .def_readonly("cache", &ModuleInput::cache)
      .def_readonly("cache_grads", &ModuleInput::cache_grads)
      .def_property_readonly("segments", list_module_segments)
      .def_property_readonly("adapted", list_module_adapters, py::return_value_policy::reference);
  using model::TransformersModule;
  py::class_<TransformersModule>(module, "TransformersModule")
      .def(py::init<decltype(TransformersModule::open_forward),
                    decltype(TransformersModule::record)>(),
           "open_forward"_a, "record"_a);
}

}  // namespace rollmesh::bindings
