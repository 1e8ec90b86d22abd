"""Tuning with Optuna: the search space, the trials, and the winners' second test."""
