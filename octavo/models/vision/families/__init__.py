"""One file for each family that takes images. `vision/config.py` lists them."""
