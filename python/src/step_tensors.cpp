#include "step_tensors.h"

#include <nanobind/stl/vector.h>

#include <algorithm>
#include <string_view>
#include <utility>

#include "core/threads.h"

namespace lanewise {
namespace {

using Impl = TorchReader::Impl;

/// How many places ahead each link of a chain of pointers is prefetched.
constexpr size_t kAhead = 6;
/// From this length, a list is worth sharing among threads.
constexpr size_t kLongList = 2048;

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

/// Threads share a long list, since each can wait for only a few cache misses at once. They only
/// read Python's objects, while this thread holds the interpreter lock.
template <class Visitor>
void in_ranges(size_t count, Visitor visit) {
  constexpr size_t kRange = 512;
  if (count < kLongList) return visit(0, count);
  run_tasks((count + kRange - 1) / kRange,
            [&](size_t k) { visit(k * kRange, std::min(count, (k + 1) * kRange)); });
}

/// The tensors inside some objects, with null for null.
void find_impls(const std::vector<PyObject*>& objects, std::vector<const Impl*>& impls,
                size_t first, size_t end) {
  for (size_t i = first; i < end; ++i) {
    if (i + 4 * kAhead < end) __builtin_prefetch(objects[i + 4 * kAhead]);
    if (objects[i] != nullptr) impls[i] = plain_impl(objects[i]);
  }
}

/// Unlike ==, this runs no Python code. A key that a checkpoint brought is not the interned one.
bool is_named(PyObject* key, PyObject* name) {
  if (!PyUnicode_CheckExact(key) || !PyUnicode_CheckExact(name)) return false;
  const auto bytes = [](PyObject* x) {
    return std::string_view(static_cast<const char*>(PyUnicode_DATA(x)),
                            PyUnicode_GET_LENGTH(x) * PyUnicode_KIND(x));
  };
  return PyUnicode_KIND(key) == PyUnicode_KIND(name) && bytes(key) == bytes(name);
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

void Walk::list_rows() {
  Py_ssize_t cursor = 0;
  params_.reserve(nb::len(state_));
  rows_.reserve(nb::len(state_));
  for (const nb::handle group : groups_) {
    const nb::object params = group[0];
    const nb::object keys = group[1];
    if (!PyList_Check(params.ptr()) || !PyTuple_Check(keys.ptr())) not_plain();
    const Keys names(PySequence_Fast_ITEMS(keys.ptr()), nb::len(keys));
    if (states_.size() < names.size()) states_.resize(names.size());
    bool has_state = false;
    group_sizes_.push_back(nb::len(params));
    for (size_t k = 0; k < names.size(); ++k) {
      if (names[k] == Py_None) continue;
      has_state = true;
      states_[k].resize(1);  // in use
    }
    for (PyObject* const param : Keys(PySequence_Fast_ITEMS(params.ptr()), nb::len(params))) {
      PyObject* own = has_state ? next_state_if(param, state_.ptr(), cursor) : nullptr;
      if (has_state && own == nullptr && TorchReader::get().grad_of(plain_impl(param)) != nullptr) {
        // Hashing runs Python code, where Ctrl-C may raise.
        own = PyDict_GetItemWithError(state_.ptr(), param);
        if (PyErr_Occurred() != nullptr) throw nb::python_error();
        if (own == nullptr) not_plain();
      }
      params_.push_back(param);
      rows_.push_back({own, names});
    }
  }
  lists_.assign(2, std::vector<const Impl*>(params_.size()));
  for (std::vector<PyObject*>& state : states_) {
    if (!state.empty()) state.resize(params_.size());
    lists_.emplace_back(state.size());
  }
}

void Walk::find_gradients(size_t first, size_t end) {
  const TorchReader& reader = TorchReader::get();
  std::vector<const Impl*>& params = lists_[0];
  std::vector<const Impl*>& grads = lists_[1];
  find_impls(params_, params, first, end);
  for (size_t i = first; i < end; ++i) {
    if (i + 2 * kAhead < end) {
      __builtin_prefetch(&params[i + 2 * kAhead]->autograd);
      TorchReader::prefetch_grad(params[i + kAhead]);
    }
    grads[i] = reader.grad_of(params[i]);
    if (grads[i] == nullptr) params[i] = nullptr;
  }
}

void Walk::find_state(size_t first, size_t end) {
  for (size_t i = first; i < end; ++i) {
    if (i + 2 * kAhead < end) {
      __builtin_prefetch(rows_[i + 2 * kAhead].state);
      PyObject* const soon = rows_[i + kAhead].state;
      if (soon != nullptr && PyDict_CheckExact(soon)) {
        const auto* table = reinterpret_cast<char*>(reinterpret_cast<PyDictObject*>(soon)->ma_keys);
        for (const int at : {0, 64, 112}) __builtin_prefetch(table + at);
      }
    }
    const auto [state, names] = rows_[i];
    if (state == nullptr || lists_[0][i] == nullptr) continue;
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t cursor = 0; PyDict_Next(state, &cursor, &key, &value) != 0;) {
      auto name = std::ranges::find(names, key);
      if (name == names.end())
        name = std::ranges::find_if(names, [&](PyObject* x) { return is_named(key, x); });
      if (name != names.end() && key != Py_None) states_[name - names.begin()][i] = value;
    }
    // The last lists may have gaps: the kernel refuses one that matters.
    const auto has = [&](size_t k) { return !states_.at(k).empty() && states_[k][i] != nullptr; };
    for (size_t k = 0; k < std::min(stand_ins_.size(), names.size()); ++k) {
      if (names[k] != Py_None && !has(k) && !has(stand_ins_[k])) not_plain();
    }
  }
  for (size_t k = 0; k < states_.size(); ++k) {
    if (!states_[k].empty()) find_impls(states_[k], lists_[2 + k], first, end);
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

View Walk::fetch_state(const void* list, size_t index) {
  const auto& [walk, impls] = *static_cast<const StateToFind*>(list);
  if (!walk->has_state_) {
    walk->find_state(0, impls->size());
    walk->has_state_ = true;
  }
  return fetch(impls, index);
}

std::vector<Argument> Walk::lend(Caller& caller, Device device) {
  list_rows();
  // Otherwise the state is found when it is first read, while a GPU measures the gradients.
  has_state_ = device.is_host() || params_.size() >= kLongList;
  in_ranges(params_.size(), [&](size_t first, size_t end) {
    find_gradients(first, end);
    if (has_state_) find_state(first, end);
  });
  if (std::ranges::all_of(lists_[1], std::logical_not())) not_plain();

  // The tensors are only borrowed. A GPU's launch is short, so no other thread runs meanwhile.
  caller.keeps_lock = !device.is_host();
  if (device.is_host()) hold_objects();
  std::vector<Argument> arguments;
  arguments.reserve(lists_.size());
  to_find_.clear();
  to_find_.reserve(lists_.size());
  for (const std::vector<const Impl*>& list : lists_) {
    if (list.empty()) {
      arguments.emplace_back(Tensors());
    } else if (has_state_ || arguments.size() < 2) {
      arguments.emplace_back(Tensors(&list, fetch, list.size(), true, true));
    } else {
      to_find_.push_back({this, &list});
      arguments.emplace_back(Tensors(&to_find_.back(), fetch_state, list.size(), true));
    }
  }
  return arguments;
}

void Walk::raise_versions() const {
  const std::vector<const Impl*>& params = lists_[0];
  in_ranges(params.size(), [&](size_t first, size_t end) {
    for (size_t i = first; i < end; ++i) {
      if (i + 2 * kAhead < end) {
        TorchReader::prefetch(params[i + 2 * kAhead]);
        TorchReader::prefetch_version(params[i + kAhead]);
      }
      if (params[i] != nullptr) TorchReader::raise_version(params[i]);
    }
  });
}

}  // namespace lanewise
