#include "lanewise/device.h"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <charconv>

#include "core/backend.h"
#include "core/lock.h"
#include "core/text.h"
#include "lanewise/error.h"

namespace lanewise {
namespace {

constexpr int kMaxBackends = 8;
constexpr int kMaxDevices = 256;

Device device_of(size_t backend, int index) {
  Device device;
  device.backend = static_cast<uint8_t>(backend);
  device.index = static_cast<uint8_t>(index);
  return device;
}

/// A Device's fields are public, so they may hold anything.
const Backend& backend_of(Device device) {
  const int count = static_cast<int>(backends().size());
  return *backends()[detail::index_of(device.backend, count, "a device's backend")];
}

/// Never closed: at exit a driver may already be gone.
std::atomic<Runtime*>& entry_of(Device device) {
  static std::array<std::array<std::atomic<Runtime*>, kMaxDevices>, kMaxBackends> opened;
  return opened[detail::index_of(device.backend, kMaxBackends, "a device's backend")][device.index];
}

// A forked child has none of a driver's threads, and would wait for them for ever.
std::array<bool, kMaxBackends> is_inherited{};
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] {
  for (size_t backend = 1; backend < kMaxBackends; ++backend) {
    for (int index = 0; index < kMaxDevices; ++index) {
      if (entry_of(device_of(backend, index)).exchange(nullptr)) is_inherited[backend] = true;
    }
  }
});

/// One that fails to open does not hide the next.
std::string describe(Device device) {
  try {
    return runtime(device).description();
  } catch (const DeviceError& error) {
    return text("does not open: ", error.what());
  }
}

}  // namespace

Device::Device(std::string_view name) {
  const std::string_view kind = name.substr(0, name.find(':'));
  bool well_formed = true;
  if (kind != name) {
    const char* end = name.data() + name.size();
    const auto parsed = std::from_chars(name.data() + kind.size() + 1, end, index);
    well_formed = parsed.ec == std::errc() && parsed.ptr == end;
  }
  while (backend < backends().size() && backends()[backend]->name != kind) ++backend;
  if (!well_formed || backend == backends().size() || (is_host() && index != 0)) {
    throw ValueError(text("device is '", name, "', but must be one of ", join(devices())));
  }
}

Device Device::from_dlpack(int type, int index) {
  const auto all = backends();
  for (size_t backend = 0; backend < all.size(); ++backend) {
    if (all[backend]->dlpack_type != type) continue;
    if (backend == 0) return {};
    if (index >= 0 && index < kMaxDevices) return device_of(backend, index);
    throw ValueError(text("is on ", all[backend]->name, ":", index, ", which does not exist"));
  }
  throw ValueError(text("is on DLPack device type ", type, ", which has no back end"));
}

int Device::dlpack_type() const { return backend_of(*this).dlpack_type; }

std::string Device::str() const {
  return is_host() ? "cpu" : text(backend_of(*this).name, ":", index);
}

const Backend& backend_named(std::string_view name) {
  std::vector<std::string_view> choices;
  for (const Backend* backend : backends()) {
    if (backend->name == name) return *backend;
    choices.push_back(backend->name);
  }
  throw ValueError(text("backend is '", name, "', but must be one of ", join(choices)));
}

Runtime& runtime(Device device) {
  std::atomic<Runtime*>& entry = entry_of(device);
  if (Runtime* open = entry.load(std::memory_order_acquire)) return *open;

  const std::scoped_lock lock(setup_mutex());
  if (entry.load() == nullptr) {
    const Backend& backend = backend_of(device);
    if (is_inherited[device.backend]) {
      throw DeviceError(text(device, ": its driver was opened before this process was forked; ",
                             "start the process with spawn instead"));
    }
    if (device.index >= backend.count()) {
      throw ValueError(text("device is '", device, "', but must be one of ", join(devices())));
    }
    entry.store(backend.open(device.index).release(), std::memory_order_release);
  }
  return *entry.load();
}

Device add_device(const Backend& backend, std::unique_ptr<Runtime> opened) {
  constexpr int kFirstAdded = 32;
  const size_t place = std::ranges::find(backends(), &backend) - backends().begin();
  static auto& added = *new std::vector<std::unique_ptr<Runtime>>;
  const std::scoped_lock lock(setup_mutex());
  for (int index = kFirstAdded; index < kMaxDevices; ++index) {
    std::atomic<Runtime*>& entry = entry_of(device_of(place, index));
    if (const Runtime* const last = entry; last != nullptr && !last->is_vacant()) continue;
    entry = added.emplace_back(std::move(opened)).get();
    return device_of(place, index);
  }
  throw DeviceError(text(backend.name, ": at most ", kMaxDevices - kFirstAdded,
                         " devices may be adopted, or still have tensors, at one time"));
}

std::vector<Device> devices() {
  std::vector<Device> found;
  for (size_t backend = 0; backend < backends().size(); ++backend) {
    try {
      const int count = backends()[backend]->count();
      for (int index = 0; index < count; ++index) found.push_back(device_of(backend, index));
    } catch (const DeviceError&) {
      continue;  // describe_devices says why
    }
  }
  return found;
}

std::string describe_devices() {
  std::string lines;
  const auto add = [&](std::string label, const std::string& description) {
    label.resize(10, ' ');
    lines += label + description + '\n';
  };
  for (size_t backend = 0; backend < backends().size(); ++backend) {
    try {
      const int count = backends()[backend]->count();
      for (int index = 0; index < count; ++index) {
        const Device device = device_of(backend, index);
        add(device.str(), describe(device));
      }
    } catch (const DeviceError& error) {
      add(std::string(backends()[backend]->name), text("no device: ", error.what()));
    }
  }
  return lines;
}

Stream to_wait_for(Stream stream, std::string_view operation) {
  if (is_recording(stream))
    throw ValueError(text(operation, ": stream is a Recording, which cannot be waited for"));
  return is_compile_only(stream) ? Stream() : stream;
}

void synchronize(Device device, Stream stream) {
  runtime(device).synchronize(to_wait_for(stream, "synchronize"));
}

size_t scratch_bytes(Device device) { return runtime(device).scratch_bytes(); }

}  // namespace lanewise
