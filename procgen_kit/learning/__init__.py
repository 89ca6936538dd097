"""Tensors only: the model contract, the agent, returns, optimisers and CUDA graphs."""
