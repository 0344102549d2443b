"""Greedy decoding of tokens, on a CPU and with static shapes on a GPU."""
