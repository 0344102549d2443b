"""What images are: finding, packing, decoding, sampling and augmenting them, and the demo scenes."""
