// Metal's objects, with the least that its documents promise: work runs late, and a kernel reaches
// only the buffers that are alive and declared resident.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <stdexcept>
#include <vector>

#include "kernel.h"
#include "object.h"

namespace stand_in {
namespace {

constexpr Word kMaxBufferLength = Word{1} << 31;
constexpr Word kMaxThreads = 1024;
constexpr int kOffsetBits = 32;

Object* the_device();

struct Buffer;
/// By the upper part of a GPU address, which is never used twice.
std::vector<Buffer*>& buffers = *new std::vector<Buffer*>(1);
/// The encoder whose work is running.
const void* running_encoder = nullptr;

struct Buffer : Object {
  Buffer(Word length, Word options) : length(length), options(options) {
    require(length > 0 && length <= kMaxBufferLength, "a buffer's length is out of range");
    buffers.push_back(this);
  }
  ~Buffer() override {
    buffers[number] = nullptr;
    std::free(bytes);
  }

  Word answer(const Message& message) override {
    constexpr Word kTracked = 2;
    const Word storage = options >> 4 & 0xF;
    if (message == "length") return length;
    if (message == "gpuAddress") return number << kOffsetBits;
    if (message == "contents") return storage == 0 ? word(bytes) : 0;
    if (message == "storageMode") return storage;
    if (message == "hazardTrackingMode") return options >> 8 != 0 ? options >> 8 : kTracked;
    return message == "device" ? word(the_device()) : Object::answer(message);
  }

  Word length;
  Word options;
  Word number = buffers.size();
  char* bytes = static_cast<char*>(std::calloc(length, 1));
  const void* resident_for = nullptr;
};

struct Options : Object {
  Word answer(const Message& message) override {
    if (message == "setLanguageVersion:") return 0;
    if (message != "setFastMathEnabled:") return Object::answer(message);
    fast_math = (message.words[0] & 1) != 0;
    return 0;
  }

  bool fast_math = true;
};

/// A library, its one function, and the pipeline of that.
struct Pipeline : Object {
  explicit Pipeline(const std::string& source) : kernel(source) {}

  Word answer(const Message& message) override {
    if (message == "newFunctionWithName:") {
      return kernel.is_named(message.pointer<Text>(0)->characters) ? word(retain()) : 0;
    }
    return message == "maxTotalThreadsPerThreadgroup" ? kMaxThreads : Object::answer(message);
  }

  Kernel kernel;
};

struct Encoder : Object {
  /// Bytes of the encoder's own, or a place in a buffer.
  struct Binding {
    std::shared_ptr<std::vector<char>> copy;
    Word address = 0;
  };

  Word answer(const Message& message) override {
    const auto [a, b, c, d] = message.words;
    if (message == "setComputePipelineState:") {
      pipeline = &kept.emplace_back(message.pointer<Pipeline>(0));
    } else if (message == "setBytes:length:atIndex:") {
      require(b <= 4096, "setBytes takes at most 4 KiB");
      const char* const bytes = message.pointer<char>(0);
      const auto copy = std::make_shared<std::vector<char>>(bytes, bytes + b);
      bound.at(c) = {copy, word(copy->data())};
    } else if (message == "setBuffer:offset:atIndex:") {
      bound.at(c) = {nullptr, word(keep(message.pointer<Buffer>(0))->bytes + b)};
    } else if (message == "useResources:count:usage:") {
      require(c == 3, "a resource is not declared as both read and written");
      for (Word i = 0; i < b; ++i) resident.push_back(message.pointer<Buffer*>(0)[i]->number);
    } else if (message == "dispatchThreadgroups:threadsPerThreadgroup:") {
      dispatch(message.on_stack[0], message.on_stack[3]);
    } else if (message == "copyFromBuffer:sourceOffset:toBuffer:destinationOffset:size:") {
      copy(message.pointer<Buffer>(0), b, message.pointer<Buffer>(2), d, message.on_stack[0]);
    } else if (message == "endEncoding") {
      ended = true;
    } else {
      return Object::answer(message);
    }
    return 0;
  }

  Buffer* keep(Buffer* buffer) {
    kept.emplace_back(buffer);
    return buffer;
  }

  void dispatch(Word threadgroups, Word threads) {
    require(threadgroups > 0 && threads <= kMaxThreads && threadgroups * threads >> 32 == 0,
            "a grid's size is out of range");
    Kernel& kernel = static_cast<Pipeline*>(pipeline->get())->kernel;
    steps.emplace_back([&kernel, bound = bound, threadgroups, threads] {
      kernel.run({bound[0].address, bound[1].address}, threadgroups, threads);
    });
  }

  void copy(Buffer* from, Word start, Buffer* to, Word target, Word size) {
    require((start | target | size) % 4 == 0, "a blit is not in whole words");
    require(start + size <= from->length && target + size <= to->length, "a blit leaves a buffer");
    steps.emplace_back([from = keep(from), to = keep(to), start, target, size] {
      std::memcpy(to->bytes + target, from->bytes + start, size);
    });
  }

