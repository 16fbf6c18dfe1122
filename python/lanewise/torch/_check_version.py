"""Importing this refuses an old PyTorch, before another module misses one of its names."""

import torch

from lanewise import _versions

_versions.require("lanewise.torch", torch.__name__)
