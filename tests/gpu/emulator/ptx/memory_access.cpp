// Loads, stores, atomics and asynchronous copies. The decoder has removed the modifiers for caching
// and ordering, which change nothing while one warp runs at a time.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "address_spaces.h"
#include "instruction_set.h"

namespace rollmesh::ptx {
namespace {

struct Global {
  using Address = uint64_t;
  static constexpr const char* name = ".global";

  static Pointers locate(Warp& warp, const Access<Address>& access, bool store) {
    return warp.global->locate(access, store);
  }
};

struct Shared {
  using Address = uint32_t;
  static constexpr const char* name = ".{shared|shared::cta}";

  static Pointers locate(Warp& warp, const Access<Address>& access, bool /*store*/) {
    return warp.shared->locate(access);
  }
};

struct Local {
  using Address = uint32_t;
  static constexpr const char* name = ".local";

  static Pointers locate(Warp& warp, const Access<Address>& access, bool /*store*/) {
    const size_t bytes = warp.local.size() / warp_size;
    Pointers pointers{};
    for_each_lane(access.lanes, [&](int lane) {
      const size_t address = access.address(lane);
      if (address + access.size > bytes || address % access.size != 0)
        throw Error("an access to local memory at " + std::to_string(address) +
                    " is out of bounds or misaligned");
      pointers[lane] = &warp.local[(lane * bytes) + address];
    });
    return pointers;
  }
};

// Takes the address from the next operand.
template <class Space>
Pointers locate(Warp& warp, const Instruction& instruction, Operands& operands, uint32_t size,
                bool store) {
  const Lanes<typename Space::Address> base(operands);
  return Space::locate(warp, {base, instruction.immediates[0], size, warp.active}, store);
}

template <class T>
T read_as(const std::byte* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof(T));
  return value;
}

template <class T>
void write_as(std::byte* bytes, T value) {
  std::memcpy(bytes, &value, sizeof(T));
}

// Each lane's vector moves in one piece, and a second loop sorts the vectors' elements into rows.
template <class Space, class T, size_t Count>
void load(Warp& warp, const Instruction& instruction) {
  Operands operands(warp, instruction);
  const auto values = next_vector<T, Count>(operands);
  const auto pointers = locate<Space>(warp, instruction, operands, sizeof(T) * Count, false);
  std::array<std::array<T, Count>, warp_size> vectors;
  for_each_lane(warp.active, [&](int lane) {
    std::memcpy(vectors[lane].data(), pointers[lane], sizeof(T) * Count);
  });
  for (size_t i = 0; i < Count; ++i)
    for_each_lane(warp.active, [&](int lane) { values[i].set(lane, vectors[lane][i]); });
}

template <class Space, class T, size_t Count>
void store(Warp& warp, const Instruction& instruction) {
  Operands operands(warp, instruction);
  const auto pointers = locate<Space>(warp, instruction, operands, sizeof(T) * Count, true);
  const auto values = next_vector<T, Count>(operands);
  std::array<std::array<T, Count>, warp_size> vectors;
  for (int lane = 0; lane < warp_size; ++lane)
    for (size_t i = 0; i < Count; ++i) vectors[lane][i] = values[i][lane];
  for_each_lane(warp.active, [&](int lane) { write_as(pointers[lane], vectors[lane]); });
}

template <class Space, class T, size_t Count, class F>
void atomic(Warp& warp, const Instruction& instruction) {
  Operands operands(warp, instruction);
  const auto results = next_vector<T, Count>(operands);
  const auto pointers = locate<Space>(warp, instruction, operands, sizeof(T) * Count, true);
  const auto values = next_vector<T, Count>(operands);
  for_each_lane(warp.active, [&](int lane) {
    auto* bytes = pointers[lane];
    for (size_t i = 0; i < Count; ++i, bytes += sizeof(T)) {
      const T old = read_as<T>(bytes);
      write_as<T>(bytes, F{}(old, values[i][lane]));
      results[i].set(lane, old);
    }
  });
}

template <class Space>
std::string address_letters() {
  return letters_of<typename Space::Address>() + "i";
}

template <size_t Count>
std::string vector_name() {
  return Count == 1 ? "" : ".v" + std::to_string(Count);
}

template <class Space, class T, size_t... Count>
void define_transfers(InstructionSet& set, const std::string& type) {
  const auto address = address_letters<Space>();
  (set.define("ld" + (Space::name + vector_name<Count>()) + type,
              {Kind::Masked, letters_of<T>(Count), address, load<Space, T, Count>}),
   ...);
  (set.define("st" + (Space::name + vector_name<Count>()) + type,
              {Kind::Masked, "", address + letters_of<T>(Count), store<Space, T, Count>}),
   ...);
}

template <class Space>
void define_loads_and_stores(InstructionSet& set) {
  define_transfers<Space, uint8_t, 1, 2, 4>(set, ".{b|u}8");
  define_transfers<Space, int8_t, 1>(set, ".s8");
  define_transfers<Space, uint16_t, 1, 2, 4>(set, ".{b|u}16");
  define_transfers<Space, int16_t, 1>(set, ".s16");
  define_transfers<Space, uint32_t, 1, 2, 4>(set, ".{b|u|f}32");
  define_transfers<Space, int32_t, 1>(set, ".s32");
  define_transfers<Space, uint64_t, 1, 2>(set, ".{b|u|s|f}64");
}

template <class Space, class T, size_t Count = 1, class F>
void define_atomic(InstructionSet& set, const std::string& operation, F /*combine*/) {
  set.define("atom" + (Space::name + operation) + vector_name<Count>() + type_name<T>(),
             {Kind::Masked, letters_of<T>(Count), address_letters<Space>() + letters_of<T>(Count),
              atomic<Space, T, Count, F>});
}

template <class Space, class... T>
void define_atomics(InstructionSet& set) {
  const auto add = [](auto a, auto b) { return a + b; };
  (define_atomic<Space, T>(set, ".add", [](T a, T b) { return static_cast<uint64_t>(a) + b; }),
   ...);
  (define_atomic<Space, T>(set, ".min", [](T a, T b) { return std::min(a, b); }), ...);
  (define_atomic<Space, T>(set, ".max", [](T a, T b) { return std::max(a, b); }), ...);
  (define_atomic<Space, T>(set, ".exch", [](T /*a*/, T b) { return b; }), ...);
  define_atomic<Space, uint32_t>(set, ".or", [](uint32_t a, uint32_t b) { return a | b; });
  define_atomic<Space, float>(set, ".add", add);
  define_atomic<Space, float, 2>(set, ".add", add);
  define_atomic<Space, float, 4>(set, ".add", add);
  define_atomic<Space, double>(set, ".add", add);
}

// A constant size lets the compiler inline the usual case.
void copy_bytes(void* to, const void* from, uint32_t size) {
  if (size == 16)
    std::memcpy(to, from, 16);
  else
    std::memcpy(to, from, size);
}

// A lane whose source has no bytes copies zeros. The data may land at any time before the wait, so
// the destination holds garbage until then.
template <bool HasSourceSize>
void start_copy(Warp& warp, const Instruction& instruction) {
  static constexpr std::array<uint32_t, 4> in_flight{garbage, garbage, garbage, garbage};
  const uint32_t size = instruction.immediates[2];
  if (size != 4 && size != 8 && size != 16) throw Error("a copy must have 4, 8 or 16 bytes");
  Operands operands(warp, instruction);
  auto& copy = warp.copies.emplace_back();
  copy.destinations = locate<Shared>(warp, instruction, operands, size, true);
  copy.lanes = warp.active;
  copy.size = size;
  for_each_lane(copy.lanes,
                [&](int lane) { copy_bytes(copy.destinations[lane], in_flight.data(), size); });

  // NOLINTNEXTLINE(misc-const-correctness): only a copy with a source size changes it
  Access<uint64_t> source{Lanes<uint64_t>(operands), instruction.immediates[1], size, warp.active};
  if constexpr (HasSourceSize) {
    const Row& sizes = operands.next();
    source.lanes &= true_lanes(sizes);
    for_each_lane(source.lanes, [&](int lane) {
      if (sizes[lane] != size) throw Error("a copy must read all of its bytes or none");
    });
  }
  if (source.lanes == 0) return;
  const auto sources = warp.global->locate(source, false);
  for_each_lane(source.lanes,
                [&](int lane) { copy_bytes(copy.bytes[lane].data(), sources[lane], size); });
}

void commit_copies(Warp& warp, const Instruction& /*instruction*/) {
  auto& groups = warp.copy_groups;
  groups.push_back(warp.copies.size() - std::reduce(groups.begin(), groups.end()));
}

void wait_for_copies(Warp& warp, const Instruction& instruction) {
  auto& groups = warp.copy_groups;
  const auto done =
      groups.end() - std::min<ptrdiff_t>(instruction.immediates[0], std::ssize(groups));
  const auto landing = std::span(warp.copies).first(std::reduce(groups.begin(), done));
  for (const auto& copy : landing)
    for_each_lane(copy.lanes, [&](int lane) {
      copy_bytes(copy.destinations[lane], copy.bytes[lane].data(), copy.size);
    });
  warp.copies.erase(warp.copies.begin(), warp.copies.begin() + std::ssize(landing));
  groups.erase(groups.begin(), done);
}

}  // namespace