  void run() {
    require(ended, "a command buffer is committed before its encoder has ended");
    const auto mark = [&](const void* encoder) {
      for (const Word number : resident) {
        if (buffers[number] != nullptr) buffers[number]->resident_for = encoder;
      }
    };
    mark(running_encoder = this);
    for (const auto& step : steps) step();
    mark(nullptr);
  }

  std::deque<Held<Object>> kept;
  const Held<Object>* pipeline = nullptr;
  std::array<Binding, 2> bound;
  std::vector<Word> resident;
  std::vector<std::function<void()>> steps;
  bool ended = false;
};

struct Commands;

struct Queue : Object {
  Word answer(const Message& message) override;
  void run_oldest();

  std::deque<Held<Commands>> committed;
};

struct Commands : Object {
  enum Status : Word { kNew = 0, kCommitted = 2, kCompleted = 4, kError = 5 };

  explicit Commands(Queue* queue) : queue(queue) {}

  Word answer(const Message& message) override {
    constexpr size_t kLag = 4;
    if (message == "status") return status;
    if (message == "commandQueue") return word(queue.get());
    if (message == "error") return word((new Text(failure))->autorelease());
    if (message == "computeCommandEncoder" || message == "blitCommandEncoder") {
      auto* const encoder = new Encoder;
      encoders.emplace_back(encoder);
      return word(encoder->autorelease());
    }
    if (message == "commit") {
      require(status == kNew, "a command buffer is committed twice");
      status = kCommitted;
      queue->committed.emplace_back(this);
      if (queue->committed.size() > kLag) queue->run_oldest();
      return 0;
    }
    if (message != "waitUntilCompleted") return Object::answer(message);
    require(status != kNew, "a wait for a command buffer that is not committed");
    while (status == kCommitted) queue->run_oldest();
    return 0;
  }

  Held<Queue> queue;
  std::vector<Held<Encoder>> encoders;
  Status status = kNew;
  std::string failure;
};

Word Queue::answer(const Message& message) {
  if (message == "commandBuffer") return word((new Commands(this))->autorelease());
  return message == "device" ? word(the_device()) : Object::answer(message);
}

void Queue::run_oldest() {
  const Held<Commands> oldest = committed.front();
  committed.pop_front();
  for (const Held<Encoder>& encoder : oldest->encoders) encoder->run();
  oldest->encoders.clear();
  oldest->failure = take_fault();
  oldest->status = oldest->failure.empty() ? Commands::kCompleted : Commands::kError;
}

struct Device : Object {
  Word answer(const Message& message) override {
    if (message == "name") return word((new Text("a stand-in on the CPU"))->autorelease());
    if (message == "maxBufferLength" || message == "recommendedMaxWorkingSetSize") {
      return kMaxBufferLength;
    }
    if (message == "newCommandQueue") return word(new Queue);
    if (message == "newBufferWithLength:options:") {
      return word(new Buffer(message.words[0], message.words[1]));
    }
    if (message == "newComputePipelineStateWithFunction:error:") {
      return word(message.pointer<Pipeline>(0)->retain());
    }
    if (message != "newLibraryWithSource:options:error:") return Object::answer(message);
    require(!message.pointer<Options>(1)->fast_math, "fast math is on");
    try {
      return word(new Pipeline(message.pointer<Text>(0)->characters));
    } catch (const std::runtime_error& error) {
      *message.pointer<Object*>(2) = (new Text(error.what()))->autorelease();
      return 0;
    }
  }
};

Object* the_device() {
  static auto* const device = new Device;
  return device;
}

struct DeviceList : Object {
  Word answer(const Message& message) override {
    if (message == "count") return 1;
    return message == "objectAtIndex:" ? word(the_device()) : Object::answer(message);
  }
};

}  // namespace

Object* instantiate(std::string_view name) {
  require(name == "MTLCompileOptions", name);
  return new Options;
}

Word translate(Word gpu_address, Word bytes) {
  const Word number = gpu_address >> kOffsetBits;
  const Word offset = gpu_address - (number << kOffsetBits);
  const Buffer* const buffer = number < buffers.size() ? buffers[number] : nullptr;
  if (buffer == nullptr || offset + bytes > buffer->length) {
    fault("an access outside every buffer");
  } else if (buffer->resident_for != running_encoder) {
    fault("an access to a buffer that is not resident");
  } else if ((offset & (bytes - 1)) != 0) {
    fault("a misaligned access");
  } else {
    return word(buffer->bytes + offset);
  }
  alignas(16) static std::array<char, 16> nowhere;
  return word(nowhere.data());
}

extern "C" Object* MTLCopyAllDevices() { return new DeviceList; }

}  // namespace stand_in
