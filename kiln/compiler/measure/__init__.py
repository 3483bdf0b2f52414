"""Time: races against the original, the time of each kernel, and the roofs of this host."""
