"""The matmul of unquantized weights. Every tile walks the inputs in order, so all give the same bits."""
