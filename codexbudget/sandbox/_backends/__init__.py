"""One module for each isolation technology, and the image and binaries that they use."""
