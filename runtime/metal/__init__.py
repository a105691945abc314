"""Running on a Metal GPU: here, on another machine, or emulated on the CPU."""
