#include "schema/model/qwen_hybrid.h"

namespace rollmesh::schema::families {

Family qwen3_5_moe() {
  return {"qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", "", qwen_hybrid::describe_multimodal,
          qwen_hybrid::multimodal_keys()};
}

}  // namespace rollmesh::schema::families
