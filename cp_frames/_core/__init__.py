"""Columns, keys, frames, draws, order statistics and probability layouts, which every task uses."""
