"""Rules for layers that read and write NCHW. Their lanes are pixels, so nothing is transposed."""
