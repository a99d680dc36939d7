#include "schema/model/family.h"

namespace rollmesh::schema::families {

Family idefics3();

// SmolVLM2, whose language model and configuration are those of Idefics3.
Family smolvlm() {
  Family family = idefics3();
  family.model_type = "smolvlm";
  family.causal_lm_class = "SmolVLMForConditionalGeneration";
  return family;
}

}  // namespace rollmesh::schema::families
