#include "backends/cpu/machine.h"

#include <numeric>
#include <vector>

namespace lanewise::cpu {
namespace {

struct alignas(kLine) Line {
  std::array<std::byte, kLine> bytes;
};

}  // namespace

Arena::Arena(size_t bytes) {
  thread_local std::vector<Line> memory;
  if (memory.size() <= bytes / kLine) memory.resize(bytes / kLine + 1);
  next_ = memory[0].bytes.data();
}

size_t item_of(const Launch& launch, uint32_t chunk) {
  const std::span firsts = launch.table.first(launch.items);
  return std::ranges::upper_bound(firsts, chunk) - firsts.begin() - 1;
}

bool evaluate_scalars(const Graph& graph, std::span<const Id> nodes, const Place& place,
                      uint64_t* values) {
  bool runs = true;
  for (const Id id : nodes) {
    const Node& node = graph[id];
    const auto [a, b, c] = node.in;
    uint64_t& value = values[id];
    switch (node.op) {
      case Op::Constant: value = node.imm; break;
      case Op::Field: value = place.fields[node.imm]; break;
      case Op::HostWord: value = place.host_words[node.imm]; break;
      case Op::Chunk: value = place.chunk; break;
      case Op::IndexHigh: value = place.chunk * kSumChunk >> 32; break;
      case Op::Skip: runs = values[a] == 0; break;
      case Op::Read:
        value = 0;
        std::memcpy(&value, pointer(values[a]), size_of(node.type));
        break;
      case Op::Write:
        if (values[c] != 0) std::memcpy(pointer(values[a]), &values[b], size_of(node.type));
        break;
      default: value = evaluate(node, graph[a].type, values[a], values[b], values[c]);
    }
  }
  return runs;
}

void raise_flag(const Node& raise, const std::byte* conditions, size_t count,
                const uint64_t* values) {
  const auto* on = reinterpret_cast<const uint32_t*>(conditions);
  if (std::accumulate(on, on + count, 0U, std::bit_or()) == 0) return;
  with_size(size_of(raise.type), [&]<class T>(T) {
    __atomic_store_n(reinterpret_cast<T*>(pointer(values[raise.in[0]])),
                     static_cast<T>(values[raise.in[1]]), __ATOMIC_RELAXED);
  });
}

size_t Machine::bytes_for(const Routine& routine) {
  return Arena::bytes_of<Register>(routine.registers) +
         Arena::bytes_of<uint64_t>(routine.program.graph.size() + 1) +
         routine.uniforms.size() * Arena::bytes_of<uint64_t>(kPack);
}

Machine::Machine(const Routine& routine, std::byte* buffers, Arena& arena)
    : registers(arena.take<Register>(routine.registers)),
      values(arena.take<uint64_t>(routine.program.graph.size() + 1) + 1),
      routine_(&routine),
      buffers_(buffers) {
  for (const auto& [id, index, bytes] : routine.buffered)
    registers[id] = {buffer(index), kPack * bytes};
  for (const auto& uniform : routine.uniforms)
    registers[uniform.id] = {arena.take(kPack * sizeof(uint64_t)), 0};
  if (routine.code != kNone) {
    auto* codes = reinterpret_cast<uint32_t*>(registers[routine.code].data);
    std::iota(codes, codes + kCodes, 0);
  }
}

bool Machine::run_head(const Place& place) {
  const Graph& graph = routine_->program.graph;
  const bool runs = evaluate_scalars(graph, routine_->head, place, values);
  for (const auto& uniform : routine_->uniforms) {
    const bool is_predicate = graph[uniform.id].type == DType::Bool;
    const uint64_t bits = is_predicate ? -values[uniform.id] : values[uniform.id];
    with_size(uniform.bytes, [&]<class T>(T) {
      std::fill_n(reinterpret_cast<T*>(registers[uniform.id].data), kPack, static_cast<T>(bits));
    });
  }
  for (const Step& step : routine_->table)
    step.run(step, registers, {kCodes / kPack}, {buffers_, 0});
  return runs;
}

}  // namespace lanewise::cpu
