// From a flat program to the lists that the interpreter follows.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "backends/cpu/steps.h"
#include "ir/program.h"

namespace lanewise::cpu {

/// Registers are numbered as the nodes are; those past the nodes hold copies.
struct Routine {
  /// A register and the tile-sized buffer that it has unless it points straight into a tensor.
  struct Buffered {
    Id id;
    int buffer;
    int bytes;  // an element
  };

  struct Transfer {
    Buffered from;
    int operand;
    /// For a store: the operands that are read after its step. If its tensor is none of theirs,
    /// the step writes straight into it.
    std::vector<int> read_later{};
  };

  struct Reduction {
    /// Its register is the lanes, which its step adds to.
    Id node;
    Fold fold;
    /// Whether only unusual tiles add to it.
    bool is_seldom = false;
  };

  /// Where a body with a shortcut divides.
  struct Fork {
    /// The steps that every tile takes. The last of them tests whether the tile is usual.
    size_t shared;
    /// What an unusual one takes in place of the rest.
    std::vector<Step> unusual{};
  };

  Program program;
  /// The elements that each step takes at a time.
  size_t tile = 0;
  std::vector<Id> head;
  std::vector<Id> tail;
  /// Whether the head must run again for each chunk of an item.
  bool head_by_chunk = false;

  /// Values from the head that the steps use. Each has one pack, and no buffer.
  std::vector<Buffered> uniforms;
  std::vector<Buffered> buffered;
  int buffers = 0;
  int registers = 0;

  Id code = kNone;
  std::vector<Step> table;
  Id index = kNone;
  std::vector<Transfer> loads;
  std::vector<Step> body;
  std::optional<Fork> fork;
  std::vector<Transfer> stores;
  std::vector<Reduction> reductions;
  /// Each Raise node, and the register of its condition.
  std::vector<std::pair<Id, Id>> raises;
};

/// With its graph in the nodes that have steps.
Program lowered_for(Target target, const Program& program);
Routine compile_lowered(Program program, Target target);

/// The nodes that remain after lowering, a line each.
std::string listing(const Program& program);

}  // namespace lanewise::cpu
