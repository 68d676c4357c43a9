"""Backbones, decoders and their pretrained weights."""
