#include "backends/cuda/api.h"

#include "core/library.h"
#include "core/text.h"
#include "lanewise/error.h"

namespace lanewise::cuda {

Driver::Driver() : cuda_hip::Driver("cuda") {
  constexpr std::string_view kAdvice = "install NVIDIA's driver, version 525 or later";
  const Library library({"libcuda.so.1"}, kAdvice);
#define LANEWISE_BIND(name, symbol, ...) library.bind(name, #symbol);
  LANEWISE_COMMON_CALLS(LANEWISE_BIND)
  LANEWISE_CUDA_CALLS(LANEWISE_BIND)
#undef LANEWISE_BIND
  library.bind(allocate_async, "cuMemAllocAsync");
  library.bind(free_async, "cuMemFreeAsync");
  try {
    check(init(0), "starting the driver");
  } catch (const DeviceError& error) {
    throw DeviceError(text(error.what(), "; ", kAdvice, ", and let this process see a GPU"));
  }
}

uint64_t Driver::identify(Handle stream) const {
  uint64_t id = 0;
  check(stream_id(stream, &id), "identifying the stream");
  return id;
}

void Driver::after_graph(Handle graph, void* loan, void (*release)(void*)) const {
  constexpr unsigned kNoDestructorSync = 1;
  constexpr unsigned kMove = 1;
  Handle object = nullptr;
  const Status created = create_user_object(&object, loan, release, 1, kNoDestructorSync);
  if (created != 0) release(loan);
  check(created, "lending a table to a graph");
  check(give_to_graph(graph, object, 1, kMove), "lending a table to a graph");
}

const char* Driver::explain(Status status) const {
  const char* cause = nullptr;
  error_string(status, &cause);
  return cause;
}

const Driver& driver() {
  // Never destroyed: a tensor may be freed at exit.
  static const Driver& loaded = *new Driver;
  return loaded;
}

}  // namespace lanewise::cuda
