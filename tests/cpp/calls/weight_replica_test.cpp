#include "calls/weight_replica.h"

#include <gmock/gmock.h>

#include "calls/generate_task.h"
#include "calls/wire.h"
#include "fixtures.h"
#include "job_fixtures.h"
#include "random_models.h"

namespace rollmesh::calls {
namespace {

using ::testing::HasSubstr;
using testing::RandomModels;
using ::testing::ThrowsMessage;

// Calls `visit(stored, expected)` for each value that a worker keeps, where each value has a number
// of its own in each version.
template <class Visit>
void for_each_kept(WorkerState& host, const control::Command& request, const Visit& visit) {
  const std::vector<model::Tensor> tensors = host.decoder(request).weights().resident();
  const int64_t version = request.arguments().at("version");
  const model::Model& decoder = host.decoder(request);
  const schema::Placement placement = request.arguments().at("placement");
  const std::vector<int64_t>& ranks = placement.mesh.ranks;
  const auto slot = std::ranges::find(ranks, host.worker.rank()) - ranks.begin();
  const std::vector<schema::ParamSlices> kept = schema::list_resident(decoder.spec(), placement);
  for (const schema::ParamSlice& patch : kept.at(slot)) {
    auto* const first = tensors.at(patch.tensor).data_ptr<float>();
    testing::for_each_value(patch, [&](int64_t value, int64_t offset) {
      visit(first[offset], static_cast<float>(value + version));
    });
  }
}

// Eight workers, over UCX.
class MirrorTest : public ::testing::Test {
 protected:
  control::CommandHandlers make_calls(WorkerState& host) {
    control::CommandHandlers calls = model_handlers(host);
    calls.merge(weight_replica_handlers(host));
    calls.merge(generate_handlers(host));
    calls["fill"] = [&](control::Command& request) {
      for_each_kept(host, request, [](float& stored, float expected) { stored = expected; });
    };
    calls["count_wrong"] = [&](control::Command& request) {
      int64_t wrong = 0;
      for_each_kept(host, request,
                    [&](float stored, float expected) { wrong += stored == expected ? 0 : 1; });
      request.respond({wrong});
    };
    // From then on, it has no room for its second layer.
    calls["break"] = [&](control::Command& request) {
      host.decoder(request).weights().resident().at(1).resize_(0);
    };
    hosts_.at(host.worker.rank()) = &host;
    return calls;
  }

  static Json describe(const std::string& name, const control::WorkerGroup& group,
                       int64_t version) {
    return {{"model", name}, {"placement", group.placement()}, {"version", version}};
  }

  static void fill(DistributedModel& model, int64_t version) {
    model.group().run_on_all("fill", {describe(model.name(), model.group(), version)}).get();
    model.set_version(version);
  }

  std::array<WorkerState*, RandomModels::workers> hosts_ = {};
  cluster::StoreServer server_{"127.0.0.1", 0};
  control::ThreadWorkers job_{
      testing::open_mailboxes(
          testing::form_job(testing::rendezvous_at(server_, RandomModels::workers))),
      [this](control::Worker& worker) {
        WorkerState host = {.worker = worker, .kernels = testing::kernels_named("auto")};
        worker.serve(make_calls(host));
      }};
};

TEST_F(MirrorTest, AThousandPairsOfPlacementsReshardBitForBit) {
  for (int64_t seed = 0, pairs = 0; pairs < 1000; ++seed) {
    RandomModels drawn(seed);
    const schema::ModelSpec model = drawn.model();
    DistributedModel source(job_.pool(), "model", model, drawn.placement(model, true), false,
                            false);
    WeightReplica sampler(source, "generate", drawn.placement(model, false));
    pairs += sampler.name() == source.name() ? 0 : 1;
    fill(source, 1 + (seed % 1000));
    sampler.sync();
    for (const control::Response& answer :
         sampler.group()
             .run_on_all("count_wrong",
                         {describe(sampler.name(), sampler.group(), source.version())})
             .get()) {
      ASSERT_EQ(answer.value.body, 0) << seed;
    }
  }
}

TEST_F(MirrorTest, ReplicasThatHoldTheSameShardsShareThem) {
  const DistributedModel source(job_.pool(), "model", testing::tiny_spec(),
                                {{{0, 1, 2, 3}, {.dp = 2, .tp = 2}}}, false, false);
  EXPECT_EQ(WeightReplica(source, "generate", {{{2, 3}, {.tp = 2}}}).name(), source.name());
  EXPECT_NE(WeightReplica(source, "generate", {{{3, 2}, {.tp = 2}}}).name(), source.name());
}

TEST_F(MirrorTest, C4AVersionThatAReceiverFailedToTakeNeverSamples) {
  DistributedModel source(job_.pool(), "model", testing::tiny_spec(), {}, false, false);
  WeightReplica sampler(source, "generate", {{{1, 2}, {.dp = 2}}});
  fill(source, 1);
  sampler.sync();
  sampler.group().run_on_replica(1, "break", {{{"model", sampler.name()}}}).get();
  fill(source, 2);
  const auto is_heard = ThrowsMessage<WorkerError>(HasSubstr("`reshard` failed on worker 2"));
  EXPECT_THAT([&] { sampler.sync(); }, is_heard);
  EXPECT_THAT([&] { sampler.group().run_on_all("generate", {}).get(); }, is_heard);
  // Nor would the workers themselves, even the one that got every byte.
  for (const int64_t worker : {1, 2}) {
    const model::Model& copy = *hosts_.at(worker)->models.at(sampler.name()).decoder;
    EXPECT_TRUE(cluster::poll_until([&] { return copy.weights().version() == model::no_version; },
                                    {Seconds(20)}));
    EXPECT_THAT([&] { model::sequence_logits(copy, {1}); },
                ThrowsMessage<std::logic_error>(HasSubstr("not whole")));
  }
}

}  // namespace
}  // namespace rollmesh::calls
