#include "backends/vulkan/compiler.h"

#include <glslang/Include/glslang_c_interface.h>
#include <glslang/Public/resource_limits_c.h>
#include <glslang/build_info.h>

#include <algorithm>
#include <cstring>

#include "backends/disk_cache.h"
#include "core/library.h"
#include "core/text.h"
#include "lanewise/error.h"

namespace lanewise::vulkan {
namespace {

using Words = std::vector<uint32_t>;

// From the SPIR-V specification.
constexpr size_t kHeaderWords = 5;
enum Opcode : uint16_t { kEntryPoint = 15, kExecutionMode = 16, kCapability = 17 };
enum Capability : uint16_t { kFloat64 = 10, kStorage16 = 4433, kStorage8 = 4448 };
enum Mode : uint16_t { kKeepSubnormals = 4459, kKeepSpecials = 4461, kRoundToNearest = 4462 };
constexpr uint32_t capability_for(Mode mode) { return mode + 5; }

std::string run_glslang(const std::string& glsl) {
  [[maybe_unused]] static const int started = glslang_initialize_process();
  glslang_input_t input{};
  input.language = GLSLANG_SOURCE_GLSL;
  input.stage = GLSLANG_STAGE_COMPUTE;
  input.client = GLSLANG_CLIENT_VULKAN;
  input.client_version = GLSLANG_TARGET_VULKAN_1_2;
  input.target_language = GLSLANG_TARGET_SPV;
  input.target_language_version = GLSLANG_TARGET_SPV_1_5;
  input.code = glsl.c_str();
  input.default_version = 460;
  input.default_profile = GLSLANG_NO_PROFILE;
  input.resource = glslang_default_resource();

  const auto refusal = [](const char* log) {
    return DeviceError(text("vulkan: glslang refused a kernel: ", log));
  };
  const std::shared_ptr<glslang_shader_t> shader(glslang_shader_create(&input),
                                                 glslang_shader_delete);
  if (glslang_shader_preprocess(shader.get(), &input) == 0 ||
      glslang_shader_parse(shader.get(), &input) == 0) {
    throw refusal(glslang_shader_get_info_log(shader.get()));
  }
  const std::shared_ptr<glslang_program_t> program(glslang_program_create(),
                                                   glslang_program_delete);
  glslang_program_add_shader(program.get(), shader.get());
  if (glslang_program_link(program.get(),
                           GLSLANG_MSG_SPV_RULES_BIT | GLSLANG_MSG_VULKAN_RULES_BIT) == 0) {
    throw refusal(glslang_program_get_info_log(program.get()));
  }
  glslang_spv_options_t options{};
  options.disable_optimizer = true;
  glslang_program_SPIRV_generate_with_options(program.get(), input.stage, &options);
  Words words(glslang_program_SPIRV_get_size(program.get()));
  glslang_program_SPIRV_get(program.get(), words.data());
  return {reinterpret_cast<const char*>(words.data()), words.size() * sizeof(uint32_t)};
}

/// This library's own stamp stands for the options above.
std::string describe_glslang() {
  return text("glslang ", GLSLANG_VERSION_MAJOR, ".", GLSLANG_VERSION_MINOR, ".",
              GLSLANG_VERSION_PATCH, "\n",
              stamp_of(file_of(reinterpret_cast<void*>(glslang_shader_create))),
              stamp_of(file_of(reinterpret_cast<void*>(run_glslang))));
}

/// The same for every device: what depends on one is in the source, or is added afterwards.
Words to_spirv(const std::string& glsl) {
  // Never destroyed: another thread may be compiling at exit.
  static const DiskCache& cache = *new DiskCache(describe_glslang(), {});
  const std::string bytes = cache.find_or_compile(glsl, [&] { return run_glslang(glsl); });
  Words words(bytes.size() / sizeof(uint32_t));
  std::memcpy(words.data(), bytes.data(), words.size() * sizeof(uint32_t));
  return words;
}

size_t next_instruction(const Words& words, size_t at) { return at + (words[at] >> 16); }
uint32_t opcode(const Words& words, size_t at) { return words[at] & 0xFFFF; }

bool declares(const Words& words, uint32_t capability) {
  for (size_t at = kHeaderWords; opcode(words, at) == kCapability; at += 2) {
    if (words[at + 1] == capability) return true;
  }
  return false;
}

void check_features(const Context& context, const Words& words) {
  const auto require = [&](Capability capability, bool enabled, const char* use, const char* name) {
    if (enabled || !declares(words, capability)) return;
    throw DeviceError(text("vulkan: ", use, " needs the feature ", name,
                           ", which is not enabled on ", context.properties.deviceName));
  };
  const Features& has = context.enabled;
  require(kStorage16, has.storageBuffer16BitAccess, "a 2-byte type", "storageBuffer16BitAccess");
  require(kStorage8, has.storageBuffer8BitAccess, "a 1-byte type", "storageBuffer8BitAccess");
}

/// GLSL has no words for these modes.
void add_float_modes(const VkPhysicalDeviceVulkan12Properties& device, Words& words) {
  const auto add = [&](Mode mode, uint32_t width) {
    if (width == 64 && !declares(words, kFloat64)) return;
    if (!declares(words, capability_for(mode))) {
      words.insert(words.begin() + kHeaderWords, {2 << 16 | kCapability, capability_for(mode)});
    }
    size_t at = kHeaderWords;
    while (opcode(words, at) != kEntryPoint) at = next_instruction(words, at);
    const uint32_t function = words[at + 2];
    words.insert(words.begin() + next_instruction(words, at),
                 {4 << 16 | kExecutionMode, function, mode, width});
  };
  const auto offer = [&](Mode mode, VkBool32 in_float32, VkBool32 in_float64, bool are_tied) {
    if (are_tied && in_float32 != in_float64 && declares(words, kFloat64)) return;
    if (in_float32 != 0) add(mode, 32);
    if (in_float64 != 0) add(mode, 64);
  };
  constexpr auto kTied = VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE;
  offer(kKeepSubnormals, device.shaderDenormPreserveFloat32, device.shaderDenormPreserveFloat64,
        device.denormBehaviorIndependence == kTied);
  offer(kRoundToNearest, device.shaderRoundingModeRTEFloat32, device.shaderRoundingModeRTEFloat64,
        device.roundingModeIndependence == kTied);
  offer(kKeepSpecials, device.shaderSignedZeroInfNanPreserveFloat32,
        device.shaderSignedZeroInfNanPreserveFloat64, false);
}

}  // namespace

VkPipeline make_pipeline(const Context& context, VkPipelineLayout layout, const std::string& glsl) {
  Words words = to_spirv(glsl);
  check_features(context, words);
  add_float_modes(context.v12, words);

  auto module = blank<VkShaderModuleCreateInfo>(VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO);
  module.codeSize = words.size() * sizeof(uint32_t);
  module.pCode = words.data();
  auto info = blank<VkComputePipelineCreateInfo>(VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO);
  info.stage.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO;
  info.stage.stage = VK_SHADER_STAGE_COMPUTE_BIT;
  info.stage.pName = "main";
  info.layout = layout;
  check(context.vk.CreateShaderModule(context.device, &module, nullptr, &info.stage.module),
        "loading a kernel");
  VkPipeline pipeline = VK_NULL_HANDLE;
  const VkResult result = context.vk.CreateComputePipelines(context.device, context.pipeline_cache,
                                                            1, &info, nullptr, &pipeline);
  context.vk.DestroyShaderModule(context.device, info.stage.module, nullptr);
  check(result, "compiling a kernel");
  return pipeline;
}

}  // namespace lanewise::vulkan
