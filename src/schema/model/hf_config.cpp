#include "schema/model/hf_config.h"

#include <algorithm>
#include <type_traits>

#include "base/error.h"

namespace rollmesh::schema {
namespace {

constexpr int64_t largest_size = 16'777'216;

std::string show(const HfConfig::Value& value) {
  return std::visit(
      []<class T>(const T& held) -> std::string {
        if constexpr (std::is_same_v<T, std::vector<std::string>>) {
          return join(held);
        } else if constexpr (std::is_same_v<T, std::vector<double>>) {
          return concat("a list of ", held.size(), " numbers");
        } else {
          return concat(std::boolalpha, held);
        }
      },
      value);
}

}  // namespace

template <class T>
const T& HfConfig::get(const std::string& key, const char* expected) const {
  const auto found = values_.find(key);
  const T* value = found == values_.end() ? nullptr : std::get_if<T>(&found->second);
  if (value == nullptr)
    throw InputError(concat("config.json: ", section_, key, " must be ", expected, "."));
  return *value;
}

bool HfConfig::has(const std::string& key) const {
  const auto nested = values_.lower_bound(key + ".");
  return values_.contains(key) || (nested != values_.end() && nested->first.starts_with(key + "."));
}

HfConfig HfConfig::section(const std::string& key) const {
  const std::string prefix = key + ".";
  HfConfig nested;
  nested.section_ = section_ + prefix;
  for (const auto& [name, value] : values_) {
    if (name.starts_with(prefix)) nested.values_[name.substr(prefix.size())] = value;
  }
  return nested;
}

int64_t HfConfig::size(const std::string& key) const {
  const int64_t value = get<int64_t>(key, "a whole number");
  if (value < 1 || value > largest_size) refuse(key, concat("sizes from 1 to ", largest_size));
  return value;
}

double HfConfig::number(const std::string& key) const {
  const auto found = values_.find(key);
  if (found != values_.end() && std::holds_alternative<int64_t>(found->second)) {
    return static_cast<double>(std::get<int64_t>(found->second));
  }
  return get<double>(key, "a number");
}

const std::string& HfConfig::text(const std::string& key) const {
  return get<std::string>(key, "a string");
}

const std::vector<std::string>& HfConfig::texts(const std::string& key) const {
  return get<std::vector<std::string>>(key, "a list of strings");
}

std::vector<double> HfConfig::numbers(const std::string& key) const {
  // An empty list has no type of its own, and is stored as a list of strings.
  const auto found = values_.find(key);
  if (found != values_.end() && found->second == Value(std::vector<std::string>())) return {};
  return get<std::vector<double>>(key, "a list of numbers");
}

int64_t HfConfig::size_or(const std::string& key, int64_t fallback) const {
  return has(key) ? size(key) : fallback;
}

double HfConfig::number_or(const std::string& key, double fallback) const {
  return has(key) ? number(key) : fallback;
}

bool HfConfig::flag_or(const std::string& key, bool fallback) const {
  return has(key) ? get<bool>(key, "true or false") : fallback;
}

void HfConfig::refuse(const std::string& key, const std::string& supported) const {
  const auto found = values_.find(key);
  const std::string value = found == values_.end() ? "set" : show(found->second);
  throw InputError(concat("config.json: ", section_, key, " is ", value,
                          ", which Rollmesh does not compute. It supports ", supported, "."));
}

void HfConfig::require_absent(const std::string& key, const std::string& supported) const {
  if (has(key)) refuse(key, supported);
}

void HfConfig::require_flag(const std::string& key, bool supported) const {
  if (flag_or(key, supported) != supported) refuse(key, supported ? "true" : "false");
}

void to_json(Json& to, const HfConfig& from) {
  to = Json::object();
  for (const auto& entry : from.values())
    std::visit([&](const auto& value) { to[entry.first] = value; }, entry.second);
}

namespace {

// Returns nothing for null, for a section, and for a list of anything but numbers or strings.
std::optional<HfConfig::Value> read_value(const Json& value) {
  if (value.is_boolean()) return value.get<bool>();
  if (value.is_number_integer()) return value.get<int64_t>();
  if (value.is_number_float()) return value.get<double>();
  if (value.is_string()) return value.get<std::string>();
  if (!value.is_array()) return std::nullopt;
  if (std::ranges::all_of(value, &Json::is_string)) return value.get<std::vector<std::string>>();
  if (std::ranges::all_of(value, &Json::is_number)) return value.get<std::vector<double>>();
  return std::nullopt;
}

}  // namespace

void from_json(const Json& from, HfConfig& to) {
  HfConfig::Values values;
  std::vector<std::pair<std::string, const Json*>> sections = {{"", &from}};
  while (!sections.empty()) {
    const auto [prefix, section] = std::move(sections.back());
    sections.pop_back();
    for (const auto& [name, value] : section->items()) {
      const std::string key = prefix + name;
      if (value.is_object()) sections.emplace_back(key + ".", &value);
      if (auto read = read_value(value)) values[key] = *std::move(read);
    }
  }
  to = HfConfig(std::move(values));
}

}  // namespace rollmesh::schema
