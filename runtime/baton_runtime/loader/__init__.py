"""The loader of a checkpoint's weights, quantized formats included."""
