#include "step_tensors.h"

#include <nanobind/stl/vector.h>

#include <algorithm>
#include <utility>

namespace lanewise {
namespace {

using Impl = TorchReader::Impl;

/// How many places ahead each link of a chain of pointers is prefetched.
constexpr size_t kAhead = 6;

[[noreturn]] void not_plain() { throw TypeError("is not a plain tensor"); }

const Impl* plain_impl(PyObject* object) {
  const Impl* const impl = object == nullptr ? nullptr : TorchReader::get().impl_of(object);
  if (impl == nullptr) not_plain();
  return impl;
}

View fetch(const void* list, size_t index) {
  static const TorchReader& reader = TorchReader::get();
  const auto& impls = *static_cast<const std::vector<const Impl*>*>(list);
  if (index + 2 * kAhead < impls.size()) {
    TorchReader::prefetch(impls[index + 2 * kAhead]);
    TorchReader::prefetch_storage(impls[index + kAhead]);
  }
  View view;
  if (impls[index] != nullptr && !reader.read(impls[index], view)) not_plain();
  return view;
}

/// The tensors inside some objects, with null for null.
std::vector<const Impl*> impls_of(const std::vector<PyObject*>& objects) {
  std::vector<const Impl*> impls(objects.size());
  for (size_t i = 0; i < objects.size(); ++i) {
    if (i + 4 * kAhead < objects.size()) __builtin_prefetch(objects[i + 4 * kAhead]);
    if (objects[i] != nullptr) impls[i] = plain_impl(objects[i]);
  }
  return impls;
}

/// A tensor's hash runs Python code, but the state is mostly in the parameters' order.
PyObject* next_state_if(PyObject* param, PyObject* state, Py_ssize_t& cursor) {
  Py_ssize_t next = cursor;
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  if (PyDict_Next(state, &next, &key, &value) == 0 || key != param) return nullptr;
  cursor = next;
  return value;
}

}  // namespace

Lists::Lists(std::vector<std::vector<nb::object>> lists, std::vector<size_t> group_sizes)
    : lists_(std::move(lists)) {
  group_sizes_ = std::move(group_sizes);
}

std::vector<Argument> Lists::lend(Caller& caller, Device /*device*/) {
  std::vector<Argument> arguments;
  for (const std::vector<nb::object>& list : lists_) {
    const bool unused = std::ranges::all_of(list, [](const nb::object& x) { return x.is_none(); });
    arguments.emplace_back(unused ? Tensors() : caller.tensors(list));
  }
  return arguments;
}

void Lists::raise_versions() const { interop().attr("mark_written")(lists_.at(0)); }

void Walk::find_gradients() {
  const TorchReader& reader = TorchReader::get();
  std::vector<const Impl*> params = impls_of(params_);
  std::vector<const Impl*> grads(params.size());
  for (size_t i = 0; i < params.size(); ++i) {
    if (i + 2 * kAhead < params.size()) {
      __builtin_prefetch(&params[i + 2 * kAhead]->autograd);
      TorchReader::prefetch_grad(params[i + kAhead]);
    }
    grads[i] = reader.grad_of(params[i]);
    if (grads[i] == nullptr) params[i] = nullptr;
  }
  if (std::ranges::all_of(grads, std::logical_not())) not_plain();
  lists_.clear();
  lists_.push_back(std::move(params));
  lists_.push_back(std::move(grads));
}

void Walk::find_state(size_t first, size_t end, const nb::tuple& keys, Py_ssize_t& cursor) {
  const std::span names(PySequence_Fast_ITEMS(keys.ptr()), keys.size());
  if (states_.size() < names.size()) states_.resize(names.size());
  if (std::ranges::all_of(names, [](PyObject* name) { return name == Py_None; })) return;
  std::vector<PyObject*> dicts;
  dicts.reserve(end - first);
  for (size_t i = first; i < end; ++i) {
    PyObject* own = next_state_if(params_[i], state_.ptr(), cursor);
    if (lists_[0][i] != nullptr && own == nullptr) own = PyDict_GetItem(state_.ptr(), params_[i]);
    if (lists_[0][i] != nullptr && own == nullptr) not_plain();
    dicts.push_back(lists_[0][i] == nullptr ? nullptr : own);
  }
  for (size_t k = 0; k < names.size(); ++k) {
    if (names[k] != Py_None) states_[k].resize(params_.size());
  }
  for (size_t i = 0; i < dicts.size(); ++i) {
    if (i + 2 * kAhead < dicts.size()) {
      __builtin_prefetch(dicts[i + 2 * kAhead]);
      if (PyObject* const soon = dicts[i + kAhead]; soon != nullptr && PyDict_CheckExact(soon)) {
        const auto* table = reinterpret_cast<char*>(reinterpret_cast<PyDictObject*>(soon)->ma_keys);
        for (const int at : {0, 64, 112}) __builtin_prefetch(table + at);
      }
    }
    for (size_t k = 0; dicts[i] != nullptr && k < names.size(); ++k) {
      if (names[k] == Py_None) continue;
      states_[k][first + i] = PyDict_GetItem(dicts[i], names[k]);
      if (states_[k][first + i] == nullptr && k + kPrecisionLists < names.size()) not_plain();
    }
  }
}

void Walk::hold_objects() {
  for (PyObject* const param : params_) {
    held_.push_back(nb::borrow(param));
    held_.push_back(nb::getattr(param, "grad"));
  }
  for (const std::vector<PyObject*>& state : states_) {
    for (PyObject* const tensor : state) held_.push_back(nb::borrow(tensor));
  }
}

std::vector<Argument> Walk::lend(Caller& caller, Device device) {
  for (const nb::handle group : groups_) {
    const nb::object params = group[0];
    if (!PyList_Check(params.ptr())) not_plain();
    PyObject* const* const first = PySequence_Fast_ITEMS(params.ptr());
    group_sizes_.push_back(nb::len(params));
    params_.insert(params_.end(), first, first + group_sizes_.back());
  }
  find_gradients();
  Py_ssize_t cursor = 0;
  for (size_t group = 0, first = 0; group < group_sizes_.size(); first += group_sizes_[group++]) {
    find_state(first, first + group_sizes_[group], nb::tuple(groups_[group][1]), cursor);
  }
  for (const std::vector<PyObject*>& state : states_) lists_.push_back(impls_of(state));

  // The tensors are only borrowed. A GPU's launch is short, so no other thread runs meanwhile.
  caller.keeps_lock = !device.is_host();
  if (device.is_host()) hold_objects();
  std::vector<Argument> arguments;
  for (const std::vector<const Impl*>& list : lists_) {
    arguments.emplace_back(list.empty() ? Tensors() : Tensors(&list, fetch, list.size(), true));
  }
  return arguments;
}

void Walk::raise_versions() const {
  const std::vector<const Impl*>& params = lists_[0];
  for (size_t i = 0; i < params.size(); ++i) {
    if (i + 2 * kAhead < params.size()) {
      TorchReader::prefetch(params[i + 2 * kAhead]);
      TorchReader::prefetch_version(params[i + kAhead]);
    }
    if (params[i] != nullptr) TorchReader::raise_version(params[i]);
  }
}

}  // namespace lanewise
