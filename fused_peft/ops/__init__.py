"""The fused ops: a plan, its hand-written backward, and the primitives of each backend."""
