#include "schema/model/family.h"

namespace rollmesh::schema::families {

// NOLINTNEXTLINE(readability-redundant-declaration): it is redundant only in a unity build
Family idefics3();

// SmolVLM2, whose language model and configuration are those of Idefics3.
Family smolvlm() {
  Family family = idefics3();
  family.model_type = "smolvlm";
  family.causal_lm_class = "SmolVLMForConditionalGeneration";
  return family;
}

}  // namespace rollmesh::schema::families
