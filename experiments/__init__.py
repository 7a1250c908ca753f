"""Benchmarks and studies. Run each from the repository's root: python -m experiments.NAME"""