void define_memory_access(InstructionSet& set) {
  define_loads_and_stores<Global>(set);
  define_loads_and_stores<Shared>(set);
  define_transfers<Local, uint32_t, 1, 2, 4>(set, ".{b|u|f}32");
  define_atomics<Global, int32_t, uint32_t, int64_t, uint64_t>(set);
  define_atomics<Shared, int32_t, uint32_t>(set);

  const std::string copy = "cp.async.{shared|shared::cta}.global";
  set.define(copy, {Kind::Masked, "", "widii", start_copy<false>});
  set.define(copy, {Kind::Masked, "", "widiiw", start_copy<true>});
  set.define("cp.async.commit_group", {Kind::Collective, "", "", commit_copies});
  set.define("cp.async.wait_group", {Kind::Collective, "", "i", wait_for_copies});

  set.lanewise("cvta{.to|}.global.u64", [](uint64_t address) { return address; });
  set.lanewise("createpolicy.fractional.L2::evict_{first|last}.b64",
               [](float /*fraction*/) { return uint64_t{0}; });
  set.define(
      "{membar.cta|membar.gl|fence.acq_rel.gpu|fence.proxy.async|fence.proxy.async.shared::cta}",
      {Kind::Masked, "", "", [](Warp&, const Instruction&) {}});
  set.define("griddepcontrol.{wait|launch_dependents}",
             {Kind::Masked, "", "", [](Warp&, const Instruction&) {}});
  set.define("prefetch.global.L2", {Kind::Masked, "", "di", [](Warp&, const Instruction&) {}});
}

}  // namespace rollmesh::ptx
