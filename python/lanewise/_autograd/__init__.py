"""Kernels under PyTorch's autograd and compiler.

The engine plans each call and derives its gradients, and a call on ordinary tensors that records a
gradient never comes here. These modules hand PyTorch the rest:

calls      checks what only PyTorch knows of a call, and sends it on
in_place   the twins, such as relu_
launch     adds a launch to a compiler's trace
compiled   the way in for torch.compile
norm       the one differentiable function that is not a single kernel
"""
