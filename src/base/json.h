#pragma once

#include <nlohmann/json.hpp>

#include <memory>
#include <optional>
#include <string_view>

namespace rollmesh {

using Json = nlohmann::json;

// The JSON library recurses when it reads MessagePack or copies a value, so depth must be limited.
inline constexpr int max_json_depth = 256;

// Parses JSON or MessagePack. The result `is_discarded` if the input is malformed or too deep.
Json parse(std::string_view bytes, Json::input_format_t format = Json::input_format_t::json);

}  // namespace rollmesh

// Lets a struct travel between workers as a JSON object. It goes in the struct's namespace.
//
// It must list every field. A structured binding needs one name for each, so a struct that gains a
// field stops compiling until the field is listed here.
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
