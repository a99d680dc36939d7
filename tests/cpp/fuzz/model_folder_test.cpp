#include "api/model_folder.h"

#include <unistd.h>

#include <bit>
#include <fstream>

#include "base/error.h"
#include "fuzz/mutator.h"
#include "schema/model/family.h"

namespace rollmesh::testing {
namespace {

class ModelFolderTest : public ::testing::Test {
 protected:
  void SetUp() override {
    std::filesystem::create_directories(folder_);
    write("config.json", config_.dump());
  }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  void write(const char* name, const std::string& bytes) const {
    std::filesystem::remove(folder_ / name);  // truncating the file would wait for the disk
    std::ofstream(folder_ / name, std::ios::binary) << bytes;
  }

  const std::filesystem::path folder_ = concat(::testing::TempDir(), "rollmesh-fuzz-", getpid());
  const Json config_ = Json::parse(R"({
    "model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "transformers_version": "5.0",
    "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1,
    "num_hidden_layers": 2, "max_position_embeddings": 9, "vocab_size": 9, "hidden_act": "silu",
    "layer_types": ["full_attention", "sliding_attention"], "sliding_window": 4, "rms_norm_eps": 1e-6,
    "eos_token_id": [1, 2], "rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 100}})");
};

TEST_F(ModelFolderTest, UnsupportedConfigKeysAndUnmergedAdaptersAreRefused) {
  Json config = config_;
  config["per_layer_config"] = Json::parse(R"({"1": {"sliding_window": null}})");
  write("config.json", config.dump());
  EXPECT_THROW(api::ModelFolder{folder_}, InputError);
  write("config.json", config_.dump());
  write("adapter_config.json", "{}");
  EXPECT_THROW(api::ModelFolder{folder_}, InputError);
}

TEST_F(ModelFolderTest, ASingleWeightFileTakesPrecedenceOverAShardIndex) {
  const auto write_tensor = [&](const char* file, const char* name) {
    const std::string text =
        Json{{name, {{"dtype", "F32"}, {"shape", {1}}, {"data_offsets", {0, 4}}}}}.dump();
    const auto size = std::bit_cast<std::array<char, sizeof(std::size_t)>>(text.size());
    write(file, std::string(size.begin(), size.end()) + text + "xxxx");
  };
  using Shapes = std::map<std::string, schema::Shape>;
  const api::ModelFolder folder(folder_);
  write_tensor("model-1.safetensors", "listed");
  write_tensor("model-2.safetensors", "stale");
  write("model.safetensors.index.json", R"({"weight_map": {"listed": "model-1.safetensors"}})");
  EXPECT_EQ(folder.weights().shapes, (Shapes{{"listed", {1}}}));
  write_tensor("model.safetensors", "single");
  EXPECT_EQ(folder.weights().shapes, (Shapes{{"single", {1}}}));
}

// Returns `base` with the keys of all families, of which `family` reads its own.
Json make_family_config(const schema::Family& family, const Json& base) {
  const auto reads = [&](const char* key) {
    return std::ranges::count(family.config_keys, key) > 0;
  };
  Json whole = base;
  whole.update(Json::parse(R"({
    "n_embd": 8, "n_head": 2, "n_layer": 2, "n_positions": 9, "layer_norm_epsilon": 1e-5,
    "activation_function": "gelu_new", "hidden_activation": "gelu_new", "query_pre_attn_scalar": 4,
    "use_sliding_window": true, "no_rope_layers": [1, 0], "logits_scaling": 2,
    "embedding_multiplier": 2, "residual_multiplier": 2, "attention_multiplier": 2,
    "num_experts": 4, "num_local_experts": 4, "n_routed_experts": 4, "num_experts_per_tok": 2,
    "moe_intermediate_size": 4, "shared_expert_intermediate_size": 4, "n_shared_experts": 1,
    "first_k_dense_replace": 1, "routed_scaling_factor": 2, "n_group": 2, "topk_group": 1,
    "norm_topk_prob": true, "rope_interleave": true,
    "num_nextn_predict_layers": 1, "q_lora_rank": 4, "kv_lora_rank": 4, "qk_nope_head_dim": 4,
    "qk_rope_head_dim": 2, "v_head_dim": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 2,
    "linear_key_head_dim": 4, "linear_value_head_dim": 4, "linear_conv_kernel_dim": 4,
    "vision_config": {"deepstack_visual_indexes": [0]}})"));
  for (const std::string type : whole["layer_types"])
    whole["rope_parameters"][type] = base["rope_parameters"];
  for (const char* key : {"layer_types", "sliding_window"}) {
    if (!reads(key)) whole.erase(key);
  }
  if (reads("text_config")) whole["text_config"] = base;
  if (reads("kv_lora_rank")) whole.erase("num_key_value_heads");
  if (reads("linear_num_key_heads")) whole["layer_types"][1] = "linear_attention";
  whole["model_type"] = family.model_type;
  whole["architectures"] = {family.causal_lm_class};
  if (family.causal_lm_class.empty()) whole.erase("architectures");
  return whole;
}

TEST_F(ModelFolderTest, ADamagedConfigOfAnyFamilyIsAnInputError) {
  for (const schema::Family& family : schema::list_families()) {
    SCOPED_TRACE(family.model_type);
    const Json whole = make_family_config(family, config_);
    write("config.json", whole.dump());
    EXPECT_NO_THROW(api::ModelFolder{folder_});
    fuzz<InputError>(200, [&](Mutator& mutator) {
      write("config.json",
            mutator.below(2) == 0 ? mutator.bytes(whole.dump()) : mutator.values(whole).dump());
      const api::ModelFolder folder(folder_);
      EXPECT_GT(schema::max_tp(folder.spec()), 0);
      std::ignore = folder.end_ids();
    });
  }
}

TEST_F(ModelFolderTest, DamagedWeightsAreAnInputErrorOrWithinTheirFile) {
  const Json header = Json::parse(R"({"__metadata__": {"format": "pt"},
    "a": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]},
    "b": {"dtype": "BF16", "shape": [4], "data_offsets": [24, 32]}})");
  const auto make_file = [](const std::string& text) {
    const auto size = std::bit_cast<std::array<char, sizeof(std::size_t)>>(text.size());
    return std::string(size.begin(), size.end()) + text + std::string(32, 'x');
  };
  const api::ModelFolder folder(folder_);
  fuzz<InputError>(2000, [&](Mutator& mutator) {
    const std::string file = mutator.below(2) == 0 ? mutator.bytes(make_file(header.dump()))
                                                   : make_file(mutator.values(header).dump());
    write("model.safetensors", file);
    const model::StateDict weights = folder.weights();
    for (const auto& [name, shape] : weights.shapes)
      EXPECT_LE(weights.read(name).nbytes(), file.size());
  });
}

}  // namespace
}  // namespace rollmesh::testing
