#include "base/json.h"

#include "base/integers.h"

namespace rollmesh {
namespace {

// A SAX handler that builds no value, and fails on a document nested deeper than `max_json_depth`.
class Nesting final : public nlohmann::json_sax<Json> {
 public:
  bool start_object(std::size_t /*size*/) override { return ++depth_ <= max_json_depth; }
  bool start_array(std::size_t /*size*/) override { return ++depth_ <= max_json_depth; }
  bool end_object() override { return --depth_ >= 0; }
  bool end_array() override { return --depth_ >= 0; }
  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(number_integer_t /*value*/) override { return true; }
  bool number_unsigned(number_unsigned_t /*value*/) override { return true; }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return true; }
  bool string(string_t& /*value*/) override { return true; }
  bool binary(binary_t& /*value*/) override { return true; }
  bool key(string_t& /*value*/) override { return true; }
  bool parse_error(std::size_t /*at*/, const std::string& /*token*/,
                   const Json::exception& /*error*/) override {
    return false;
  }

 private:
  int64_t depth_ = 0;
};

}  // namespace

Json parse(std::string_view bytes, Json::input_format_t format) {
  // Each level of nesting takes at least one byte, so a short input, as most commands are, needs no
  // depth check.
  if (Nesting nesting;
      std::ssize(bytes) > max_json_depth && !Json::sax_parse(bytes, &nesting, format))
    return Json::value_t::discarded;
  if (format == Json::input_format_t::json)
    return Json::parse(bytes, nullptr, /*allow_exceptions=*/false);
  return Json::from_msgpack(bytes, /*strict=*/true, /*allow_exceptions=*/false);
}

}  // namespace rollmesh
