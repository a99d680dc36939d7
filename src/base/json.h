#pragma once

#include <nlohmann/json.hpp>

#include <memory>
#include <optional>
#include <string_view>

namespace rollmesh {

using Json = nlohmann::json;

// The JSON library recurses when it reads MessagePack or copies a value, so depth must be limited.
inline constexpr int max_json_depth = 256;

// Parses JSON or MessagePack. If the input is malformed or nested deeper than `max_json_depth`, the
// result's `is_discarded()` is true.
Json parse(std::string_view bytes, Json::input_format_t format = Json::input_format_t::json);

}  // namespace rollmesh

// Defines a struct's conversion to and from a JSON object, so that it can be sent between workers.
// Invoke the macro in the struct's namespace.
//
// The arguments must list every field. A structured binding checks that, so a struct that gains a
// field stops compiling until the field is listed.
#define ROLLMESH_JSON(Type, ...)                                                 \
  [[maybe_unused]] inline void check_that_all_fields_travel(const Type& whole) { \
    [[maybe_unused]] const auto& [__VA_ARGS__] = whole;                          \
  }                                                                              \
  NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Type, __VA_ARGS__)

template <class T>
struct nlohmann::adl_serializer<std::shared_ptr<const T>> {
  static void to_json(json& to, const std::shared_ptr<const T>& from) {
    to = from ? json(*from) : json();
  }
  static void from_json(const json& from, std::shared_ptr<const T>& to) {
    to = from.is_null() ? nullptr : std::make_shared<const T>(from.get<T>());
  }
};

template <class T>
struct nlohmann::adl_serializer<std::optional<T>> {
  static void to_json(json& to, const std::optional<T>& from) { to = from ? json(*from) : json(); }
  static void from_json(const json& from, std::optional<T>& to) {
    to = from.is_null() ? std::nullopt : std::optional(from.get<T>());
  }
};
