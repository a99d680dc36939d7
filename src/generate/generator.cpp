#include "generate/generator.h"

#include <ATen/ops/tensor.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "base/random.h"

namespace rollmesh::generate {
namespace {

// A pass's message has these numbers, and then its stream if it has been embedded.
model::Tensor encode(const model::Packed& packed) {
  std::vector<int64_t> numbers = {std::ssize(packed.ids)};
  numbers.insert(numbers.end(), packed.ids.begin(), packed.ids.end());
  for (const auto& [queries, keys] : packed.segments) {
    numbers.insert(numbers.end(), {queries.first, queries.size, std::ssize(keys)});
    for (const Range& run : keys) numbers.insert(numbers.end(), {run.first, run.size});
  }
  return at::tensor(numbers);
}

model::Packed decode(const model::Tensor& tensor) {
  const std::vector<int64_t> numbers = kernels::download<int64_t>(tensor);
  std::size_t at = 0;
  const auto next = [&] { return numbers.at(at++); };
  model::Packed packed = {.ids = std::vector<int64_t>(next())};
  std::ranges::generate(packed.ids, next);
  while (at < numbers.size()) {
    kernels::Segment& segment = packed.segments.emplace_back(kernels::Segment{{next(), next()}});
    for (int64_t runs = next(); runs > 0; --runs) segment.keys.push_back({next(), next()});
  }
  return packed;
}

// The tokens that a sample has drawn since it was last answered, but at most `limit`.
std::vector<spec::Token> newest_turn(const spec::Sample& sample, int64_t limit) {
  const auto end = sample.mask.rbegin() + std::min(limit, std::ssize(sample.mask));
  const int64_t size = std::find(sample.mask.rbegin(), end, false) - sample.mask.rbegin();
  return {sample.tokens.end() - size, sample.tokens.end()};
}

}  // namespace

Generator::Generator(const model::Decoder& decoder, const spec::Layout& layout, Sampling sampling,
                     bool keep_sets, Decode decode)
    : decoder_(decoder),
      head_(decoder, sampling.distribution),
      sampling_(std::move(sampling)),
      keep_sets_(keep_sets),
      decode_(std::move(decode)),
      cache_tokens_(layout.cache_tokens),
      scheduler_(layout) {}

void Generator::add(spec::Group group) {
  scheduler_.add({.id = requests_,
                  .prompt_tokens = std::ssize(group.prompt.tokens),
                  .samples = sampling_.samples,
                  .max_new_tokens = sampling_.max_new_tokens});
  group.samples.assign(sampling_.samples, {});
  groups_.emplace(requests_++, std::move(group));
}

spec::Sample& Generator::sample_of(const Owner& owner) {
  return groups_.at(owner.request).samples[owner.sample];
}

void Generator::run(Deliver deliver, Partner partner) {
  deliver_ = std::move(deliver);
  partner_ = std::move(partner);
  constexpr const char* item = "pass";
  const model::Team& team = decoder_.team();
  const model::Cache cache = decoder_.make_cache(cache_tokens_);
  const auto task = flow::make_task([&](flow::Ports& ports) {
    auto message = ports.take_or_default<comm::Message>(item);
    if (!team.is_last()) {
      ports.emit(item, carry(std::move(message), cache));
      return;
    }
    land(message, cache);
    if (unanswered_ > 0) hear_replies();
    if (scheduler_.is_idle() || team.is_cancelled()) {
      ports.finish();
    } else {
      ports.emit(item, launch());
    }
  });
  std::vector<flow::Node> nodes;
  std::vector<spec::Edge> edges;
  const auto name = [&](int64_t stage) { return concat("sample ", stage % team.pp()); };
  for (int64_t stage = 0; stage < team.pp(); ++stage) {
    nodes.push_back({name(stage), task.get(), team.stages[stage]});
    // The last stage begins with an empty item for each pass that it may launch.
    edges.push_back({.from = name(stage),
                     .to = name(stage + 1),
                     .item = item,
                     .credits = team.pp() + 1,
                     .primed = (stage + 2) % team.pp() == 0 ? team.pp() : 0});
  }
  team.run(nodes, edges);
}

comm::Message Generator::launch() {
  model::Packed packed;
  std::vector<model::Draw> draws;
  std::vector<Owner> owners;
  for (Work& work : scheduler_.next()) {
    const spec::Group& group = groups_.at(work.request);
    const auto& tokens =
        work.sample == the_prompt ? group.prompt.tokens : group.samples[work.sample].tokens;
    packed.segments.push_back({{std::ssize(packed.ids), work.tokens.size}, std::move(work.keys)});
    packed.ids.insert(packed.ids.end(), tokens.begin() + work.tokens.first,
                      tokens.begin() + work.tokens.end());
    for (int64_t sample = work.draws.first; sample < work.draws.end(); ++sample) {
      const int64_t position = std::ssize(group.samples[sample].tokens);
      draws.push_back(
          {.row = std::ssize(packed.ids) - 1,
           .uniform = uniform({sampling_.seed, group.step, group.prompt.row, sample, position})});
      owners.push_back({work.request, sample});
    }
  }
  is_starved_ = packed.ids.empty();
  if (is_starved_) return {};
  flights_.push_back({decoder_.make_pass(packed), std::move(draws), std::move(owners)});
  comm::Message message = {.tensors = {encode(packed)}};
  if (decoder_.shard().has_embedding)
    message.tensors.push_back(decoder_.embed(flights_.back().pass));
  return message;
}

comm::Message Generator::carry(comm::Message message, const model::Cache& cache) const {
  std::vector<model::Tensor>& tensors = message.tensors;
  if (tensors.empty()) return message;
  const model::Pass pass = decoder_.make_pass(decode(tensors[0]));
  if (tensors.size() == 1) tensors.push_back(decoder_.embed(pass));
  tensors[1] = decoder_.forward(pass, tensors[1].to(decoder_.kernels().device()), cache);
  return message;
}

void Generator::land(const comm::Message& message, const model::Cache& cache) {
  if (message.tensors.empty()) return;
  const auto [pass, draws, owners] = std::move(flights_.front());
  flights_.pop_front();
  const model::Tensor stream = message.tensors.at(1).to(decoder_.kernels().device());
  append(owners, head_.draw(decoder_.forward(pass, stream, cache), draws, keep_sets_));

  const std::vector<bool> stops = find_stops(owners);
  for (std::size_t index = 0; index < owners.size(); ++index) {
    const Owner& owner = owners[index];
    spec::Sample& sample = sample_of(owner);
    sample.finish = stops[index] ? spec::Finish::stop : spec::Finish::length;
    if (stops[index] && sampling_.has_turns) {
      const spec::Group& group = groups_.at(owner.request);
      partner_.ask(owner.request, {group.step, group.prompt.row, owner.sample,
                                   newest_turn(sample, sampling_.max_new_tokens)});
      ++unanswered_;
    } else {
      report(owner, stops[index] || std::ssize(sample.tokens) == sampling_.max_new_tokens);
    }
  }
}

void Generator::hear_replies() {
  const Seconds patience(is_starved_ && flights_.empty() ? 0.05 : 0);
  const std::vector<Reply> replies = decoder_.team().tp.gather(partner_.listen(patience)).front();
  for (const auto& [request, index, tokens] : replies) {
    --unanswered_;
    spec::Sample& sample = sample_of({request, index});
    const int64_t size = std::ssize(sample.tokens) + std::ssize(tokens);
    if (tokens.empty() || size >= sampling_.max_new_tokens) {
      if (!tokens.empty()) sample.finish = spec::Finish::length;
      report({request, index}, true);
      continue;
    }
    sample.tokens.insert(sample.tokens.end(), tokens.begin(), tokens.end());
    sample.mask.resize(size);
    sample.log_probs.resize(size);
    sample.versions.resize(size, decoder_.weights().version());
    if (!sample.kept.empty()) sample.kept.resize(size);
    report({request, index}, false, std::ssize(tokens));
  }
}

void Generator::report(const Owner& owner, bool ends, int64_t given) {
  if (scheduler_.report(owner.request, owner.sample, ends, given)) {
    deliver_(std::move(groups_.extract(owner.request).mapped()));
  }
}

void Generator::append(const std::vector<Owner>& owners, model::Drawn drawn) {
  const int64_t version = decoder_.weights().version();
  for (std::size_t index = 0; index < owners.size(); ++index) {
    if (!std::isfinite(drawn.log_probs[index])) {
      throw InputError(concat("the model's logits are not finite after ", version, " updates. ",
                              version > 0 ? "Lower optimizer.lr." : "Check its weights."));
    }
    spec::Sample& sample = sample_of(owners[index]);
    sample.tokens.push_back(static_cast<spec::Token>(drawn.ids[index]));
    sample.mask.push_back(true);
    sample.log_probs.push_back(drawn.log_probs[index]);
    sample.versions.push_back(version);
    if (!drawn.kept.empty()) sample.kept.push_back(std::move(drawn.kept[index]));
  }
}

std::vector<bool> Generator::find_stops(const std::vector<Owner>& owners) {
  std::vector<bool> stops(owners.size());
  if (!sampling_.stops.empty() && !owners.empty()) {
    // A token is at least a byte. One more keeps a leading space, which decoding may strip.
    const int64_t window =
        1 + std::ssize(std::ranges::max(sampling_.stops, {}, &std::string::size));
    std::vector<std::vector<spec::Token>> tails;
    for (const Owner& owner : owners) tails.push_back(newest_turn(sample_of(owner), window));
    const std::vector<std::string> texts = decode_(tails);
    for (std::size_t index = 0; index < texts.size(); ++index) {
      stops[index] = std::ranges::any_of(sampling_.stops, [&](const std::string& stop) {
        return texts[index].find(stop) != std::string::npos;
      });
    }
  }
  for (std::size_t index = 0; index < owners.size(); ++index) {
    if (std::ranges::count(sampling_.end_ids, sample_of(owners[index]).tokens.back()) > 0)
      stops[index] = true;
  }
  return stops;
}

}  // namespace rollmesh::generate
