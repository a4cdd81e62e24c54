"""Where cases run: local worker processes or Ray, and what need not run again."""
