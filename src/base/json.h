#pragma once

#include <nlohmann/json.hpp>

#include <optional>
#include <string_view>

namespace rollmesh {

using Json = nlohmann::json;

// The library reads MessagePack, and copies any value, by recursion.
inline constexpr int max_json_depth = 256;

// Of JSON or MessagePack. The result `is_discarded` if that is malformed or nested deeper.
Json parse(std::string_view bytes, Json::input_format_t format = Json::input_format_t::json);

}  // namespace rollmesh

// Lets the listed fields of a struct travel as a JSON object. It goes in the struct's namespace.
#define ROLLMESH_JSON NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE

template <class T>
struct nlohmann::adl_serializer<std::optional<T>> {
  static void to_json(json& to, const std::optional<T>& from) { to = from ? json(*from) : json(); }
  static void from_json(const json& from, std::optional<T>& to) {
    to = from.is_null() ? std::nullopt : std::optional(from.get<T>());
  }
};
