"""What differs between devices: tiles, packing, instructions, and the code for each kernel."""
