"""Trains one model twice, with PyTorch's fused step and with lanewise's."""
