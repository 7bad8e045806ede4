"""Checks of what a server keeps beside token KV: weights, scales and recurrent state."""
