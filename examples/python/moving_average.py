"""A float32 moving average of a bfloat16 model's weights: one launch for all of them."""

import torch

import lanewise as lw


@lw.kernel
def update_average(average: lw.Value, weight: lw.Value, *, decay: lw.Value) -> None:
    lw.require((decay >= 0) & (decay <= 1), decay, "must be in [0, 1]")
    lw.assign(average, lw.lerp(weight, average, decay))


@torch.no_grad()
def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model = torch.nn.TransformerEncoderLayer(64, 4, 128, device=device, dtype=torch.bfloat16)
    weights = list(model.parameters())
    averages = [weight.float() for weight in weights]
    expected = [weight.double() for weight in weights]

    for step in range(10):
        for weight in weights:
            weight.add_(torch.randn_like(weight), alpha=0.01)
        decay = (1 + step) / (10 + step)  # a new number compiles nothing
        update_average(averages, weights, decay=decay)
        expected = [
            decay * e + (1 - decay) * w.double() for e, w in zip(expected, weights, strict=True)
        ]

    torch.testing.assert_close(averages, expected, check_dtype=False, rtol=1e-5, atol=1e-6)
    print(f"averaged {len(weights)} tensors")


if __name__ == "__main__":
    main()
