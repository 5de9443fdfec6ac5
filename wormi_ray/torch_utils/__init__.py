"""Devices, gradient steps and pretrained models."""
