"""Adapters to other tools. Each loads its library only when it is imported."""
