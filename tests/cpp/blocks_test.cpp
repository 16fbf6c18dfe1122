// The block formats' C++ interface. The verifier's cases sweep their numbers.
#include "every_device.h"

namespace {

using BlockFormats = OnDevice;
ON_EVERY_DEVICE(BlockFormats);

// With a largest magnitude of 6 the scale is 1, and 2.5 and 5 are ties.

TEST_P(BlockFormats, ListsGoThereAndBack) {
  const List xs{put({6, 2.5, -5, 0.3}, {1, 4}), put({12, 5, 1})};
  for (const char* const layout : {"plain", "swizzled"}) {
    const std::vector<lw::Blocks> blocks =
        lw::quantize_blocks(xs, {.name = "mxfp4", .scale_layout = layout});
    const List ys = lw::dequantize(blocks);
    EXPECT_EQ(read(ys[0]), Floats({6, 2, -4, 0.5}));
    EXPECT_EQ(read(ys[1]), Floats({12, 4, 1}));
  }
}

TEST_P(BlockFormats, KernelsWriteAndReadThem) {
  static const lw::BlockFormat format{"int8", lw::kRow};
  const lw::Kernel halve = lw::kernel("halve", {"x"}, [](lw::Value x) {
    const lw::BlockValues q = lw::quantize_blocks(x / 2, format);
    return std::tuple(q.codes, q.scales);
  });
  const lw::Kernel negate = lw::kernel("negate", {"codes", "scales"}, [](auto codes, auto scales) {
    return -lw::dequantize(lw::BlockValues{codes, scales}, format);
  });
  const lw::Results made = halve({put({254, 5, -1016, 12}, {2, 2})});
  const lw::Blocks blocks(made[0], made[1], format);
  EXPECT_EQ(read(blocks.scales()), Floats({1, 4}));
  EXPECT_EQ(read(negate({blocks.codes(), blocks.scales()})), Floats({-127, -2, 508, -8}));

  lw::quantize_blocks(put({127, 3, 254, 6}, {2, 2}), format, {.out = {&blocks, 1}});
  EXPECT_EQ(read(lw::dequantize(blocks)), Floats({127, 3, 254, 6}));
}

TEST(BlockFormatErrors, NameTheirCause) {
  const lw::Tensor x = lw::Tensor::zeros({2, 64}, lw::DType::Float32);
  EXPECT_EQ(refusal([&] {
              lw::quantize_blocks(x, {"fp8", lw::Group::axis(0)});
            }),
            "quantize_blocks: block is an axis other than the last, but must be a row, or a run or "
            "a rectangle of several elements");
  const lw::Blocks q = lw::quantize_blocks(x, {"fp8"});
  EXPECT_EQ(refusal([&] { lw::Blocks(q.codes(), x, {"fp8"}); }),
            "Blocks: scales has shape (2, 64), but fp8 by 128 with plain scales needs (2, 1) for "
            "codes of shape (2, 64)");
  const lw::Kernel swizzle = lw::kernel("swizzle", {"x"}, [](lw::Value v) {
    return lw::quantize_blocks(v, {.name = "mxfp8", .scale_layout = "swizzled"}).scales;
  });
  EXPECT_EQ(refusal([&] { swizzle({x}); }),
            "swizzle: scale_layout is 'swizzled', but a kernel's values are plain");
}

}  // namespace
