"""One file for each container of quantized weights, and the joining of their slices into a `Weight`."""
