#include <ATen/ops/arange.h>

#include "calls/wire.h"
#include "comm/codec.h"
#include "fuzz/mutator.h"

namespace rollmesh::testing {
namespace {

constexpr std::size_t kept_ids = 100;

std::string to_msgpack(const Json& document) {
  std::string text;
  Json::to_msgpack(document, text);
  return text;
}

// As they arrive: plain bytes.
std::vector<at::Tensor> make_parts() {
  std::array<bool, kept_ids> few = {true};
  std::array<bool, kept_ids> many = {};
  many.fill(true);
  const schema::Sample sample = {{4, 5},
                                 {true, true},
                                 {-1, -2},
                                 {0, 0},
                                 {schema::SamplingMask(few), schema::SamplingMask(many)}};
  const schema::Group group = {.prompt = {1, {2, 3}}, .samples = {sample}};
  std::vector<at::Tensor> parts = comm::encode(
      {group, {at::arange(6.0).view({2, 3}), at::arange(0), at::arange(8).to(at::kBFloat16)}}, {});
  for (at::Tensor& part : parts) part = part.view(-1).view(at::kByte);
  return parts;
}

TEST(FuzzTest, ADamagedMessageIsRefusedOrStaysWithinItsBytes) {
  std::vector<at::Tensor> parts = make_parts();
  const std::string whole(comm::to_text(parts.front()));
  const Json outline = Json::from_msgpack(whole);
  fuzz(5000, [&](Mutator& mutator) {
    parts.front() = comm::to_bytes(mutator.below(2) == 0 ? mutator.bytes(whole)
                                                         : to_msgpack(mutator.values(outline)));
    const comm::Message message = comm::decode(parts);
    for (std::size_t index = 0; index < message.tensors.size(); ++index)
      EXPECT_EQ(message.tensors[index].nbytes(), parts.at(index + 1).nbytes());
    std::array<bool, kept_ids> kept = {};
    for (const schema::Sample& sample : message.body.get<schema::Group>().samples) {
      for (const schema::SamplingMask& set : sample.sampling_masks) set.mark(kept);
    }
  });
}

TEST(FuzzTest, AMessageNestedTooDeeplyIsRefused) {
  const auto nested = [](std::size_t depth) {
    return comm::decode({comm::to_bytes(std::string(depth, '\x91') + '\x01')});
  };
  EXPECT_TRUE(nested(max_json_depth).body.is_array());
  EXPECT_THROW(nested(max_json_depth + 1), std::exception);
  EXPECT_THROW(nested(10'000'000), std::exception);
}

TEST(FuzzTest, ADamagedErrandIsRefusedOrNoLargerThanItsNumbers) {
  const generate::SchedulerOutput errand = {
      {{1, {{0, 16}}}}, {{7, 8}, {{{0, 2}, {{0, 16}, {32, 2}}}}}, {{{0, 2}, 1}}, {{2, {{16, 3}}}}};
  const std::vector<int64_t> whole = kernels::download<int64_t>(generate::encode(errand));
  fuzz(2000, [&](Mutator& mutator) {
    std::vector<int64_t> numbers = whole;
    numbers[mutator.below(numbers.size())] = mutator.edge();
    if (mutator.below(4) == 0) numbers.resize(mutator.below(numbers.size()));
    EXPECT_LE(generate::encode(generate::decode(at::tensor(numbers))).numel(), std::ssize(numbers));
  });
}

}  // namespace
}  // namespace rollmesh::testing
