#include "backends/cuda_hip/api.h"

#include <memory>

#include "core/text.h"
#include "lanewise/error.h"

namespace lanewise::cuda_hip {

void Driver::fail(Status status, const char* doing) const {
  constexpr Status kOutOfMemory = 2;
  const char* const cause = explain(status);
  const std::string message = text(
      backend_, ": ", doing, " failed: ", cause != nullptr ? cause : "", " (error ", status, ")");
  if (status == kOutOfMemory) throw OutOfMemory(message);
  throw DeviceError(message);
}

Compiler::Output::Output(const Library& library, const std::string& getter) {
  library.bind(size, (getter + "Size").c_str());
  library.bind(get, getter.c_str());
}

std::string Compiler::Output::operator()(Handle program) const {
  size_t bytes = 0;
  size(program, &bytes);
  std::string content(bytes, '\0');
  get(program, content.data());
  return content;
}

Compiler::Compiler(const Library& library, std::string_view backend, std::string_view title,
                   const std::string& prefix, const Influences& influences)
    : backend_(backend), title_(title), log_(library, prefix + "GetProgramLog") {
  library.bind(version_, (prefix + "Version").c_str());
  library.bind(create_, (prefix + "CreateProgram").c_str());
  library.bind(destroy_, (prefix + "DestroyProgram").c_str());
  library.bind(compile_, (prefix + "CompileProgram").c_str());

  // hipRTC loads its compiler with its first program.
  Handle first = create("\n");
  destroy_(&first);
  std::string identity = text(name(), "\n", stamp_of(file_of(reinterpret_cast<void*>(compile_))));
  for (const std::string& helper : influences.libraries) identity += stamps_of_loaded(helper);
  cache_ = std::make_unique<DiskCache>(identity, influences.variables);
}

std::string Compiler::release() const {
  int major = 0;
  int minor = 0;
  version_(&major, &minor);
  return text(major, ".", minor);
}

std::string Compiler::name() const { return text(title_, " ", release()); }

Handle Compiler::create(const std::string& source) const {
  Handle program = nullptr;
  if (create_(&program, source.c_str(), "lanewise.cu", 0, nullptr, nullptr) != 0) {
    throw OutOfMemory(text(backend_, ": no memory to compile a kernel"));
  }
  return program;
}

std::string Compiler::compile(const std::string& source, std::span<const char* const> options,
                              const Output& wanted) const {
  return cache_->find_or_compile(text(join(options, " "), "\n", source), [&] {
    Handle program = create(source);
    const std::unique_ptr<Handle, Status (*)(Handle*)> owner(&program, destroy_);
    if (compile_(program, static_cast<int>(options.size()), options.data()) != 0) {
      throw DeviceError(text(backend_, ": ", title_, " refused a kernel: ", log_(program).c_str()));
    }
    return wanted(program);
  });
}

}  // namespace lanewise::cuda_hip
