#include "mps.h"

#include <memory>

#include "gil.h"
#include "lanewise/error.h"
#include "objects.h"

namespace lanewise::mps {
namespace {

void wait_for_pytorch() { call_python(interop().attr("wait_for_mps")); }

}  // namespace

// Only this export is sure to keep the buffer and the offset apart. The one that `describe` uses
// may add the offset to the address of the buffer's object.
Tensor borrow(const dlpack::Exchange& exchange, nb::handle object) {
  DLManagedTensorVersioned* managed = nullptr;
  if (exchange.managed_tensor_from_py_object_no_sync(object.ptr(), &managed) != 0) {
    throw nb::python_error();
  }
  const auto release = [](DLManagedTensorVersioned* done) {
    if (done->deleter != nullptr) done->deleter(done);
  };
  const std::unique_ptr<DLManagedTensorVersioned, decltype(release)> owner(managed);
  return dlpack::to_tensor(managed->dl_tensor, true, object);
}

Tensor keep(const dlpack::Exchange& exchange, nb::handle object) {
  const Tensor lent = borrow(exchange, object);
  wait_for_pytorch();
  const std::shared_ptr<void> owner(nullptr, [lent](void* /*none*/) {
    try {
      synchronize(lent.device());
    } catch (const DeviceError&) {
      return;  // the work has ended all the same
    }
  });
  return {lent.data(), lent.dtype(), lent.shape(), lent.strides(), lent.device(), owner};
}

void run(Plan& plan) {
  wait_for_pytorch();
  const OthersMayRun others_may_run;
  plan.run();
  synchronize(plan.device());
}

}  // namespace lanewise::mps
