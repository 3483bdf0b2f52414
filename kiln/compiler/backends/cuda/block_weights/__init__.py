"""Products with weights that are quantised by block. They stay packed on the device."""
