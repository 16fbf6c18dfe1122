#include <algorithm>
#include <bit>

#include "core/enums.h"
#include "plan/arguments.h"

namespace lanewise {
namespace {

struct Header {
  int16_t rank;
  Scalar::Form form;
  DType dtype;
  bool writable;
  Device device;
  uint8_t unused = 0;
};

}  // namespace

[[gnu::noinline]] void Slot::replace_entry(int64_t header, const View& view) {
  check_enum(view.dtype, kDTypeCount, "has a dtype that");
  check_enum(std::bit_cast<Header>(header).form, static_cast<int>(Scalar::Form::Tensor) + 1,
             "has a form that");
  const size_t rank = std::max<int>(view.rank, 0);
  descriptions_.resize(cursor_ + 1 + 2 * rank);
  int64_t* const description = descriptions_.data() + cursor_;
  *description = header;
  std::copy_n(view.strides, rank, std::copy_n(view.shape, rank, description + 1));
  starts_.resize(size_ + 1);
  starts_[size_] = cursor_;
  words_.resize(size_ + 1);
}

// An optimizer's step runs this for every tensor, so the usual case only compares.
[[gnu::always_inline]] inline bool Slot::take_entry(Scalar::Form form, const View& view,
                                                    uint64_t word) {
  const auto header =
      std::bit_cast<int64_t>(Header{view.rank, form, view.dtype, view.writable, view.device});
  const size_t rank = std::max<int>(view.rank, 0);
  bool same = size_ < starts_.size() && descriptions_[cursor_] == header;
  if (same) {
    const int64_t* known = descriptions_.data() + cursor_ + 1;
    for (size_t d = 0; d < rank; ++d) {
      same &= known[d] == view.shape[d] && known[rank + d] == view.strides[d];
    }
    same &= form != Scalar::Form::Constant || words_[size_] == word;
  }
  if (!same) replace_entry(header, view);
  set_word(size_++, word);
  cursor_ += 1 + 2 * rank;
  return !same;
}

void Slot::restart(Spread spread) {
  spread_ = spread;
  size_ = 0;
  cursor_ = 0;
}

void Slot::describe(const View& view) { take_entry(Scalar::Form::Tensor, view, 0); }

bool Slot::take(const Argument& argument) {
  const Tensors& tensors = argument.tensors();
  const Spread spread = !argument.is_list() ? Spread::One : tensors ? Spread::Items : Spread::Sets;
  bool changed = spread != spread_ || argument.size() != size_;
  restart(spread);
  const auto take_tensor = [&](const View& view) __attribute__((always_inline)) {
    const auto form = view.present() ? Scalar::Form::Tensor : Scalar::Form::Absent;
    changed |= take_entry(form, view, reinterpret_cast<uintptr_t>(view.data));
  };
  if (tensors) {
    for (size_t i = 0; i < tensors.size(); ++i) take_tensor(tensors[i]);
    return changed;
  }
  for (const Scalar& scalar : argument.scalars()) {
    if (scalar.form == Scalar::Form::Tensor) {
      take_tensor(scalar.view);
    } else {
      View number;
      number.dtype = scalar.dtype;
      changed |= take_entry(scalar.form, number, scalar.bits);
    }
  }
  return changed;
}

void Slot::append_description(std::vector<int64_t>& into) const {
  into.insert(into.end(), {static_cast<int64_t>(spread_), static_cast<int64_t>(size_)});
  into.insert(into.end(), descriptions_.data(), descriptions_.data() + cursor_);
  for (size_t i = 0; i < size_; ++i) {
    if ((*this)[i].form == Scalar::Form::Constant) into.push_back(static_cast<int64_t>(words_[i]));
  }
}

Slot::Entry Slot::operator[](size_t index) const {
  const int64_t* description = descriptions_.data() + starts_[index];
  const auto header = std::bit_cast<Header>(*description);
  return {header.form,
          {nullptr, description + 1, description + 1 + std::max<int>(header.rank, 0), header.rank,
           header.dtype, header.writable, header.device}};
}

}  // namespace lanewise
