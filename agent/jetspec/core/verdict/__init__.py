"""From the timings and answers of two commands to a verdict."""
