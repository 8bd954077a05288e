"""Loading a checkpoint's weights into a model, quantized formats included."""
