// The cases of reductions over rows, blocks and columns.
#include "core/text.h"
#include "lanewise/backward.h"
#include "tools/catalogue/group_check.h"
#include "tools/catalogue/jobs.h"

namespace lanewise::verify {
namespace {

using In = std::span<const Tensor>;
using Matrices = std::span<const Matrix>;

std::string name_of(Sides sides) { return text(sides.height, "x", sides.width); }

Group group_of(Sides block) {
  return block.height == 1 ? Group::block(block.width) : Group::block(block.height, block.width);
}

/// Every reduction, and elements that use one.
GroupCheck reductions(const std::string& name, Sides whole, Sides block, const Group& group) {
  const Kernel reduce = kernel("verify", {"x"}, [=](Value x) {
    return std::tuple(sum(x, group), mean(x, group), amax(x, group), amin(x, group),
                      x - mean(x, group));
  });
  const auto reference = [=](Matrices in) {
    const Matrix& x = in[0];
    const Matrix sums = oracle::sums(x, block);
    const Matrix means = oracle::means(sums, whole, block);
    const Matrix centred(whole, [&](int64_t row, int64_t column) {
      return x(row, column) - means(row / block.height, column / block.width);
    });
    return std::vector{sums, means, oracle::largest(x, block), oracle::smallest(x, block), centred};
  };
  return {
      text(name, "/", name_of(whole)), {whole}, [=](In in) { return reduce({in[0]}); }, reference};
}

GroupCheck rows(Sides whole) { return reductions("row", whole, {1, whole.width}, kRow); }

GroupCheck blocks(Sides whole, Sides block) {
  return reductions("block_" + name_of(block), whole, block, group_of(block));
}

GroupCheck columns(Sides whole) {
  const Kernel reduce = kernel("verify", {"x"}, [](Value x) {
    const Group down = Group::axis(0);
    return std::tuple(sum(x, down), mean(x, down), amax(x, down), amin(x, down));
  });
  const auto reference = [=](Matrices in) {
    const Sides column{whole.height, 1};
    const Matrix sums = oracle::column_sums(in[0]);
    return std::vector{sums, oracle::means(sums, whole, column), oracle::largest(in[0], column),
                       oracle::smallest(in[0], column)};
  };
  return {"column/" + name_of(whole), {whole}, [=](In in) { return reduce({in[0]}); }, reference};
}

GroupCheck scaled(Sides whole, Sides block) {
  const Kernel scale = kernel("verify", {"x", "scales"}, [=](Value x, Value scales) {
    return x * per_block(scales, group_of(block));
  });
  const auto reference = [=](Matrices in) {
    return std::vector{Matrix(whole, [&](int64_t row, int64_t column) {
      return in[0](row, column) * in[1](row / block.height, column / block.width);
    })};
  };
  return {text("per_block_", name_of(block), "/", name_of(whole)),
          {whole, blocks_in(whole, block)},
          [=](In in) {
            return scale({in[0], in[1]});
          },
          reference};
}

/// Like a norm's, it has a row's sum beside a column's. No value has more than two shares, so the
/// order in which the chain rule adds them cannot show.
GroupCheck gradient(Sides whole) {
  const Kernel forward = kernel("verify", {"x", "weight"},
                                [](Value x, Value weight) { return (x + sum(x, kRow)) * weight; });
  const auto run = [=](In in) {
    return backward(forward, {in[1], in[2]}, {in[0]}, {"x", "weight"});
  };
  const auto reference = [=](Matrices in) {
    const auto plus_row_sum = [&](const Matrix& x) {
      const Matrix sums = oracle::sums(x, {1, whole.width});
      return Matrix(whole, [&](int64_t i, int64_t j) { return x(i, j) + sums(i, 0); });
    };
    const Matrix& dy = in[0];
    const Matrix shifted = plus_row_sum(in[1]);
    const Matrix to_x(whole, [&](int64_t i, int64_t j) { return dy(i, j) * in[2](0, j); });
    const Matrix to_weight(whole, [&](int64_t i, int64_t j) { return dy(i, j) * shifted(i, j); });
    return std::vector{plus_row_sum(to_x), oracle::column_sums(to_weight)};
  };
  return {"gradient/" + name_of(whole), {whole, whole, {1, whole.width}}, run, reference};
}

/// A thinned run takes one dtype and one storage of each, since every pair is a kernel to compile.
struct Family {
  GroupCheck check;
  DType type;
  Storage storage;
};

std::vector<Family> families() {
  using enum DType;
  using enum Storage;
  return {
      // Rows that share a workgroup, that stay in its registers, and that are read again.
      {rows({70, 13}), Float32, Dense},
      {rows({33, 128}), Float16, Transposed},
      {rows({9, 1001}), Float32, Unaligned},
      {rows({5, 2304}), BFloat16, Dense},
      {rows({3, 20001}), Float32, Strided},
      {blocks({37, 300}, {1, 32}), BFloat16, Unaligned},
      {blocks({3, 5000}, {1, 2048}), Float32, Dense},
      {blocks({37, 70}, {8, 16}), Float32, Transposed},
      {blocks({130, 200}, {128, 128}), Float32, Dense},
      {columns({1000, 13}), Float32, Strided},
      {columns({70, 1100}), Float32, Dense},
      {scaled({37, 300}, {1, 32}), Float16, Dense},
      {scaled({130, 200}, {128, 128}), Float32, Strided},
      {gradient({100, 520}), Float32, Dense},
  };
}

void add_check(Catalogue& catalogue, GroupCheck check, DType type, Storage storage) {
  constexpr std::array kStorages{"dense", "unaligned", "strided", "transposed"};
  constexpr double kEachElement = 1000;
  check.name = text("group/", check.name, "/", type, "/", kStorages[static_cast<int>(storage)]);
  check.type = type;
  check.storage = storage;
  if (!catalogue.wants(check.name)) return;
  const auto run = [=, device = catalogue.selection.device](const Options& options) {
    return std::vector{run_on(device, check, options)};
  };
  const auto elements = static_cast<double>(check.inputs[0].height * check.inputs[0].width);
  catalogue.jobs.push_back({{check.name}, kEachElement * elements, run});
}

}  // namespace

void add_groups(Catalogue& catalogue) {
  using enum Storage;
  for (const Family& family : families()) {
    for (const DType type : {DType::Float16, DType::BFloat16, DType::Float32}) {
      for (const Storage storage : {Dense, Unaligned, Strided, Transposed}) {
        if (catalogue.is_full() || (type == family.type && storage == family.storage)) {
          add_check(catalogue, family.check, type, storage);
        }
      }
    }
  }
}

}  // namespace lanewise::verify
