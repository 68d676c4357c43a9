"""Dataset listing, indexing, decoding, sampling and augmentation."""
