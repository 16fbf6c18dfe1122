"""The parameter shapes of real models, from their architectures."""

Shapes = list[tuple[int, ...]]


def resnet50() -> Shapes:
    def convolution(outputs: int, inputs: int, side: int) -> Shapes:
        return [(outputs, inputs, side, side), (outputs,), (outputs,)]

    shapes, channels = convolution(64, 3, 7), 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for block in range(blocks):
            shapes += convolution(width, channels, 1) + convolution(width, width, 3)
            shapes += convolution(4 * width, width, 1)
            if block == 0:
                shapes += convolution(4 * width, channels, 1)
            channels = 4 * width
    return [*shapes, (1000, 2048), (1000,)]


def gpt2() -> Shapes:
    norm: Shapes = [(768,), (768,)]
    attention: Shapes = [(768, 2304), (2304,), (768, 768), (768,)]
    mlp: Shapes = [(768, 3072), (3072,), (3072, 768), (768,)]
    return [(50257, 768), (1024, 768), *(norm + attention + norm + mlp) * 12, *norm]


def _llama_projections(width: int, keys: int, hidden: int) -> list[tuple[int, int]]:
    attention = [(width, width), (keys, width), (keys, width), (width, width)]
    return [*attention, (hidden, width), (hidden, width), (width, hidden)]


def llama_1b() -> Shapes:
    layer: Shapes = [*_llama_projections(2048, 512, 8192), (2048,), (2048,)]
    return [(128256, 2048), *layer * 16, (2048,)]


def lora_8b_r16() -> Shapes:
    projections = _llama_projections(4096, 1024, 14336) * 32
    return [shape for outputs, inputs in projections for shape in [(16, inputs), (outputs, 16)]]


def tiny_10k() -> Shapes:
    return [(64 + 37 * index % 961,) for index in range(10_000)]


MODELS = {
    "resnet50": resnet50,
    "gpt2": gpt2,
    "llama-1b": llama_1b,
    "lora-8b-r16": lora_8b_r16,
    "tiny-10k": tiny_10k,
}
