"""The matmul of 16-bit or 32-bit weights. Every tile walks the inputs once, in order, so all give the same bits."""
