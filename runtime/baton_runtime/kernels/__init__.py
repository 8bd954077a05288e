"""The tensor operations of a step: plain torch, and fused twins for the GPU."""
