#include "generate/generator.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "base/random.h"

namespace rollmesh::generate {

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

std::vector<spec::Group> Generator::advance() {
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
  if (cache_.empty()) cache_ = decoder_.make_cache(cache_tokens_);
  append(owners, head_.draw(decoder_.forward(packed, cache_), draws, keep_sets_));

  std::vector<spec::Group> done;
  const std::vector<bool> stops = find_stops(owners);
  for (std::size_t index = 0; index < owners.size(); ++index) {
    const Owner& owner = owners[index];
    spec::Sample& sample = sample_of(owner);
    if (!stops[index] && std::ssize(sample.tokens) < sampling_.max_new_tokens) continue;
    sample.finish = stops[index] ? spec::Finish::stop : spec::Finish::length;
    if (scheduler_.finish(owner.request, owner.sample)) {
      done.push_back(std::move(groups_.extract(owner.request).mapped()));
    }
  }
  if (is_idle()) cache_.clear();
  return done;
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
    for (const Owner& owner : owners) {
      const std::vector<spec::Token>& tokens = sample_of(owner).tokens;
      tails.emplace_back(tokens.end() - std::min(std::ssize(tokens), window), tokens.end());
    }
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
