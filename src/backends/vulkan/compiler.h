// From GLSL to a pipeline.
#pragma once

#include <string>

#include "backends/vulkan/api.h"

namespace lanewise::vulkan {

/// The kernel runs in the most exact float modes that the device has. One that needs a feature
/// which is not enabled is refused by that feature's name.
VkPipeline make_pipeline(const Context& context, VkPipelineLayout layout, const std::string& glsl);

}  // namespace lanewise::vulkan
