// One call from Python: it lends the arguments, and makes the results in their library.
#pragma once

#include <forward_list>
#include <vector>

#include "lanewise/plan.h"
#include "objects.h"
#include "torch_reader.h"

namespace lanewise {

class Caller : public Host {
 public:
  /// Autograd does not see a call. Only one that is no part of a model may take what needs it.
  enum class Gradients : uint8_t { Refused, Ignored };

  explicit Caller(Gradients gradients = Gradients::Refused) : gradients_(gradients) {}
  Caller(const Caller&) = delete;
  Caller& operator=(const Caller&) = delete;

  /// A tensor, a list or tuple of them, or None.
  Tensors tensors(nb::handle object);
  /// Tensors that the call writes to.
  Tensors written(nb::handle object);
  /// The objects must outlive the call.
  Tensors tensors(std::span<const nb::object> list);
  /// Tensors, a number, or a list of numbers.
  Argument argument(nb::handle object);
  /// The same, with errors that open with the operation and the parameter.
  Argument argument(nb::handle object, std::string_view operation, std::string_view parameter);
  /// Numbers and one-element tensors, one for each group.
  Argument scalars(nb::handle sequence);

  Options options(nb::handle out = nb::none(), nb::handle skip_if = nb::none());

  /// Whether PyTorch's autograd would record an operation on this tensor.
  static bool needs_gradient(nb::handle object);
  /// That, or whether it is a compiler's stand-in or a DTensor; of a list, any entry.
  static bool needs_pytorch(nb::handle argument);
  /// The same without a look at the modes: whether it is a PyTorch tensor that requires grad.
  static bool requires_grad(nb::handle object);
  /// Whether autograd is on, with no forward mode and no transform of torch.func.
  static bool is_in_reverse_mode_alone();
  /// The device of an ordinary PyTorch tensor, of a kind that has been seen before.
  static std::optional<Device> plain_device(nb::handle object);
  /// The current stream in the arguments' library, or else `otherwise`.
  Stream stream(Device device, Stream otherwise) const;

  Tensor allocate(const View& wanted) override;
  void run(Plan& plan, Stream stream) override;

  /// Notes an argument that a call has written to, which PyTorch's autograd must learn of.
  void mark_written(nb::handle object) { written_.push_back(nb::borrow(object)); }

  /// Ends the call. Gives `out` if there was one; else the result, or a tuple of several.
  nb::object finish(const Results& results = Results());
  /// The same for a call without `out`, as one object for each result.
  std::vector<nb::object> finish_each(const Results& results);
  nb::object wrap(const Results::Item& result) const;

  /// Other threads run during a long launch, unless this is set.
  bool keeps_lock = false;

 private:
  struct List {
    Caller* caller;
    nb::object kept;
    PyObject* const* items;
    size_t size;
  };

  Tensors lend(nb::object kept, PyObject* const* items, size_t size, bool is_list);
  View view(nb::handle object);
  View zeros_for(nb::handle object);
  View other_view(nb::handle object);
  nb::object wrap(const Tensor& tensor) const;

  TorchReader& reader_ = TorchReader::get();
  Gradients gradients_;
  std::forward_list<List> lists_;
  std::forward_list<std::vector<Scalar>> scalars_;
  std::forward_list<Tensor> imported_;
  std::vector<nb::object> written_;
  nb::handle out_;
  /// The first tensor, whose library the results are of.
  nb::handle first_;
  View first_view_;
  // The last type that had an exchange; its library gives the stream.
  PyTypeObject* exchange_type_ = nullptr;
  const dlpack::Exchange* exchange_ = nullptr;
};

}  // namespace lanewise
