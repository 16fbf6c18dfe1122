"""A bias, gelu, a mask and an fp8 cast with its running maximum, in one pass."""

import torch

import lanewise as lw


@lw.kernel
def to_fp8(
    x: lw.Value, bias: lw.Value, keep: lw.Value, *, scale: lw.Value, largest: lw.Value
) -> lw.Value:
    y = lw.where(keep, lw.gelu(x + bias), 0)
    lw.assign(largest, lw.max(largest, lw.amax(abs(y))))
    codes: lw.Value = lw.cast(y * scale, "float8_e4m3fn", saturate=True)
    return codes


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    bias = torch.randn(384, device=device)
    largest = torch.zeros((), device=device)
    expected_largest = torch.zeros((), device=device)

    for spread in 1.0, 4.0, 2.0:
        x = (spread * torch.randn(64, 384, device=device)).bfloat16()
        keep = torch.rand(64, 1, device=device) > 0.1
        codes = to_fp8(x, bias, keep, scale=32.0, largest=largest)

        y = torch.where(keep, torch.nn.functional.gelu(x + bias), 0)
        expected_largest = expected_largest.maximum(y.abs().max())
        # Three bits of fraction round to within 1/16, and subnormals to within 2^-10.
        torch.testing.assert_close(codes.float(), (y * 32).clamp(max=448), rtol=0.0626, atol=1e-3)
        torch.testing.assert_close(largest, expected_largest)
    print(f"{codes.dtype}, largest so far {largest.item():.3f}")


if __name__ == "__main__":
    main()
