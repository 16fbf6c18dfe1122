// The few names of the macOS SDK that metal-cpp needs.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#define TARGET_OS_OSX 1
#define __MAC_OS_X_VERSION_MIN_REQUIRED 130300

struct objc_object {};
using SEL = const char*;
using CFTimeInterval = double;
using IOSurfaceRef = struct IOSurface*;
using dispatch_data_t = struct dispatch_data*;
using dispatch_queue_t = struct dispatch_queue*;
using kern_return_t = int;
using task_id_token_t = unsigned;

extern "C" {
SEL sel_registerName(const char* name);
void* objc_lookUpClass(const char* name);
void* objc_getProtocol(const char* name);
void objc_msgSend();
void objc_msgSend_fpret();
void objc_msgSend_stret();
}
