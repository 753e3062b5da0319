"""Intervals, tests and the tables made from them."""
