"""Kernels under PyTorch's autograd and compiler.

calls      the way in for a call that needs PyTorch
outline    what a kernel does with arguments of given types, known without running it
backward   the kernels that are derived from its graph
function   runs a kernel as a node of autograd
launch     runs a kernel, or adds it to a compiler's trace
compiled   the way in for torch.compile
norm       the one differentiable function that is not a single kernel
"""
