"""Encoders, heads and losses.

Tensor shapes: B images, C feature channels, K classes, h x w feature cells, H x W label pixels.
"""
