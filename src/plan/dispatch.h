// One launch of a plan: a stage over some items, and its table.
#pragma once

#include <cstdint>
#include <span>

#include "core/backend.h"
#include "plan/batch.h"
#include "plan/item.h"
#include "plan/scratch.h"

namespace lanewise {

/// What a stage makes of one item.
struct Visit {
  /// `parts` are the item's, by buffer.
  Visit(const Arguments& arguments, const Batch& batch, const Stage& stage, const Item& item,
        std::span<const Part> parts);

  /// Nothing would be written.
  bool is_empty = false;
  /// Items of another class need another launch.
  int size_class = 0;
  Layout layout;
};

class Dispatch {
 public:
  Dispatch(const Stage& stage, const Batch& batch, int size_class)
      : stage_(&stage), batch_(&batch), size_class_(size_class) {}

  const Stage& stage() const { return *stage_; }
  int size_class() const { return size_class_; }

  /// `set` counts within the batch.
  void add(const Arguments& arguments, const Item& item, size_t set, Layout layout,
           std::span<const Part> parts);

  /// After the last item: chooses the walk, compiles the program, and writes the parts of the table
  /// that last. `elements` are the whole call's.
  Launch prepare(const Arguments& arguments, Runtime& runtime, int64_t elements);
  /// Compiles the kernel that is tuned to these items, and the general one.
  void compile_ahead(const Arguments& arguments, Runtime& runtime) const;
  Program program() const { return program(walk_); }

  /// Writes this call's addresses and numbers into the table. `address` is the scratch memory's.
  void fill(const Arguments& arguments, const Scratch& scratch, uint64_t address);
  /// The next `fill` writes them all.
  void forget_addresses();

 private:
  struct Entry {
    size_t position;
    size_t set;
  };

  uint64_t* item_words(size_t item) { return table_.data() + entries_.size() + item * item_size_; }
  Program program(Walk walk) const;
  std::shared_ptr<const Executable> find(const Runtime& runtime, Walk walk) const;
  std::shared_ptr<const Executable> compile(const Arguments& arguments, Runtime& runtime,
                                            Walk walk) const;
  std::shared_ptr<const Executable> take_general(const Runtime& runtime, int64_t elements);
  /// Gives the item's chunks.
  uint64_t write_item(const Program& format, size_t item);
  void write_layout(const Program& format, size_t item);

  const Stage* stage_;
  const Batch* batch_;
  int size_class_;
  // By item; the offsets by item and field. A field is its offset plus an address, if it has one.
  Recycled<Entry> entries_;
  Recycled<Layout> layouts_;
  Recycled<uint64_t> offsets_;

  Walk walk_;
  /// While `walk_` is the general one: the one for which it stands in.
  Walk tuned_;
  std::shared_ptr<const Executable> executable_;
  Recycled<uint64_t> table_;
  size_t item_size_ = 0;
  // For each field, the slot's version or the scratch address that it was written for.
  Recycled<uint64_t> filled_for_;
};

}  // namespace lanewise
