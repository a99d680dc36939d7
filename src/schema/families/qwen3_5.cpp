#include "schema/model/qwen_hybrid.h"

namespace rollmesh::schema::families {

Family qwen3_5() {
  return {"qwen3_5", "Qwen3_5ForConditionalGeneration", "Qwen3_5ForSequenceClassification",
          qwen_hybrid::describe_multimodal, qwen_hybrid::multimodal_keys()};
}

}  // namespace rollmesh::schema::families
