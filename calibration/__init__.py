"""Simulate how often each default test rejects a true null, and each default interval misses the truth.

Each file in `scenarios/` is a family of models, and one section of the manual's page "How far to trust a p-value".
"""
