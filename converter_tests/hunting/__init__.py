"""Operators and random graphs: many tiny cases, in which a refusal is an answer and not a failure."""
