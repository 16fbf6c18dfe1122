"""Kernels under PyTorch's autograd and compiler.

The engine plans each call and derives its gradients, and a call on ordinary tensors that records a
gradient never comes here. These modules hand PyTorch the rest:

calls       checks what only PyTorch knows of a call, and sends it on
in_place    the twins, such as relu_
outline     asks the engine about a call without running it
launch      adds a launch to a compiler's trace
operator    lanewise::launch, which runs it
keys        what that operator is told of the kernel, in any process
compiled    the way in for torch.compile
sharded     runs a call on the local shards of DTensors
placements  checks that this gives what the whole tensors would
norm        the one differentiable function that is not a single kernel
"""
